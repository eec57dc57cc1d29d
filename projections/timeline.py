"""A whole session in memory, verified, with the links between its events that every export needs."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta

import msgspec

from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import (
    CellStarted,
    Event,
    Message,
    MessageDelivered,
    MessageSent,
    Metered,
    Spawned,
    ToolCall,
    ToolResult,
)
from rlmlog.core.usage import NOTHING, Usage
from rlmlog.projections.fold import fold
from rlmlog.projections.state import State
from rlmlog.projections.transcript import as_turn, text_of

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class ToolRun(msgspec.Struct):
    """A tool call of message `turn`. Only a cell that rlmlog ran has `started`."""

    turn: Message
    call: ToolCall
    started: CellStarted | None = None
    result: ToolResult | None = None


class Timeline:
    """With `damage`, it holds only the events before that."""

    def __init__(self, session: str, events: list[Event], damage: DamagedLog | None = None) -> None:
        self.session, self.events, self.damage = session, events, damage
        self.state = State(head=events[-1].hash)
        fold(self.state, events)
        self.by_agent: defaultdict[str, list[Event]] = defaultdict(list)
        self.cells: defaultdict[int, list[ToolRun]] = defaultdict(list)
        """By the seq of their message."""
        self.cell_of: dict[int, ToolRun] = {}
        """By the seq of their start, their result, or a spawn that they made."""
        self.delivered: set[int] = set()
        self._link()

    def _link(self) -> None:
        # An id may be used again once its call has a result.
        latest: dict[tuple[str, str | None], ToolRun] = {}
        for event in self.events:
            self.by_agent[event.agent].append(event)
            if isinstance(event, Message) and event.role == "assistant":
                for call_id, call in zip(event.tool_calls, as_turn(event).tool_calls, strict=False):
                    cell = latest[event.agent, call_id] = ToolRun(event, msgspec.structs.replace(call, id=call_id))
                    self.cells[event.seq].append(cell)
            elif isinstance(event, CellStarted):
                cell = self.cell_of[event.seq] = latest[event.agent, event.tool_call]
                cell.started = event
            elif isinstance(event, ToolResult):
                cell = self.cell_of[event.seq] = latest[event.agent, event.tool_call]
                cell.result = event
            elif isinstance(event, Spawned):
                cells = self.cells.get(event.caused_by or 0, [])
                named = [cell for cell in cells if event.tool_call in (None, cell.call.id)]
                if spawner := named[0] if len(named) == 1 else latest.get((event.parent, event.tool_call)):
                    self.cell_of[event.seq] = spawner
            elif isinstance(event, MessageDelivered):
                self.delivered.add(event.sent)

    def event(self, seq: int) -> Event:
        return self.events[seq - 1]

    def text(self, event: Event) -> str:
        """A notice has the text that it quotes."""
        return text_of(self.source(event))

    def source(self, event: Event) -> Event:
        """The event that holds this one's text."""
        return self.event(event.quotes) if isinstance(event, MessageSent) and event.quotes else event

    def usage(self, event: Event) -> Usage | None:
        """What a model call cost, as last corrected. None for any other event."""
        if not isinstance(event, Metered):
            return None
        # In an import, a reply without usage is copied context or the rest of an earlier reply.
        is_call = not isinstance(event, Message) or (event.role == "assistant" and self.state.mode != "imported")
        return self.state.corrections.get(event.seq, event.usage or (NOTHING if is_call else None))

    def inherited(self, event: Event) -> bool:
        return event.seq < self.state.forked_at


def microseconds(event: Event) -> int:
    """Since 1970."""
    return (datetime.fromisoformat(event.at) - _EPOCH) // timedelta(microseconds=1)
