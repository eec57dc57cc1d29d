"""One live call, from its reply's first byte to its end on the log."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import httpx2

from rlmlog.adapters.providers.event_stream import EventStream
from rlmlog.adapters.providers.failures import describe
from rlmlog.adapters.recording.apis import ModelRequest
from rlmlog.adapters.recording.recording import Recording, Served
from rlmlog.adapters.recording.replies import ReplyReading, charge_for_refusal, was_never_sent
from rlmlog.adapters.recording.streams import EventSplitter, packed
from rlmlog.core.events import ModelCalled
from rlmlog.core.ports.provider import Reply
from rlmlog.core.text import error_text
from rlmlog.core.usage import NOTHING, Charge
from rlmlog.runtime.session.model_calls import outcome_of

_LAST_EVENTS_SECONDS = 2


class LiveCall(httpx2.AsyncByteStream):
    """As a stream, it passes the server's events on, and the last only once the reply is durable."""

    def __init__(
        self, recording: Recording, call: ModelRequest, called: ModelCalled, on_reply: Callable[[Reply], None]
    ) -> None:
        self._recording, self._call, self._called, self._on_reply = recording, call, called, on_reply
        self._reading, self._has_ended, self._is_cut_off = ReplyReading(call), False, False
        self._passed_on: list[bytes] = []

    def broke(self, error: BaseException) -> None:
        if not self._has_ended:
            self._mark_ended()
            self._is_cut_off = True
            so_far = self._reading.broken()
            spent = Charge(NOTHING) if was_never_sent(error) else Charge(so_far.usage, so_far.terms)
            self._recording.failed(
                self._called, outcome_of(error), spent, error_text(error), received=self._reading.received
            )

    async def refused(self, response: httpx2.Response, keys: list[str]) -> None:
        text, status = response.content.decode(errors="replace"), response.status_code
        for key in keys:  # A server may echo the one that it refuses.
            text = text.replace(key, "[masked]") if len(key) > 3 else text
        spent, served = (
            charge_for_refusal(self._call, status, response.content),
            Served(status, _content_type(response), text),
        )
        self._recording.failed(self._called, "failed", spent, f"HTTP {status}: {describe(text)}", served)
        await self._recording.sync()

    async def answered(self, response: httpx2.Response) -> None:
        """For a reply that came in one piece."""
        body: str | bytes = response.content
        with suppress(ValueError):
            body = response.content.decode()
        self._reading.take_whole(response.content)
        served = Served(response.status_code, _content_type(response), body)
        await self._end(served, is_whole=self._reading.problem is None)

    def streaming(self, response: httpx2.Response) -> "LiveCall":
        self.response, self._events = response, self._read(response)
        self._recording.streams.add(self)
        self._recording.waits_for_caller(self._called, True)
        return self

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._recording.waits_for_caller(self._called, False)
        async for events in self._events:
            self._recording.waits_for_caller(self._called, True)
            yield events
            self._recording.waits_for_caller(self._called, False)

    async def aclose(self) -> None:
        try:
            # A caller may stop at the last of the text, which the usage follows at once.
            if self._reading.reader.stop_reason and not self._has_ended:
                with suppress(TimeoutError, httpx2.HTTPError):
                    async with asyncio.timeout(_LAST_EVENTS_SECONDS):
                        async for _ in self._events:
                            pass
        finally:
            self.broke(GeneratorExit("the caller closed the stream before its end"))
            await self.response.aclose()

    async def _read(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        splitter, stream = EventSplitter(), EventStream()
        try:
            async for chunk in response.aiter_bytes():
                events = [event for event in splitter.feed(chunk) if self._is_for_caller(stream.feed(event))]
                self._passed_on += events
                if self._reading.reader.ended or self._reading.problem:
                    await self._end_stream()
                if events:
                    yield b"".join(events)
            self._is_for_caller(stream.feed(bytes(splitter.rest) + b"\n\n"))
            self._passed_on.append(bytes(splitter.rest))
            await self._end_stream()
            yield bytes(splitter.rest)
        except BaseException as error:
            self.broke(error)
            if isinstance(error, httpx2.HTTPError | httpx2.StreamError):
                self._recording.require_open()
            raise

    def _is_for_caller(self, data: list[str]) -> bool:
        """Reads an event's data. Callers that ask for no usage are not ready for an event without choices."""
        for one in data:
            self._reading.take(one)
            if self._call.hides_usage and '"usage"' in one:
                with suppress(ValueError, AttributeError):
                    return not ((event := json.loads(one)).get("usage") and not event.get("choices"))
        return True

    async def _end_stream(self) -> None:
        if self._is_cut_off:  # By the session's close, with the rest of the reply already on its way.
            self._recording.require_open()
        if not self._has_ended:
            served = Served(self.response.status_code, _content_type(self.response), packed(self._passed_on))
            await self._end(served, is_whole=self._reading.is_whole())

    async def _end(self, served: Served, *, is_whole: bool) -> None:
        self._mark_ended()
        if is_whole:
            self._on_reply(reply := self._reading.reply())
            self._recording.replied(self._called, reply, served, is_a_turn=self._call.is_a_turn)
        else:
            so_far = self._reading.broken()
            spent = Charge(so_far.usage, so_far.terms)
            self._recording.failed(self._called, "failed", spent, so_far.text, received=self._reading.received)
        await self._recording.sync()

    def _mark_ended(self) -> None:
        self._has_ended = True
        self._recording.streams.discard(self)


def _content_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", ""))
