"""`secrets`."""

from collections import defaultdict

import click

from rlmlog.adapters.cli.common import json_option, or_no_sessions, store_command
from rlmlog.adapters.cli.filters import Filters, filter_options
from rlmlog.adapters.cli.terminal import progress_line, say, show, show_json
from rlmlog.adapters.operations.secrets import FoundSecret, secrets
from rlmlog.adapters.presentation.amounts import counted, first_few
from rlmlog.adapters.presentation.plain_text import table
from rlmlog.core.ports.store import Store
from rlmlog.runtime.catalogue.days import Period


@store_command("secrets")
@filter_options
@json_option
async def secrets_command(store: Store, filters: Filters, as_json: bool) -> None:
    """Find likely credentials in any session, and show them masked. Nothing is sent anywhere, and no key is tried."""
    report = await secrets(store, progress=progress_line("Scanning"), **filters)
    if as_json:
        show_json(report)
    elif report.secrets:
        show("\n\n".join(_described(one, Period.of(tz=filters["tz"])) for one in report.secrets))
        say(
            f"\n{counted(len(report.secrets), 'likely secret')} in {counted(report.sessions, 'session')} scanned. "
            "Revoke each real one, and erase it with rlmlog redact --all --secret ID."
        )
    elif report.sessions:
        say(f"No likely secrets in {counted(report.sessions, 'session')}.")
    else:
        say(await or_no_sessions(store, "No session matches."))
    for session, reason in report.damaged.items():
        say(f"rlmlog: {session} was not scanned to its end: {reason}")
    if report.damaged:
        raise click.exceptions.Exit(1)


def _described(secret: FoundSecret, period: Period) -> str:
    seqs, first = defaultdict(list), dict[tuple[str, str], str]()
    for place in secret.places:
        seqs[place.session, place.agent].append(place.seq)
        first.setdefault((place.session, place.agent), period.local(place.at))
    rows = [(*where, first[where], first_few(sorted(found))) for where, found in seqs.items()]
    places = table(("session", "agent", "first seen", "seq"), rows, "<<<<")
    heading = f"{secret.id}  {secret.rule}  {secret.masked}  in {counted(len(secret.places), 'event')}"
    return "\n  ".join([heading, *places.split("\n")])
