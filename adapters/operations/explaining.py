"""Where a session's money went, and what its agents changed."""

from collections import defaultdict
from contextlib import aclosing
from sys import intern

from rlmlog.adapters.presentation.amounts import counted
from rlmlog.core import missing
from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import Event, Metered
from rlmlog.core.format.lines import NOT_COVERED
from rlmlog.core.ports.store import Store
from rlmlog.core.state import Agent
from rlmlog.core.text import valid_unicode
from rlmlog.core.usage import FREE, UNKNOWN, Usage, total
from rlmlog.projections.call_costs import CallCosts
from rlmlog.projections.explanation import AgentActivity, Explanation
from rlmlog.projections.state import State
from rlmlog.projections.tool_activity import ToolActivity
from rlmlog.runtime.log import tails
from rlmlog.runtime.log.reading import Scan
from rlmlog.runtime.log.replay import fold_checked, replay, up_to
from rlmlog.stores.threads import in_thread


async def explain(store: Store, session: str) -> Explanation:
    """Reads the log once. Raises `DamagedLog` only if not even the first commit can be read."""
    return await explain_up_to(store, session, None, None)


async def explain_up_to(store: Store, session: str, last: int | None, known: DamagedLog | None) -> Explanation:
    """For a caller who has verified the events up to `last`, and may have found damage after them."""
    state, costs, tools, damage = State(), CallCosts(), ToolActivity(), str(known) if known else None
    scan, erased = Scan(store, session), 0
    try:
        async with aclosing(scan.batches()) as batches:
            async for events, _ in batches:
                events = up_to(events, last)
                try:
                    await fold_checked(store, session, state, events)
                except DamagedLog as broken:
                    events = events[: broken.seq - events[0].seq]
                    raise
                finally:
                    for event in events:
                        _share_names(event)
                        costs.take(event)
                        tools.take(event)
                        erased += event.erased
                if state.seq == last:
                    break
    except DamagedLog as found:
        if not state.agents:
            raise
        damage = str(found)
    if not state.agents:
        await replay(store, session)  # It raises, and knows a missing session from an empty one.
    if damage is None and last is None:
        state.tail = await tails.judge(store, session, state.seq, scan.tail, await store.snapshot(session))
        tails.mark_totals(state)
    return await in_thread(
        lambda: _explanation(session, state, costs, tools, damage, _notes(state, erased)), abandon=True
    )


def _share_names(event: Event) -> None:
    """Each call would otherwise keep its own copies."""
    event.agent = intern(event.agent)
    if isinstance(event, Metered):
        event.model, event.rates = event.model and intern(event.model), event.rates and intern(event.rates)


def _notes(state: State, erased: int) -> list[str]:
    notes = [str(state.tail)] if state.tail else []
    for kind, count in state.unknown_types.items():
        notes.append(f"left out: {counted(count, 'event')} of the unknown type {kind!r}")
    if erased:
        notes.append(f"text was erased in {counted(erased, 'event')}, and {NOT_COVERED}")
    return notes


def _explanation(
    session: str, state: State, costs: CallCosts, tools: ToolActivity, damage: str | None, notes: list[str]
) -> Explanation:
    calls = costs.calls(state.forked_at)
    spent: defaultdict[str, list[Usage]] = defaultdict(list)
    for call in calls:
        spent[call.agent].append(call.usage)

    def activity(agent: Agent) -> AgentActivity:
        doubts = [*state.doubts(agent), *[UNKNOWN.lacking(missing.DAMAGED)] * (damage is not None)]
        return AgentActivity(
            agent.id,
            valid_unicode(agent.name),
            agent.parent,
            total([*spent[agent.id], *doubts]),
            len(spent[agent.id]),
            costs.compactions.get(agent.id, []),
            tools.actions(agent.id, "commands"),
            tools.actions(agent.id, "reads"),
            tools.actions(agent.id, "writes"),
        )

    agents = [*map(activity, state.agents.values())]
    return Explanation(
        session,
        total(agent.usage for agent in agents),
        costs.split(),
        calls,
        sorted(costs.cache_misses(), key=lambda miss: (miss.extra_usd or FREE, miss.tokens), reverse=True),
        sorted(costs.growth(), key=lambda step: step.tokens, reverse=True),
        sorted(tools.repeats(), key=lambda repeat: (len(repeat.seqs), repeat.characters), reverse=True),
        sorted(tools.results(), key=lambda result: result.characters, reverse=True),
        agents,
        state.forked_from,
        damage,
        notes,
    )
