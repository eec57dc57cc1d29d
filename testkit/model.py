"""A naive model of an embedded session. It follows the steps, never the log, and shares no code with the rules."""

from dataclasses import dataclass, field

from rlmlog.testkit.amounts import Amount, add_up
from rlmlog.testkit.steps import Step

_WORKING = ("queued", "running")
_STOPPED = ("failed", "cancelled")


@dataclass(eq=False)
class Call:
    """A model call. `caused` has the calls of the children's runs that are billed to this one."""

    amount: Amount
    caused: list["Call"] = field(default_factory=list)

    @property
    def bill(self) -> Amount:
        return add_up([self.amount, *(call.bill for call in self.caused)])


@dataclass(eq=False)
class NaiveEntry:
    """An expected entry of a context or an inbox. The real turn's text must contain `label` and end with `text`."""

    role: str
    text: str
    label: str = ""
    answers: "NaiveEntry | None" = None
    calls_tool: bool = False
    sender: "NaiveAgent | None" = None


@dataclass(eq=False)
class NaiveAgent:
    name: str
    parent: "NaiveAgent | None" = None
    spawned_by: Call | None = None
    charged_to: Call | None = None
    status: str = "running"
    passivated: bool = False
    replied: bool = False
    children: list["NaiveAgent"] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    turns: list[Call] = field(default_factory=list)
    inbox: list[NaiveEntry] = field(default_factory=list)
    context: list[NaiveEntry] = field(default_factory=list)
    open_tools: list[NaiveEntry] = field(default_factory=list)

    @property
    def lineage(self) -> list["NaiveAgent"]:
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def subtree(self) -> list["NaiveAgent"]:
        return [self, *(below for child in self.children for below in child.subtree)]

    @property
    def gone(self) -> bool:
        return any(level.status == "deleted" for level in self.lineage)

    @property
    def residency(self) -> str:
        return "passivated" if self.passivated or self.gone else "active" if self.status in _WORKING else "retained"

    @property
    def last_turn(self) -> Call | None:
        return self.turns[-1] if self.turns else None

    @property
    def own(self) -> Amount:
        return add_up(call.amount for call in self.calls)

    @property
    def total(self) -> Amount:
        return add_up(call.amount for agent in self.subtree for call in agent.calls)


class Model:
    def __init__(self) -> None:
        self.agents = [NaiveAgent("root")]

    def apply(self, step: Step) -> bool:
        """Whether the step should be accepted. If not, it changes nothing."""
        agent, other = (self.agents[index % len(self.agents)] for index in (step.agent, step.other))
        may_act = not agent.gone and agent.status != "cancelled"
        match step.action:
            case "say" | "call_tool":
                _work(agent)
                agent.turns.append(_spend(agent, step))
                agent.context.append(entry := NaiveEntry("assistant", step.text, calls_tool=step.action == "call_tool"))
                agent.open_tools += [entry] if entry.calls_tool else []
            case "answer_tool" if agent.open_tools:
                agent.context.append(NaiveEntry("tool", step.text, answers=agent.open_tools.pop(0)))
            case "spend":
                _spend(agent, step)
            case "correct" if agent.last_turn:
                agent.last_turn.amount = _priced(step)
            case "spawn" if may_act and all(c.name != step.name or c.status == "deleted" for c in agent.children):
                if agent.status not in _WORKING:
                    _work(agent)
                child = NaiveAgent(step.name, agent, agent.last_turn, agent.last_turn)
                child.context.append(NaiveEntry("user", step.text, "[task from parent]"))
                agent.children.append(child)
                self.agents.append(child)
            case "send" if may_act and _reaches(agent, other):
                agent.replied |= other is agent.parent
                cause = agent.last_turn if other.parent is agent else None
                _post(other, NaiveEntry("user", step.text, "[message from ", sender=agent), cause)
            case "operator_send" if not agent.gone:
                _post(agent, NaiveEntry("user", step.text))
            case "receive":
                if agent.inbox:
                    _work(agent)
                agent.context, agent.inbox = agent.context + agent.inbox, []
            case "finish" | "fail" if not agent.gone and agent.status not in _STOPPED:
                if agent.status not in _WORKING:
                    _work(agent)
                if step.action == "fail":
                    _stop(agent, "failed", step.text)
                else:
                    _end(agent, "done", step.text)
            case "cancel":
                _stop(agent, "cancelled", step.text)
            case "delete" if agent.parent:
                _stop(agent, "cancelled", "deleted", everyone=agent.status != "deleted")
                agent.status = "deleted"
            case "compact":
                cut = max(len(agent.context) - step.other % 4, 0)
                while not _self_contained(agent.context[:cut]):
                    cut -= 1
                agent.context[:cut] = [NaiveEntry("user", "", step.summary)]
            case "passivate" if not agent.open_tools:
                agent.passivated = True
            case "hydrate":
                _hydrate(agent)
            case _:
                return False
        return True

    def recover(self) -> None:
        for agent in self.agents:
            _close_tools(agent, "outcome unknown")


def _priced(step: Step) -> Amount:
    """The session has no model, so tokens that come without a cost have an unknown one."""
    amount = Amount.of(step.usage)
    return amount._replace(unknown=True) if step.usage.cost_usd is None and any(amount[:4]) else amount


def _spend(agent: NaiveAgent, step: Step) -> Call:
    agent.calls.append(call := Call(_priced(step)))
    if agent.charged_to:
        agent.charged_to.caused.append(call)
    return call


def _hydrate(agent: NaiveAgent) -> None:
    for level in agent.lineage:
        level.passivated = False


def _start_run(agent: NaiveAgent, status: str, cause: Call | None = None) -> None:
    agent.status, agent.charged_to, agent.replied = status, cause or agent.spawned_by, False


def _work(agent: NaiveAgent) -> None:
    if agent.gone:
        return
    if agent.passivated:
        _hydrate(agent)
    if agent.status == "done":
        _start_run(agent, "running")
    elif agent.status == "queued":
        agent.status = "running"


def _reaches(sender: NaiveAgent, receiver: NaiveAgent) -> bool:
    if receiver.gone or receiver is sender or receiver.status == "cancelled":
        return False
    if receiver.parent is sender:
        return True
    return receiver.status != "failed" and (sender.parent is receiver or sender.parent is receiver.parent)


def _post(receiver: NaiveAgent, entry: NaiveEntry, cause: Call | None = None) -> None:
    receiver.inbox.append(entry)
    if receiver.passivated:
        _hydrate(receiver)
    if receiver.status not in _WORKING:
        _start_run(receiver, "queued", cause)


def _notify(receiver: NaiveAgent | None, kind: str, text: str = "") -> None:
    if receiver and not receiver.gone and receiver.status not in _STOPPED:
        _post(receiver, NaiveEntry("user", text, f"[notice: {kind},"))


def _end(agent: NaiveAgent, status: str, text: str) -> None:
    agent.status = status
    completed = "completed" if agent.replied else "completed_without_reply"
    _notify(agent.parent, completed if status == "done" else status, text)


def _stop(top: NaiveAgent, status: str, text: str, *, everyone: bool = False) -> None:
    unread: list[NaiveEntry] = []
    for agent in top.subtree:
        if everyone or agent.status in _WORKING:
            _close_tools(agent, "Stopped")
            unread, agent.inbox = unread + agent.inbox, []
        if agent.status in _WORKING and agent is top:
            _end(agent, status, text)
        elif agent.status in _WORKING:
            agent.status = "cancelled"
    for entry in unread:
        if entry.sender not in top.subtree:
            _notify(entry.sender, "undeliverable")


def _close_tools(agent: NaiveAgent, label: str) -> None:
    agent.context += [NaiveEntry("tool", "", label, answers=call) for call in agent.open_tools]
    agent.open_tools = []


def _self_contained(entries: list[NaiveEntry]) -> bool:
    return all(any(other.answers is entry for other in entries) for entry in entries if entry.calls_tool)
