"""The child registry: who exists, under which name, and in which status."""

from rlmlog.core.events import MaxDepthSet, Spawned, Status, StatusChanged, Tombstone
from rlmlog.core.rules.lifecycle import TRANSITIONS
from rlmlog.core.state import WORKING, Agent
from rlmlog.projections.state import State


def spawned(state: State, event: Spawned) -> None:
    if event.agent in state.agents:
        raise ValueError(f"{event.agent} is spawned twice")
    parent = state.agents[event.parent]
    name = event.body.name
    # Erasure can blank a name, or make two alike.
    if not name or name in parent.names:
        name = event.agent
    state.agents[event.agent] = Agent(
        id=event.agent,
        name=name,
        status="queued",
        parent=parent.id,
        depth=parent.depth + 1,
        model=event.model,
        max_depth=event.max_depth,
        capabilities=event.capabilities,
        models=event.models,
        spawned_by=event.caused_by,
        target=event.caused_by,
        run=event.seq,
    )
    parent.children.append(event.agent)
    parent.names[name] = event.agent
    parent.children_at_work += 1
    state.agents_at_work += 1


def status_changed(state: State, event: StatusChanged) -> None:
    agent = state.agents[event.agent]
    _move(state, agent, event.status)
    if event.origin is not None:
        agent.run, agent.origin, agent.target, agent.replied = event.seq, event.origin, event.target, False
    if event.answer is not None:
        agent.answer = event.answer


def tombstone(state: State, event: Tombstone) -> None:
    agent = state.agents[event.agent]
    _move(state, agent, "deleted")
    del state.agents[agent.parent or ""].names[agent.name]
    for descendant in state.subtree(agent):
        descendant.gone = True


def max_depth_set(state: State, event: MaxDepthSet) -> None:
    state.agents[event.agent].max_depth = event.max_depth


def _move(state: State, agent: Agent, status: Status) -> None:
    if status not in TRANSITIONS[agent.status]:
        raise ValueError(f"{agent.id} cannot go from {agent.status} to {status}")
    change = (status in WORKING) - agent.working
    agent.status = status
    state.agents_at_work += change
    if agent.parent is not None:
        state.agents[agent.parent].children_at_work += change


FOLDS = {Spawned: spawned, StatusChanged: status_changed, Tombstone: tombstone, MaxDepthSet: max_depth_set}
