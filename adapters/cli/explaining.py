"""`explain`."""

from itertools import chain

import click

from rlmlog.adapters.cli.common import json_option, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations import explaining
from rlmlog.adapters.presentation.findings import Findings, Table
from rlmlog.adapters.presentation.plain_text import table
from rlmlog.core.ports.store import Store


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
    if as_json:
        show_json(found.as_json())
    else:
        findings = Findings(found, None if everything else limit)
        tables = chain(findings.tables(), *map(findings.actions, found.agents))
        show("\n\n".join([findings.heading(), *(_section(one) for one in tables if one.rows)]))
    for note in found.notes:
        say(f"note: {note}")
    if found.damage:
        say(f"rlmlog: only the events before the damage are explained: {found.damage}")
        raise click.exceptions.Exit(1)


def _section(one: Table) -> str:
    more = [f"and {one.left_out:,} more, which --all shows"] * (one.left_out > 0)
    return "\n  ".join([one.title, *table(one.header, one.rows, one.align).split("\n"), *more])
