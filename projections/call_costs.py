"""Each model call with its cost and context size, and the calls that paid again for what was cached."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal, localcontext
from typing import Literal

from msgspec import Struct

from rlmlog.core.events import CallEnded, Compacted, Event, Message, ModelCalled, PromptSet, UsageCorrected
from rlmlog.core.usage import EXACT, FREE, HOURLY_WRITES, SUMMED, UNSPLIT, Terms, Usage

MissCause = Literal["model change", "compaction", "system prompt", "idle", "user message", "context cut", "unknown"]

# Providers cache in blocks of up to about this size, so a smaller shortfall is rounding.
_SMALLEST_MISS = 2048
_CACHE_SECONDS, _HOURLY_CACHE_SECONDS = 300, 3600


class CallCost(Struct, frozen=True, gc=False):
    seq: int
    at: str
    agent: str
    model: str | None
    purpose: str
    is_turn: bool
    """It was sent the agent's context, unlike an `llm_query`, for instance."""
    usage: Usage
    """As last corrected."""
    context_tokens: int | None
    """All that was sent, cached or not. None if that is not known, or if `usage` adds up several calls."""
    inherited: bool
    """A fork copied it, and its source paid."""


class CacheMiss(Struct, frozen=True, gc=False):
    seq: int
    agent: str
    previous: int
    """The turn that had left the prefix in the cache."""
    tokens: int
    """How much of that prefix was paid for again."""
    cause: MissCause
    idle_seconds: int
    extra_usd: Decimal | None
    """What it cost over a hit. None if the call has no rates."""


class ContextGrowth(Struct, frozen=True, gc=False):
    """What an agent's context gained from turn `previous` to turn `seq`."""

    seq: int
    agent: str
    previous: int
    tokens: int


class CostSplit(Struct, frozen=True, gc=False):
    """Dollars. `other` is fees, and costs that were stated without rates."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal
    other: Decimal


class _Call(Struct, gc=False):
    """A call's facts, which a later event may correct. Events are not kept, as they hold text."""

    seq: int
    at: str
    started_at: str
    agent: str
    model: str | None
    purpose: str
    usage: Usage | None
    rates: str | None
    terms: Terms | None
    follows: MissCause | None = None
    """The weightiest thing that happened to the context since the agent's turn before."""
    is_turn: bool = False

    def term(self, name: str) -> int:
        return value if isinstance(value := (self.terms or {}).get(name), int) else 0

    @property
    def sent(self) -> int | None:
        if self.usage is None or self.term(SUMMED):
            return None
        return self.usage.total_tokens - self.usage.output or None

    def prices(self) -> tuple[Decimal, ...] | None:
        """The dollars for its input, output, cache reads and cache writes, and then for one cache read."""
        if self.usage is None or self.usage.cost_usd is None or not self.rates:
            return None
        usage, hourly = self.usage, min(self.term(HOURLY_WRITES), self.usage.cache_write)
        with localcontext(EXACT):
            try:
                fresh, output, read, write, long_write = (Decimal(rate).scaleb(-6) for rate in self.rates.split("/"))
            except (ValueError, ArithmeticError):  # No rule checks them, and another program may have written the log.
                return None
            written = (usage.cache_write - hourly) * write + hourly * long_write
            return usage.input * fresh, usage.output * output, usage.cache_read * read, written, read


class CallCosts:
    """Takes a session's events in order. Ask at the end, as any call may be corrected until then."""

    def __init__(self) -> None:
        self.compactions: dict[str, list[int]] = {}
        self._calls: dict[int, _Call] = {}
        self._started: dict[int, tuple[str, str]] = {}
        self._changes: dict[str, MissCause] = {}
        # LangGraph's calls are billed under a node's name. Their messages come later, and have only their size.
        self._unclaimed: dict[tuple[str, int], _Call] = {}

    def take(self, event: Event) -> None:
        if isinstance(event, ModelCalled):
            self._started[event.seq] = event.at, event.purpose
        elif isinstance(event, Message | CallEnded):
            self._ended(event)
        elif isinstance(event, UsageCorrected) and (call := self._calls.get(event.of)):
            call.usage, call.rates, call.terms = event.usage, event.rates, event.terms
        elif isinstance(event, Compacted):
            self._changes[event.agent] = "compaction"
            self.compactions.setdefault(event.agent, []).append(event.seq)
        elif isinstance(event, PromptSet) and self._changes.get(event.agent) != "compaction":
            self._changes[event.agent] = "system prompt"

    def _ended(self, event: Message | CallEnded) -> None:
        started_at, purpose = self._started.pop(event.call or 0, (event.at, "turn"))
        if isinstance(event, CallEnded):
            purpose = event.purpose
        elif event.role == "user":
            self._changes.setdefault(event.agent, "user message")
        elif event.usage is None and (billed := self._unclaimed.pop((event.agent, event.context_tokens), None)):
            self._count_as_turn(billed)
        if event.usage is None and isinstance(event, Message) and event.role != "assistant":
            return
        facts = event.agent, event.model, purpose, event.usage, event.rates, event.terms
        call = self._calls[event.seq] = _Call(event.seq, event.at, started_at, *facts)
        if purpose == "turn":
            self._count_as_turn(call)
        elif event.usage and event.usage.total_tokens:
            self._unclaimed[event.agent, event.usage.total_tokens] = call

    def _count_as_turn(self, call: _Call) -> None:
        call.is_turn = True
        if call.sent:
            call.follows = self._changes.pop(call.agent, None)

    def calls(self, forked_at: int) -> list[CallCost]:
        return [
            CallCost(
                one.seq,
                one.at,
                one.agent,
                one.model,
                one.purpose,
                one.is_turn,
                one.usage,
                one.sent,
                one.seq < forked_at,
            )
            for one in self._calls.values()
            if one.usage is not None
        ]

    def split(self) -> CostSplit:
        sums = [FREE] * 5
        with localcontext(EXACT):
            for call in self._calls.values():
                cost = (call.usage and call.usage.cost_usd) or FREE
                parts = (call.prices() or ())[:4]
                if not parts or sum(parts) > cost:
                    parts = (FREE,) * 4
                sums = [so_far + part for so_far, part in zip(sums, (*parts, cost - sum(parts)), strict=True)]
        return CostSplit(*sums)

    def growth(self) -> list[ContextGrowth]:
        return [
            ContextGrowth(call.seq, call.agent, before.seq, gained)
            for before, call in self._successive_turns()
            if (gained := (call.sent or 0) - (before.sent or 0)) > 0
        ]

    def cache_misses(self) -> list[CacheMiss]:
        misses: list[CacheMiss] = []
        reading = {call.model for call in self._calls.values() if call.usage and call.usage.cache_read}
        writing = {call.model for call in self._calls.values() if call.usage and call.usage.cache_write}
        lifetimes: dict[str, int] = {}
        for before, call in self._successive_turns():
            assert before.usage is not None and call.usage is not None
            if before.usage.cache_write:
                lifetimes[call.agent] = _HOURLY_CACHE_SECONDS if before.term(HOURLY_WRITES) else _CACHE_SECONDS
            # A model that has hits but reports no writes caches all that it is sent.
            is_automatic = before.model in reading and before.model not in writing
            cached = before.usage.cache_read + before.usage.cache_write + before.usage.input * is_automatic
            tokens = min(cached, call.sent or 0) - call.usage.cache_read
            if tokens >= _SMALLEST_MISS and not call.term(UNSPLIT):
                idle = _seconds_between(before.started_at, call.started_at)
                cause = _cause(before, call, idle > lifetimes.get(call.agent, _CACHE_SECONDS))
                misses.append(CacheMiss(call.seq, call.agent, before.seq, tokens, cause, idle, _extra(call, tokens)))
        return misses

    def _successive_turns(self) -> Iterator[tuple[_Call, _Call]]:
        """Only turns extend a context. Other calls, such as `llm_query`, need share nothing with the one before."""
        latest: dict[str, _Call] = {}
        for call in self._calls.values():
            if call.is_turn and call.sent:
                if call.agent in latest:
                    yield latest[call.agent], call
                latest[call.agent] = call


def _seconds_between(first: str, second: str) -> int:
    try:
        return max(int((datetime.fromisoformat(second) - datetime.fromisoformat(first)).total_seconds()), 0)
    except (ValueError, TypeError):
        return 0


def _cause(before: _Call, call: _Call, has_expired: bool) -> MissCause:
    if call.model != before.model:
        return "model change"
    if has_expired and call.follows in (None, "user message"):
        return "idle"
    if call.follows:
        return call.follows
    return "context cut" if (call.sent or 0) < (before.sent or 0) else "unknown"


def _extra(call: _Call, tokens: int) -> Decimal | None:
    """A prompt is read, then written, then plain input, so the prefix that was lost is first among the writes."""
    if call.usage is None or (prices := call.prices()) is None:
        return None
    fresh, _, _, written, one_read = prices
    rewritten = min(tokens, call.usage.cache_write)
    with localcontext(EXACT):
        paid = written * rewritten / (call.usage.cache_write or 1)
        paid += fresh * (tokens - rewritten) / (call.usage.input or 1)
        return max(paid - one_read * tokens, FREE).quantize(Decimal("1e-12"))
