"""Making a model call: the budget gate, the one retry layer, and a record of every attempt."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.errors import NotAllowed, RunPaused, StoreError
from rlmlog.core.events import NO_BODY, ROOT, Body, CallEnded, CallOutcome, Event, ModelCalled, PauseCause, Paused
from rlmlog.core.ports.provider import Provider, ProviderError, Reply, Request, Turn
from rlmlog.core.rules import budgets
from rlmlog.core.rules.accounting import charge
from rlmlog.core.rules.compaction import estimate_tokens, text_tokens
from rlmlog.core.state import Agent
from rlmlog.core.usage import (
    CUT_OFF,
    FREE,
    HOURLY_WRITES,
    MAX_TOKENS,
    NOTHING,
    SERVED_BY,
    UNKNOWN,
    Charge,
    Terms,
    Usage,
    with_hourly_writes,
)
from rlmlog.runtime.agents import requests
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter, price
from rlmlog.runtime.pricing.table import is_another_model

LONGEST_BACKOFF_SECONDS = 30
LONGEST_RETRY_AFTER_SECONDS = 60
_UNSEEN_REPLY_TOKENS = 4096
# A reply of this size cannot have had no tokens.
_SURELY_PAID_TOKENS = 32

# Turns a reply into the events that end its call. It is given a `call_ended` with the usage, to commit or to replace.
Closer = Callable[[Reply, CallEnded], Iterable[Event]]


class RunEnded(NotAllowed):
    """The agent was stopped while this work was on its way."""

    def __init__(self) -> None:
        super().__init__("your run has ended, so no call was made")


class ModelCalls:
    def __init__(self, journal: Journal, provider: Provider) -> None:
        self._journal, self._state, self._provider = journal, journal.state, provider
        self.on_text: Callable[[str, str], None] | None = None
        """Gets an agent's id and each piece of its turn's text as it streams, before any of it is durable."""
        self._queue: list[tuple[bool, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._pause: RunPaused | None = None
        self._pausing = asyncio.Event()
        self._skills: Event | None = None
        self._overrun = budgets.Overrun()
        self._terms: dict[str, Terms] = {}

    @property
    def paused(self) -> RunPaused | None:
        return self._pause

    def unpause(self) -> None:
        self._pause = None
        self._pausing.clear()

    def pause(self, cause: PauseCause, reason: str) -> RunPaused:
        """Calls in flight finish; no other starts."""
        if self._pause is None:
            limit = budgets.reached_limit(self._state) if cause == "budget" else None
            self._pause = RunPaused(self._journal.session, cause, self._journal.secrets.masked_output(reason), limit)
            self._journal.stage([Paused(agent=ROOT, cause=cause, body=Body(reason))])
            self._pausing.set()
            self._next_in_line()
        return RunPaused(self._pause.session, self._pause.cause, self._pause.reason, self._pause.limit)

    async def call(
        self,
        agent: Agent,
        model: str,
        purpose: str,
        recipe: Recipe,
        close: Closer,
        context: Sequence[Turn] = (),
        size: int = 0,
    ) -> Reply:
        """Returns once the reply is durable. Raises `ProviderError` if refused for good, `RunPaused` or `RunEnded`.

        `size` is the request's tokens, where the caller knows them better than an estimate does.
        """
        run = agent.run
        turns = tuple((role, self._journal.secrets.masked(text)) for role, text in recipe.turns)
        recipe = msgspec.structs.replace(recipe, turns=turns, rendering=requests.RENDERING)
        request = await requests.build(self._state, agent, model, recipe, self._fetch, context)
        body = self._provider.render(request)
        recipe = msgspec.structs.replace(recipe, sha256=sha256(body).hexdigest())
        size = size or _estimate(request)
        worst = _worst_case(request, body, size)
        for attempt in itertools.count():
            called = ModelCalled(
                agent=agent.id,
                model=model,
                purpose=purpose,
                estimate=size,
                estimate_usd=self._cost_under_a_limit(worst, model, _dearer_terms(request)),
                reserve=worst.total_tokens,
                body=Body(data=msgspec.to_builtins(recipe)),
            )
            await self._enter(agent, run, called)
            if recipe.turns:
                recipe = msgspec.structs.replace(recipe, turns=(), turns_in=called.seq)
            try:
                return await self._attempt(agent, run, called, body, close)
            except ProviderError as error:
                await self._before_retry(error, attempt)
        raise AssertionError("unreachable")

    async def skills_tokens(self) -> int:
        return text_tokens((await self._fetch(self._state.skills)).text) if self._state.skills else 0

    async def _fetch(self, seq: int) -> Event:
        if seq != self._state.skills:
            return await self._journal.fetch(seq)
        if self._skills is None or self._skills.seq != seq:
            self._skills = await self._journal.fetch(seq)
        return self._skills

    def _cost_under_a_limit(self, usage: Usage, model: str, asked: Terms | None = None) -> Decimal | None:
        """At the dearest of the usual terms, those asked for, and those that the model was last served at."""
        settings = self._state.settings
        if settings.max_cost_usd is None:
            return None
        terms = [None, *filter(None, (asked, self._terms.get(model)))]
        return max(price(usage, model, self._journal.now, settings, one)[0].cost_usd or FREE for one in terms)

    def _ended(self, called: ModelCalled, outcome: CallOutcome, work: Charge, body: Body, received: int) -> CallEnded:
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
        self._overrun = self._overrun.after(called, usage)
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

    async def _enter(self, agent: Agent, run: int, called: ModelCalled) -> None:
        """Wait for a place, and take it by staging the call."""
        arrival = next(self._arrivals)
        queued = bool(self._queue)
        try:
            while queued or (not self._pause and budgets.must_wait(self._state, self._overrun)):
                place = asyncio.get_running_loop().create_future()
                # Agents that have begun go first: they finish and free their kernels before others start theirs.
                heapq.heappush(self._queue, (not agent.last_cell, arrival, place))
                if queued:
                    self._next_in_line()
                await place
                queued = False
            if agent.run != run or not agent.working:
                raise RunEnded
            if (reason := budgets.exhausted(self._state) or "") or self._pause:
                raise self.pause("budget", reason)
            self._journal.stage([called])
        finally:
            self._next_in_line()

    def _next_in_line(self) -> None:
        while self._queue and (self._pause or not budgets.must_wait(self._state, self._overrun)):
            place = heapq.heappop(self._queue)[2]
            if not place.done():
                place.set_result(None)
                return

    async def _attempt(self, agent: Agent, run: int, called: ModelCalled, body: bytes, close: Closer) -> Reply:
        streamed = 0

        def ended(outcome: CallOutcome, work: Charge, text: str = "") -> CallEnded:
            return self._ended(called, outcome, work, Body(text), streamed)

        def stopped() -> bool:
            return agent.run != run or agent.status in ("failed", "cancelled", "deleted")

        def on_text(text: str) -> None:
            nonlocal streamed
            streamed += text_tokens(text)
            if self.on_text and called.purpose == "turn":
                self.on_text(agent.id, text)

        spent = NOTHING
        try:
            await self._journal.sync()
            if stopped():
                raise RunEnded
            spent = CUT_OFF
            stall = self._state.settings.stall_seconds
            reply = await self._provider.send(called.model, body, stall_seconds=stall, on_text=on_text)
        except ProviderError as error:
            self._end(charge(agent, ended("failed", Charge(error.usage, error.terms), str(error))))
            if error.failure == "quota" or error.failure == "key":
                self.pause(error.failure, str(error))  # At once, before the next in line tries too.
            await self._journal.sync()
            if stopped():
                raise RunEnded from None
            raise
        except BaseException:
            with contextlib.suppress(StoreError):
                self._end(charge(agent, ended("cancelled" if stopped() else "interrupted", Charge(spent))))
            raise
        late = stopped()
        outcome: CallOutcome = "cancelled" if late else "ok"
        usage, terms = reply.usage, with_hourly_writes(reply.terms, reply.cache_write_1h)
        is_counted = usage.complete and usage.output
        received = 0 if is_counted else estimate_tokens([Turn("assistant", reply.text, reply.tool_calls)])
        if usage.complete and usage.total_tokens and received > _SURELY_PAID_TOKENS:
            usage = usage.lacking(missing.PLACEHOLDER)
        if reply.served_by and is_another_model(called.model, reply.served_by, self._state.settings):
            terms = {**(terms or {}), SERVED_BY: reply.served_by}
        own = Charge(usage, terms)
        record = self._ended(called, outcome, own, Body(reply.text, raw_usage=reply.raw_usage), received)
        others = (charge(agent, self._ended(called, outcome, work, NO_BODY, 0)) for work in reply.other_work)
        self._end(itertools.chain(*others, charge(agent, record) if late else close(reply, record)))
        await self._journal.sync()
        if late:
            raise RunEnded
        return reply

    def _end(self, events: Iterable[Event]) -> None:
        self._journal.stage(events)
        self._next_in_line()

    async def _before_retry(self, error: ProviderError, attempt: int) -> None:
        if error.failure in ("refused", "withheld", "overflow"):
            raise error
        if self._pause or attempt >= self._state.settings.max_retries:
            raise self.pause("outage", f"{error} ({attempt + 1} attempts)") from None
        backoff = min(2 ** min(attempt, 10), LONGEST_BACKOFF_SECONDS)
        jitter = self._journal.clock.jitter()
        wait = backoff * (1 + jitter) / 2
        if error.retry_after is not None:
            wait = min(error.retry_after * (1 + jitter / 4), LONGEST_RETRY_AFTER_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                await self._pausing.wait()


def _estimate(request: Request) -> int:
    return text_tokens(request.system or "") + estimate_tokens(request.turns)


def _worst_case(request: Request, body: bytes, size: int) -> Usage:
    """A token has at least one byte, and input is dearest as a cache write."""
    limits = (request.extra_body.get(name) for name in ("max_tokens", "max_completion_tokens"))
    stated = [limit for limit in (request.max_output_tokens, *limits) if type(limit) is int and limit > 0]
    samples = samples if type(samples := request.extra_body.get("n")) is int and samples > 1 else 1
    return Usage(0, samples * max(stated, default=budgets.LONGEST_REPLY_TOKENS), 0, max(len(body), size))


def _dearer_terms(request: Request) -> Terms:
    """What a request asks for that may raise its price."""
    asked = {name: request.extra_body.get(name) for name in ("service_tier", "speed", "inference_geo")}
    terms: Terms = {name: value for name, value in asked.items() if isinstance(value, str)}
    return terms | {HOURLY_WRITES: MAX_TOKENS} if request.extra_body.get("cache_control") else terms
