"""Where a session's money went, and what its agents changed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing
from decimal import Decimal
from itertools import chain
from sys import intern
from typing import Any

from msgspec import Struct

from rlmlog.adapters.exporters.json_text import as_json, elements
from rlmlog.adapters.presentation.amounts import counted
from rlmlog.core import missing
from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import Event, Metered
from rlmlog.core.format.lines import NOT_COVERED
from rlmlog.core.ports.store import Store
from rlmlog.core.state import Agent
from rlmlog.core.text import valid_unicode
from rlmlog.core.usage import EXACT, FREE, UNKNOWN, Usage, total
from rlmlog.projections.call_costs import CacheMiss, CallCost, CallCosts, ContextGrowth, CostSplit
from rlmlog.projections.state import State
from rlmlog.projections.tool_activity import RepeatedCall, ResultSize, ToolAction, ToolActivity
from rlmlog.runtime.log import tails
from rlmlog.runtime.log.reading import Scan
from rlmlog.runtime.log.replay import fold_checked, replay


class AgentActivity(Struct, frozen=True):
    id: str
    name: str
    parent: str | None
    usage: Usage
    """Its own, without its children's."""
    calls: int
    compactions: list[int]
    commands: list[ToolAction]
    reads: list[ToolAction]
    writes: list[ToolAction]


class Explanation(Struct, frozen=True):
    """`calls` and `agents` are in the log's order, and the other lists have the largest first."""

    session: str
    total: Usage
    """The sum of `calls`. It is also a lower bound where a call may be missing from them."""
    split: CostSplit
    calls: list[CallCost]
    cache_misses: list[CacheMiss]
    growth: list[ContextGrowth]
    repeats: list[RepeatedCall]
    results: list[ResultSize]
    agents: list[AgentActivity]
    forked_from: str | None
    damage: str | None
    """If set, only the events before that are explained."""
    notes: list[str]
    """What else was left out, or erased."""

    @property
    def dearest_calls(self) -> list[CallCost]:
        return sorted(self.calls, key=lambda call: (call.usage.cost_usd or FREE, call.usage.total_tokens), reverse=True)

    def as_json(self) -> Any:
        return _as_json(self)

    def json_text(self) -> Iterator[bytes]:
        """The same encoded, a row at a time."""
        for place, name in enumerate(self.__struct_fields__):
            yield b'%b"%b":' % (b"," if place else b"{", name.encode())
            if isinstance(value := getattr(self, name), list):
                yield from chain([b"["], elements(map(_as_json, value)), [b"]"])
            else:
                yield as_json(_as_json(value))
        yield b"}\n"


async def explain(store: Store, session: str) -> Explanation:
    """Reads the log once. Raises `DamagedLog` only if not even the first commit can be read."""
    state, costs, tools, damage = State(), CallCosts(), ToolActivity(), None
    scan, erased = Scan(store, session), 0
    try:
        async with aclosing(scan.batches()) as batches:
            async for events, _ in batches:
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
    except DamagedLog as found:
        if not state.agents:
            raise
        damage = str(found)
    if not state.agents:
        await replay(store, session)  # It raises, and knows a missing session from an empty one.
    if damage is None:
        state.tail = await tails.judge(store, session, state.seq, scan.tail, await store.snapshot(session))
        tails.mark_totals(state)
    return _explanation(session, state, costs, tools, damage, _notes(state, erased))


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


def _as_json(value: Any) -> Any:
    if isinstance(value, Usage):
        return value.as_json()
    if isinstance(value, Struct):
        return {name: _as_json(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, Decimal):
        return format(EXACT.normalize(value), "f")
    return [*map(_as_json, value)] if isinstance(value, list) else value
