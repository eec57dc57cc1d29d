"""`usage`: spend across sessions."""

from datetime import datetime

import click

from rlmlog.adapters.cli.common import json_option, label_option, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.exporters.spreadsheet import USAGE_COLUMNS, as_csv, usage_cells
from rlmlog.adapters.operations import spend
from rlmlog.adapters.presentation.amounts import dollars, lacks, lower_bound_note
from rlmlog.adapters.presentation.plain_text import MISSING, table
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import Usage

_DAY = click.DateTime(["%Y-%m-%d", "%Y%m%d"])
_FIGURES = ("input", "output", "cache read", "cache write", "tokens", "cost")


@store_command("usage")
@click.option(
    "--by",
    default="session",
    show_default=True,
    metavar="GROUP",
    help="One row for each session, agent, model, day or label:KEY.",
)
@label_option
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="The first UTC day to count.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last UTC day to count.")
@json_option
@click.option("--csv", "csv", is_flag=True, help="Print CSV, without a total row.")
async def usage(
    store: Store,
    by: str,
    labels: dict[str, str],
    since: datetime | None,
    until: datetime | None,
    as_json: bool,
    csv: bool,
) -> None:
    """Report spend across sessions. Each call counts once, under the agent that made it and the day that it ended."""
    if as_json and csv:
        raise InvalidInput("--json and --csv exclude each other: give one")
    first, last = (day and day.date().isoformat() for day in (since, until))
    report = await spend.usage(store, by=by, since=first, until=last, labels=labels)
    if as_json:
        show_json(
            {
                "by": by,
                "since": first,
                "until": last,
                "rows": [{**row.group, **row.usage.as_json()} for row in report.rows],
                "total": report.total.as_json(),
                "damaged": list(report.damaged),
                "notice": report.notice,
            }
        )
    elif csv:
        cells = ((*row.group.values(), *usage_cells(row.usage)) for row in report.rows)
        click.echo(as_csv((*report.columns, *USAGE_COLUMNS), cells), nl=False)
    elif report.rows:
        _show_table(report)
    elif report.sessions:
        say("Nothing was spent on those days." if first or last else "This store holds no spend.")
    if not report.sessions:
        say("No session has those labels." if labels else "This store has no sessions, and so no spend: check --store.")
    if report.notice:
        say(f"note: {report.notice}")
    for session, payer in report.counted_under.items():
        say(f"note: the events that {session} shares with {payer} are counted there")
    for session, reason in report.damaged.items():
        say(f"note: the total is incomplete, as {session} cannot be read: {reason}")


def _show_table(report: spend.UsageReport) -> None:
    def figures(spent: Usage) -> list[str]:
        counts = (spent.input, spent.output, spent.cache_read, spent.cache_write, spent.total_tokens)
        known = spent.complete or spent.total_tokens
        return [*(f"{count:,}" if known else "?" for count in counts), dollars(spent), lacks(spent)]

    columns, bill = report.columns, report.total
    lines = [[*(part or "unknown" for part in row.group.values()), *figures(row.usage)] for row in report.rows]
    lines.append(["total", *[""] * (len(columns) - 1), *figures(bill)[:-1], ""])
    show(table((*columns, *_FIGURES, MISSING), lines, "<" * len(columns) + ">" * len(_FIGURES) + "<"))
    if not bill.complete:
        show(f"\n{lower_bound_note(bill)}")
