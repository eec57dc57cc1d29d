"""Simulated kernels and MCP tools. The cells make the host calls that a model's code would."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

from rlmlog.core.errors import RlmlogError
from rlmlog.core.ports.kernels import (
    CellResult,
    ExternalTool,
    HostCall,
    KernelError,
    KernelSpec,
    OutcomeUnknown,
    Toolbox,
    Variables,
)
from rlmlog.testkit.process import Process
from rlmlog.testkit.steps import AWKWARD_TEXTS, random_text

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "compact_run": {},
    "history": {},
    "results": {},
    "final_answer": {"text": "Done in code."},
    "model_call": {"prompt": "Classify this."},
    "llm_query": {"prompt": "Classify this."},
    "mcp_call": {"server": "files", "name": "read", "arguments": {}},
}
_METHODS = (*["spawn"] * 7, *["send"] * 5, "delete_subagent", *_ARGUMENTS)


class SimulatedToolbox(Toolbox):
    def __init__(self, process: Process) -> None:
        self._process = process
        self.tools: tuple[ExternalTool, ...] = (ExternalTool("files", "read", "Read a file.", {}),)

    async def call(self, server: str, name: str, arguments: dict[str, Any]) -> Any:
        await self._process.take_time()
        if self._process.mishap(0.2):
            raise self._process.dice.choice((RlmlogError, OutcomeUnknown))("the tool failed")
        return {"text": "content"}


class SimulatedKernels:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.live: list[_Kernel] = []

    def prepare(self, directory: Path) -> None:
        return

    async def start(self, spec: KernelSpec, host: HostCall) -> "_Kernel":
        await self.work_or_fail("no kernel was ready in time")
        self.live.append(kernel := _Kernel(self, host))
        return kernel

    async def work_or_fail(self, failure: str) -> None:
        await self.process.take_time()
        if self.process.mishap(0.05):
            raise KernelError(failure)


class _Kernel:
    def __init__(self, kernels: SimulatedKernels, host: HostCall) -> None:
        self._kernels, self._host = kernels, host
        self._process, self._dice = kernels.process, kernels.process.dice
        self.alive = True
        self._background: list[asyncio.Task[None]] = []

    async def execute(self, code: str, timeout: float) -> CellResult:
        process, dice = self._process, self._dice
        process.begin_cell(code)
        if process.mishap(0.15):
            self._background.append(asyncio.create_task(self._act(after=dice.choice((0, 1, 20)))))
        try:
            async with asyncio.timeout(timeout):
                calls = [self._act(after=dice.choice((0, 0, 0.1, 2))) for _ in range(dice.randint(1, 3))]
                work = asyncio.sleep(2 * timeout) if process.mishap(0.03) else process.take_time()
                # Not a TaskGroup, which cancels its tasks in no fixed order.
                await asyncio.gather(*calls, work, return_exceptions=True)
        except TimeoutError:
            return CellResult("timeout", "The cell timed out.")
        finally:
            self.alive = not process.mishap(0.05)
        if not self.alive:
            return CellResult("error", "The kernel died.", kernel_lost=True)
        return CellResult("ok", random_text(dice))

    async def _act(self, after: float) -> None:
        await asyncio.sleep(after)
        try:
            with contextlib.suppress(RlmlogError):
                await self._call_host(self._dice.choice(_METHODS))
        except Exception as error:
            self._process.end(error)

    async def _call_host(self, method: str) -> None:
        dice, text = self._dice, self._dice.choice(AWKWARD_TEXTS)
        if method == "spawn":
            handle = await self._host(method, {"prompt": text, "options": {"name": dice.choice((None, "a", "b"))}})
            self._process.acknowledge([("message", f"spawn:{handle['rlm_child_id']}", handle["rlm_child_id"])])
        elif method == "send":
            if relatives := (await self._host("list_agents", {}))["entries"]:
                relative = dice.choice(relatives)
                address = {"receiver_role": relative["relationship"], "receiver_name": relative["name"]}
                receipt = await self._host(method, {"text": text, **address})
                self._process.acknowledge([("message", receipt["id"], text)])
        elif method == "delete_subagent":
            if children := await self._host("list_subagents", {}):
                await self._host(method, {"target": dice.choice(children)["rlm_child_id"]})
        else:
            await self._host(method, _ARGUMENTS[method])

    async def save(self) -> Variables:
        await self._kernels.work_or_fail("the variables could not be saved")
        return Variables(("rows",), {"socket": "it cannot be pickled"} if self._process.mishap(0.3) else {})

    async def restore(self) -> Variables | None:
        await self._kernels.work_or_fail("the variables could not be loaded")
        return Variables(("rows",))

    async def close(self) -> None:
        self.alive = False
        self._kernels.live.remove(self)
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
