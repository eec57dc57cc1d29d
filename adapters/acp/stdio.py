"""Serving one client on the standard streams."""

import asyncio
import contextlib
import os
import signal
import stat
from typing import Any, cast

from acp import run_agent, stdio_streams
from acp.core import DEFAULT_STDIO_BUFFER_LIMIT_BYTES

from rlmlog.adapters.acp.server import AcpServer
from rlmlog.adapters.config.sources import Config
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store

_FLUSH_SECONDS = 2
_LINGER_SECONDS = 0.1


async def _relay(source: asyncio.StreamReader, reader: asyncio.StreamReader) -> None:
    """The SDK drops unanswered requests at the end of its input. Ending it a moment later lets quick ones finish."""
    with contextlib.suppress(ConnectionError):
        while data := await source.read(2**20):
            reader.feed_data(data)
    await asyncio.sleep(_LINGER_SECONDS)
    reader.feed_eof()


async def serve(store: Store, config: Config) -> None:
    """Returns when stdin ends or a signal asks it to, with every session closed."""
    for descriptor in (0, 1):
        mode = os.fstat(descriptor).st_mode
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)):
            raise InvalidInput("rlmlog acp talks through pipes on stdin and stdout: have an ACP client start it")
    with contextlib.ExitStack() as stack:
        for descriptor in (0, 1):
            stack.callback(os.set_blocking, os.dup(descriptor), os.get_blocking(descriptor))
        source, writer = await stdio_streams()
        reader = asyncio.StreamReader(DEFAULT_STDIO_BUFFER_LIMIT_BYTES)
        stack.callback(asyncio.create_task(_relay(source, reader)).cancel)
        # The SDK has its own descriptors. What a library or a child process prints now goes to stderr.
        os.dup2(2, 1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)

        signalled = asyncio.Event()
        async with AcpServer(store, config, lambda: signalled.is_set() or reader.at_eof()) as agent:
            serving = asyncio.create_task(run_agent(cast(Any, agent), writer, reader))

            def stop() -> None:
                if not signalled.is_set():
                    signalled.set()
                    serving.cancel()

            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, stop)
            with contextlib.suppress(asyncio.CancelledError):
                await serving
        writer.close()
        with contextlib.suppress(TimeoutError, ConnectionError):
            await asyncio.wait_for(writer.wait_closed(), _FLUSH_SECONDS)
