"""A kernel's end of its calls to the host. Works from any event loop in any thread."""

import asyncio
import itertools
import os
import queue
import socket
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from rlmlog.adapters.kernel.wire import HEADER, MAX_CALL_BYTES, PROBE, cancellation, frame, receive
from rlmlog.core.ports.kernels import MODEL_METHODS

_requests = itertools.count(1)
_waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
# A thread does the writing, so that an interrupt can never leave half a frame on the socket.
_outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
_kernel_pid = 0


class CellWork:
    """The model calls of one cell and of the tasks that it started. They stop if it fails, as it will be run again."""

    def __init__(self) -> None:
        self.answers: set[asyncio.Future[Any]] = set()
        self.has_failed = False

    def fail(self) -> None:
        self.has_failed = True
        for answer in list(self.answers):
            with suppress(RuntimeError):  # The caller's loop has been closed.
                answer.get_loop().call_soon_threadsafe(answer.cancel)


cell_work: ContextVar[CellWork | None] = ContextVar("cell_work", default=None)


def connect(descriptor: int) -> None:
    global _kernel_pid
    _kernel_pid = os.getpid()
    host = socket.socket(fileno=descriptor)
    host.set_inheritable(False)
    for work in (_read, _write):
        threading.Thread(target=work, args=(host,), name=f"rlmlog{work.__name__}", daemon=True).start()


async def call(method: str, /, **arguments: Any) -> Any:
    if os.getpid() != _kernel_pid:
        raise RuntimeError("only the kernel's own process can call the host: use tasks or threads")
    request = next(_requests) % 2**32
    message = frame({"method": method, "arguments": arguments}, request)
    if len(message) - HEADER.size > MAX_CALL_BYTES:
        raise ValueError(f"the call has {len(message):,} bytes and the limit is {MAX_CALL_BYTES:,}: use a file")
    work = (cell_work.get() if method in MODEL_METHODS else None) or CellWork()
    if work.has_failed:
        raise asyncio.CancelledError("the cell that started this task has failed")
    answer = _waiting[request] = asyncio.get_running_loop().create_future()
    work.answers.add(answer)
    try:
        _outbox.put(message)
        reply = await answer
    finally:
        work.answers.discard(answer)
        if _waiting.pop(request, None) is not None:
            _outbox.put(cancellation(request))
    if "error" in reply:
        raise RuntimeError(reply["error"])
    return reply["result"]


def _write(host: socket.socket) -> None:
    with suppress(OSError):
        while True:
            host.sendall(_outbox.get())


def _read(host: socket.socket) -> None:
    try:
        while True:
            request, reply = receive(host)
            with suppress(KeyError, RuntimeError):  # The caller has stopped waiting, or its loop has been closed.
                if reply == PROBE:
                    _waiting[request].get_loop().call_soon_threadsafe(_outbox.put, frame(PROBE, request))
                else:
                    answer = _waiting.pop(request)
                    answer.get_loop().call_soon_threadsafe(_resolve, answer, reply)
    finally:
        os._exit(1)  # Without a host, calls would wait for ever.


def _resolve(answer: asyncio.Future[dict[str, Any]], reply: dict[str, Any]) -> None:
    if not answer.done():
        answer.set_result(reply)
