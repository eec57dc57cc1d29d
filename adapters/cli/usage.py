"""`usage`: spend across sessions."""

from typing import get_args

import click

from rlmlog.adapters.cli.common import json_option, store_command
from rlmlog.adapters.cli.filters import Filters, filter_options, is_filtered, limit_option, page_size
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.exporters.spreadsheet import USAGE_COLUMNS, as_csv, usage_cells
from rlmlog.adapters.operations import spend
from rlmlog.adapters.operations.spend_query import PERIODS
from rlmlog.adapters.presentation.amounts import counted, dollars, lacks, lower_bound_note
from rlmlog.adapters.presentation.plain_text import MISSING, table
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import Usage

_FIGURES = ("input", "output", "cache read", "cache write", "tokens", "cost")


@store_command("usage", only_asks=True)
@click.option(
    "--by",
    "groups",
    multiple=True,
    metavar="GROUP",
    help="One row for each session (the default), agent, model, project, branch, label:KEY, day, week or month. "
    "It can be repeated.",
)
@filter_options
@click.option("--sort", type=click.Choice(get_args(spend.Order)), default="group", help="Or the largest first.")
@limit_option("rows")
@json_option
@click.option("--csv", "csv", is_flag=True, help="Print CSV, without a total row.")
async def usage(
    store: Store,
    groups: tuple[str, ...],
    filters: Filters,
    sort: spend.Order,
    limit: int | None,
    as_json: bool,
    csv: bool,
) -> None:
    """Report spend across sessions. Each call counts once, under the agent that made it and the day that it ended."""
    if as_json and csv:
        raise InvalidInput("--json and --csv exclude each other: give one")
    by = groups or ("session",)
    # Only the oldest days would be left of a table of days, and those have few rows anyway.
    page = page_size(limit, is_a_table=not (as_json or csv) and by[0] not in PERIODS)
    report = await spend.usage(store, by=by, sort=sort, limit=page, **filters)
    if as_json:
        show_json(
            {
                "by": ",".join(by),
                "since": filters["since"],
                "until": filters["until"],
                "rows": [{**row.group, **row.usage.as_json()} for row in report.rows],
                "total": report.total.as_json(),
                "damaged": list(report.damaged),
                "notice": report.notice,
            }
        )
    elif csv:
        cells = ((*row.group.values(), *usage_cells(row.usage)) for row in report.rows)
        click.echo(b"".join(as_csv((*report.columns, *USAGE_COLUMNS), cells)), nl=False)
    elif report.rows:
        _show_table(report)
    elif report.sessions:
        say("No spend matches." if is_filtered(filters) else "This store holds no spend.")
    if not report.sessions:
        say("This store has no sessions, and so no spend: check --store.")
    if report.left_out:
        say(f"note: the total includes {counted(report.left_out, 'more row')}, which --limit 0 shows")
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
