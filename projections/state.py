"""The folded state of a session, and the questions that it answers."""

from typing import Any

from msgspec import Struct, field

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Event, Message, Metered, Status
from rlmlog.core.format.scanner import Tail
from rlmlog.core.state import Agent, Residency, RuleState
from rlmlog.core.usage import NOTHING, UNKNOWN, Tally, Usage, total
from rlmlog.projections.turns import TurnIndex

LabelHistory = dict[str, list[tuple[int, str | None]]]
"""Each label's values, with the event from which each holds. The first also holds for all that came before."""


class Child(Struct, frozen=True):
    """A row of the child registry."""

    id: str
    name: str
    model: str | None
    status: Status
    residency: Residency

    @classmethod
    def of(cls, agent: Agent) -> "Child":
        return cls(agent.id, agent.name, agent.model, agent.status, agent.residency)


class Node(Struct, frozen=True):
    """An agent in the context tree. `total` is `own` plus its children's totals."""

    id: str
    name: str
    depth: int
    model: str | None
    status: Status
    residency: Residency
    context_tokens: int
    own: Usage
    total: Usage
    children: list["Node"]

    def as_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in self.__struct_fields__},
            "own": self.own.as_json(),
            "total": self.total.as_json(),
            "children": [child.as_json() for child in self.children],
        }


class MessageBill(Struct, frozen=True):
    """`usage` is the message's `own` plus all that it caused in descendants. `total_tokens` is its context's size."""

    seq: int
    own: Usage
    usage: Usage
    total_tokens: int


class Attributions(Tally, array_like=True):
    """What children's runs put on one message, and which of their own messages have attributions in turn."""

    below: list[int] = []


class State(RuleState, kw_only=True):
    head: str = ""
    tail: Tail | None = None
    started_at: str = ""
    updated_at: str = ""
    place: str | None = None
    first_prompt: int | None = None
    turns: TurnIndex = field(default_factory=TurnIndex)
    corrections: dict[int, Usage] = {}
    attributions: dict[int, Attributions] = {}
    keys: dict[str, int] = {}
    steps: dict[str, int] = {}
    """The latest event of each step."""
    unknown_types: dict[str, int] = {}
    forked_from: str | None = None
    forked_at: int = 0
    last_import: int | None = None
    fingerprint: str | None = None
    last_spend: int = 0
    """Of an import. It has not finished unless `last_import` is later."""
    gap_reasons: dict[int, str] = {}
    label_history: LabelHistory = {}
    goes_on: bool = False
    """Whether this is the state at a chosen point, and not at the end of the log."""

    @property
    def status(self) -> str:
        """The session's status: paused, or else the root's."""
        return "paused" if self.paused else self.root.status

    @property
    def tree(self) -> Node:
        nodes: dict[str, Node] = {}
        # Children come after their parents, so in reverse every total is ready when it is needed.
        for agent in reversed(self.agents.values()):
            children = [nodes.pop(child) for child in agent.children]
            own = self.own_usage(agent)
            subtotal = total([own, *(child.total for child in children)]) if children else own
            nodes[agent.id] = Node(
                agent.id,
                agent.name,
                agent.depth,
                agent.model,
                agent.status,
                agent.residency,
                agent.context_tokens,
                own,
                subtotal,
                children,
            )
        return nodes[self.root.id]

    @property
    def total(self) -> Usage:
        """The same as `tree.total`, without building the tree."""
        return total([self.spent.usage(), *(doubt for agent in self.agents.values() for doubt in self.doubts(agent))])

    def own_usage(self, agent: Agent) -> Usage:
        return total([*(spend.usage() for spend in agent.spend), *self.doubts(agent)])

    def doubts(self, agent: Agent) -> list[Usage]:
        return [UNKNOWN.lacking(reason) for _, reason in self.doubt_reasons(agent)]

    def doubt_reasons(self, agent: Agent) -> list[tuple[int, str]]:
        """All that keeps the agent's usage from being complete, other than that of the calls that have ended.

        Each is an event and a code of `rlmlog.core.missing`.
        """
        reasons = [(seq, missing.IN_FLIGHT) for seq, call in self.calls.items() if call.agent == agent.id]
        reasons += [(seq, self.gap_reasons.get(seq, missing.UNSTATED)) for seq in agent.gaps]
        is_a_whole_import = self.mode == "imported" and not (self.forked_from or self.goes_on)
        if agent.parent is None and is_a_whole_import and (self.last_import or -1) < self.last_spend:
            reasons.append((self.seq, missing.UNFINISHED_IMPORT))
        return [one for one in reasons if one[1] != missing.IN_USAGE]

    def registry(self, parent: str) -> list[Child]:
        """The parent's children in the order of their spawns, without the deleted ones."""
        children = (self.agents[child] for child in self.agent(parent).children)
        return [Child.of(child) for child in children if child.status != "deleted"]

    def usage_of(self, event: Event) -> Usage | None:
        """What a model call cost, as last corrected. None for any other event."""
        if not isinstance(event, Metered):
            return None
        # In an import, a reply without usage is copied context or the rest of an earlier reply.
        is_call = not isinstance(event, Message) or (event.role == "assistant" and self.mode != "imported")
        return self.corrections.get(event.seq, event.usage or (NOTHING if is_call else None))

    def message(self, seq: int) -> MessageBill:
        """The bill of an assistant message. Other messages cost nothing themselves."""
        if type(seq) is not int or not 1 <= seq <= self.seq:
            raise InvalidInput(f"there is no event {seq!r:.40}: this state holds events 1 to {self.seq}")
        turn = self.turns.get(seq)
        own = self.corrections.get(seq, turn.usage if turn else NOTHING)
        caused = [seq] if seq in self.attributions else []
        for target in caused:
            caused.extend(self.attributions[target].below)
        usage = total([own, *(self.attributions[target].usage() for target in caused)])
        return MessageBill(seq, own, usage, own.total_tokens)
