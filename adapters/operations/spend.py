"""Spend across sessions."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from functools import cache, partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.adapters.operations.spend_query import COUNTS, Share, SpendQuery, irregular
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.missing import Missing
from rlmlog.core.ports.catalogue import Catalogue, Rows
from rlmlog.core.ports.store import Store
from rlmlog.core.text import check_label
from rlmlog.core.usage import EXACT, UNKNOWN, Usage, total
from rlmlog.runtime.catalogue.days import Day, Period, Zone, as_time
from rlmlog.runtime.catalogue.follower import ask, edition_of, remembered, settled_part
from rlmlog.runtime.catalogue.listing import LEDGER, Wanted, check_page, check_wanted
from rlmlog.runtime.catalogue.rows import add_counts, add_decimals
from rlmlog.runtime.pricing.table import staleness
from rlmlog.stores.threads import in_thread

T = TypeVar("T")
Order = Literal["group", "cost", "tokens"]
_GROUPS = ("session", "agent", "model", "project", "branch", "day", "week", "month")
_PERIODS: dict[str, Callable[[int], str]] = {
    "day": lambda day: date.fromordinal(day).isoformat(),
    "week": lambda day: date.fromordinal(day - (day - 1) % 7).isoformat(),
    "month": lambda day: date.fromordinal(day).isoformat()[:7],
}
_FIGURES = len(COUNTS) + 3
_NANO = Decimal(10**9)
_LOOP_ROWS, _SPARE = 2000, 40
_SESSIONS = f"""SELECT (SELECT count(*) FROM @.sessions) - count(*) FROM @.sessions
                WHERE id > '{LEDGER}' AND id < '{LEDGER}~'"""
_UNREADABLE = UNKNOWN.lacking(missing.DAMAGED)


class UsageRow(Struct, frozen=True, gc=False):
    group: dict[str, str | None]
    """A value for each of the report's columns. None is unknown."""
    usage: Usage


class UsageReport(Struct, frozen=True):
    columns: tuple[str, ...]
    rows: list[UsageRow]
    """Unless sorted otherwise: days in order, models and labels by name, and sessions newest first."""
    total: Usage
    """Of all rows, also those past the limit."""
    sessions: int
    """How many sessions the store has."""
    damaged: dict[str, str]
    """Why each of these sessions cannot be read. They make the total a lower bound."""
    counted_under: dict[str, str]
    """For each copy of another session: the one under which the events that they share are counted."""
    notice: str | None = None
    """Says so if the price table is older than the calls."""
    left_out: int = 0
    """How many rows are past the limit."""


async def usage(
    store: Store,
    *,
    by: str | Sequence[str] = "session",
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    labels: Wanted | None = None,
    sort: Order = "group",
    limit: int | None = None,
) -> UsageReport:
    """Each call counts once, under the agent that made it, the labels that it had, and the day in `tz` that it ended.

    Both days are included. A session that cannot be read always counts as unknown, as it may match.
    """
    columns, wanted, period = _columns(by), check_wanted(labels), Period.of(since, until, tz)
    check_page(limit)
    if sort not in get_args(Order):
        raise InvalidInput(f"sort must be one of {', '.join(get_args(Order))}, not {sort!r:.40}")
    day = period.day_number("epoch") if _PERIODS.keys() & columns else ""

    async def report(catalogue: Catalogue) -> UsageReport:
        edition = await edition_of(catalogue)
        query = SpendQuery(catalogue, period, wanted, await irregular(store, catalogue), day)
        key = edition, query.grouped(columns), columns, sort, limit
        made = await remembered(store, key, lambda: _report(store, query, columns, sort, limit), lambda r: len(r.rows))
        return replace(made, rows=[*made.rows])

    return await ask(store, report, calls=True)


class _Found(NamedTuple):
    rows: Rows
    unseen: int = 0
    """How many more rows there are, all too small to be shown."""
    sums: Rows | None = None
    """If there are any: rows that add up to the total."""


async def _report(
    store: Store, query: SpendQuery, columns: tuple[str, ...], sort: Order, limit: int | None
) -> UsageReport:
    catalogue, (copies, _, damaged) = query.catalogue, query.irregular
    only_largest = limit if columns == ("session",) and sort != "group" and limit and limit <= _LOOP_ROWS else None
    settled = await settled_part(store, catalogue)
    share = Share(settled.written, is_bulk=True, with_gaps=not only_largest)
    bulk = query._replace(share=share)
    work = partial(_largest, bulk, sort, only_largest) if only_largest else partial(_all, bulk, columns)
    key = settled, bulk.grouped(columns), columns, only_largest and (sort, limit)
    found = await remembered(store, key, work, lambda found: len(found.rows))
    others = (await _all(query._replace(share=share._replace(is_bulk=False)), columns)).rows
    if await settled.now(catalogue) != settled:  # A session has gone from one share to the other.
        found, others = await _all(query, columns), []
    [(count,)] = await catalogue.query(_SESSIONS)

    def put_together() -> UsageReport:
        rows = _in_order(_added([*found.rows, *others]) if others else [*found.rows], columns, sort)
        shown = [UsageRow(dict(zip(columns, row, strict=False)), _usage(row)) for row in rows[:limit]]
        left_out = len(rows) - len(shown) + found.unseen
        sums = _figures([row[-_FIGURES:] for row in (*found.sums, *others)] if found.sums else rows)
        bill = total([_usage(sums), *[_UNREADABLE] * len(damaged)])
        notice = staleness(as_time(sums[-1])[:10]) if rows else None
        payers = {copy: shared.payer for copy, shared in copies.items()}
        shown = _merged(shown + _unreadable_rows(columns, damaged))
        return UsageReport(columns, shown, bill, count, {**damaged}, payers, notice, left_out)

    return await _off_the_loop(put_together, len(found.rows) + len(others))


async def _all(query: SpendQuery, columns: tuple[str, ...]) -> _Found:
    rows = await query.rows(query.grouped(columns))
    return _Found(await _off_the_loop(lambda: _by_period(rows, columns), len(rows)))


async def _largest(query: SpendQuery, sort: Order, limit: int) -> _Found:
    """The database ranks by floats, so some spare sessions show that none that was left out can tie."""
    statements = query.largest(sort, limit + _SPARE), query.session_count(), query.grouped(())
    ranked, [(count,)], sums = await asyncio.gather(*map(query.rows, statements))
    if len(ranked) < limit + _SPARE or ranked[-1][1] >= ranked[limit - 1][1] * (1 - 1e-9):
        return await _all(query, ("session",))
    rows = await query.rows(query.grouped(("session",), [session for session, _ in ranked]))
    return _Found(rows, count - len(rows), sums)


async def _off_the_loop(work: Callable[[], T], rows: int) -> T:
    return work() if rows <= _LOOP_ROWS else await in_thread(work, abandon=True)


def _columns(by: str | Sequence[str]) -> tuple[str, ...]:
    columns: list[str] = []
    for group in by if isinstance(by, list | tuple) and by else [by]:
        if isinstance(group, str) and group.startswith("label:") and group != "label:":
            check_label(group, "by", 1024)
        elif not isinstance(group, str) or group not in _GROUPS:
            raise InvalidInput(f"by must be one of {', '.join(_GROUPS)} or label:KEY, not {group!r:.40}")
        columns += ("session", "agent", "name") if group == "agent" else (group,)
    return tuple(dict.fromkeys(columns))


def _by_period(rows: Rows, columns: tuple[str, ...]) -> Rows:
    """Turn the numbers of days into days, weeks or months, with one row for each."""
    if not (rows and _PERIODS.keys() & columns):
        return rows
    table: list[Iterable[Any]] = [*zip(*rows, strict=True)]
    for place, column in enumerate(columns):
        if column in _PERIODS:
            table[place] = map(cache(_PERIODS[column]), table[place])
    rows = [*zip(*table, strict=True)]
    return rows if "day" in columns else _added(rows)


def _added(rows: Rows) -> Rows:
    """One row for each group."""
    alike: dict[tuple[Any, ...], Rows] = {}
    for row in rows:
        alike.setdefault(row[:-_FIGURES], []).append(row)
    return [(*key, *_figures(same)) if len(same) > 1 else same[0] for key, same in alike.items()]


def _figures(rows: Rows) -> tuple[Any, ...]:
    *counts, rest, reasons, epoch = [*zip(*rows, strict=True)][-_FIGURES:] if rows else [()] * _FIGURES
    return (*map(sum, counts), "\n".join(filter(None, rest)), "\n".join(filter(None, reasons)), max(epoch, default=0))


def _usage(row: tuple[Any, ...]) -> Usage:
    input, output, cache_read, cache_write, nanodollars, rest, reasons, _ = row[-_FIGURES:]
    cost = EXACT.divide(nanodollars, _NANO)
    if rest:
        cost = EXACT.add(cost, add_decimals(rest.split("\n")))
    if not reasons:
        return Usage(input, output, cache_read, cache_write, cost)
    lacks = tuple(Missing(reason, times or 1) for reason, times in sorted(add_counts(reasons.split("\n")).items()))
    return Usage(input, output, cache_read, cache_write, cost or None, False, lacks)  # Unknown is never shown as zero.


def _in_order(rows: Rows, columns: tuple[str, ...], sort: Order) -> Rows:
    """Stable sorts, the least significant first."""
    newest, spawned = len(columns), len(columns) + 1
    for place, column in reversed([*enumerate(columns)]):
        if column == "session":
            rows.sort(key=itemgetter(newest, place), reverse=True)
        elif column == "agent":
            rows.sort(key=itemgetter(spawned))
        else:
            known = [row for row in rows if row[place] is not None]
            rows = sorted(known, key=itemgetter(place)) + [row for row in rows if row[place] is None]
    if sort == "tokens":
        rows.sort(key=lambda row: sum(row[-_FIGURES:-4]), reverse=True)
    elif sort == "cost":
        rows.sort(
            key=lambda row: row[-4] + (float(add_decimals(row[-3].split())) * 1e9 if row[-3] else 0), reverse=True
        )
    return rows


def _unreadable_rows(columns: tuple[str, ...], damaged: Mapping[str, str]) -> list[UsageRow]:
    return [
        UsageRow({name: session if name == "session" else None for name in columns}, _UNREADABLE) for session in damaged
    ]


def _merged(rows: list[UsageRow]) -> list[UsageRow]:
    """What cannot be read joins the row whose groups are all unknown."""
    unknown = [row for row in rows if row.group.get("session") is None and not any(row.group.values())]
    if len(unknown) < 2:
        return rows
    return [
        *(row for row in rows if any(row.group.values())),
        UsageRow(unknown[0].group, total(row.usage for row in unknown)),
    ]
