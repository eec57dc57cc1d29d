"""The HTTP requests in a `durable` block: those behind a model request, and those that a tool makes by itself."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from rlmlog.adapters.recording.session import Session
from rlmlog.adapters.recording.tap import Exchange
from rlmlog.core.errors import RlmlogError
from rlmlog.core.ports.provider import Reply
from rlmlog.core.settings import Settings
from rlmlog.core.usage import NOTHING, Charge
from rlmlog.runtime.session import blocking
from rlmlog.runtime.session.model_calls import CallBlock


def bill_as_sent(call: CallBlock, exchanges: list[Exchange], settings: Settings) -> None:
    """They show retries, the attempts of a fallback, and what Pydantic AI drops from the usage."""
    reply, name = call.replied, (call.served_by or "").partition("/")[2]
    same = (one for one in reversed(exchanges) if reply and one.was_answered and _is_source(one, reply, name))
    own = next(same, None)
    call.further = [charge for one in exchanges if one is not own for charge in one.charges(settings)]
    call.unbilled = sum((one.unbilled() for one in exchanges), NOTHING)
    if own is not None and reply is not None and own.is_billed_elsewhere:
        call.replied = None
    elif own is not None and reply is not None:
        *others, charge = own.charges(settings)
        call.replied, call.served_by = replace(reply, usage=charge.usage, terms=charge.terms), charge.model
        call.further += others
    elif exchanges and reply is None:
        call.spent_in_vain = Charge(NOTHING)


def _is_source(exchange: Exchange, reply: Reply, model: str) -> bool:
    seen = exchange.reply()
    names = (seen.served_by, exchange.call.model.partition("/")[2])
    return model in names or seen.usage.total_tokens == reply.usage.total_tokens


class ToolRequest:
    """One that is no part of a model request, such as that of an agent without `Durability`."""

    def __init__(self, session: Session, agent: str, since: int) -> None:
        self._session, self._agent, self._loop, self.since = session, agent, session.loop, since

    async def begin(self, exchange: Exchange) -> None:
        if exchange.is_billed_elsewhere:
            return
        if blocking.runs_here(self._loop):
            await self._start(exchange)
        else:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._start(exchange), self._loop))

    def begin_blocking(self, exchange: Exchange) -> None:
        if exchange.is_billed_elsewhere:
            return
        if blocking.runs_here(self._loop):  # The loop stands still, so its start cannot be waited for.
            call = self._call_for(exchange)
            call.stage_start()
            exchange.on_over = partial(self._on_loop, partial(self._end, call, exchange))
        else:
            blocking.wait(partial(self._start, exchange), self._loop)

    async def answered(self) -> None:
        if blocking.runs_here(self._loop):
            await self._session.journal.sync()

    def _call_for(self, exchange: Exchange) -> CallBlock:
        return self._session.call(self._agent, model=exchange.call.model, purpose="model_call")

    async def _start(self, exchange: Exchange) -> None:
        await (call := self._call_for(exchange)).start()
        exchange.on_over = partial(self._on_loop, partial(self._end, call, exchange))

    def _on_loop(self, work: Callable[[], None]) -> None:
        if blocking.runs_here(self._loop):
            work()
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(work)

    def _end(self, call: CallBlock, exchange: Exchange) -> None:
        *call.further, own = exchange.charges(self._session.journal.state.settings)
        call.replied, call.served_by = Reply(text="", usage=own.usage, terms=own.terms), own.model
        call.unbilled = exchange.unbilled()
        with suppress(RlmlogError):  # The session has closed, and the call stays a lower bound.
            self._session.journal.stage(call.ending(None))
