"""The tree through time: what the real folds say of each agent, noted at every event that changes it."""

from collections.abc import Sequence

from msgspec import Struct, field

from rlmlog.adapters.presentation.amounts import dollars
from rlmlog.core.events import Event, Tombstone
from rlmlog.core.state import Agent
from rlmlog.core.usage import NOTHING, Tally, Usage
from rlmlog.projections.fold import fold
from rlmlog.projections.state import State

Change = tuple[object, ...]
"""The seq from which it holds, and then the values."""


class AgentChanges(Struct):
    standing: list[Change] = []
    context: list[Change] = []
    own: list[Change] = []
    total: list[Change] = []


class _Books(Struct):
    own: Usage = NOTHING
    total: Tally = field(default_factory=Tally)


def tree_changes(events: Sequence[Event]) -> dict[str, AgentChanges]:
    state = State(goes_on=True)
    noted: dict[str, AgentChanges] = {}
    books: dict[str, _Books] = {}
    for event in events:
        fold(state, (event,))
        agent, seq = state.agents[event.agent], event.seq
        if agent.id not in noted:
            nothing = (seq, *figures(NOTHING))
            noted[agent.id], books[agent.id] = AgentChanges(own=[nothing], total=[nothing]), _Books()
        for touched in state.subtree(agent) if isinstance(event, Tombstone) else (agent,):
            _note(noted[touched.id].standing, seq, touched.status, touched.residency)
        _note(noted[agent.id].context, seq, agent.context_tokens)
        _note_spend(state, agent, books, noted)
    state.goes_on = False
    _note_spend(state, state.root, books, noted)
    return noted


def _note_spend(state: State, agent: Agent, books: dict[str, _Books], noted: dict[str, AgentChanges]) -> None:
    was, own = books[agent.id].own, state.own_usage(agent)
    if own != was:
        books[agent.id].own = own
        _note(noted[agent.id].own, state.seq, *figures(own))
        for level in state.lineage(agent):
            books[level.id].total.swap(was, own)
            _note(noted[level.id].total, state.seq, *figures(books[level.id].total.usage()))


def figures(usage: Usage) -> tuple[object, ...]:
    counts = (usage.input, usage.output, usage.cache_read, usage.cache_write, usage.total_tokens)
    return (*counts, dollars(usage), usage.complete)


def _note(changes: list[Change], seq: int, *values: object) -> None:
    if not changes or changes[-1][1:] != values:
        changes.append((seq, *values))
