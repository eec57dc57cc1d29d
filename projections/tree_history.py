"""The tree through time: what the real folds say of each agent, noted at every event that may change it."""

from array import array
from bisect import bisect_right
from collections import defaultdict

import msgspec

from rlmlog.core import events as kinds
from rlmlog.core.events import Event, Status
from rlmlog.core.state import Agent, Residency
from rlmlog.core.usage import FREE, Tally, Usage
from rlmlog.projections.state import State

_LEAVES_THE_TREE_ALONE = (
    kinds.UsageAttributed,
    kinds.CellStarted,
    kinds.MessageSent,
    kinds.StepStarted,
    kinds.StepEnded,
)
_encode = msgspec.json.Encoder().encode


def figures(state: State, agent: Agent) -> bytes:
    """As JSON: the seq, status, residency, context size, own four counts, own cost, and whether those are complete."""
    # Most agents have one model and one day, and this runs for nearly every event.
    is_plain = len(agent.spend) == 1 and not agent.spend[0].unknowns and not state.doubt_reasons(agent)
    own: Tally | Usage = agent.spend[0] if is_plain else state.own_usage(agent)
    counts = own.input, own.output, own.cache_read, own.cache_write
    cost, complete = format(own.cost_usd or FREE, "f"), isinstance(own, Tally) or own.complete
    return _encode((state.seq, agent.status, agent.residency, agent.context_tokens, *counts, cost, complete))


class AgentHistory:
    def __init__(self) -> None:
        self.standing: list[tuple[int, Status, Residency]] = []
        self._seqs, self._ends, self._figures = array("q"), array("q", [0]), bytearray()

    def note(self, state: State, agent: Agent) -> None:
        self._seqs.append(state.seq)
        self._figures += figures(state, agent) + b","
        self._ends.append(len(self._figures))
        if not self.standing or self.standing[-1][1:] != (agent.status, agent.residency):
            self.standing.append((state.seq, agent.status, agent.residency))

    def at(self, seq: int) -> bytes | None:
        """Its `figures`, or None before its spawn."""
        count = bisect_right(self._seqs, seq)
        return bytes(self._figures[self._ends[count - 1] : self._ends[count] - 1]) if count else None

    def as_json(self) -> bytes:
        return b"[" + self._figures[:-1] + b"]"


class TreeHistory:
    """Takes each event just after `state` has folded it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.agents: defaultdict[str, AgentHistory] = defaultdict(AgentHistory)
        self.lacking: dict[int, bool] = {}
        """Whether each of these calls, as last corrected, has usage that is incomplete."""
        self._contexts: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._compacted_by = array("q", [0])

    def take(self, event: Event) -> None:
        self._compacted_by.append(0)
        if isinstance(event, _LEAVES_THE_TREE_ALONE):
            return
        state = self._state
        agent = state.agents[event.agent]
        if isinstance(event, kinds.MessageDelivered | kinds.ToolResult):
            self._contexts[agent.id].append(getattr(event, "sent", event.seq))
            return
        if isinstance(event, kinds.Metered) and event.usage and not event.usage.complete:
            self.lacking[event.seq] = True
        elif isinstance(event, kinds.UsageCorrected) and (event.of in self.lacking or not event.usage.complete):
            self.lacking[event.of] = not event.usage.complete
        if isinstance(event, kinds.Message):
            self._contexts[agent.id].append(event.seq)
        elif isinstance(event, kinds.Compacted):
            for seq in {*self._contexts[agent.id]} - {*agent.context}:
                self._compacted_by[seq] = event.seq
            self._contexts[agent.id] = array("q", agent.context)
        for touched in state.subtree(agent) if isinstance(event, kinds.Tombstone) else (agent,):
            self.agents[touched.id].note(state, touched)

    def compacted_by(self, seq: int) -> int:
        """The event that took this one out of its agent's context, or else 0."""
        return self._compacted_by[seq] if seq < len(self._compacted_by) else 0
