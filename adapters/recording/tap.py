"""Watching the requests that SDKs make inside a framework's run, which has no other way to learn of them.

`send` is wrapped on httpx2's clients, and on httpx's if that is installed. Nothing that is sent or received changes.
"""

import functools
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol

from rlmlog.adapters.providers.event_stream import EventStream
from rlmlog.adapters.recording.apis import ModelRequest, may_be_paid, model_request
from rlmlog.adapters.recording.replies import ReplyReading, charge_for_refusal, was_never_sent
from rlmlog.adapters.recording.session import RECORDING_CLIENTS
from rlmlog.core.ports.provider import Reply
from rlmlog.core.rules.compaction import CHARACTERS_PER_TOKEN
from rlmlog.core.settings import Settings
from rlmlog.core.usage import NOTHING, SERVED_BY, Charge, Usage
from rlmlog.runtime.pricing.table import is_another_model
from rlmlog.runtime.session.model_calls import current_call


class Exchange:
    """One paid request. Its reply has what frameworks drop: the model, the tier and the whole usage."""

    def __init__(self, call: ModelRequest, *, is_billed_elsewhere: bool) -> None:
        self.call, self.is_billed_elsewhere = call, is_billed_elsewhere
        """It goes through a session's recording client, or is made in a block of `Session.call`."""
        self.on_over: Callable[[], object] = lambda: None
        self.is_over = False
        self._response: Any = None
        self._chunks: list[bytes] = []
        self._error: BaseException | None = None
        self._is_read = False

    @property
    def was_answered(self) -> bool:
        return self._response is not None and bool(self._response.is_success)

    def failed(self, error: BaseException) -> None:
        self._error = error
        self._end()

    def answered(self, response: Any) -> None:
        """A body that is still to come is copied as its reader takes it."""
        self._response = response
        if response.is_closed:
            self._chunks, self._is_read = [response.content], True
            self._end()
            return
        read, read_async = response.iter_bytes, response.aiter_bytes

        def copied(*args: Any, **kwargs: Any) -> Iterator[bytes]:
            try:
                for chunk in read(*args, **kwargs):
                    self._keep(chunk)
                    yield chunk
                self._is_read = True
            finally:
                self._end()

        async def copied_async(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
            chunks = read_async(*args, **kwargs)
            try:
                async for chunk in chunks:
                    self._keep(chunk)
                    yield chunk
                self._is_read = True
            finally:
                self._end()
                await chunks.aclose()

        response.iter_bytes, response.aiter_bytes = copied, copied_async

    def _keep(self, chunk: bytes) -> None:
        if not self.is_over:
            self._chunks.append(chunk)
            if chunk.rstrip().endswith(b"data: [DONE]"):  # OpenAI's SDK reads no further.
                self._end()

    def _end(self) -> None:
        if not self.is_over:
            self.is_over = True
            self.on_over()

    def reply(self) -> Reply:
        """As far as it has come."""
        return self._reply(ReplyReading(self.call))

    def unbilled(self) -> Usage:
        """The tokens that a budget counts beyond a lower bound, judged by the text that was sent and received."""
        if self.is_billed_elsewhere or (usage := self._reply(reading := ReplyReading(self.call)).usage).complete:
            return NOTHING
        sent = 0 if usage.total_tokens > usage.output else len(self.call.body) // CHARACTERS_PER_TOKEN
        return Usage(sent, max(reading.received - usage.output, 0))

    def _reply(self, reading: ReplyReading) -> Reply:
        body = b"".join(self._chunks)
        if self._error is not None and was_never_sent(self._error):
            return Reply(text="", usage=NOTHING)
        if self._response is not None and not self.was_answered:
            usage, terms, *_ = charge_for_refusal(self.call, self._response.status_code, body)
            return Reply(text="", usage=usage, terms=terms)
        if self._response is not None and "text/event-stream" in self._response.headers.get("content-type", ""):
            for data in EventStream().feed(body + b"\n\n" * self._is_read):
                reading.take(data)
            return reading.reply() if reading.is_whole() else reading.broken()
        reading.take_whole(body)
        return reading.reply() if self._is_read and not reading.problem else reading.broken()

    def charges(self, settings: Settings, model: str | None = None) -> list[Charge]:
        """Its own is the last. `model` is the framework's name for the model, which may also name its provider."""
        if self.is_billed_elsewhere:
            return [Charge(NOTHING, model=self.call.model)]
        reply, (maker, _, name) = self.reply(), self.call.model.partition("/")
        model, terms = model if model and model.endswith(f"/{name}") else self.call.model, reply.terms or {}
        if reply.served_by and is_another_model(model, reply.served_by, settings):
            terms = terms | {SERVED_BY: reply.served_by}
        others = [work._replace(model=f"{maker}/{work.model}" if work.model else model) for work in reply.other_work]
        return [*others, Charge(reply.usage, terms or None, model)]


class PartOfACall:
    """A `Watch` that leaves its requests to the call that they belong to."""

    def __init__(self, exchanges: list[Exchange], since: int) -> None:
        self._exchanges, self.since = exchanges, since

    async def begin(self, exchange: Exchange) -> None:
        self.begin_blocking(exchange)

    def begin_blocking(self, exchange: Exchange) -> None:
        self._exchanges.append(exchange)

    async def answered(self) -> None:
        pass


class Watch(Protocol):
    """Told of a request before it is sent, by the call that suits the client."""

    since: int
    """When its run or call began, by `time.monotonic_ns`. If one framework runs in another, the later one pays."""

    async def begin(self, exchange: Exchange) -> None: ...

    def begin_blocking(self, exchange: Exchange) -> None: ...

    async def answered(self) -> None: ...


_finders: list[Callable[[], Watch | None]] = []
_sending: ContextVar[bool] = ContextVar("rlmlog_sending", default=False)


def install(find: Callable[[], Watch | None]) -> None:
    """`find` gives the watch for a request that is made here and now, if it is in a run of its framework."""
    for name in () if _finders else ("httpx2", "httpx"):
        with suppress(ImportError):
            module = importlib.import_module(name)
            module.AsyncClient.send = _watched(module.AsyncClient.send)
            module.Client.send = _watched_blocking(module.Client.send)
    _finders.append(find)


def _watch_for(client: object, request: Any) -> tuple[Watch, Exchange] | None:
    """A client that sends through another one makes one request, not two."""
    if _sending.get() or not may_be_paid(request) or not (watches := [*filter(None, (find() for find in _finders))]):
        return None
    body = b""
    with suppress(RuntimeError):  # An upload is streamed.
        body = request.content
    if (call := model_request(request, body)) is None or not call.is_surely_paid:
        return None
    in_a_block = (block := current_call.get()) is not None and not block.tells_its_turns
    exchange = Exchange(call, is_billed_elsewhere=in_a_block or client in RECORDING_CLIENTS)
    return max(watches, key=lambda watch: watch.since), exchange


def _watched(send: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(send)
    async def watched(client: object, request: Any, **options: Any) -> Any:
        if (found := _watch_for(client, request)) is None:
            return await send(client, request, **options)
        watch, exchange = found
        await watch.begin(exchange)
        _sending.set(True)
        try:
            exchange.answered(response := await send(client, request, **options))
        except BaseException as error:
            exchange.failed(error)
            raise
        finally:
            _sending.set(False)
        await watch.answered()
        return response

    return watched


def _watched_blocking(send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def watched(client: object, request: Any, **options: Any) -> Any:
        if (found := _watch_for(client, request)) is None:
            return send(client, request, **options)
        watch, exchange = found
        watch.begin_blocking(exchange)
        _sending.set(True)
        try:
            exchange.answered(response := send(client, request, **options))
        except BaseException as error:
            exchange.failed(error)
            raise
        finally:
            _sending.set(False)
        return response

    return watched
