"""The httpx2 transports behind `Session.http_client`."""

import asyncio
import functools
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import httpx2

from rlmlog.adapters.providers.event_stream import EventStream
from rlmlog.adapters.recording.apis import (
    ModelRequest,
    asking_for_usage,
    may_be_paid,
    model_request,
    with_a_fixed_boundary,
)
from rlmlog.adapters.recording.differences import first_difference
from rlmlog.adapters.recording.keys import keys_in, keys_of
from rlmlog.adapters.recording.live_calls import LiveCall
from rlmlog.adapters.recording.recording import Recording, Served
from rlmlog.adapters.recording.replies import ReplyReading
from rlmlog.adapters.recording.streams import unpacked
from rlmlog.core.errors import NotRecorded, RequestRedacted, RlmlogError
from rlmlog.core.ports.provider import Reply
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session import blocking
from rlmlog.runtime.session.http_log import recorded_body
from rlmlog.runtime.session.model_calls import current_call

# They describe the bytes as the server sent them, and the caller gets them decoded.
_OF_THE_BYTES = ("content-encoding", "content-length", "transfer-encoding")


class RecordingTransport(httpx2.AsyncBaseTransport):
    """`way_out` gives the client that does the sending. It is None offline."""

    def __init__(
        self,
        journal: Journal,
        recording: Recording,
        agent: str,
        replays: bool,
        way_out: Callable[[], httpx2.AsyncClient] | None,
    ) -> None:
        self._journal, self._recording, self._agent = journal, recording, agent
        self._replays, self._way_out = replays, way_out

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._handle(request)
        except RlmlogError as error:
            raise _unwrappable(error, request) from error.__cause__

    async def _handle(self, request: httpx2.Request) -> httpx2.Response:
        if (call := await _paid(request)) is None:
            if self._way_out is None:
                raise NotRecorded(f"{request.method} {request.url.path} is no model call, so it has no recorded reply")
            response = await self._way_out().send(request, stream=True, follow_redirects=False)
            return httpx2.Response(
                response.status_code, headers=response.headers, stream=response.stream, extensions=response.extensions
            )
        recording, keys, enclosing = self._recording, keys_of(request), current_call.get()
        replies = enclosing.at_the_wire if enclosing else []
        replies.append(None)
        on_reply = functools.partial(replies.__setitem__, len(replies) - 1)
        if enclosing and call.is_a_turn:
            call = call._replace(purpose=enclosing.purpose, is_told=enclosing.tells_its_turns)
        await recording.load()
        recording.keep_out([*keys, *keys_in(call.payload)])
        attempts = list(filter(None, (asking_for_usage(call, request), call)))
        for attempt in attempts if self._replays else ():
            if served := await recording.earlier_reply(self._agent, attempt):
                if enclosing:
                    on_reply(_reply_in(served, attempt))
                return _again(served)
        if self._way_out is None:
            return await self._offline(attempts)
        for attempt in attempts:
            response = await self._live(self._way_out(), request, attempt, keys, on_reply)
            if not (
                attempt.hides_usage
                and response.is_client_error
                and re.search("stream_options|include_usage", response.text)
            ):
                break
        return response

    async def _live(
        self,
        client: httpx2.AsyncClient,
        request: httpx2.Request,
        call: ModelRequest,
        keys: list[str],
        on_reply: Callable[[Reply], None],
    ) -> httpx2.Response:
        headers = _without(request.headers, ("content-length", "transfer-encoding"))
        sent = httpx2.Request("POST", request.url, headers=headers, content=call.body, extensions=request.extensions)
        live = LiveCall(self._recording, call, await self._recording.begin(self._agent, call), on_reply)
        try:
            response = await client.send(sent, stream=True, follow_redirects=False)
            headers = _without(response.headers, _OF_THE_BYTES)
            passed_on = functools.partial(
                httpx2.Response, response.status_code, headers=headers, extensions=response.extensions
            )
            if response.is_success and "text/event-stream" in response.headers.get("content-type", ""):
                return passed_on(stream=live.streaming(response))
            try:
                await response.aread()
            finally:
                await response.aclose()
        except BaseException as error:
            live.broke(error)
            raise
        await (live.answered(response) if response.is_success else live.refused(response, keys))
        return passed_on(content=response.content)

    async def _offline(self, attempts: list[ModelRequest]) -> httpx2.Response:
        for attempt in reversed(attempts):
            if served := await self._recording.earlier_reply(self._agent, attempt, is_ok=False):
                return _again(served)
        journal, seq = self._journal, self._recording.next_unused()
        if seq is None:
            raise NotRecorded(
                f"session {journal.session} has no recorded reply left for this request to {attempts[0].path}"
            )
        due, difference = await journal.fetch(seq), "text that has been erased"
        if (due.agent, due.body.name) != (agent := journal.state.agent(self._agent).id, path := attempts[0].path):
            difference = (
                f"who sends it where\n  recorded: {due.agent} to {due.body.name}\n  now:      {agent} to {path}"
            )
        else:
            with suppress(RequestRedacted):
                difference = first_difference(
                    await recorded_body(journal.store, journal.session, seq), attempts[0].body
                )
        raise NotRecorded(
            journal.secrets.masked(
                f"this request differs from that of event {seq - 1} of session {journal.session} in {difference}"
            )
        )


async def _paid(request: httpx2.Request) -> ModelRequest | None:
    return (
        model_request(request, with_a_fixed_boundary(request, await request.aread())) if may_be_paid(request) else None
    )


def _reply_in(served: Served, call: ModelRequest) -> Reply:
    reading = ReplyReading(call)
    if isinstance(served.body, list):
        for data in EventStream().feed(b"".join(unpacked(served.body))):
            reading.take(data)
    elif isinstance(served.body, str):
        reading.take_whole(served.body.encode())
    return reading.reply()


def _without(headers: httpx2.Headers, names: tuple[str, ...]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers.raw if name.decode().lower() not in names]


def _again(served: Served) -> httpx2.Response:
    headers = {"content-type": served.content_type}
    if isinstance(served.body, list):
        return httpx2.Response(served.status, headers=headers, stream=_Events(unpacked(served.body)))
    return httpx2.Response(served.status, headers=headers, content=served.body)


class _Events(httpx2.AsyncByteStream):
    def __init__(self, events: Iterable[bytes]) -> None:
        self._events = events

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield b"".join(self._events)


def _unwrappable(error: RlmlogError, request: httpx2.Request) -> RlmlogError:
    """Anthropic's SDK takes any error but its own for a broken connection, and would try again."""
    base = getattr(sys.modules.get("anthropic"), "AnthropicError", None)
    if base is None or "anthropic-version" not in request.headers:
        return error
    both: RlmlogError = RlmlogError.__new__(type(type(error).__name__, (type(error), base), {}), *error.args)
    vars(both).update(vars(error))
    return both


class BlockingTransport(httpx2.BaseTransport):
    """The same from any thread but that of the session's event loop."""

    def __init__(self, transport: RecordingTransport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport, self._loop = transport, loop

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        response = blocking.wait(lambda: self._transport.handle_async_request(request), self._loop)
        if not isinstance(response.stream, httpx2.ByteStream):
            response.stream = _BlockingStream(response.stream, self._loop)
        return response


class _BlockingStream(httpx2.SyncByteStream):
    def __init__(self, stream: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._stream, self._loop = stream, loop

    def __iter__(self) -> Iterator[bytes]:
        return blocking.iterate(aiter(self._stream), self._loop)

    def close(self) -> None:
        if blocking.runs_here(self._loop):  # The garbage collector may close it from any thread.
            self._closing = self._loop.create_task(self._stream.aclose())
        elif self._loop.is_running() and not sys.is_finalizing():
            blocking.wait(self._stream.aclose, self._loop)
