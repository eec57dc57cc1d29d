"""A session as rows of the catalogue. Its summary gives some; its calls and tool calls take a pass over its events."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache, reduce

import msgspec

from rlmlog.core import missing
from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import (
    NO_BODY,
    ROOT,
    Body,
    Configured,
    Event,
    Forked,
    Gap,
    Imported,
    LateToolResult,
    Message,
    Metered,
    Recovered,
    Redacted,
    SessionStarted,
    Spawned,
    Titled,
    ToolResult,
    UsageCorrected,
)
from rlmlog.core.format.lines import decode_body, split
from rlmlog.core.ports.catalogue import (
    AgentRow,
    CallRow,
    CatalogueEntry,
    GapRow,
    LabelRow,
    QuarterRow,
    SessionRow,
    ToolCallRow,
)
from rlmlog.core.settings import PROSE_KEYS
from rlmlog.core.text import valid_unicode
from rlmlog.core.usage import EXACT, Usage
from rlmlog.runtime.log.summaries import SUMMARIES, Summary

QUARTER_HOUR = 900
"""In seconds. Every time zone's days begin at a multiple of it."""
_LARGEST_IN_NANODOLLARS = 10**6
# These keep the record and are no work of the session, so they do not make it any younger.
_UPKEEP = frozenset({Configured, Gap, Imported, Recovered, Redacted, Titled, UsageCorrected})


class EarlierRowsChanged(Exception):
    """An event changes rows that were written before this pass, so the session is indexed from its start."""


def summary_entry(summary: Summary, stamp: str, revision: int, known: SessionRow | None) -> CatalogueEntry:
    session, total = summary.session, summary.total
    row = SessionRow(
        session,
        summary.status,
        _storable(summary.title),
        summary.started_at,
        summary.updated_at,
        summary.events,
        summary.agents,
        min(total.total_tokens, 2**63 - 1),
        None if total.cost_usd is None else float(total.cost_usd),
        SUMMARIES.pack(summary) or b"",
        stamp,
        revision,
        unsettled=int(summary.is_unsettled),
        complete=int(total.complete),
        folded=folded(f"{session}\n{summary.title}"),
        labelled="".join(
            label_line(key, history[-1][1])
            for key, history in summary.label_history.items()
            if history and history[-1][1] is not None
        ),
    )
    entry = CatalogueEntry(known.revision if known else None, [row], from_start=summary.status == "damaged")
    if entry.from_start:
        row.behind, row.damage = 0, row.title
    elif known:
        row.first_active, row.last_active, row.origin = known.first_active, known.last_active, known.origin
        row.indexed, row.indexed_head, row.has_text = known.indexed, known.indexed_head, known.has_text
        row.behind, row.models = int(known.indexed_head != summary.head), known.models
    entry.labels = [
        LabelRow(session, key, since if place else 0, value, int(place == len(history) - 1))
        for key, history in summary.label_history.items()
        for place, (since, value) in enumerate(history)
    ]
    for doubt in summary.doubts:
        lacking, mark = _as_json({doubt.reason: doubt.times}), _as_json({doubt.reason: 0})
        is_now = doubt.reason == missing.IN_FLIGHT
        entry.gaps.append(GapRow(session, doubt.seq, doubt.agent, doubt.model, 0, 0, lacking, None if is_now else mark))
    _date_gaps(entry)
    return entry


def folded(text: str) -> str:
    return _storable(text).casefold()


def label_line(key: str, value: str | None) -> str:
    """Without a value, how that key's line starts."""
    return f"\n{_quoted(key)}{'' if value is None else _quoted(value)}"


def model_line(model: str | None) -> str:
    return f"\n{_quoted(model or '')}"


def _quoted(text: str) -> str:
    return msgspec.json.encode(valid_unicode(text)).decode()


def _date_gaps(entry: CatalogueEntry) -> None:
    row = entry.sessions[0]
    for gap in entry.gaps:
        gap.first_epoch, gap.epoch = epoch_of(row.first_active), epoch_of(row.last_active)


class Indexer:
    """Adds to an entry the rows of the events that follow its `indexed`. `waiting` are earlier tool calls."""

    def __init__(self, entry: CatalogueEntry, waiting: Iterable[ToolCallRow] = ()) -> None:
        self._entry, self._row = entry, entry.sessions[0]
        self._after = self._row.indexed
        self._calls: dict[int, tuple[Metered, Usage]] = {}
        self._waiting = {(tool.agent, tool.id): tool for tool in waiting}
        self._tools: dict[tuple[int, int], ToolCallRow] = {}
        if not self._after:
            entry.from_start, entry.agents = True, [AgentRow(self._row.id, ROOT, 1, ROOT, None)]
            self._row.first_active, self._row.last_active, self._row.has_text, self._row.models = "", "", 0, ""

    def take(self, events: list[Event], lines: list[bytes]) -> None:
        row, times = self._row, []
        if events[0].seq == 1:
            row.origin = split(lines[0])[1].decode()
        for event, line in zip(events, lines, strict=True):
            if isinstance(event, Metered):
                if event.usage is not None:
                    self._calls[event.seq] = event, event.usage
                if isinstance(event, Message) and event.tool_calls:
                    self._called(event, line)
            elif isinstance(event, ToolResult):
                self._answered(event, line)
            elif isinstance(event, Spawned):
                name = _storable(event.body.name)
                self._entry.agents.append(AgentRow(row.id, event.agent, event.seq, name, event.parent))
            elif isinstance(event, UsageCorrected) and event.of in self._calls:
                self._calls[event.of] = self._calls[event.of][0], event.usage
            elif self._after and _reaches_back(event):
                raise EarlierRowsChanged
            elif isinstance(event, Forked):  # What it inherited is on its source's bill.
                self._calls, row.origin = {}, split(line)[1].decode()
            row.has_text = row.has_text or int(without_text(event, line) is not None)
            if type(event) not in _UPKEEP:
                times.append(event.at)
        if times:
            row.first_active, row.last_active = min(row.first_active or times[0], *times), max(row.last_active, *times)
        row.indexed, row.indexed_head = events[-1].seq, split(lines[-1])[1].decode()

    def finish(self) -> None:
        entry = self._entry
        _date_gaps(entry)
        entry.tool_calls = list(self._tools.values())
        entry.calls = [_call_row(self._row.id, event, usage) for event, usage in self._calls.values()]
        changes, alike = sorted(label.since for label in entry.labels), defaultdict(list)
        for call in entry.calls:
            alike[call.agent, call.model, call.epoch, bisect_right(changes, call.seq)].append(call)
        entry.spend, self._row.behind = [*map(_sum_of, alike.values())], 0
        for line in map(model_line, dict.fromkeys(quarter.model for quarter in entry.spend)):
            self._row.models += "" if line in self._row.models else line

    def _called(self, event: Message, line: bytes) -> None:
        try:
            names = [call.name for call in decode_body(split(line)[2]).tool_calls]
        except (ValueError, RecursionError) as error:
            raise DamagedLog(self._row.id, event.seq, f"its body is not valid: {error}") from None
        for place, id in enumerate(event.tool_calls):
            name = _storable(names[place]) if place < len(names) else ""
            tool = ToolCallRow(self._row.id, event.seq, place, event.agent, event.at, id, name)
            self._tools[event.seq, place] = self._waiting[event.agent, id] = tool

    def _answered(self, event: ToolResult, line: bytes) -> None:
        if tool := self._waiting.get((event.agent, event.tool_call)):
            tool.outcome, tool.result_seq, tool.result_bytes = event.outcome, event.seq, len(line)
            self._tools[tool.seq, tool.position] = tool
        elif self._after and isinstance(event, LateToolResult):
            raise EarlierRowsChanged


def without_text(event: Event, line: bytes) -> Body | None:
    """What is left of its body if only the spend is kept. None if that is all that it has.

    Settings hold the labels and prices, and the next import needs the record of the last.
    """
    if isinstance(event, SessionStarted | Configured):
        settings = event.body.data or {}
        has_prose = any(map(settings.get, PROSE_KEYS))
        return (
            Body(data={key: value for key, value in settings.items() if key not in PROSE_KEYS}) if has_prose else None
        )
    return NO_BODY if line.endswith(b"}}") and not isinstance(event, Imported) else None


def _reaches_back(event: Event) -> bool:
    return isinstance(event, UsageCorrected | Redacted | Forked) or (
        isinstance(event, Configured) and bool(event.since)
    )


def _call_row(session: str, event: Metered, usage: Usage) -> CallRow:
    nanodollars, cost, rest = 0, None, None
    if usage.cost_usd is not None:
        cost, scaled = format(usage.cost_usd, "f"), usage.cost_usd.scaleb(9, EXACT)
        if usage.cost_usd < _LARGEST_IN_NANODOLLARS and scaled == (whole := int(scaled)):
            nanodollars = whole
        else:
            rest = cost
    reasons: dict[str, int] = {}
    for reason, times in usage.reasons:
        reasons[reason] = reasons.get(reason, 0) + times
    return CallRow(
        session,
        event.seq,
        event.agent,
        event.model,
        epoch_of(event.at),
        usage.input,
        usage.output,
        usage.cache_read,
        usage.cache_write,
        nanodollars,
        rest,
        _as_json(reasons) if reasons else None,
        event.at,
        getattr(event, "purpose", "turn"),
        cost,
    )


def _sum_of(calls: list[CallRow]) -> QuarterRow:
    first = calls[0]
    return QuarterRow(
        first.session,
        first.seq,
        first.agent,
        first.model,
        first.epoch,
        sum(call.input for call in calls),
        sum(call.output for call in calls),
        sum(call.cache_read for call in calls),
        sum(call.cache_write for call in calls),
        sum(call.nanodollars for call in calls),
        _decimal_sum([call.rest for call in calls if call.rest]),
        _counts_sum([call.missing for call in calls if call.missing]),
    )


def _decimal_sum(amounts: list[str]) -> str | None:
    return format(add_decimals(amounts), "f") if amounts else None


def _counts_sum(objects: list[str]) -> str | None:
    return _as_json(add_counts(objects)) if objects else None


def add_decimals(amounts: Iterable[str]) -> Decimal:
    return reduce(EXACT.add, map(Decimal, amounts), Decimal(0))


def add_counts(objects: Iterable[str]) -> dict[str, int]:
    """The sum of JSON objects of counts."""
    counts: defaultdict[str, int] = defaultdict(int)
    for text, times in Counter(objects).items():
        for reason, count in msgspec.json.decode(text).items():
            counts[reason] += count * times
    return counts


def epoch_of(at: str) -> int:
    """The start of that time's quarter of an hour, in seconds since 1970."""
    return _minute(at[:16]) // QUARTER_HOUR * QUARTER_HOUR


@lru_cache(maxsize=1024)
def _minute(at: str) -> int:
    try:
        return int(datetime.fromisoformat(at).replace(tzinfo=UTC).timestamp())
    except ValueError:
        return 0


def _as_json(counts: dict[str, int]) -> str:
    return msgspec.json.encode(counts).decode()


def _storable(text: str) -> str:
    """PostgreSQL's text has no NUL."""
    return valid_unicode(text).replace("\0", "\ufffd")
