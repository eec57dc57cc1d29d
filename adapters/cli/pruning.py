"""`prune`."""

from datetime import datetime

import click

from rlmlog.adapters.cli.common import confirm, json_option, or_no_sessions, store_command
from rlmlog.adapters.cli.filters import DAY, Filters, filter_options
from rlmlog.adapters.cli.terminal import progress_line, say, show, show_json
from rlmlog.adapters.operations import pruning
from rlmlog.adapters.presentation.amounts import counted, dollars, first_few
from rlmlog.core.ports.store import Store


@store_command("prune")
@click.option("--before", type=DAY, required=True, metavar="YYYY-MM-DD", help="The first day to keep.")
@click.option("--keep-spend", is_flag=True, help="Erase only their text and files, so that usage still counts them.")
@filter_options
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
async def prune(
    store: Store, before: datetime, keep_spend: bool, filters: Filters, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Remove the sessions whose last activity was before a day. It asks first, and no import brings them back."""

    def words(found: pruning.Pruning) -> str:
        sessions, cost = counted(len(found.sessions), "session"), dollars(found.total)
        return f"the text and files of {sessions}" if keep_spend else f"{sessions} with {cost} of spend"

    def ask(plan: pruning.Pruning) -> bool:
        if yes:
            return True
        say(f"From before {before:%Y-%m-%d}: {first_few([one.session for one in plan.sessions])}")
        return confirm(f"Remove {words(plan)} for good?")

    found = await pruning.prune(
        store,
        before=before.date(),
        keep_spend=keep_spend,
        dry_run=dry_run,
        confirm=ask,
        progress=progress_line("Pruning"),
        **filters,
    )
    ids = [one.session for one in found.sessions]
    if as_json:
        facts = {"total": found.total.as_json(), "failed": found.failed, "beyond_reach": found.beyond_reach}
        show_json({"sessions": ids, **facts, "keep_spend": keep_spend, "dry_run": dry_run})
    elif ids:
        show("\n".join([*ids * dry_run, f"{'Would remove' if dry_run else 'Removed'} {words(found)}."]))
    else:
        say(await or_no_sessions(store, f"Nothing from before {before:%Y-%m-%d} is left to prune."))
    if ids and found.beyond_reach:
        say(found.beyond_reach)
    for session, why in found.failed.items():
        say(f"rlmlog: {session} stays: {why}")
    if found.failed:
        raise click.exceptions.Exit(1)
