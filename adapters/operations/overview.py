"""Spend over time, as few enough bars and series to draw."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from typing import Literal, TypeVar, get_args

from msgspec import Struct

from rlmlog.adapters.operations.spend import UsageReport, usage
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import FREE, Tally, Usage, total
from rlmlog.runtime.catalogue.days import Day, Period, Zone
from rlmlog.runtime.catalogue.listing import Wanted
from rlmlog.stores.threads import in_thread

Unit = Literal["day", "week", "month", "year"]
_Key = TypeVar("_Key")
SERIES = 7
_MOST_GROUPS, _MOST_BARS, _MOST_EMPTY_BARS, _MOST_BREAKS = 100, 120, 10, 4
_LONGEST_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}


class Bar(Struct, frozen=True):
    since: date
    until: date
    is_break: bool
    """It stands for many days, weeks or months without spend."""
    parts: dict[int, Usage]
    """By the place of its group. All groups from place `SERIES` on are one part."""


class SpendOverTime(Struct, frozen=True):
    unit: Unit
    bars: list[Bar]
    groups: list[tuple[str | None, Usage]]
    """The dearest first. None is a call without that label or model."""
    groups_left_out: int
    total: Usage
    notice: str | None


async def spend_over_time(
    store: Store, by: str, *, since: Day = None, until: Day = None, tz: Zone = None, labels: Wanted | None = None
) -> SpendOverTime:
    """`by` is one of `usage`'s groups, and the filters are its filters."""
    report = await usage(store, by=["day", by], since=since, until=until, tz=tz, labels=labels)
    return await in_thread(lambda: _arranged(report, by, Period.of(since, until, tz)), abandon=True)


def _arranged(report: UsageReport, by: str, period: Period) -> SpendOverTime:
    # A session that cannot be read has no day. It counts in the total alone.
    rows = [(day, row.group[by], row.usage) for row in report.rows if (day := row.group["day"])]
    groups = [*_sums((value, spent) for _, value, spent in rows).items()]
    groups.sort(key=lambda group: (group[1].cost_usd or FREE, group[1].total_tokens), reverse=True)
    places = {value: min(place, SERIES) for place, (value, _) in enumerate(groups)}
    parts: defaultdict[str, defaultdict[int, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for day, value, spent in rows:
        parts[day][places[value]].add(spent)
    days = sorted(map(date.fromisoformat, parts))
    for unit in get_args(Unit):
        stretches = [*_stretches(days, unit)]
        if (
            len(stretches) <= _MOST_BARS
            and sum(_start_of(end, unit) != start for start, end in stretches) <= _MOST_BREAKS
        ):
            break
    by_start: defaultdict[date, list[tuple[int, Usage]]] = defaultdict(list)
    for one in days:
        by_start[_start_of(one, unit)] += [(place, part.usage()) for place, part in parts[one.isoformat()].items()]
    bars = [
        Bar(
            max(start, period.since or start),
            min(end, period.until or end),
            _start_of(end, unit) != start,
            _sums(by_start[start]),
        )
        for start, end in stretches
    ]
    shown = groups[:_MOST_GROUPS]
    return SpendOverTime(unit, bars, shown, len(groups) - len(shown), report.total, report.notice)


def _sums(spend: Iterable[tuple[_Key, Usage]]) -> dict[_Key, Usage]:
    alike: defaultdict[_Key, list[Usage]] = defaultdict(list)
    for key, spent in spend:
        alike[key].append(spent)
    return {key: total(some) for key, some in alike.items()}


def _start_of(day: date, unit: Unit) -> date:
    if unit == "week":
        return day - timedelta(day.weekday())
    return day if unit == "day" else day.replace(day=1, month=1 if unit == "year" else day.month)


def _stretches(days: list[date], unit: Unit) -> Iterator[tuple[date, date]]:
    """The first and last day of each bar. A long time without spend is one bar, or it would crowd out the others."""
    longest, following = timedelta(_LONGEST_DAYS[unit]), None
    for busy in sorted({_start_of(day, unit) for day in days}):
        if following and busy - following > _MOST_EMPTY_BARS * longest:
            yield following, busy - timedelta(1)
            following = None
        while (start := following or busy) <= busy:
            if date.max - start < longest:
                yield start, date.max
                return
            following = _start_of(start + longest, unit)
            yield start, following - timedelta(1)
