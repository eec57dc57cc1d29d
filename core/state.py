"""The part of a session's state that rules decide on. The projections keep it up to date.

No message text is held here, only the seqs of the events that have it, so memory does not follow the log's bytes.
"""

from collections.abc import Iterator
from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from rlmlog.core.errors import UnknownAgent
from rlmlog.core.events import ROOT, Capability, MailKind, Mode, Origin, PauseCause, Relation, Status
from rlmlog.core.settings import Settings
from rlmlog.core.usage import FREE, Tally

Residency = Literal["active", "retained", "passivated"]
WORKING: frozenset[Status] = frozenset({"queued", "running", "waiting"})


class Mail(Struct, array_like=True, gc=False):
    kind: MailKind
    relation: Relation
    sender: str | None


class OpenTool(Struct, array_like=True):
    """A tool call of message `turn` that has no result yet, and what its cell has done so far."""

    turn: int
    started: bool = False
    spawned: list[str] = []
    messaged: list[str] = []
    approval: int = 0
    """The request for its cell's approval, which either waits or was allowed."""


class OpenApproval(Struct, array_like=True, gc=False):
    """`tool_call` is None where a cell waits to call a tool."""

    agent: str
    tool_call: str | None


class OpenCall(Struct, array_like=True, gc=False):
    agent: str
    model: str
    purpose: str
    estimate: int
    estimate_usd: Decimal | None
    reserve: int = 0


class Spend(Tally, array_like=True, gc=False):
    """What one agent spent on one model on one UTC day. `inherited` spend was copied by a fork."""

    model: str | None = None
    day: str = ""
    inherited: bool = False


class Agent(Struct, omit_defaults=True, kw_only=True):
    id: str
    name: str
    status: Status
    parent: str | None = None
    depth: int = 0
    model: str | None = None
    max_depth: int | None = None
    capabilities: tuple[Capability, ...] | None = None
    models: tuple[str, ...] | None = None
    spawned_by: int | None = None
    gone: bool = False
    """It, or an ancestor, was deleted."""
    passivated: bool = False

    children: list[str] = []
    names: dict[str, str] = {}
    children_at_work: int = 0

    run: int = 0
    """The event that started its latest run. That run is charged to `target`, a message of its parent."""
    origin: Origin = "spawn_task"
    target: int | None = None
    replied: bool = False
    answer: int | None = None

    inbox: dict[int, Mail] = {}
    context: list[int] = []
    context_tokens: int = 0
    measured: int = 0
    """The context entry up to which `context_tokens` counts."""
    last_turn: int | None = None
    open_tools: dict[str, OpenTool] = {}
    unknown_results: dict[str, int] = {}
    """By tool call, the results of unknown outcome that no turn has followed yet."""
    prompt: int | None = None
    last_cell: int = 0
    variables_saved: int = 0
    task: int | None = None
    """The mail that has its task, where rlmlog runs it."""
    replies: dict[int, bool] = {}
    """The replies that its cells may still need. True if one is kept, and False if it went to the current cell."""

    spend: list[Spend] = []
    gaps: list[int] = []

    @property
    def working(self) -> bool:
        return self.status in WORKING

    @property
    def residency(self) -> Residency:
        if self.passivated or self.gone:
            return "passivated"
        return "active" if self.working else "retained"


class RuleState(Struct, kw_only=True):
    seq: int = 0
    mode: Mode = "embedded"
    settings: Settings = Settings()
    agents: dict[str, Agent] = {}
    agents_at_work: int = 0
    paused: PauseCause | None = None
    calls: dict[int, OpenCall] = {}
    mcp_calls: dict[int, str] = {}
    approvals: dict[int, OpenApproval] = {}
    spent: Tally = field(default_factory=Tally)
    weighted_reads: int = 0
    """Cache reads, each counted at its share of the price of an input token."""
    guessed_tokens: int = 0
    guessed_usd: Decimal = FREE
    """Estimates for calls whose usage is unknown. They count against the budget, never on the bill."""
    skills: int | None = None
    attached_context: int | None = None

    @property
    def root(self) -> Agent:
        return self.agents[ROOT]

    def agent(self, reference: str) -> Agent:
        """The agent with that id, or else the one with that name; a deleted one only if no other has it."""
        if isinstance(reference, str) and reference in self.agents:
            return self.agents[reference]
        named = [agent for agent in self.agents.values() if agent.name == reference]
        named = [agent for agent in named if not agent.gone] or named
        if len(named) == 1:
            return named[0]
        if named:
            ids = ", ".join(agent.id for agent in named[:5])
            raise UnknownAgent(f"{len(named)} agents are named {reference!r}: use an id, such as {ids}")
        raise UnknownAgent(f"no agent has the id or name {reference!r:.80}: the session's tree lists them")

    def lineage(self, agent: Agent) -> list[Agent]:
        """From the root down to the agent."""
        line = [agent]
        while (parent := line[-1].parent) is not None:
            line.append(self.agents[parent])
        return line[::-1]

    def subtree(self, agent: Agent) -> Iterator[Agent]:
        """The agent and all its descendants, parents first."""
        stack = [agent]
        while stack:
            yield (current := stack.pop())
            stack.extend(self.agents[child] for child in reversed(current.children))

    def max_depth(self, agent: Agent) -> int | None:
        """Its own, which was set in the session or inherited at its spawn, or else that of the settings."""
        return self.settings.max_depth if agent.max_depth is None else agent.max_depth
