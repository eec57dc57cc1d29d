"""Where each event stands in a transcript and which others it goes with. It holds no text, and some 40 bytes an event.

It may begin in the middle of a log, and then lacks the links to earlier events.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Literal, NamedTuple

from rlmlog.core import events as kinds
from rlmlog.core.events import Event
from rlmlog.projections.links import Links

MarkKind = Literal["cell", "message", "spawn", "compaction", "failed", "cancelled", "gap", "crash", "pause"]
_Seqs = partial(array, "q")
# Bookkeeping, and also what only sets the scene for the conversation.
_MINOR = {kind for kind in kinds.EVENT_TYPES.values() if kind.traits.prominence in ("bookkeeping", "reference")}
_MINOR |= {kinds.SessionStarted, kinds.Configured, kinds.MaxDepthSet, kinds.Passivated, kinds.Hydrated, kinds.Imported}
_MINOR -= {kinds.MessageDelivered, kinds.ContextAttached}
_REPLACE_THEIR_START = (kinds.Message, kinds.CallEnded, kinds.MessageDelivered)


class Marks(NamedTuple):
    seqs: "array[int]"
    others: list[int | str | None]
    """The seq at which a cell began, or the agent at the other end of a spawn or a message."""


class Outline(Links):
    """Takes a session's events in order. `is_minor` names further events that the conversation can do without."""

    def __init__(self, is_minor: Callable[[Event], bool], first: int = 1) -> None:
        super().__init__(first)
        self._is_minor = is_minor
        self.rows: defaultdict[str, array[int]] = defaultdict(_Seqs)
        """The events in each agent's transcript. A spawn or a message stands in those of both its agents."""
        self.main_rows: defaultdict[str, array[int]] = defaultdict(_Seqs)
        """The same without the minor ones."""
        self.marks: defaultdict[tuple[str, MarkKind], Marks] = defaultdict(lambda: Marks(_Seqs(), []))
        self.times = _Seqs()
        """Milliseconds since 1970. Order never comes from the clock, so where a clock went back, time stands still."""
        self.cut_off: dict[int, list[int]] = {}
        """By each `recovered`, the events with which it closed the work that was open."""
        self.crash_of: dict[int, int] = {}
        self.quoted_by: defaultdict[int, list[int]] = defaultdict(list)
        self.erased = _Seqs()
        self._agents: list[str] = []
        self._ids: dict[str, str] = {}
        self._at, self._time, self._crash = "", 0, 0

    def take(self, event: Event) -> None:
        super().take(event)
        seq = event.seq
        agent = self._ids.setdefault(event.agent, event.agent)
        if event.at != self._at:
            self._at, self._time = event.at, max(self._time, _milliseconds(event.at))
        self.times.append(self._time)
        self._agents.append(agent)
        self.rows[agent].append(seq)
        if event.erased:
            self.erased.append(seq)
        if note := _NOTES.get(type(event)):
            note(self, event)
        if not self.is_minor(event):
            self.main_rows[agent].append(seq)
        if not event.more:
            self._crash = 0

    def is_minor(self, event: Event) -> bool:
        if isinstance(event, kinds.StatusChanged):
            return event.status not in ("failed", "cancelled") and event.answer != event.seq
        if isinstance(event, kinds.ModelCalled | kinds.MessageSent):
            return bool(self.end_of(event.seq))
        return type(event) in _MINOR or self._is_minor(event)

    def agent_of(self, seq: int) -> str:
        return self._agents[seq - self.first]

    def time_of(self, seq: int) -> int:
        return self.times[seq - self.first]

    def _mark(self, event: Event, kind: MarkKind, other: int | str | None = None) -> None:
        marks = self.marks[event.agent, kind]
        marks.seqs.append(event.seq)
        marks.others.append(other)

    def _also_for(self, agent: str, event: Event) -> None:
        if agent != event.agent:
            self.rows[agent].append(event.seq)
            self.main_rows[agent].append(event.seq)

    def _end(self, start: int | None, event: Event) -> None:
        if not start:
            return
        super()._end(start, event)
        if isinstance(event, _REPLACE_THEIR_START):
            rows = self.main_rows[event.agent]
            if (place := bisect_left(rows, start)) < len(rows) and rows[place] == start:
                del rows[place]
        self._note_if_cut_off(event)

    def _note_if_cut_off(self, event: Event) -> None:
        if self._crash:
            self.cut_off[self._crash].append(event.seq)
            self.crash_of[event.seq] = self._crash

    def _mark_result(self, event: kinds.ToolResult) -> None:
        self._note_if_cut_off(event)
        if (number := self._tool_of[-1]) >= 0:
            self._mark(event, "cell", self._starts[number] or self._turns[number])

    def _mark_spawn(self, event: kinds.Spawned) -> None:
        self._also_for(event.parent, event)
        self._mark(event, "spawn", event.parent)

    def _sent(self, event: kinds.MessageSent) -> None:
        if event.kind != "task":
            self._mark(event, "message", event.sender)
        if event.kind == "message" and event.sender:
            self._also_for(event.sender, event)
        if event.quotes:
            self.quoted_by[event.quotes].append(event.seq)

    def _status_changed(self, event: kinds.StatusChanged) -> None:
        if event.status == "failed" or event.status == "cancelled":
            self._mark(event, event.status)

    def _gap(self, event: kinds.Gap) -> None:
        if not event.closes:
            self._mark(event, "gap")

    def _recovered(self, event: kinds.Recovered) -> None:
        self._crash, self.cut_off[event.seq] = event.seq, []
        self._mark(event, "crash")


_NOTES: dict[type[Event], Callable[[Outline, Any], None]] = {
    kinds.ToolResult: Outline._mark_result,
    kinds.LateToolResult: Outline._mark_result,
    kinds.Spawned: Outline._mark_spawn,
    kinds.MessageSent: Outline._sent,
    kinds.StatusChanged: Outline._status_changed,
    kinds.Gap: Outline._gap,
    kinds.Recovered: Outline._recovered,
    kinds.Compacted: lambda outline, event: outline._mark(event, "compaction"),
    kinds.Paused: lambda outline, event: outline._mark(event, "pause"),
}


def _milliseconds(at: str) -> int:
    try:
        return round(datetime.fromisoformat(at).timestamp() * 1000)
    except (ValueError, OverflowError):  # No rule checks a time, and another program may have written the log.
        return 0
