"""A session as CSV: one row an event. The usage columns sum to the bill."""

from collections.abc import Iterator

from rlmlog.adapters.exporters.spreadsheet import USAGE_COLUMNS, as_csv, usage_cells
from rlmlog.adapters.presentation.event_words import content, describe, erasure_mark
from rlmlog.core import missing
from rlmlog.core.events import Event, Gap, MessageSent
from rlmlog.core.usage import UNKNOWN
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.audit.indexed_log import IndexedLog

_HEADER = (
    *("seq", "at", "type", "agent", "name", "parent", "description", "model"),
    *USAGE_COLUMNS,
    *("inherited", "erased", "text", "hash"),
)
# Excel spills a cell of over 32,767 UTF-16 units into new rows, where its text could start a formula.
_LONGEST_CELL = 16_000


def export_csv(log: IndexedLog) -> Iterator[bytes]:
    return as_csv(_HEADER, (_row(log, log.event(seq)) for seq in range(1, log.state.seq + 1)))


def _row(log: IndexedLog, event: Event) -> list[object]:
    agent, source = log.state.agents[event.agent], log.source(event)
    is_open_gap = isinstance(event, Gap) and event.seq in agent.gaps and event.reason != missing.IN_USAGE
    return [
        event.seq,
        event.at,
        event.type,
        agent.id,
        agent.name,
        agent.parent,
        describe(event, log.state) + ("" if event.erased else erasure_mark(source)),
        getattr(event, "model", None),
        *usage_cells(UNKNOWN if is_open_gap or event.seq in log.state.calls else log.state.usage_of(event)),
        log.inherited(event),
        event.erased or source.erased,
        _fitted(text_of(source) if isinstance(event, MessageSent) else content(event)),
        event.hash,
    ]


def _fitted(text: str) -> str:
    over = len(text) - _LONGEST_CELL
    return text if over <= 0 else f"{text[:_LONGEST_CELL]} [{over:,} more characters: see rlmlog replay]"
