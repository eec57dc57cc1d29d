"""What must hold at every point of a log.

The auditor keeps its own records from the raw events and compares them with the production folds, so that a fault in a
fold cannot hide itself.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

from rlmlog.core import events as kinds
from rlmlog.core import missing
from rlmlog.core.events import Event
from rlmlog.core.rules import recovery
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage
from rlmlog.projections.fold import fold
from rlmlog.projections.state import Node, State
from rlmlog.testkit.amounts import Amount, add_up
from rlmlog.testkit.violations import Violation

_ENDINGS = ("done", "failed", "cancelled")
_NOTICES = {"completed": "done", "completed_without_reply": "done", "failed": "failed", "cancelled": "cancelled"}


class History(NamedTuple):
    """A session as it was read back from its store."""

    events: list[Event]
    state: State


class Outcome(NamedTuple):
    """The result of one crash test. `history` is the log as it was last read back."""

    crashes: int
    violation: Violation | None
    history: History | None


Invariant = Callable[[History], None]
"""A user's check. It raises, as `assert` does, if the history is wrong."""


def check_all(history: History, invariants: Iterable[Invariant]) -> None:
    for invariant in invariants:
        try:
            invariant(history)
        except Exception as error:
            raise Violation.of(error, getattr(invariant, "__name__", "your invariant")) from error


def audit(events: Sequence[Event]) -> None:
    """Raises `Violation` at the first event of a run or an embedded session that breaks an invariant."""
    auditor = _Auditor()
    for event in events:
        auditor.read(event)


class _Books:
    """The auditor's own record of one agent: its spend, status, mail and context."""

    def __init__(self, id: str, parent: "_Books | None") -> None:
        self.id, self.parent = id, parent
        self.children: list[_Books] = []
        self.calls: dict[int, Amount] = {}
        self.own = self.total = Amount()
        self.agreed: tuple[Usage, Usage] | None = None
        """The folded tree's (own, total) when they last matched these books, to skip comparing them again."""
        self.working, self.cancelled, self.deleted = True, False, False
        self.unread: set[int] = set()
        self.open_tools: dict[str, bool] = {}
        self.context: list[tuple[tuple[str, ...], str | None]] = []
        """For each entry, the tool calls that it makes and the one that it answers."""

    def bill(self, seq: int, usage: Usage) -> None:
        self.calls[seq] = Amount.of(usage)
        self.own = add_up(self.calls.values())
        books: _Books | None = self
        while books:
            books.total, books.agreed = add_up([books.own, *(child.total for child in books.children)]), None
            books = books.parent

    def subtree(self) -> list["_Books"]:
        return [self, *(below for child in self.children for below in child.subtree())]


class _Auditor:
    def __init__(self) -> None:
        self._state = State(goes_on=True)
        self._agents = {kinds.ROOT: _Books(kinds.ROOT, None)}
        self._open_calls: set[int] = set()
        self._unattributed: dict[int, tuple[str, Usage]] = {}
        self._unannounced: dict[str, str] = {}
        self._taskless: set[str] = set()
        self._stopped: list[_Books] = []
        self._keys: set[str] = set()
        self._asked: dict[int, object] = {}
        self._allowed: set[object] = set()
        """A cell by its agent and tool call, and a tool call by its request."""
        self._seq = 0

    def _fail(self, invariant: str, detail: str) -> NoReturn:
        raise Violation(invariant, f"at event {self._seq}, {detail}")

    def read(self, event: Event) -> None:
        self._seq = event.seq
        if isinstance(event, kinds.Spawned):
            parent = self._agents[event.parent]
            parent.children.append(self._agents.setdefault(event.agent, _Books(event.agent, parent)))
            self._taskless.add(event.agent)
        agent = self._agents[event.agent]
        self._read_spend(agent, event)
        self._read_status(agent, event)
        self._read_mail(agent, event)
        self._read_context(agent, event)
        self._read_approvals(agent, event)
        fold(self._state, [event])
        self._reconcile(self._state.tree)
        if not event.more:
            self._check_commit()
            self._check_recovery()

    def _read_spend(self, agent: _Books, event: Event) -> None:
        if isinstance(event, kinds.ModelCalled | kinds.McpCalled):
            self._open_calls.add(event.seq)
            if isinstance(event, kinds.ModelCalled):
                agent.bill(event.seq, UNKNOWN)
        elif isinstance(event, kinds.McpReturned):
            self._open_calls.discard(event.call)
        elif isinstance(event, kinds.Metered):
            if event.call is not None:
                if event.call not in self._open_calls:
                    self._fail("accounts", f"call {event.call} is billed twice")
                self._open_calls.remove(event.call)
                agent.bill(event.call, NOTHING)
            if event.usage is not None:
                agent.bill(event.seq, event.usage)
                if agent.parent:
                    self._unattributed[event.seq] = (agent.parent.id, event.usage)
        elif isinstance(event, kinds.UsageAttributed):
            if self._unattributed.pop(event.of, None) != (agent.id, event.usage):
                self._fail("accounts", f"event {event.of} is attributed twice, or wrongly")
        elif isinstance(event, kinds.UsageCorrected):
            agent.bill(event.of, event.usage)
        elif isinstance(event, kinds.Gap):
            agent.bill(
                event.closes or event.seq, NOTHING if event.closes or event.reason == missing.IN_USAGE else UNKNOWN
            )

    def _reconcile(self, root: Node) -> None:
        nodes = [root]
        for node in nodes:
            nodes += node.children
            books = self._agents[node.id]
            if (node.own, node.total) != books.agreed:
                if (Amount.of(node.own), Amount.of(node.total)) != (books.own, books.total):
                    self._fail("accounts", f"the tree's figures for {node.id} are not the sum of the calls")
                books.agreed = (node.own, node.total)
        if len(nodes) != len(self._agents):
            self._fail("accounts", "an agent is missing from the tree")

    def _read_status(self, agent: _Books, event: Event) -> None:
        if isinstance(event, kinds.StatusChanged):
            ending = event.status in _ENDINGS
            if agent.deleted or (agent.cancelled and event.origin != "operator"):
                self._fail("cancel", f"{agent.id} was stopped, and becomes {event.status} without the operator")
            if ending and not agent.working:
                self._fail("notices", f"the run of {agent.id} ends twice")
            if ending and agent.parent:
                self._unannounced[agent.id] = event.status
            agent.working, agent.cancelled = not ending, event.status == "cancelled"
            if event.status in ("failed", "cancelled"):
                self._stopped += agent.subtree()
        elif isinstance(event, kinds.Tombstone):
            self._stopped += agent.subtree()
            for below in agent.subtree():
                below.deleted = True
        elif isinstance(event, kinds.ModelCalled | kinds.McpCalled | kinds.CellStarted) and not agent.working:
            self._fail("cancel", f"{agent.id} starts work after its run has ended")

    def _read_approvals(self, agent: _Books, event: Event) -> None:
        if isinstance(event, kinds.ApprovalRequested):
            subject = (agent.id, event.tool_call) if event.tool_call else event.seq
            if subject in self._allowed or subject in self._asked.values():
                self._fail("approvals", f"cell {event.tool_call} is asked about again")
            self._asked[event.seq] = subject
        elif isinstance(event, kinds.ApprovalDecided):
            if (decided := self._asked.pop(event.request, None)) is None:
                self._fail("approvals", f"request {event.request} is decided twice")
            if event.outcome == "allowed":
                self._allowed.add(decided)
        elif isinstance(event, kinds.CellStarted | kinds.McpCalled) and self._state.settings.approve:
            begun = event.approval if isinstance(event, kinds.McpCalled) else (agent.id, event.tool_call)
            if begun not in self._allowed:
                self._fail("approvals", f"{agent.id} starts a cell or a tool call that was not allowed")
            self._allowed.remove(begun)

    def _read_mail(self, agent: _Books, event: Event) -> None:
        if event.key is not None:
            if event.key in self._keys:
                self._fail("commands", f"the call with the key {event.key} lands twice")
            self._keys.add(event.key)
        if isinstance(event, kinds.MessageSent):
            agent.unread.add(event.seq)
            if event.kind == "task":
                self._taskless.discard(agent.id)
            elif event.kind in _NOTICES:
                ended = self._unannounced.pop(event.sender or "", None)
                if ended != _NOTICES[event.kind] or self._agents[event.sender or ""].parent is not agent:
                    self._fail("notices", f"a {event.kind} notice matches no run that has just ended")
        elif isinstance(event, kinds.MessageDelivered | kinds.MessageUndeliverable):
            if event.sent not in agent.unread:
                self._fail("mail", f"message {event.sent} is settled twice")
            agent.unread.remove(event.sent)

    def _read_context(self, agent: _Books, event: Event) -> None:
        if isinstance(event, kinds.Message | kinds.MessageDelivered):
            if agent.open_tools and self._state.mode == "run":
                self._fail("requests", f"a message comes between a tool call of {agent.id} and its result")
            calls = event.tool_calls if isinstance(event, kinds.Message) else ()
            agent.context.append((calls, None))
            agent.open_tools.update(dict.fromkeys(calls, self._state.mode != "run"))
        elif isinstance(event, kinds.CellStarted):
            if agent.open_tools.get(event.tool_call, True):
                self._fail("cells", f"cell {event.tool_call} is started again")
            agent.open_tools[event.tool_call] = True
        elif isinstance(event, kinds.ToolResult):
            if agent.open_tools.pop(event.tool_call, None) is None:
                self._fail("requests", f"the result of {event.tool_call} has no open call")
            agent.context.append(((), event.tool_call))
        elif isinstance(event, kinds.Compacted):
            agent.context[: event.replaces] = [((), None)]
            answered = {call for _, call in agent.context if call} | agent.open_tools.keys()
            if answered != {call for calls, _ in agent.context for call in calls}:
                self._fail("requests", f"a compaction parts a tool call of {agent.id} from its result")

    def _check_commit(self) -> None:
        for seq in self._unattributed:
            self._fail("atomic", f"a commit ends without the attribution of event {seq}")
        for child in self._taskless:
            self._fail("atomic", f"a commit ends without the task of {child}")
        for child in self._unannounced:
            self._fail("notices", f"a commit ends the run of {child} without a notice")
        for books in self._stopped:
            if books.working:
                self._fail("cancel", f"{books.id} is still at work in a subtree that was stopped")
        self._stopped = []
        for id, books in self._agents.items():
            folded = self._state.agents[id]
            if folded.inbox.keys() != books.unread or len(folded.context) != len(books.context):
                self._fail("mail", f"the inbox or context of {id} is not what its events add up to")

    def _check_recovery(self) -> None:
        """If the log ended here, recovery would close all that may have begun, and nothing else."""
        begun: set[object] = {
            (id, call) for id, books in self._agents.items() for call, started in books.open_tools.items() if started
        }
        if self._state.mode == "embedded":  # A writer that closes in good order leaves its open calls waiting.
            waiting = (agent for agent in self._state.agents.values() if agent.status == "waiting")
            begun -= {(agent.id, call) for agent in waiting for call in agent.open_tools}
        closed: set[object] = set()
        for event in recovery.recover(self._state):
            if isinstance(event, kinds.ToolResult):
                closed.add((event.agent, event.tool_call))
            elif isinstance(event, kinds.CallEnded | kinds.McpReturned):
                closed.add(event.call)
        if wrong := closed ^ (begun | self._open_calls):
            self._fail("requests", f"recovery would not close exactly what is open: {min(map(str, wrong))}")
