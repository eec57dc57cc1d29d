"""`search`."""

import sys
from itertools import groupby

import click

from rlmlog.adapters.cli.common import json_option, or_no_sessions, store_command
from rlmlog.adapters.cli.filters import Filters, filter_options, limit_option, page_size
from rlmlog.adapters.cli.hints import next_command
from rlmlog.adapters.cli.terminal import say, show_json
from rlmlog.adapters.operations import searching
from rlmlog.adapters.presentation.amounts import counted
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core.ports.store import Store
from rlmlog.runtime.catalogue.days import Period
from rlmlog.runtime.catalogue.listing import find_session


@store_command("search", only_asks=True)
@click.argument("text")
@click.option("--regex", "-e", is_flag=True, help="TEXT is a Python regular expression.")
@click.option("--case-sensitive", "-s", is_flag=True, help="Tell upper from lower case.")
@click.option(
    "--in", "scopes", multiple=True, metavar="WHERE", help=f"Only in {', '.join(searching.SCOPES)}. It can be repeated."
)
@click.option("--tool", metavar="NAME", help="Only in this tool's calls and results.")
@click.option("--session", "reference", metavar="SESSION", help="Only in this session.")
@filter_options
@limit_option("hits")
@json_option
async def search(
    store: Store,
    text: str,
    regex: bool,
    case_sensitive: bool,
    scopes: tuple[str, ...],
    tool: str | None,
    reference: str | None,
    filters: Filters,
    limit: int | None,
    as_json: bool,
) -> None:
    """Find text in every session, newest first. Put -- before a TEXT that starts with a dash."""
    page = page_size(limit, is_a_table=not as_json)
    found = await searching.search(
        store,
        text,
        regex=regex,
        case_sensitive=case_sensitive,
        within=[scope.strip() for given in scopes for scope in given.split(",")],
        tool=tool,
        session=None if reference is None else await find_session(store, reference),
        limit=page and page + 1,
        **filters,
    )
    hits = found[:page]
    if as_json:
        show_json(hits)
    elif hits:
        _show(hits, Period.of(tz=filters["tz"]))
        opening = next_command("replay", hits[0].session, "--around", str(hits[0].seq))
        sessions = counted(len({hit.session for hit in hits}), "session")
        say(f"\n{counted(len(hits), 'hit')} in {sessions}. To see the first in its place: {opening}")
    else:
        say(await or_no_sessions(store, "Nothing matches."))
    if len(found) > len(hits):
        say("There are more: --limit 0 shows all.")
    for session, why in found.damaged.items():
        say(f"rlmlog: {session} may hold more, as it cannot all be read: {why}")
    if found.damaged:
        raise click.exceptions.Exit(1)


def _show(hits: list[searching.Hit], period: Period) -> None:
    lines = []
    for session, its_hits in groupby(hits, lambda hit: hit.session):
        lines.append(session)
        for hit in its_hits:
            parts = hit.snippet[: hit.start].lstrip(), hit.snippet[hit.start : hit.end], hit.snippet[hit.end :]
            before, match, after = (safe(part).replace("\n", " ").replace("\t", " ") for part in parts)
            what = " ".join(safe(f"{hit.agent} {hit.kind} {hit.tool or ''}{' (redacted)' * hit.erased}").split())
            match = click.style(match, bold=True, fg="red") if sys.stdout.isatty() else match
            lines.append(f"{hit.seq:>7}  {safe(period.local(hit.at))}  {what}: {before}{match}{after}")
    click.echo("\n".join(lines))
