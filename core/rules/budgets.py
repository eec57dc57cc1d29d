"""Limits on the whole tree. They stop new work from starting; what has already been spent is always recorded."""

import functools
from decimal import Decimal
from typing import NamedTuple

from rlmlog.core.errors import Limit, LimitReached
from rlmlog.core.events import ModelCalled
from rlmlog.core.state import RuleState
from rlmlog.core.usage import EXACT, FREE, Usage

LONGEST_REPLY_TOKENS = 128_000
"""No model writes more. It is held back for each call in flight whose request sets no limit of its own."""
_USUAL_READ_SHARE = 0.1


def weighted_reads(count: int, rates: str | None) -> int:
    return round(count * _read_share(rates))


@functools.lru_cache(maxsize=256)
def _read_share(rates: str | None) -> float:
    fresh, _, read, *_ = map(float, (rates or "0/0/0").split("/"))
    return min(read / fresh, 1) if fresh > 0 else _USUAL_READ_SHARE


class Overrun(NamedTuple):
    """The most that a call has used beyond its reserve. As much again is held back for each call in flight."""

    tokens: int = 0
    usd: Decimal = FREE

    def after(self, call: ModelCalled, usage: Usage) -> "Overrun":
        tokens = usage.input + usage.cache_write + usage.output - call.reserve
        usd = EXACT.subtract(usage.cost_usd or FREE, call.estimate_usd or FREE)
        return Overrun(max(self.tokens, tokens), max(self.usd, usd))


def _tokens_used(state: RuleState) -> int:
    spent = state.spent
    return spent.input + spent.cache_write + spent.output + state.weighted_reads + state.guessed_tokens


def _dollars_used(state: RuleState) -> Decimal:
    return EXACT.add(state.spent.cost_usd, state.guessed_usd)


def reached_limit(state: RuleState) -> Limit | None:
    """The setting that forbids any more spending, if one does."""
    tokens, dollars = state.settings.max_total_tokens, state.settings.max_cost_usd
    if tokens is not None and _tokens_used(state) >= tokens:
        return "max_total_tokens"
    return "max_cost_usd" if dollars is not None and _dollars_used(state) >= dollars else None


def exhausted(state: RuleState) -> str | None:
    """The same in words."""
    settings = state.settings
    match reached_limit(state):
        case "max_total_tokens":
            return f"{_tokens_used(state):,} tokens are used and max_total_tokens is {settings.max_total_tokens:,}"
        case "max_cost_usd":
            return f"${_dollars_used(state):.4f} is spent and max_cost_usd is {settings.max_cost_usd}"
    return None


def share_used(state: RuleState) -> float:
    """Of the budget that is nearest its end."""
    tokens, dollars = state.settings.max_total_tokens, state.settings.max_cost_usd
    return max(_tokens_used(state) / tokens if tokens else 0, float(_dollars_used(state) / dollars) if dollars else 0)


def has_room_for(state: RuleState, tokens: int, dollars: Decimal) -> bool:
    settings = state.settings
    if settings.max_total_tokens is not None and _tokens_used(state) + tokens >= settings.max_total_tokens:
        return False
    return settings.max_cost_usd is None or EXACT.add(_dollars_used(state), dollars) < settings.max_cost_usd


def must_wait(state: RuleState, overrun: Overrun, places: int) -> bool:
    """Whether the calls in flight fill every place, or could use up the rest of a budget.

    Each is taken at the most that it can use, so only the last call to start can pass a budget.
    """
    flying = state.calls.values()
    if len(flying) >= places or not flying:
        return bool(flying)
    cost = EXACT.multiply(overrun.usd, len(flying))
    for call in flying if state.settings.max_cost_usd is not None else ():
        cost = EXACT.add(cost, call.estimate_usd or FREE)
    return not has_room_for(state, sum([call.reserve for call in flying]) + overrun.tokens * len(flying), cost)


def require_free_place(state: RuleState, places: int = 1) -> None:
    limit = state.settings.max_agents
    if limit is not None and state.agents_at_work + places > limit:
        raise LimitReached(f"at most {limit} agents may be at work (max_agents): wait for one to finish")


def require_room_to_spawn(state: RuleState, places: int = 1) -> None:
    require_free_place(state, places)
    limit = state.settings.max_spawns
    if limit is not None and len(state.agents) - 1 >= limit:
        raise LimitReached(f"all {limit} spawns are used (max_spawns): do this yourself, or message a child")
    if reason := exhausted(state):
        # A session that rlmlog runs is about to pause. Its model reads this only after the budget has been raised.
        next_step = "Spawn it again next turn" if state.mode == "run" else "Raise that limit first"
        raise LimitReached(f"{reason}, so this child was not started. {next_step}")
