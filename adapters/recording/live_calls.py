"""One live call, from its reply's first byte to its end on the log."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx2
from msgspec.structs import replace

from rlmlog.adapters.providers.event_stream import EventStream
from rlmlog.adapters.providers.failures import describe, usage_of_refusal
from rlmlog.adapters.recording.apis import ModelRequest
from rlmlog.adapters.recording.readers import UsageReader
from rlmlog.adapters.recording.recording import Recording, Served
from rlmlog.adapters.recording.streams import EventSplitter, packed
from rlmlog.core import missing
from rlmlog.core.events import ModelCalled
from rlmlog.core.ports.provider import ProviderError, Reply
from rlmlog.core.text import error_text
from rlmlog.core.usage import NOTHING, UNKNOWN, Charge, Usage
from rlmlog.core.vendor_usage import with_tool_fees
from rlmlog.runtime.session import arguments
from rlmlog.runtime.session.model_calls import outcome_of

_NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
)
_LAST_EVENTS_SECONDS = 2


class LiveCall(httpx2.AsyncByteStream):
    """As a stream, it passes the server's events on, and the last only once the reply is durable."""

    def __init__(self, recording: Recording, call: ModelRequest, called: ModelCalled) -> None:
        self._recording, self._call, self._called = recording, call, called
        self._reader, self._has_ended = call.reader(), False
        self._problem: ProviderError | None = None
        self._passed_on: list[bytes] = []

    def broke(self, error: BaseException) -> None:
        if not self._has_ended:
            self._has_ended = True
            usage = NOTHING if isinstance(error, _NEVER_SENT) else self._reader.failure("transient", "").usage
            self._recording.failed(self._called, outcome_of(error), self._charge(usage), error_text(error))

    async def refused(self, response: httpx2.Response, keys: list[str]) -> None:
        text, status = response.content.decode(errors="replace"), response.status_code
        for key in keys:  # A server may echo the one that it refuses.
            text = text.replace(key, "[masked]") if len(key) > 3 else text
        spent, served = self._charge(usage_of_refusal(status, text)), Served(status, _content_type(response), text)
        self._recording.failed(self._called, "failed", spent, f"HTTP {status}: {describe(text)}", served)
        await self._recording.sync()

    async def answered(self, response: httpx2.Response) -> None:
        """For a reply that came in one piece."""
        body: str | bytes = response.content
        with suppress(ValueError):
            body = response.content.decode()
            # Without `alt=sse`, Gemini streams the items of one JSON list.
            for event in map(json.dumps, json.loads(body)) if body.lstrip().startswith("[") else [body]:
                self._take(event.removeprefix("\ufeff"))
        await self._end(Served(response.status_code, _content_type(response), body), is_whole=True)

    def streaming(self, response: httpx2.Response) -> "LiveCall":
        self._response, self._events = response, self._read(response)
        return self

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for events in self._events:
            yield events

    async def aclose(self) -> None:
        try:
            # A caller may stop at the last of the text, which the usage follows at once.
            if self._reader.stop_reason and not self._has_ended:
                with suppress(TimeoutError, httpx2.HTTPError):
                    async with asyncio.timeout(_LAST_EVENTS_SECONDS):
                        async for _ in self._events:
                            pass
        finally:
            self.broke(GeneratorExit("the caller closed the stream before its end"))
            await self._response.aclose()

    async def _read(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        splitter, stream = EventSplitter(), EventStream()
        try:
            async for chunk in response.aiter_bytes():
                events = [event for event in splitter.feed(chunk) if self._is_for_caller(stream.feed(event))]
                self._passed_on += events
                if self._reader.ended or self._problem:
                    await self._end_stream()
                if events:
                    yield b"".join(events)
            self._is_for_caller(stream.feed(bytes(splitter.rest) + b"\n\n"))
            self._passed_on.append(bytes(splitter.rest))
            await self._end_stream()
            yield bytes(splitter.rest)
        except BaseException as error:
            self.broke(error)
            raise

    def _is_for_caller(self, data: list[str]) -> bool:
        """Reads an event's data. Callers that ask for no usage are not ready for an event without choices."""
        for one in data:
            self._take(one)
            if self._call.hides_usage and '"usage"' in one:
                with suppress(ValueError, AttributeError):
                    return not ((event := json.loads(one)).get("usage") and not event.get("choices"))
        return True

    def _take(self, data: str) -> None:
        try:
            self._reader.take(data)
        except ProviderError as problem:
            self._problem = self._problem or problem

    async def _end_stream(self) -> None:
        if not self._has_ended:
            served = Served(self._response.status_code, _content_type(self._response), packed(self._passed_on))
            await self._end(served, is_whole=self._reader.is_whole())

    async def _end(self, served: Served, *, is_whole: bool) -> None:
        self._has_ended = True
        if is_whole and (self._problem is None or isinstance(self._reader, UsageReader)):
            self._recording.replied(self._called, self._reply(), served, is_a_turn=self._call.is_a_turn)
        else:
            problem = self._problem or self._reader.failure("transient", "the stream ended early")
            self._recording.failed(self._called, "failed", self._charge(problem.usage), str(problem))
        await self._recording.sync()

    def _reply(self) -> Reply:
        """One that was withheld, or that rlmlog cannot read, is still the caller's reply and is paid for."""
        reader = self._reader
        try:
            reply = reader.reply()
            arguments.body(reply.text, None, reply.tool_calls, reply.raw_usage)
        except ProviderError as problem:
            reply = Reply(text="", usage=problem.usage, terms=problem.terms)
        except (ValueError, LookupError, TypeError, AttributeError):
            reply = Reply(text="", usage=UNKNOWN.lacking(missing.NO_USAGE))
        usage, terms = with_tool_fees(reply.usage, reply.terms, getattr(reader, "items", None)), reply.terms or {}
        return replace(reply, usage=usage, terms=terms | self._call.terms or None, data=None)

    def _charge(self, usage: Usage) -> Charge:
        return Charge(usage, (self._reader.terms() or {}) | self._call.terms or None if usage.total_tokens else None)


def _content_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", ""))
