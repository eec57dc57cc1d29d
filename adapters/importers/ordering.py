"""Merges the steps of all agents in an imported session into the one order in which they are logged."""

from operator import itemgetter

from rlmlog.adapters.importers.steps import ReplyStep, SourceAgent, SourceStep
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT
from rlmlog.core.settings import MAX_NESTED_AGENTS

Entry = tuple[str, SourceAgent, SourceStep | None]


def in_order(agents: list[SourceAgent], undated: str) -> list[Entry]:
    """Every agent's steps as (time, agent, step), with times that never go back. A step of None is the agent's spawn.

    Steps are sorted by time, but source clocks can be wrong, so two things always hold: an agent's steps keep their
    order, and a child follows the step that started it. `undated` is the time to use if the source has none.
    """
    children: dict[str | None, list[SourceAgent]] = {agent.id: [] for agent in agents}
    for agent in agents[1:]:
        children[agent.parent if agent.parent in children else ROOT].append(agent)
    start = min(filter(None, map(_start, agents)), default=undated)
    entries = _subtree(agents[0], start, children, 0)
    # Agents whose parents form a cycle were not reached from the root, so attach them to it.
    for agent in agents[1:]:
        if agent.id in children:
            agent.parent = ROOT
            entries += _subtree(agent, start, children, 1)
    entries[0] = (start, agents[0], None)
    return sorted(entries, key=itemgetter(0)) if len(agents) > 1 else entries


def _start(agent: SourceAgent) -> str:
    first = next((step.at for step in agent.steps if step.at), "")
    return min(agent.started_at or first, first or agent.started_at)


def _subtree(agent: SourceAgent, now: str, children: dict[str | None, list[SourceAgent]], depth: int) -> list[Entry]:
    if depth > MAX_NESTED_AGENTS:
        raise InvalidInput(f"its agents are nested more than {MAX_NESTED_AGENTS} deep")
    born = now = max(now, _start(agent))
    entries: list[Entry] = [(now, agent, None)]
    waiting: dict[str | None, list[SourceAgent]] = {}
    for child in sorted(children.pop(agent.id), key=_start):
        waiting.setdefault(child.after or child.tool_call, []).append(child)

    def start(started: list[SourceAgent], at: str) -> None:
        for child in started:
            if child.id in children:
                entries.extend(_subtree(child, at, children, depth + 1))

    for step in agent.steps:
        if step.at > now:
            now = step.at
        entries.append((now, agent, step))
        if waiting:
            calls = [call.id for part in step.parts for call in part.calls] if isinstance(step, ReplyStep) else []
            for cause in (step.key, *calls):
                start(waiting.pop(cause, []), now)
    for started in waiting.values():
        start(started, born)
    return entries
