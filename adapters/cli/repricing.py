"""`reprice`."""

import click

from rlmlog.adapters.cli.common import json_option, or_no_sessions, prices_option, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations import repricing
from rlmlog.adapters.presentation.amounts import counted, dollars
from rlmlog.adapters.presentation.plain_text import table
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import total
from rlmlog.runtime.catalogue.listing import find_session


@store_command("reprice")
@click.argument("references", metavar="[SESSION]...", nargs=-1)
@prices_option
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@json_option
async def reprice(store: Store, references: tuple[str, ...], prices: str | None, dry_run: bool, as_json: bool) -> None:
    """Correct the costs of these sessions on the record, or those of all. Costs that were stated stay.

    Without --prices, calls take the prices of the installed table.
    """
    chosen = [await find_session(store, reference) for reference in references] or None
    report = await repricing.reprice(store, prices, sessions=chosen, dry_run=dry_run)
    changed, failed = [one for one in report.sessions if one.calls], [one for one in report.sessions if one.error]
    if as_json:
        rows = [
            {"session": one.session, "calls": one.calls, "was": one.was.as_json(), "now": one.now.as_json()}
            for one in changed
        ]
        errors = [{"session": one.session, "error": one.error} for one in failed]
        show_json({"sessions": rows, "failed": errors, "unused": report.unused})
    else:
        if changed:
            cells = [(one.session, f"{one.calls:,}", dollars(one.was), dollars(one.now)) for one in changed]
            show(table(("session", "calls", "was", "now"), cells, "<>>>") + "\n")
        was, now = (dollars(total(getattr(one, side) for one in changed)) for side in ("was", "now"))
        calls = counted(sum(one.calls for one in changed), "call")
        show(
            f"{'Would correct' if dry_run else 'Corrected'} {calls}, from {was} to {now}."
            if changed
            else await or_no_sessions(store, "No cost changes.")
        )
    if report.unused:
        say(f"note: no call is of the model {', '.join(report.unused)}: rlmlog usage --by model lists the names")
    for one in failed:
        say(f"rlmlog: {one.session} was not repriced: {one.error}")
    if failed:
        raise click.exceptions.Exit(1)
