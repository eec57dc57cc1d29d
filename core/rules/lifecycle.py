"""An agent's status and residency.

An agent works in runs. A run starts with its spawn or with mail (queued), takes turns (running), and rests while its
children work (waiting). It ends as done, failed or cancelled, and `endings` then tells the parent. A tombstone makes
any resting agent deleted, for good. An import that cannot tell how a run ended says unknown.

Residency is separate: a passivated agent keeps its status, and mail hydrates it.
"""

from rlmlog.core.errors import NotAllowed
from rlmlog.core.events import Hydrated, Origin, Passivated, Relation, Rule, Status, StatusChanged
from rlmlog.core.state import Agent, RuleState

TRANSITIONS: dict[Status, frozenset[Status]] = {
    "queued": frozenset({"running", "done", "failed", "cancelled", "unknown"}),
    "running": frozenset({"waiting", "done", "failed", "cancelled", "unknown"}),
    "waiting": frozenset({"running", "done", "failed", "cancelled", "unknown"}),
    "done": frozenset({"queued", "running", "deleted"}),
    "failed": frozenset({"queued", "running", "deleted"}),
    "cancelled": frozenset({"queued", "running", "deleted"}),
    "unknown": frozenset({"queued", "running", "deleted"}),
    "deleted": frozenset(),
}

# Whose messages an agent in each status still reads. Notices come from a child.
_RESTARTED_BY: dict[Status, frozenset[Relation]] = {
    "failed": frozenset({"parent", "operator"}),
    "cancelled": frozenset({"operator"}),
}


def accepts_mail(agent: Agent, relation: Relation) -> bool:
    return not agent.gone and (agent.status not in _RESTARTED_BY or relation in _RESTARTED_BY[agent.status])


def needs_turn(agent: Agent) -> bool:
    return agent.status in ("queued", "running") or (agent.status == "waiting" and bool(agent.inbox))


def start_run(agent: Agent, status: Status, origin: Origin, caused_by: int | None = None) -> StatusChanged:
    """A run that no message of the parent caused is charged to the one that spawned the agent."""
    return StatusChanged(agent=agent.id, status=status, origin=origin, target=caused_by or agent.spawned_by)


def put_to_work(state: RuleState, agent: Agent, origin: Origin = "operator", caused_by: int | None = None) -> Rule:
    """The agent is running, whatever it was short of deleted. If its last run has ended, this starts another."""
    if agent.passivated:
        yield from hydrate(state, agent)
    if agent.status in ("queued", "waiting"):
        yield StatusChanged(agent=agent.id, status="running")
    elif agent.status not in ("running", "deleted"):
        yield start_run(agent, "running", origin, caused_by)


def take_turn(state: RuleState, agent: Agent) -> Rule:
    """Comes before anything that an agent does. One that was stopped stays so, though what it did is recorded."""
    if agent.gone:
        return
    if agent.status not in ("failed", "cancelled"):
        yield from put_to_work(state, agent)
    elif agent.passivated:
        yield from hydrate(state, agent)


def hydrate(state: RuleState, agent: Agent) -> Rule:
    for level in state.lineage(agent):
        if level.passivated and not level.gone:
            yield Hydrated(agent=level.id)


def passivate(state: RuleState, agent: Agent, reason: str) -> Rule:
    if agent.open_tools or (state.mode == "run" and needs_turn(agent)):
        raise NotAllowed(f"{agent.name} is in the middle of a turn: passivate it when it is idle")
    if not agent.passivated and not agent.gone:
        yield Passivated(agent=agent.id, reason=reason)
