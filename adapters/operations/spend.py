"""Spend across sessions."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from operator import itemgetter
from typing import Any, Literal, get_args

from msgspec import Struct

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.missing import Missing
from rlmlog.core.ports.catalogue import Catalogue, Rows
from rlmlog.core.ports.store import Store
from rlmlog.core.text import check_label
from rlmlog.core.usage import EXACT, UNKNOWN, Usage, total
from rlmlog.runtime.audit.shared_spend import Shared, shared_events
from rlmlog.runtime.catalogue.days import Day, Period, Zone, as_time
from rlmlog.runtime.catalogue.follower import ask
from rlmlog.runtime.catalogue.listing import LEDGER, Wanted, Where, check_page, check_wanted, ever_labelled
from rlmlog.runtime.catalogue.rows import add_counts, add_decimals
from rlmlog.runtime.pricing.table import staleness

Order = Literal["group", "cost", "tokens"]
_GROUPS = ("session", "agent", "model", "project", "branch", "day", "week", "month")
_PERIODS: dict[str, Callable[[int], str]] = {
    "day": lambda day: date.fromordinal(day).isoformat(),
    "week": lambda day: date.fromordinal(day - (day - 1) % 7).isoformat(),
    "month": lambda day: date.fromordinal(day).isoformat()[:7],
}
_COUNTS = ("input", "output", "cache_read", "cache_write", "nanodollars")
_FIELDS = f"session, seq, agent, model, epoch, {', '.join(_COUNTS)}, rest, missing"
_FIGURES = len(_COUNTS) + 3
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

    async def report(catalogue: Catalogue) -> UsageReport:
        copies = await shared_events(store, catalogue)
        odd = await catalogue.query(
            "SELECT id, status, title, unsettled FROM @.sessions WHERE damage <> '' OR unsettled = 1"
        )
        damaged = {session: why for session, status, why, _ in sorted(odd) if status == "damaged"}
        unsettled = [session for session, *_, is_unsettled in odd if is_unsettled]
        statement, arguments = _Query(catalogue, period, copies, unsettled).grouped(columns, wanted)
        found = await catalogue.query(statement, *arguments)
        rows = _in_order(_by_period(found, columns), columns, sort)
        shown = [UsageRow(dict(zip(columns, row, strict=False)), _sum([row])) for row in rows[:limit]]
        shown += _unreadable_rows(columns, damaged)
        [(count,)] = await catalogue.query(_SESSIONS)
        bill = total([_sum(rows), *[_UNREADABLE] * len(damaged)])
        notice = staleness(as_time(max(row[-1] for row in found))[:10]) if found else None
        payers = {copy: shared.payer for copy, shared in copies.items()}
        return UsageReport(columns, _merged(shown), bill, count, damaged, payers, notice, len(rows) - len(rows[:limit]))

    return await ask(store, report, calls=True)


async def spenders(
    store: Store, catalogue: Catalogue, where: Where, labels: Wanted, period: Period, model: str | None
) -> str:
    """A query for the sessions under which `usage` counts anything with these labels, days and model."""
    unsettled = await catalogue.query(
        "SELECT id FROM @.sessions WHERE (damage <> '' OR unsettled = 1) AND unsettled = 1"
    )
    copies = await shared_events(store, catalogue)
    return _Query(catalogue, period, copies, [one for (one,) in unsettled], where).spenders(labels, model)


def _columns(by: str | Sequence[str]) -> tuple[str, ...]:
    columns: list[str] = []
    for group in by if isinstance(by, list | tuple) and by else [by]:
        if isinstance(group, str) and group.startswith("label:") and group != "label:":
            check_label(group, "by", 1024)
        elif not isinstance(group, str) or group not in _GROUPS:
            raise InvalidInput(f"by must be one of {', '.join(_GROUPS)} or label:KEY, not {group!r:.40}")
        columns += ("session", "agent", "name") if group == "agent" else (group,)
    return tuple(dict.fromkeys(columns))


class _Query:
    """A row of its result has the groups, what they are ordered by, and then the figures that `_sum` reads."""

    def __init__(
        self,
        catalogue: Catalogue,
        period: Period,
        copies: dict[str, Shared],
        unsettled: list[str],
        where: Where | None = None,
    ) -> None:
        self._catalogue, self._period, self._where = catalogue, period, where or Where()
        self._copies, self._unsettled = copies, unsettled

    def grouped(self, columns: tuple[str, ...], labels: Wanted) -> tuple[str, list[object]]:
        where, join_lines = self._where, self._catalogue.join_lines.format
        where.add(self._having(labels))
        groups = [self._group(column) for column in columns]
        places = [str(place) for place, column in enumerate(columns, 1)]
        order = [
            "(SELECT updated_at FROM @.sessions WHERE id = spent.session)" if "session" in columns else "''",
            self._of_agent("seq") if "agent" in columns else "0",
        ]
        sums = [f"CAST(sum({count}) AS bigint)" for count in _COUNTS]
        selected = [*groups, *order, *sums, join_lines("rest"), join_lines("missing"), "max(epoch)"]
        spent = self._spent(splits_sessions=bool(labels or {*columns} - {"session", "agent", "name", "model"}))
        statement = f"SELECT {', '.join(selected)} FROM ({spent}) AS spent WHERE {where} GROUP BY {', '.join(places)}"
        return statement, where.arguments

    def spenders(self, labels: Wanted, model: str | None) -> str:
        chosen = self._having(labels) + (
            "" if model is None else f" AND coalesce(model, '') = {self._where.mark(model)}"
        )
        return f"SELECT session FROM ({self._spent(splits_sessions=True)}) AS spent WHERE {chosen}"

    def _having(self, labels: Wanted) -> str:
        conditions = ["TRUE"]
        for key, value in labels.items():
            label = self._label(self._where.mark(key))
            if value is None:
                conditions.append(f"{label} IS NULL")
            else:
                conditions.append(f"session IN ({ever_labelled(self._where, key, value)})")
                conditions.append(f"{label} = {self._where.mark(value)}")
        return " AND ".join(conditions)

    def _group(self, column: str) -> str:
        if column in _PERIODS:
            return self._period.day_number("epoch")
        if column == "name":
            return self._of_agent("name")
        is_a_label = column not in ("session", "agent", "model")
        return self._label(self._where.mark(column.removeprefix("label:"))) if is_a_label else column

    def _label(self, key_mark: str) -> str:
        return f"""(SELECT value FROM @.labels WHERE session = spent.session AND key = {key_mark} AND since <= spent.seq
                    ORDER BY since DESC LIMIT 1)"""

    def _of_agent(self, column: str) -> str:
        return f"(SELECT {column} FROM @.agents WHERE session = spent.session AND agent = spent.agent)"

    def _spent(self, *, splits_sessions: bool) -> str:
        """All spend of the period. A copy's comes call by call, as only a part of it counts."""
        start, end, mark = self._period.start, self._period.end, self._where.mark
        marks = {session: mark(session) for session in (*self._copies, *self._unsettled)}
        within = f"epoch >= {start} AND epoch < {end}" if self._period.is_bounded else "TRUE"
        whole = f"session NOT IN ({', '.join(marks.values())})" if marks else "TRUE"
        parts, own = [f"SELECT {_FIELDS} FROM @.spend WHERE {within} AND {whole}"], "TRUE"
        if self._copies:
            cases = " ".join(f"WHEN {marks[copy]} THEN {shared.last}" for copy, shared in self._copies.items())
            own = f"seq > CASE session {cases} ELSE 0 END"
        if settled := [marks[copy] for copy in self._copies if copy not in self._unsettled]:
            parts.append(
                f"SELECT {_FIELDS} FROM @.calls WHERE session IN ({', '.join(settled)}) AND {own} AND {within}"
            )
        parts.append(f"""SELECT session, seq, agent, model, CASE WHEN epoch < {end} THEN epoch ELSE {end - 1} END,
                             0, 0, 0, 0, 0, NULL, missing
                         FROM @.gaps WHERE epoch >= {start} AND first_epoch < {end} AND {own}""")
        if splits_sessions:  # What a gap leaves out may be of any day or branch on which its session made calls.
            parts.append(f"""SELECT session, seq, gap.agent, gap.model, epoch, 0, 0, 0, 0, 0, NULL, mark
                             FROM (SELECT DISTINCT session, agent, model, mark FROM @.gaps
                                   WHERE mark IS NOT NULL AND {own}) AS gap
                             JOIN @.spend USING (session) WHERE {within}""")
        return " UNION ALL ".join(parts)


def _by_period(rows: Rows, columns: tuple[str, ...]) -> Rows:
    """Turn the numbers of days into days, weeks or months, with one row for each."""
    if not _PERIODS.keys() & columns:
        return rows
    alike: dict[tuple[Any, ...], Rows] = {}
    for row in rows:
        groups = (
            _PERIODS[column](value) if column in _PERIODS else value
            for column, value in zip(columns, row, strict=False)
        )
        alike.setdefault((*groups, *row[len(columns) : -_FIGURES]), []).append(row)
    return [(*key, *_figures(same)) for key, same in alike.items()]


def _figures(rows: Rows) -> tuple[Any, ...]:
    *counts, rest, reasons, epoch = [*zip(*rows, strict=True)][-_FIGURES:] if rows else [()] * _FIGURES
    return (*map(sum, counts), "\n".join(filter(None, rest)), "\n".join(filter(None, reasons)), max(epoch, default=0))


def _sum(rows: Rows) -> Usage:
    figures = rows[0][-_FIGURES:] if len(rows) == 1 else _figures(rows)
    input, output, cache_read, cache_write, nanodollars, rest, reasons, _ = figures
    cost = EXACT.divide(nanodollars, 10**9)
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
            rows.sort(key=lambda row: (row[place] is None, row[place]))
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
