"""Model calls that the caller's own code makes: each has its start on the log, and then its end and its bill."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput, LimitReached, NotAllowed, StoreError
from rlmlog.core.events import (
    NO_BODY,
    Body,
    CallEnded,
    CallOutcome,
    Event,
    Message,
    Metered,
    ModelCalled,
    Rule,
    ToolCall,
    ToolResult,
)
from rlmlog.core.ports.provider import Reply, Request
from rlmlog.core.rules import budgets, lifecycle, recovery
from rlmlog.core.rules.accounting import charge
from rlmlog.core.state import Agent
from rlmlog.core.text import error_text
from rlmlog.core.usage import CUT_OFF, NOTHING, UNKNOWN, Charge, Terms, Usage
from rlmlog.core.vendor_usage import charges_of
from rlmlog.runtime.agents.call_bills import CallBills
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter, price
from rlmlog.runtime.session import arguments

_LONGEST_ERROR = 2000
_PUT_ASIDE_SECONDS = 1


class CallRules:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state, self._bills = journal, journal.state, CallBills(journal)
        self._own: dict[int, float | None] = {}
        """This writer's calls in flight, with the time since which each has waited for its caller to read on."""
        self._queue, self._has_changed = asyncio.Lock(), asyncio.Event()

    async def wait_for_room(self) -> None:
        """Until the calls in flight cannot use up the rest of a budget. Stage the call at once afterwards.

        A caller that has put a stream aside may be waiting for this very call, so such a stream holds up nothing.
        """
        state, clock = self._state, asyncio.get_running_loop().time
        if (state.settings.max_total_tokens, state.settings.max_cost_usd) == (None, None) or current_call.get():
            return
        async with self._queue:
            while budgets.must_wait(state, self._bills.overrun, sys.maxsize) and any(
                since is None or clock() - since < _PUT_ASIDE_SECONDS for since in self._own.values()
            ):
                self._has_changed.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_changed.wait(), _PUT_ASIDE_SECONDS)

    def waits_for_caller(self, called: ModelCalled, is_waiting: bool) -> None:
        if called.seq in self._own:
            self._own[called.seq] = asyncio.get_running_loop().time() if is_waiting else None

    def started(self, called: ModelCalled, request_bytes: int = 0, settings: Mapping[str, Any] = {}) -> Rule:
        """`settings` are the request's, such as its limit on output."""
        request = Request(model=called.model, system=None, turns=[], extra_body=dict(settings))
        called.reserve, called.estimate_usd = self._bills.worst_case(request, request_bytes)
        called.estimate = request_bytes // 4
        yield called
        self._own[called.seq] = None

    def abandoned(self) -> Rule:
        """Ends the calls that are still in flight when the session closes."""
        for seq in list(self._own):
            del self._own[seq]
            yield from recovery.interrupt_call(self._state, seq, CUT_OFF)

    def _leave(self, called: ModelCalled) -> None:
        self._own.pop(called.seq, None)
        self._has_changed.set()

    def passed_over(self, called: ModelCalled) -> Rule:
        """Ends a call that another has billed."""
        self._leave(called)
        yield CallEnded(agent=called.agent, call=called.seq, model=called.model, purpose=called.purpose, outcome="ok")

    def further(self, agent: Agent, charges: Iterable[Charge], model: str | None) -> Rule:
        """Bills other work that was part of a call. It is of `model` unless it names its own."""
        for work in charges:
            if work.usage != NOTHING:
                ended = CallEnded(
                    agent=agent.id, model=work.model or model, purpose=work.purpose or "retry", outcome="ok"
                )
                meter(ended, work, self._journal.now, self._state.settings)
                yield from charge(agent, ended)

    def admit(self, agent: Agent, model: str, terms: Terms | None = None) -> Rule:
        """Raises before it yields, if the call must not be made."""
        state = self._state
        if agent.gone or agent.status in ("failed", "cancelled"):
            raise NotAllowed(f"{agent.name} was stopped ({agent.status}), so it cannot call a model")
        if spent := budgets.exhausted(state):
            raise LimitReached(f"the call was not made, as {spent}: open the session with a higher limit")
        if state.settings.max_cost_usd is not None:
            probe, _ = price(Usage(1), model, self._journal.now, state.settings, terms)
            if any(one.code == missing.NO_PRICE for one in probe.missing):
                raise LimitReached(
                    f"{model} has no known price, so max_cost_usd cannot hold: open the session with "
                    f'models={{"{model}": {{"input_price": ..., "output_price": ...}}}}'
                )
        yield from lifecycle.put_to_work(state, agent)

    def replied(self, called: ModelCalled, reply: Reply, *, in_context: bool) -> Rule:
        """Other models' work in the call, and then its own end."""
        self._leave(called)
        agent = self._state.agents[called.agent]
        *others, own = self._bills.replied(called, "ok", reply)
        for other in others:
            yield from charge(agent, other)
        if not in_context:
            yield from charge(agent, own)
            return
        calls = {call.id: call for call in reply.tool_calls}
        for reused in calls.keys() & agent.open_tools.keys():  # Some servers give every call the same id.
            yield ToolResult(agent=agent.id, tool_call=reused, outcome="unknown")
        body = arguments.body(reply.text, reply.data, tuple(calls.values()), reply.raw_usage)
        message = Message(agent=agent.id, role="assistant", tool_calls=tuple(calls), call=called.seq, body=body)
        message.model, message.usage, message.rates = own.model, own.usage, own.rates
        message.terms, message.guess = own.terms, own.guess
        yield from charge(agent, message)

    def failed(
        self, called: ModelCalled, outcome: CallOutcome, spent: Charge, error: str = "", received: int = 0
    ) -> Rule:
        """`received` is the tokens that had come, which a budget counts."""
        self._leave(called)
        body = Body(error[:_LONGEST_ERROR]) if error else NO_BODY
        yield from charge(self._state.agents[called.agent], self._bills.ended(called, outcome, spent, body, received))


class CallBlock:
    """One model call, as `Session.call` gives it. Its start is durable on entry, and its end on exit."""

    def __init__(self, journal: Journal, rules: CallRules, agent: str, model: str | None, purpose: str) -> None:
        self._journal, self._rules, self._agent, self._model, self.purpose = journal, rules, agent, model, purpose
        self._called: ModelCalled | None = None
        self.replied: Reply | None = None
        self.served_by: str | None = None
        self.spent_in_vain = Charge(CUT_OFF)
        """What it cost if it ends in an error."""
        self.further: list[Charge] = []
        self.unbilled = NOTHING
        """The tokens that its requests seem to have used beyond what they state. Only budgets count them."""
        self.at_the_wire: list[Reply | None] = []
        """For each request that a recording client has billed meanwhile, its reply if it had one."""
        self.tells_its_turns = False

    def reply(
        self, text: str = "", *, usage: Usage | None = None, tool_calls: Sequence[ToolCall] = (), data: Any = None
    ) -> None:
        """Say what came back. It is recorded when the block ends, and a later `reply` replaces an earlier one."""
        own, *others = charges_of(UNKNOWN if usage is None else usage)
        body = arguments.body(text, data, arguments.tool_calls(tool_calls))
        self.replied = Reply(
            text=body.text,
            tool_calls=body.tool_calls,
            data=body.data,
            usage=own.usage,
            terms=own.terms,
            other_work=tuple(others),
        )

    async def __aenter__(self) -> Self:
        await self.start()
        self._outer = current_call.get()
        current_call.set(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        current_call.set(self._outer)
        await self._journal.commit(self.ending(error))

    @contextmanager
    def current(self) -> Iterator[None]:
        token = current_call.set(self)
        try:
            yield
        finally:
            current_call.reset(token)

    async def start(self, news: Callable[[Agent], Iterable[Event]] | None = None, key: str | None = None) -> None:
        await self._rules.wait_for_room()
        called = self.stage_start(news, key)
        try:
            await self._journal.sync()
        except BaseException:
            self._called = None
            with suppress(StoreError):
                self._journal.stage(self._rules.failed(called, "cancelled", Charge(NOTHING)))
            raise

    def stage_start(
        self, news: Callable[[Agent], Iterable[Event]] | None = None, key: str | None = None
    ) -> ModelCalled:
        """`news` gives the turns that lead to the call. A later attempt with the same `key` leaves them out."""
        agent = self._journal.state.agent(self._agent)
        if (model := self._model or agent.model) is None:
            raise InvalidInput('a call needs its model, such as model="openai/gpt-6.2-sol"')
        model, purpose = arguments.label(model, "model"), arguments.label(self.purpose, "purpose")
        called = ModelCalled(agent=agent.id, model=model, purpose=purpose)
        is_first, self.tells_its_turns = key not in self._journal.state.keys, news is not None
        told, rules = news(agent) if news and is_first else (), self._rules
        self._journal.stage(rules.admit(agent, model), told, rules.started(called), key=key if is_first else None)
        self._called = called
        return called

    def ending(self, error: BaseException | None) -> Rule:
        called, self._called, journal = self._called, None, self._journal
        if called is None:
            return
        for event in self._ending(called, error):
            if self.unbilled.total_tokens and isinstance(event, Metered) and event.call == called.seq:
                priced, _ = price(self.unbilled, event.model, journal.now, journal.state.settings, None)
                event.guess = replace(self.unbilled, cost_usd=priced.cost_usd)
            yield event

    def _ending(self, called: ModelCalled, error: BaseException | None) -> Rule:
        rules = self._rules
        yield from rules.further(self._journal.state.agents[called.agent], self.further, called.model)
        if self._was_billed_at_the_wire(error):
            yield from rules.passed_over(called)
        elif self.replied is not None:
            served = replace(called, model=self.served_by or called.model)
            yield from rules.replied(served, self.replied, in_context=self.purpose == "turn")
        elif error is None:
            yield from rules.replied(called, Reply(text=""), in_context=False)
        else:
            yield from rules.failed(called, outcome_of(error), self.spent_in_vain, error_text(error))

    def _was_billed_at_the_wire(self, error: BaseException | None) -> bool:
        """The block may also have made a call of another kind, so that is only so if what it says agrees."""
        if (own := self.replied) is None:
            return any(self.at_the_wire) if error is None else self.at_the_wire[-1:] == [None]
        tokens, seen = own.usage.total_tokens, list(filter(None, self.at_the_wire))
        if not tokens:
            return any(reply.text == own.text for reply in seen)
        return tokens in (*(counts := [reply.usage.total_tokens for reply in seen]), sum(counts))


current_call: ContextVar[CallBlock | None] = ContextVar("rlmlog call", default=None)
"""The call under way in this task. If its request goes through a recording client, only that bills it."""


def outcome_of(error: BaseException) -> CallOutcome:
    return "failed" if isinstance(error, Exception) else "cancelled"
