"""Comparing a source's own total with the calls that it records."""

from collections.abc import Iterable
from decimal import Decimal

from rlmlog.adapters.importers.steps import ReplyStep, SourceAgent
from rlmlog.core.metering import money
from rlmlog.core.settings import Settings
from rlmlog.core.usage import FREE, total
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.pricing.costs import price

# Sources round their costs, and add them up in floating point.
_ROUNDING_SHARE, _ROUNDING_USD = Decimal("0.001"), Decimal("0.0001")


def paid_replies(agents: Iterable[SourceAgent]) -> list[ReplyStep]:
    return [step for agent in agents for step in agent.steps if isinstance(step, ReplyStep) and step.usage is not None]


def dollars_beyond(stated: float | None, replies: list[ReplyStep], sign: int = 1) -> Decimal | None:
    """By how much a stated cost exceeds that of the calls at list prices or, with a `sign` of -1, falls short of it.

    None if it does not, or if a call has no price.
    """
    if not stated:
        return None
    settings, undated = Settings(), SYSTEM_CLOCK.now()
    costs = [price(one.usage, one.model, one.at or undated, settings, one.terms)[0] for one in replies if one.usage]
    if any(cost.cost_usd is None and cost.total_tokens for cost in costs):
        return None
    excess = sign * (money(stated) - (total(costs).cost_usd or FREE))
    return excess if excess > max(_ROUNDING_USD, money(stated) * _ROUNDING_SHARE) else None
