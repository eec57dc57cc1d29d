"""`usage`: spend across sessions."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime

import click

from rlmlog.adapters.cli.common import json_option, store_command
from rlmlog.adapters.cli.terminal import dollars, say, show, show_json, table
from rlmlog.adapters.exporters.spreadsheet import USAGE_COLUMNS, as_csv, usage_cells
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.text import valid_unicode
from rlmlog.core.usage import UNKNOWN, Tally, Usage, total
from rlmlog.runtime.audit.shared_spend import bills
from rlmlog.runtime.log.summaries import SpendRow, Summary

_Key = tuple[str | None, ...]
_GROUPS: dict[str, tuple[tuple[str, ...], Callable[[str, SpendRow], _Key]]] = {
    "session": (("session",), lambda session, spend: (session,)),
    "agent": (("session", "agent", "name"), lambda session, spend: (session, spend.agent, valid_unicode(spend.name))),
    "model": (("model",), lambda session, spend: (spend.model,)),
    "day": (("day",), lambda session, spend: (spend.day,)),
}
_DAY = click.DateTime(["%Y-%m-%d", "%Y%m%d"])
_FIGURES = ("input", "output", "cache read", "cache write", "tokens", "cost")


@store_command("usage")
@click.option("--by", type=click.Choice(list(_GROUPS)), default="session", show_default=True, help="One row for each.")
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="The first UTC day to count.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last UTC day to count.")
@json_option
@click.option("--csv", "csv", is_flag=True, help="Print CSV, without a total row.")
async def usage(
    store: Store, by: str, since: datetime | None, until: datetime | None, as_json: bool, csv: bool
) -> None:
    """Report spend across sessions. Each call counts once, under the agent that made it and the day that it ended."""
    if as_json and csv:
        raise InvalidInput("--json and --csv exclude each other: give one")
    first, last = (day and day.date().isoformat() for day in (since, until))
    if first and last and first > last:
        raise InvalidInput(f"--since {first} is after --until {last}: swap them")
    listed, payers = await bills(store)
    damaged = {one.session: one.title for one in listed if one.status == "damaged"}
    rows = _grouped(listed, by, first or "", last or "9999-99-99")
    bill = total(spent for _, spent in rows)
    columns = _GROUPS[by][0]

    if as_json:
        show_json(
            {
                "by": by,
                "since": first,
                "until": last,
                "rows": [{**dict(zip(columns, key, strict=True)), **spent.as_json()} for key, spent in rows],
                "total": bill.as_json(),
                "damaged": list(damaged),
            }
        )
    elif csv:
        click.echo(as_csv((*columns, *USAGE_COLUMNS), ((*key, *usage_cells(spent)) for key, spent in rows)), nl=False)
    elif rows:
        _show_table(columns, rows, bill)
    elif listed:
        say("Nothing was spent on those days." if first or last else "This store holds no spend.")
    if not listed:
        say("This store has no sessions, and so no spend: check --store.")
    for session, payer in payers.items():
        say(f"note: the events that {session} shares with {payer} are counted there")
    for session, reason in damaged.items():
        say(f"note: the total is incomplete, as {session} cannot be read: {reason}")


def _grouped(listed: list[Summary], by: str, first: str, last: str) -> list[tuple[_Key, Usage]]:
    """Days in order, models by name, and sessions as they are listed."""
    columns, key_of = _GROUPS[by]
    tallies: defaultdict[_Key, Tally] = defaultdict(Tally)
    for summary in listed:
        if summary.status == "damaged":
            tallies[tuple(summary.session if column == "session" else None for column in columns)].add(UNKNOWN)
        for spend in summary.spend:
            if first <= spend.day <= last:
                tallies[key_of(summary.session, spend)].add(spend.usage)
    rows = [(key, tally.usage()) for key, tally in tallies.items()]
    return rows if "session" in columns else sorted(rows, key=lambda row: (row[0][0] is None, row[0][0]))


def _show_table(columns: tuple[str, ...], rows: list[tuple[_Key, Usage]], bill: Usage) -> None:
    def figures(spent: Usage) -> list[str]:
        counts = (spent.input, spent.output, spent.cache_read, spent.cache_write, spent.total_tokens)
        known = spent.complete or spent.total_tokens
        return [*(f"{count:,}" if known else "?" for count in counts), dollars(spent)]

    lines = [[*(part or "unknown" for part in key), *figures(spent)] for key, spent in rows]
    lines.append(["total", *[""] * (len(columns) - 1), *figures(bill)])
    show(table((*columns, *_FIGURES), lines, "<" * len(columns) + ">" * len(_FIGURES)))
    if not bill.complete:
        show("\nSome usage or price is unknown, so the totals are lower bounds.")
