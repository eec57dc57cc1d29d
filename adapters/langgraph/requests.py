"""The HTTP requests of a graph's run: those behind LangChain's calls, and those that a node makes by itself."""

import asyncio
from collections.abc import Sequence

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.langgraph.calls import ModelCall, PendingWrite
from rlmlog.adapters.langgraph.charges import Charges
from rlmlog.adapters.langgraph.runs import SeenReply
from rlmlog.adapters.langgraph.steps import Place, RunnableStep
from rlmlog.adapters.recording.tap import Exchange
from rlmlog.core.events import NO_BODY
from rlmlog.core.settings import Settings
from rlmlog.core.usage import NOTHING, Charge
from rlmlog.runtime.session import blocking


def as_sent(reported: Charges, exchanges: Sequence[Exchange], model: str | None, *, is_alone: bool) -> Charges:
    """A call's charges, mended from its requests: they show retries, and what LangChain drops from a stream's usage.

    Unless the call `is_alone`, other calls' requests may be among them, and those calls report their own tokens.
    """
    if exchanges and all(exchange.is_billed_elsewhere for exchange in exchanges):
        return (Charge(NOTHING),)
    seen, tokens = [exchange.charges(Settings(), model) for exchange in exchanges], reported[0].usage.total_tokens
    same = (one for one in reversed(seen) if one[-1].usage.total_tokens == tokens or (is_alone and not tokens))
    if (own := next(same, None)) is not None:
        reported = (own[-1], *own[:-1])
    elif tokens:  # Its reply came in a form that only LangChain could read.
        own = next(
            (one for one, exchange in zip(seen[::-1], exchanges[::-1], strict=True) if exchange.was_answered), None
        )
    others = (charge for one in seen if one is not own for charge in one)
    return *reported, *(one for one in others if one.usage != NOTHING and (is_alone or not one.usage.total_tokens))


class OwnRequest:
    """One that is made without LangChain's models, such as for embeddings or with a provider's own client."""

    def __init__(self, step: RunnableStep, place: Place) -> None:
        self._place, self._purpose = place, as_label(step.tool[0] if step.tool else step.node)
        self.since = step.since

    async def begin(self, exchange: Exchange) -> None:
        try:
            await asyncio.shield(asyncio.wrap_future(self._start(exchange)))
        except BaseException as error:
            exchange.failed(error)
            raise

    def begin_blocking(self, exchange: Exchange) -> None:
        started = self._start(exchange)
        if not blocking.runs_here(self._place.calls.loop):
            self._place.calls.wait(started)

    async def answered(self) -> None:
        pass

    def _start(self, exchange: Exchange) -> PendingWrite:
        calls, thread, run, namespace = self._place
        call = ModelCall(thread, namespace, run, exchange.call.model, self._purpose)

        def end() -> None:
            *others, own = exchange.charges(Settings())
            # A message that the node builds from it is not billed again.
            run.replies[object()] = SeenReply((reply := exchange.reply()).text.strip(), reply.usage.total_tokens)
            if not calls.is_closed:
                calls.end(call, "ok" if exchange.was_answered else "failed", (own, *others), own.model, NO_BODY)

        exchange.on_over = end
        return calls.start(call)
