"""Comparing a source's own total with the calls that it records."""

from collections.abc import Iterable
from decimal import Decimal

from rlmlog.adapters.importers.steps import ReplyStep, SourceAgent
from rlmlog.core.metering import money
from rlmlog.core.settings import Settings
from rlmlog.core.usage import FREE, NOTHING, Tally, Usage, total
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.pricing.costs import price

# Sources round their costs, and add them up in floating point.
_ROUNDING_SHARE, _ROUNDING_USD = Decimal("0.001"), Decimal("0.0001")


def paid_replies(agents: Iterable[SourceAgent]) -> list[ReplyStep]:
    return [step for agent in agents for step in agent.steps if isinstance(step, ReplyStep) and step.usage is not None]


def spent(replies: Iterable[ReplyStep]) -> Usage:
    return total(reply.usage for reply in replies if reply.usage)


def dollars_beyond(stated: float | None, replies: list[ReplyStep], sign: int = 1) -> Decimal | None:
    """By how much a stated cost exceeds that of the calls at list prices or, with a `sign` of -1, falls short of it.

    None if it does not, or if a call has no price.
    """
    if not stated:
        return None
    settings, undated = Settings(), SYSTEM_CLOCK.now()
    costs = [_at_list_price(reply, settings, undated) for reply in replies]
    return None if any(map(_lacks_price, costs)) else _excess(stated, total(costs), sign)


class RunningTotal:
    """The same for replies that go on changing. Each is added up again only if it has changed, and only when asked."""

    def __init__(self) -> None:
        self._changed: dict[int, ReplyStep] = {}
        self._costs: dict[int, Usage] = {}
        self._tally, self._unpriced = Tally(), 0

    def update(self, replies: Iterable[ReplyStep]) -> None:
        """They are known by identity, so the caller must keep them."""
        self._changed.update((id(reply), reply) for reply in replies)

    def tokens(self) -> int:
        return self._sum().total_tokens

    def dollars_beyond(self, stated: float | None) -> Decimal | None:
        known = self._sum()
        return _excess(stated, known, 1) if stated and not self._unpriced else None

    def _sum(self) -> Usage:
        settings, undated = Settings(), SYSTEM_CLOCK.now()
        while self._changed:
            identity, reply = self._changed.popitem()
            was, cost = self._costs.get(identity, NOTHING), _at_list_price(reply, settings, undated)
            self._tally.swap(was, cost)
            self._costs[identity] = cost
            self._unpriced += _lacks_price(cost) - _lacks_price(was)
        return self._tally.usage()


def _at_list_price(reply: ReplyStep, settings: Settings, undated: str) -> Usage:
    return price(reply.usage, reply.model, reply.at or undated, settings, reply.terms)[0] if reply.usage else NOTHING


def _lacks_price(cost: Usage) -> bool:
    return cost.cost_usd is None and cost.total_tokens > 0


def _excess(stated: float, known: Usage, sign: int) -> Decimal | None:
    excess = sign * (money(stated) - (known.cost_usd or FREE))
    return excess if excess > max(_ROUNDING_USD, money(stated) * _ROUNDING_SHARE) else None
