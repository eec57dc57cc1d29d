"""Which events go together: a tool call with its start, result and children, and a call or mail with its end.

It holds no text. It may begin in the middle of a log, and then lacks the links to earlier events.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from rlmlog.core import events as kinds
from rlmlog.core.events import Event, ToolOutcome


class ToolRun(NamedTuple):
    """Tool call number `position` of message `turn`. Seqs are 0 for what has not happened.

    Only a cell that rlmlog ran has a start.
    """

    turn: int
    position: int
    started: int
    result: int
    outcome: ToolOutcome | None
    children: list[str]
    id: str


class Links:
    """Takes a session's events in order, from seq `first`. Tool calls are numbered in the log's order."""

    def __init__(self, first: int = 1) -> None:
        self.first, self.last = first, first - 1
        self._ends, self._tool_of = array("I"), array("i")
        self._turns, self._starts, self._results = array("I"), array("I"), array("I")
        self._call_ids: list[str] = []
        self._outcomes: list[ToolOutcome | None] = []
        self._children: defaultdict[int, list[str]] = defaultdict(list)
        self._latest: defaultdict[str, dict[str | None, int]] = defaultdict(dict)
        """By agent and id. An id may be used again once its call has a result."""

    def take(self, event: Event) -> None:
        self.last = event.seq
        self._ends.append(0)
        self._tool_of.append(-1)
        if link := _LINKS.get(type(event)):
            link(self, event)

    def end_of(self, seq: int) -> int:
        """The event that ended this call or wait, delivered this mail or filled this gap, or else 0."""
        return self._ends[seq - self.first] if self.first <= seq <= self.last else 0

    def tools_of(self, turn: int) -> list[ToolRun]:
        return [*map(self._tool, self._numbers(turn))]

    def tool_of(self, seq: int) -> ToolRun | None:
        """The call that this start, result, approval or spawn belongs to."""
        number = self._tool_of[seq - self.first]
        return None if number < 0 else self._tool(number)

    def _numbers(self, turn: int) -> range:
        return range(bisect_left(self._turns, turn), bisect_right(self._turns, turn))

    def _tool(self, number: int) -> ToolRun:
        turn, started, result = self._turns[number], self._starts[number], self._results[number]
        position, children = number - bisect_left(self._turns, turn), self._children.get(number, [])
        return ToolRun(turn, position, started, result, self._outcomes[number], children, self._call_ids[number])

    def _end(self, start: int | None, event: Event) -> None:
        if start and self.first <= start < event.seq:
            self._ends[start - self.first] = event.seq

    def _belongs(self, agent: str, tool_call: str | None) -> int:
        number = self._tool_of[-1] = self._latest[agent].get(tool_call, -1)
        return number

    def _message(self, event: kinds.Message) -> None:
        self._end(event.call, event)
        for id in event.tool_calls if event.role == "assistant" else ():
            self._latest[event.agent][id] = len(self._turns)
            self._call_ids.append(id)
            self._turns.append(event.seq)
            self._starts.append(0)
            self._results.append(0)
            self._outcomes.append(None)

    def _cell_started(self, event: kinds.CellStarted) -> None:
        if (number := self._belongs(event.agent, event.tool_call)) >= 0:
            self._starts[number] = event.seq

    def _result(self, event: kinds.ToolResult) -> None:
        if (number := self._belongs(event.agent, event.tool_call)) >= 0:
            self._results[number], self._outcomes[number] = event.seq, event.outcome

    def _spawned(self, event: kinds.Spawned) -> None:
        """The message that caused it is asked first, as a later one may have used the id again."""
        fitting = [one for one in self._numbers(event.caused_by or 0) if event.tool_call in (None, self._call_ids[one])]
        number = self._tool_of[-1] = fitting[0] if len(fitting) == 1 else self._belongs(event.parent, event.tool_call)
        if number >= 0:
            self._children[number].append(event.agent)


_LINKS: dict[type[Event], Callable[[Links, Any], object]] = {
    kinds.Message: Links._message,
    kinds.CellStarted: Links._cell_started,
    kinds.ToolResult: Links._result,
    kinds.LateToolResult: Links._result,
    kinds.Spawned: Links._spawned,
    kinds.ApprovalRequested: lambda links, event: links._belongs(event.agent, event.tool_call),
    kinds.ApprovalDecided: lambda links, event: links._end(event.request, event),
    kinds.CallEnded: lambda links, event: links._end(event.call, event),
    kinds.MessageDelivered: lambda links, event: links._end(event.sent, event),
    kinds.McpReturned: lambda links, event: links._end(event.call, event),
    kinds.Gap: lambda links, event: links._end(event.closes, event),
}
