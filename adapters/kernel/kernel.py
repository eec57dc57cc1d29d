"""One running kernel, as the host sees it."""

import asyncio
import os
import signal
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import anyio
import msgspec

from rlmlog.adapters.kernel.call_server import CallServer
from rlmlog.adapters.kernel.launcher import MonitorLink
from rlmlog.adapters.kernel.names import PACKAGES_FOLDER, PACKAGES_VARIABLE, PARTIAL_VARIABLES_FILE, VARIABLES_FILE
from rlmlog.adapters.sandbox.confinement import Confinement
from rlmlog.adapters.sandbox.denials import denial_in
from rlmlog.core.images import MAX_BASE64, MOST_IMAGES, Image, images_in
from rlmlog.core.ports.kernels import CellResult, KernelError, KernelSpec, Variables
from rlmlog.core.text import map_strings, valid_unicode
from rlmlog.stores.threads import until_done

if TYPE_CHECKING:
    from rlmlog.adapters.kernel.provisioner import ShellClient

VARIABLES_SECONDS = 60.0
# How long a cell gets after each interrupt. The second one frees code that waits again while it cleans up.
_GRACE_SECONDS = (0.5, 1.5)
_FLUSH_SECONDS = 1
_SHORTEST_WAIT_SECONDS = 0.05
_MOST_NAMED = 10
_Reply = asyncio.Task[dict[str, Any]]


class LiveKernel:
    """Implements `Kernel`.

    `unrestored` is shared by a pool's kernels: the files of saved variables that failed to load. Nothing is saved over
    them, so that the user can still recover them.
    """

    def __init__(
        self,
        spec: KernelSpec,
        shell: "ShellClient",
        monitor: MonitorLink,
        calls: CallServer,
        unrestored: set[Path],
        confinement: Confinement | None,
    ) -> None:
        self._directory = spec.directory.absolute()
        self._variables_file = self._directory / VARIABLES_FILE
        self._shell, self._monitor, self._calls = shell, monitor, calls
        self._unrestored, self._confinement = unrestored, confinement
        self._turn = asyncio.Lock()
        self._reply: _Reply | None = None
        self._closing: asyncio.Task[None] | None = None
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def boot(self, spec: KernelSpec, cwd: str) -> None:
        env = {
            "RLM_DEPTH": str(spec.depth),
            "RLM_MAX_DEPTH": "" if spec.max_depth is None else str(spec.max_depth),
            "RLM_SESSION_DIR": str(self._directory),
            PACKAGES_VARIABLE: str((spec.session_directory or self._directory).absolute() / PACKAGES_FOLDER),
        }
        self._cwd = os.path.realpath(cwd)
        await self._shell.start(cwd, env)
        names = {"context": spec.context, "tools": msgspec.to_builtins(spec.tools)}
        await self._act("bind", None, map_strings(names, valid_unicode))
        self._shell.shut_others_out()

    async def execute(self, code: str, timeout: float) -> CellResult:
        async with self._turn:
            if not await self._usable():
                note = f"[The kernel {self._cause_of_death()} before this cell, which was not run.]"
                return CellResult("error", _with_note(await self._monitor.take_output(), note), True)
            earlier_calls = self._calls.pending()
            try:
                content = {"code": valid_unicode(code), "silent": False, "stop_on_error": False}
                due = self._calls.own_time() + timeout
                reply = await self._request("execute_request", content, timeout)
                while reply is None and self.alive and (left := due - self._calls.own_time()) > 0:
                    reply = await self._wait(max(left, _SHORTEST_WAIT_SECONDS))
            except asyncio.CancelledError:
                with anyio.CancelScope(shield=True):  # A cancelled anyio scope would cancel the interrupt too.
                    if await self._interrupt(earlier_calls) is None:
                        await self.close()
                    else:
                        await self._monitor.take_output()  # Or the next cell would seem to have printed it.
                raise
            timed_out = reply is None and self.alive
            if timed_out:
                reply = await self._interrupt(earlier_calls)
            if reply is None or not self.alive:
                await self.close()
            output = await self._monitor.take_output()
        lost = not self.alive
        if timed_out:
            ending = "could not be interrupted, so its kernel was killed" if lost else "was interrupted"
            note = f"[The cell ran past its limit of {timeout:g} seconds and {ending}.]"
            return CellResult("timeout", _with_note(output, note), lost)
        if reply is None or lost:
            return CellResult("error", _with_note(output, f"[The kernel {self._cause_of_death()}.]"), True)
        outcome: Literal["ok", "error"] = "ok" if reply["status"] == "ok" else "error"
        if denial := self._confinement and denial_in(output, self._confinement, self._cwd, str(self._directory)):
            output = _with_note(output, f"[host] {denial.note}")
        return CellResult(outcome, output, False, denial.setting if denial else None, *_leavings(reply))

    async def save(self) -> Variables:
        if self._variables_file in self._unrestored and self._variables_file.exists():
            raise KernelError(
                f"{self._variables_file} failed to load and is kept as it is: remove it to save variables again"
            )
        return msgspec.convert(await self._act("save", VARIABLES_SECONDS, {}), Variables)

    async def restore(self) -> Variables | None:
        if not self._variables_file.exists():
            return None
        self._unrestored.add(self._variables_file)
        try:
            restored = await self._act("restore", VARIABLES_SECONDS, {})
        except KernelError:
            await self.close()
            raise
        self._unrestored.discard(self._variables_file)
        if restored is None:
            await self.close()
            raise KernelError(f"{self._variables_file} is damaged: its variables must be defined again")
        return msgspec.convert(restored, Variables)

    async def close(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await until_done(self._closing)
        self._closing.result()

    async def _close(self) -> None:
        try:
            self._calls.cancel()
            idle = self._reply is not None and self._reply.done()
            if idle and not self._monitor.ended.done():
                self._reply = asyncio.create_task(self._shell.request("action_request", {"action": "flush"}))
                await self._wait(_FLUSH_SECONDS)
            if self._reply is not None:
                self._reply.cancel()
                await asyncio.wait([self._reply])
            await self._shell.close()
            await self._calls.close()
            with suppress(OSError):
                (self._directory / PARTIAL_VARIABLES_FILE).unlink()
        finally:
            self.closed.set_result(None)

    @property
    def alive(self) -> bool:
        return not (self._closing or self._monitor.ended.done() or self._calls.ended.done())

    async def _usable(self) -> bool:
        # If a caller was cancelled, its request may still be running, and the kernel can take no other.
        if not self.alive or (self._reply is not None and not self._reply.done()):
            await self.close()
        return self.alive

    async def _request(self, kind: str, content: dict[str, Any], seconds: float | None) -> dict[str, Any] | None:
        """The reply, or None if the kernel ended or the time ran out."""
        self._reply = asyncio.create_task(self._shell.request(kind, content))
        return await self._wait(seconds)

    async def _wait(self, seconds: float | None) -> dict[str, Any] | None:
        reply = self._reply
        assert reply is not None
        await asyncio.wait(
            [reply, self._monitor.ended, self._calls.ended], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
        )
        return reply.result() if reply.done() and not reply.cancelled() else None

    async def _interrupt(self, earlier_calls: Collection[int]) -> dict[str, Any] | None:
        for seconds in _GRACE_SECONDS:
            await self._shell.interrupt()
            reply = await self._wait(seconds)
            self._calls.cancel(spare=earlier_calls)
            if reply is not None or not self.alive:
                break
        return reply

    async def _act(self, action: str, seconds: float | None, arguments: dict[str, Any]) -> Any:
        """Run one of `CellKernel`'s actions and give its result. A kernel that does not answer in time is closed."""
        async with self._turn:
            reply = None
            if await self._usable():
                reply = await self._request("action_request", {"action": action, **arguments}, seconds)
            if reply is None:
                too_slow = self.alive
                await self.close()
                last_words = (await self._monitor.take_output()).strip().rpartition("\n")[2]
                cause = f"took over {seconds:g} seconds and was killed" if too_slow else self._cause_of_death()
                reply = {"error": f"it {cause}{last_words and f' after printing {last_words!r:.300}'}"}
        if "error" in reply:
            aim = "start" if action == "bind" else f"{action} its variables"
            raise KernelError(f"the kernel could not {aim}: {reply['error']}")
        return reply["result"]

    def _cause_of_death(self) -> str:
        status = self._monitor.status
        if status is not None and status >= 0:
            return f"exited with status {status}"
        if status is None or status == -signal.SIGKILL:
            return "was killed"
        return f"was ended by a signal ({signal.strsignal(-status)})"


def _with_note(output: str, note: str) -> str:
    return f"{output.rstrip()}\n{note}" if output.strip() else note


def _leavings(reply: dict[str, Any]) -> tuple[tuple[Image, ...], tuple[str, ...]]:
    """The cell's images and unfinished work. A cell can make its kernel say anything."""
    images = [image for image in images_in(reply)[:MOST_IMAGES] if len(image.data) <= MAX_BASE64]
    unfinished = reply["unfinished"] if isinstance(reply.get("unfinished"), list) else []
    return tuple(images), tuple(valid_unicode(f"{one!s:.200}") for one in unfinished[:_MOST_NAMED])
