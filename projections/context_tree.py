"""Own usage by agent, and what is attributed to each message. Totals are summed on demand, so they cannot drift."""

from rlmlog.core.events import CallEnded, Forked, Gap, Message, UsageAttributed, UsageCorrected
from rlmlog.core.rules.budgets import weighted_reads
from rlmlog.core.state import Agent, Spend
from rlmlog.core.usage import NOTHING
from rlmlog.projections.state import Attributions, State


def metered(state: State, event: Message | CallEnded) -> None:
    agent, usage = state.agents[event.agent], event.usage
    if isinstance(event, Message) and event.role == "assistant":
        state.turns.add(event.seq, agent.id, agent.target, NOTHING if usage is None else usage)
    if usage is not None:
        _spend(agent, event.model, event.at[:10]).add(usage)
        state.spent.add(usage)
        if state.mode == "imported":
            state.last_spend = event.seq
        if usage.cache_read:
            state.weighted_reads += weighted_reads(usage.cache_read, event.rates)


def attributed(state: State, event: UsageAttributed) -> None:
    if event.target is not None:
        (state.attributions.get(event.target) or _open_account(state, event.target)).add(event.usage)


def corrected(state: State, event: UsageCorrected) -> None:
    _spend(state.agents[event.agent], event.model, event.day).swap(event.was, event.usage)
    state.spent.swap(event.was, event.usage)
    state.weighted_reads += weighted_reads(event.usage.cache_read - event.was.cache_read, event.rates)
    state.corrections[event.of] = event.usage
    if event.target is not None:
        _open_account(state, event.target).swap(event.was, event.usage)


def gap(state: State, event: Gap) -> None:
    gaps = state.agents[event.agent].gaps
    if event.closes is None:
        gaps.append(event.seq)
        if event.reason:
            state.gap_reasons[event.seq] = event.reason
    else:
        gaps.remove(event.closes)
        state.gap_reasons.pop(event.closes, None)


def forked(state: State, event: Forked) -> None:
    state.forked_from, state.forked_at, state.fingerprint = event.source, event.seq, None
    for agent in state.agents.values():
        for spend in agent.spend:
            spend.inherited = True


def _spend(agent: Agent, model: str | None, day: str) -> Spend:
    for spend in agent.spend:
        if spend.day == day and spend.model == model and not spend.inherited:
            return spend
    agent.spend.insert(0, spend := Spend(model=model, day=day))  # The newest is the one most asked for.
    return spend


def _open_account(state: State, target: int) -> Attributions:
    if target not in state.attributions:
        turn = state.turns.get(target)
        if turn is None:
            raise ValueError(f"its target {target} is not an assistant message")
        state.attributions[target] = Attributions()
        if turn.target is not None:
            _open_account(state, turn.target).below.append(target)
    return state.attributions[target]


FOLDS = {
    Message: metered,
    CallEnded: metered,
    UsageAttributed: attributed,
    UsageCorrected: corrected,
    Gap: gap,
    Forked: forked,
}
