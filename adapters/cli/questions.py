"""Asking the person at stdin, without holding the agents up."""

import asyncio
import contextlib
import json
import os
import termios
import textwrap
from collections.abc import Callable

from rlmlog.adapters.cli.hints import next_command
from rlmlog.adapters.cli.progress import note
from rlmlog.adapters.operations.approving import ApprovalRequest, Decision

Hide = Callable[[], contextlib.AbstractContextManager[None]]


def request_words(request: ApprovalRequest) -> str:
    """All of the code or the arguments, indented so that they cannot pass for rlmlog's own words."""
    what = "run a cell" if request.code is not None else f"call {request.tool}"
    shown = json.dumps(request.arguments, ensure_ascii=False) if request.code is None else request.code
    return f"Request {request.seq}: {request.agent_name} wants to {what}:\n{textwrap.indent(shown, '    ')}"


class StdinLines:
    """Unlike a thread that calls `input`, a read that is cancelled takes no line."""

    def __init__(self) -> None:
        self._unread = bytearray()

    async def read(self) -> str | None:
        """None at the end of the input."""
        while b"\n" not in self._unread:
            await _readable()
            try:
                more = os.read(0, 2**16)
            except BlockingIOError:
                continue
            except OSError:  # The terminal has gone.
                more = b""
            if not more and not self._unread:
                return None
            self._unread += more or b"\n"
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace").removesuffix("\r")

    def drop_typeahead(self) -> None:
        if os.isatty(0):
            self._unread.clear()
            with contextlib.suppress(termios.error):
                termios.tcflush(0, termios.TCIFLUSH)


def _is_background_job() -> bool:
    """Touching the terminal would stop this process, and then no other could reach it either."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


async def _readable() -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    try:
        loop.add_reader(0, ready.set)
    except OSError:  # A file cannot be waited for, and needs no waiting.
        return
    try:
        await ready.wait()
    finally:
        loop.remove_reader(0)


class TerminalApprover:
    """Asks one question at a time. `hide` takes whatever is being drawn off the screen."""

    def __init__(self, lines: StdinLines | None, hide: Hide) -> None:
        self._lines, self._hide, self._turn = lines, hide, asyncio.Lock()

    async def __call__(self, request: ApprovalRequest) -> Decision:
        async with self._turn:
            with self._hide():
                if lines := None if _is_background_job() else self._lines:
                    lines.drop_typeahead()  # What was typed before the question is no answer to it.
                note(request_words(request))
                if lines and (decision := await self._answer(lines)) is not None:
                    return decision
                yes, no = (next_command(word, request.session, str(request.seq)) for word in ("approve", "deny"))
                note(f"No answer can come from stdin. Waiting for: {yes}, or {no}")
        never: asyncio.Future[Decision] = asyncio.get_running_loop().create_future()
        return await never

    async def _answer(self, lines: StdinLines) -> Decision | None:
        while True:
            note("Allow it? [y/n] After n, you can give the model a reason.")
            if (line := await lines.read()) is None:
                return None
            word, _, reason = line.strip().partition(" ")
            if (word := word.lower().rstrip(",:")) in ("n", "no"):
                return Decision(False, reason.strip())
            if word in ("y", "yes") and not reason:  # "yes, but not that file" is no plain yes.
                return Decision(True)
