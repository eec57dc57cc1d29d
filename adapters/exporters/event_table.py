"""A session as CSV: one row an event. The usage columns sum to the bill."""

from rlmlog.adapters.exporters.spreadsheet import USAGE_COLUMNS, as_csv, usage_cells
from rlmlog.adapters.presentation.event_words import content, describe, erasure_mark
from rlmlog.core import missing
from rlmlog.core.events import Event, Gap, MessageSent
from rlmlog.core.usage import UNKNOWN
from rlmlog.projections.timeline import Timeline

_HEADER = (
    *("seq", "at", "type", "agent", "name", "parent", "description", "model"),
    *USAGE_COLUMNS,
    *("inherited", "erased", "text", "hash"),
)
# Excel spills a cell of over 32,767 UTF-16 units into new rows, where its text could start a formula.
_LONGEST_CELL = 16_000


def export_csv(timeline: Timeline) -> bytes:
    return as_csv(_HEADER, (_row(timeline, event) for event in timeline.events))


def _row(timeline: Timeline, event: Event) -> list[object]:
    agent, source = timeline.state.agents[event.agent], timeline.source(event)
    is_open_gap = isinstance(event, Gap) and event.seq in agent.gaps and event.reason != missing.IN_USAGE
    return [
        event.seq,
        event.at,
        event.type,
        agent.id,
        agent.name,
        agent.parent,
        describe(event, timeline.state) + ("" if event.erased else erasure_mark(source)),
        getattr(event, "model", None),
        *usage_cells(UNKNOWN if is_open_gap or event.seq in timeline.state.calls else timeline.usage(event)),
        timeline.inherited(event),
        event.erased or source.erased,
        _fitted(timeline.text(event) if isinstance(event, MessageSent) else content(event)),
        event.hash,
    ]


def _fitted(text: str) -> str:
    over = len(text) - _LONGEST_CELL
    return text if over <= 0 else f"{text[:_LONGEST_CELL]} [{over:,} more characters: see rlmlog replay]"
