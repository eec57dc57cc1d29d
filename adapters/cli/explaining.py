"""`explain`."""

import sys
from collections.abc import Iterator
from itertools import chain

import click

from rlmlog.adapters.cli.common import json_option, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.exporters import json_text
from rlmlog.adapters.operations import explaining
from rlmlog.adapters.presentation.findings import Findings, FindingTable
from rlmlog.adapters.presentation.plain_text import table
from rlmlog.core.ports.store import Store
from rlmlog.projections.explanation import Explanation, as_plain


@store_command("explain")
@session_argument
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=5, show_default=True, help="Rows in each list of findings."
)
@click.option("--all", "everything", is_flag=True, help="Show every row.")
@json_option
async def explain(store: Store, session: str, limit: int, everything: bool, as_json: bool) -> None:
    """Show where a session's money went, and which files and commands each agent touched.

    Each row has a seq: rlmlog replay SESSION --around SEQ shows what happened there. --json has every row.
    """
    found = await explaining.explain(store, session)
    if as_json and sys.stdout.isatty():
        show_json(found.as_json())
    elif as_json:
        sys.stdout.buffer.writelines(_json_text(found))
        sys.stdout.flush()
    else:
        findings = Findings(found, None if everything else limit)
        tables = chain(findings.tables(), *map(findings.actions, found.agents))
        show("\n\n".join([findings.heading(), *(_section(one) for one in tables if one.rows)]))
    for note in found.notes:
        say(f"note: {note}")
    if found.damage:
        say(f"rlmlog: only the events before the damage are explained: {found.damage}")
        raise click.exceptions.Exit(1)


def _json_text(found: Explanation) -> Iterator[bytes]:
    """A row at a time."""
    for place, name in enumerate(found.__struct_fields__):
        yield b'%b"%b":' % (b"," if place else b"{", name.encode())
        if isinstance(value := getattr(found, name), list):
            yield from chain([b"["], json_text.elements(map(as_plain, value)), [b"]"])
        else:
            yield json_text.as_json(as_plain(value))
    yield b"}\n"


def _section(one: FindingTable) -> str:
    more = [f"and {one.left_out:,} more, which --all shows"] * (one.left_out > 0)
    return "\n  ".join([one.title, *table(one.header, one.rows, one.align).split("\n"), *more])
