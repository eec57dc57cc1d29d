# mypy: allow-untyped-calls
"""The ipykernel subclass: runs cells, interrupts them, and saves and restores variables when the host asks."""

import asyncio
import atexit
import contextvars
import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from ipykernel.ipkernel import IPythonKernel
from traitlets import Type

from rlmlog.adapters.kernel import api, bridge, displays
from rlmlog.adapters.kernel.background import Background
from rlmlog.adapters.kernel.project import EditedModules
from rlmlog.adapters.kernel.saved_variables import VariablesFile
from rlmlog.adapters.kernel.shell import Shell
from rlmlog.adapters.sandbox.linux import libc
from rlmlog.core.text import map_strings, valid_unicode

_T = TypeVar("_T")
_stock_run = asyncio.run


class CellKernel(IPythonKernel):
    shell_class = Type(Shell)
    shell: Any

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.shell.kernel = self
        self.shell_handlers["action_request"] = self._action_request
        self._execute_sleep = 0  # Only saves time: ipykernel would pause after each cell for output to be sent.
        self._cell: asyncio.Task[Any] | None = None
        # One context for all cells, so that settings kept in context variables, such as decimal's, last.
        self._cell_context = contextvars.copy_context()
        self._streams = sys.stdout, sys.stderr
        self._variables = VariablesFile(
            Path(os.environ["RLM_SESSION_DIR"]), self.shell.user_ns, self.shell.user_ns_hidden
        )
        self._api: dict[str, Any] = {}
        self._told_of: set[str] = set()
        self._modules = EditedModules()
        asyncio.run = _run_inside_loop

    def pre_handler_hook(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)

    def post_handler_hook(self) -> None:
        # ipykernel flushes these next, and a cell may have closed or replaced them.
        sys.stdout, sys.stderr = self._streams

    async def poll_stopped_queue(self) -> None:
        """ipykernel would poll its debugger here, which is not loaded."""

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """Handle SIGINT. A cell that is running gets `KeyboardInterrupt`, and one that is awaiting is cancelled."""
        stack = [caller for caller, _ in traceback.walk_stack(frame)]
        if any(caller.f_code is Shell.run_code.__code__ for caller in stack):
            raise KeyboardInterrupt
        if self._cell is not None:
            self._cell.get_loop().call_soon_threadsafe(self._cell.cancel)
        if any(caller.f_globals is self.shell.user_ns for caller in stack):
            raise asyncio.CancelledError  # Another of the model's tasks is blocking the loop.

    async def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        # Called here too, so that interrupts do not depend on when ipykernel calls its hooks.
        self.pre_handler_hook()
        self.shell.packages.refresh()
        self._give_back()
        work = bridge.CellWork()
        self._cell = asyncio.create_task(self._run(code, work), context=self._cell_context)
        await asyncio.wait([self._cell])
        succeeded = not self._cell.cancelled() and self._cell.exception() is None and self._cell.result()
        self._cell = None
        if not succeeded:
            work.fail()
            await asyncio.sleep(0.001 if work.answers else 0)  # For its tasks to end.
        self.post_handler_hook()
        libc.fflush(None)  # C extensions print through C's own buffer.
        self._tell_of_rebinding()
        left = {
            "images": displays.images[:],
            "unfinished": map_strings(self.shell.background.unfinished(), valid_unicode),
        }
        displays.images.clear()
        return left | (
            {"status": "ok"} if succeeded else {"status": "error", "ename": "", "evalue": "", "traceback": []}
        )

    async def _run(self, code: str, work: bridge.CellWork) -> bool:
        bridge.cell_work.set(work)
        self._modules.reload(self.shell.user_ns)
        return await run_cell(self.shell, code)

    def _give_back(self) -> None:
        """After a `del` or a `%reset`."""
        self.shell.push({name: value for name, value in self._api.items() if name not in self.shell.user_ns}, False)

    def _tell_of_rebinding(self) -> None:
        for name, value in self._api.items():
            if self.shell.user_ns.get(name, value) is not value and name not in self._told_of:
                self._told_of.add(name)
                print(f"[host] `{name}` has a new value. After `del {name}`, the next cell has the original.")

    async def _action_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        arguments = parent["content"]
        actions: dict[str, Any] = {
            "bind": self._bind,
            "save": self._variables.save,
            "restore": self._variables.restore,
            "flush": _flush,
        }
        try:
            reply = {"result": actions[arguments.pop("action")](**arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        assert self.session is not None
        self.session.send(stream, "action_reply", map_strings(reply, valid_unicode), parent, ident=ident)

    def _bind(self, context: str | None, tools: list[dict[str, Any]]) -> None:
        self._api = api.namespace(context, tools)
        self._give_back()
        self.shell.background = Background()


async def run_cell(shell: Any, code: str, store_history: bool = True) -> bool:
    """Whether the cell succeeded. Its output and any error have been printed."""
    try:
        transformed = shell.transform_cell(code)
        result = await shell.run_cell_async(code, store_history=store_history, transformed_cell=transformed)
    except Exception:
        shell.showtraceback()
        return False
    shell.events.trigger("post_execute")
    shell.events.trigger("post_run_cell", result)
    return bool(result.success)


def _flush() -> None:
    """Do what Python does at its exit, so that a file which a cell left open is complete."""
    for value in gc.get_objects():
        if issubclass(type(value), io.IOBase):
            with suppress(Exception):
                value.flush()
    atexit._run_exitfuncs()


def _run_inside_loop(main: Coroutine[Any, Any, _T], **options: Any) -> _T:
    """An `asyncio.run` that works in a cell, where a loop is already running. That loop pauses until `main` ends."""
    outer = asyncio._get_running_loop()
    if outer is None:
        return _stock_run(main, **options)
    task = asyncio.current_task()
    if task is not None:
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    try:
        with asyncio.Runner(**{"loop_factory": asyncio.new_event_loop, **options}) as runner:
            return runner.run(main)
    finally:
        asyncio._set_running_loop(outer)
        if task is not None:
            asyncio._enter_task(outer, task)
