"""The host's end of one kernel's calls. Each kernel has its own socket, so it cannot call as another agent."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from rlmlog.adapters.kernel.wire import HEADER, PROBE, frame, read_frame
from rlmlog.core.errors import RlmlogError
from rlmlog.core.ports.kernels import MODEL_METHODS, HostCall, off_the_clock

MAX_PENDING_CALLS = 100_000
PROBE_SECONDS = 1.0
_CANCEL_SECONDS = 2


class _Call(msgspec.Struct):
    method: str
    arguments: dict[str, Any]


_decode = msgspec.json.Decoder(_Call).decode
_PROBE_BODY = frame(PROBE)[HEADER.size :]


class CallServer:
    """Answers each call in its own task. `ended` is done when the kernel can make no more."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, host: HostCall) -> None:
        self._writer = writer
        self._host = host
        self._tasks: dict[int, asyncio.Task[bytes]] = {}
        self._waits: set[int] = set()
        """The requests that stop the clock."""
        self._probed: set[int] = set()
        """The requests whose probe has not come back."""
        self._waited = self._waiting_since = 0.0
        self.ended = asyncio.create_task(self._listen(reader))

    def pending(self) -> set[int]:
        return set(self._tasks)

    def own_time(self) -> float:
        """A clock, in seconds, that stands still while the kernel waits for a model or an approval."""
        return (self._waiting_since if self._waits else time.monotonic()) - self._waited

    def _note_wait(self, request: int, is_waiting: bool) -> None:
        now = time.monotonic()
        self._waited += now - self._waiting_since if self._waits else 0
        self._waiting_since = now
        (self._waits.add if is_waiting else self._waits.discard)(request)

    @contextmanager
    def _off_the_clock(self, request: int) -> Iterator[None]:
        """A person may never answer. So the clock runs on while other code blocks the loop that made the request."""

        async def probe() -> None:
            while True:
                if request not in self._probed:
                    self._probed.add(request)
                    self._send(frame(PROBE, request))
                await asyncio.sleep(PROBE_SECONDS)
                self._note_wait(request, request not in self._probed)

        self._note_wait(request, True)
        probing = asyncio.create_task(probe())
        try:
            yield
        finally:
            probing.cancel()
            self._note_wait(request, False)

    def cancel(self, spare: Collection[int] = ()) -> None:
        for request, task in self._tasks.items():
            if request not in spare and not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        self._writer.transport.abort()
        self.ended.cancel()
        self.cancel()
        # With a timeout, because a cancelled call may be slow to end.
        await asyncio.wait([self.ended, *self._tasks.values()], timeout=_CANCEL_SECONDS)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._accept(*await read_frame(reader))

    def _accept(self, request: int, body: bytes) -> None:
        if body == _PROBE_BODY:
            self._probed.discard(request)
        elif request in self._tasks:
            if not body and not self._tasks[request].cancelling():
                self._tasks[request].cancel()
        elif len(self._tasks) >= MAX_PENDING_CALLS:
            self._send(frame({"error": f"{MAX_PENDING_CALLS:,} calls are waiting: await some first"}, request))
        elif body:
            task = self._tasks[request] = asyncio.create_task(self._answer(request, body))
            task.add_done_callback(lambda _: self._finish(request))

    async def _answer(self, request: int, body: bytes) -> bytes:
        try:
            call = _decode(body)
            off_the_clock.set(lambda: self._off_the_clock(request))
            if call.method in MODEL_METHODS:
                self._note_wait(request, True)
            return frame({"result": await self._host(call.method, call.arguments)}, request)
        except RlmlogError as error:
            return frame({"error": str(error)}, request)
        except Exception as error:
            return frame({"error": f"the call failed in the host: {type(error).__name__}: {error}"}, request)

    def _finish(self, request: int) -> None:
        task = self._tasks.pop(request)
        self._note_wait(request, False)
        self._probed.discard(request)
        if task.cancelled():
            self._send(frame({"error": "the call was cancelled, and may or may not have taken effect"}, request))
        else:
            self._send(task.result())

    def _send(self, reply: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(reply)
