"""What a model call may cost before it is made, and what it has cost after."""

from decimal import Decimal

from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.events import NO_BODY, Body, CallEnded, CallOutcome, ModelCalled
from rlmlog.core.ports.provider import Reply, Request, Turn
from rlmlog.core.rules import budgets
from rlmlog.core.rules.compaction import estimate_tokens
from rlmlog.core.usage import (
    FREE,
    HOURLY_WRITES,
    MAX_TOKENS,
    PRICE_SETTINGS,
    SERVED_BY,
    UNKNOWN,
    Charge,
    Terms,
    Usage,
    with_hourly_writes,
)
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter, price
from rlmlog.runtime.pricing.table import is_another_model

_UNSEEN_REPLY_TOKENS = 4096
# A reply of this size cannot have had no tokens.
_SURELY_PAID_TOKENS = 32
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def stated_limits(request: Request) -> list[int]:
    limits = (request.max_output_tokens, *map(request.extra_body.get, _LIMIT_FIELDS))
    return [limit for limit in limits if type(limit) is int and limit > 0]


class CallBills:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state
        self.overrun = budgets.Overrun()
        self._terms: dict[str, Terms] = {}

    def worst_case(self, request: Request, input_tokens: int) -> tuple[int, Decimal | None]:
        """In tokens and, under a limit on cost, in dollars. Input is dearest as a cache write."""
        extra = request.extra_body
        samples = samples if type(samples := extra.get("n")) is int and samples > 1 else 1
        usage = Usage(0, samples * max(stated_limits(request), default=budgets.LONGEST_REPLY_TOKENS), 0, input_tokens)
        asked: Terms = {name: extra[name] for name in PRICE_SETTINGS if type(extra.get(name)) is str}
        asked |= {HOURLY_WRITES: MAX_TOKENS} if extra.get("cache_control") else {}
        return usage.total_tokens, self._cost_under_a_limit(usage, request.model, asked)

    def replied(self, called: ModelCalled, outcome: CallOutcome, reply: Reply) -> list[CallEnded]:
        """Other models' work in the call, and then its own end."""
        usage, terms = reply.usage, with_hourly_writes(reply.terms, reply.cache_write_1h)
        is_counted = usage.complete and usage.output
        received = 0 if is_counted else estimate_tokens([Turn("assistant", reply.text, reply.tool_calls)])
        if usage.complete and usage.total_tokens and received > _SURELY_PAID_TOKENS:
            usage = usage.lacking(missing.PLACEHOLDER)
        if reply.served_by and is_another_model(called.model, reply.served_by, self._state.settings):
            terms = {**(terms or {}), SERVED_BY: reply.served_by}
        own = self.ended(called, outcome, Charge(usage, terms), Body(reply.text, raw_usage=reply.raw_usage), received)
        return [*(self.ended(called, outcome, work, NO_BODY, 0) for work in reply.other_work), own]

    def ended(self, called: ModelCalled, outcome: CallOutcome, work: Charge, body: Body, received: int) -> CallEnded:
        """`received` is the tokens that the reply's text suggests."""
        model = f"{called.model.partition('/')[0]}/{work.model}" if work.model else called.model
        ended = CallEnded(agent=called.agent, model=model, purpose=work.purpose or called.purpose, outcome=outcome)
        meter(ended, work, called.at, self._state.settings)
        if work.purpose:
            return ended
        usage, ended.call, ended.body = ended.usage or UNKNOWN, called.seq, body
        if not usage.complete:
            ended.guess = self._guess(called, usage, received)
        elif work.terms and usage.cost_usd is not None:
            self._terms[model] = {name: value for name, value in work.terms.items() if isinstance(value, str)}
        self.overrun = self.overrun.after(called, usage)
        return ended

    def _guess(self, called: ModelCalled, usage: Usage, received: int) -> Usage:
        """What a budget counts for a call beyond its lower bound."""
        codes = {one.code for one in usage.reasons}
        if missing.GATEWAY in codes:
            received = _UNSEEN_REPLY_TOKENS
        elif codes <= {*missing.OF_PRICE, missing.UNKNOWN_FIELD}:
            received = 0
        unbilled = Usage(0 if usage.total_tokens > usage.output else called.estimate, max(received - usage.output, 0))
        unpriced = unbilled if usage.cost_usd is not None else replace(usage + unbilled, cost_usd=None)
        return Usage(unbilled.input, unbilled.output, cost_usd=self._cost_under_a_limit(unpriced, called.model))

    def _cost_under_a_limit(self, usage: Usage, model: str, asked: Terms | None = None) -> Decimal | None:
        """At the dearest of the usual terms, those asked for, and those that the model was last served at."""
        settings = self._state.settings
        if settings.max_cost_usd is None:
            return None
        terms = [None, *filter(None, (asked, self._terms.get(model)))]
        return max(price(usage, model, self._journal.now, settings, one)[0].cost_usd or FREE for one in terms)
