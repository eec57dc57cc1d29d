"""Spend across sessions."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import date, datetime

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.text import check_labels, valid_unicode
from rlmlog.core.usage import UNKNOWN, Tally, Usage, total
from rlmlog.runtime.audit.shared_spend import bills
from rlmlog.runtime.log.summaries import SpendRow, Summary
from rlmlog.runtime.pricing.table import staleness

_Key = tuple[str | None, ...]
_KeyOf = Callable[[Summary, SpendRow], _Key]
_GROUPS: dict[str, tuple[tuple[str, ...], _KeyOf]] = {
    "session": (("session",), lambda one, spend: (one.session,)),
    "agent": (("session", "agent", "name"), lambda one, spend: (one.session, spend.agent, valid_unicode(spend.name))),
    "model": (("model",), lambda one, spend: (spend.model,)),
    "day": (("day",), lambda one, spend: (spend.day,)),
}


class UsageRow(Struct, frozen=True):
    group: dict[str, str | None]
    """A value for each of the report's columns. None is unknown."""
    usage: Usage


class UsageReport(Struct, frozen=True):
    columns: tuple[str, ...]
    rows: list[UsageRow]
    """Days in order, models by name, and sessions newest first."""
    total: Usage
    sessions: int
    """How many sessions were looked at."""
    damaged: dict[str, str]
    """Why each of these sessions cannot be read. They make the total a lower bound."""
    counted_under: dict[str, str]
    """For each copy of another session: the one under which the events that they share are counted."""
    notice: str | None = None
    """Says so if the price table is older than the calls."""


async def usage(
    store: Store,
    *,
    by: str = "session",
    since: date | str | None = None,
    until: date | str | None = None,
    labels: Mapping[str, str] | None = None,
) -> UsageReport:
    """Each call counts once, under the agent that made it and the UTC day that it ended. Both days are included.

    With `labels`, only the sessions that have them count, and those that cannot be read, as they may have.
    """
    (columns, key_of), wanted = _grouping(by), check_labels(labels)
    first, last = _day(since, "since") or "", _day(until, "until") or "9999-99-99"
    if first > last:
        raise InvalidInput(f"since {first} is after until {last}: swap them")
    listed, counted_under = await bills(store)
    listed = [one for one in listed if one.has(wanted) or one.status == "damaged"]
    grouped = _grouped(listed, columns, key_of, first, last)
    rows = [UsageRow(dict(zip(columns, key, strict=True)), spent) for key, spent in grouped]
    damaged = {one.session: one.title for one in listed if one.status == "damaged"}
    notice = staleness(min(max((spend.day for one in listed for spend in one.spend), default=""), last))
    return UsageReport(columns, rows, total(row.usage for row in rows), len(listed), damaged, counted_under, notice)


def _grouping(by: str) -> tuple[tuple[str, ...], _KeyOf]:
    if isinstance(by, str) and by.startswith("label:") and (key := by.removeprefix("label:")):
        return (by,), lambda one, spend: (one.labels.get(key),)
    if not isinstance(by, str) or by not in _GROUPS:
        raise InvalidInput(f"by must be one of {', '.join(_GROUPS)} or label:KEY, not {by!r:.40}")
    return _GROUPS[by]


def _day(given: date | str | None, what: str) -> str | None:
    try:
        if isinstance(given, datetime):
            raise TypeError  # Spend is kept by the day, so a time could not be honoured.
        return given if given is None else (given if isinstance(given, date) else date.fromisoformat(given)).isoformat()
    except (TypeError, ValueError):
        raise InvalidInput(f"{what} must be a date, or text such as 2027-01-31, not {given!r:.60}") from None


def _grouped(
    listed: list[Summary], columns: tuple[str, ...], key_of: _KeyOf, first: str, last: str
) -> list[tuple[_Key, Usage]]:
    tallies: defaultdict[_Key, Tally] = defaultdict(Tally)
    for summary in listed:
        if summary.status == "damaged":
            tallies[tuple(summary.session if column == "session" else None for column in columns)].add(
                UNKNOWN.lacking(missing.DAMAGED)
            )
        for spend in summary.spend:
            if first <= spend.day and (spend.since or spend.day) <= last:
                tallies[key_of(summary, replace(spend, day=last) if spend.day > last else spend)].add(spend.usage)
    rows = [(key, tally.usage()) for key, tally in tallies.items()]
    return rows if "session" in columns else sorted(rows, key=lambda row: (row[0][0] is None, row[0][0]))
