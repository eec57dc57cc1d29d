"""A caller's own provider and kernels, with their answers checked: one bad value could make the log unreadable."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from rlmlog.core.errors import InvalidInput, PluginError
from rlmlog.core.metering import fact
from rlmlog.core.ports.kernels import CellResult, HostCall, Kernel, KernelError, Kernels, KernelSpec, Variables
from rlmlog.core.ports.provider import Provider, ProviderError, Reply, Request
from rlmlog.core.text import check_text, plain
from rlmlog.core.usage import Terms, checked
from rlmlog.runtime.session.arguments import count, exact, tool_calls

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


async def _own(call: Awaitable[T]) -> T:
    """The runtime takes `CancelledError` to mean that it stopped the agent, and would start the call again at once."""
    try:
        return await call
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise PluginError("a provider or kernel raised CancelledError, though it was not cancelled") from error


class CheckedProvider:
    def __init__(self, provider: Provider) -> None:
        if isinstance(provider, type) or not isinstance(provider, Provider):
            raise InvalidInput("provider must be an object with the methods render and send: see docs/plugins.md")
        self._provider = provider

    def render(self, request: Request) -> bytes:
        if not isinstance(body := self._provider.render(request), bytes):
            raise PluginError(f"the provider's render must return bytes, not a {type(body).__name__}")
        return body

    async def send(self, model: str, body: bytes, *, stall_seconds: float, on_text: Callable[[str], None]) -> Reply:
        try:
            reply = await _own(self._provider.send(model, body, stall_seconds=stall_seconds, on_text=on_text))
        except ProviderError as error:
            error.usage = checked(error.usage)
            raise
        try:
            return _checked_reply(reply)
        except InvalidInput as error:
            raise PluginError(f"the provider's reply cannot be recorded: {error}") from None


def _checked_reply(reply: Reply) -> Reply:
    if not isinstance(reply, Reply):
        raise InvalidInput(f"send must return an rlmlog.plugins.Reply, not a {type(reply).__name__}")
    count(reply.cache_write_1h, "cache_write_1h")
    return replace(
        reply,
        text=check_text(exact(reply.text), "its text"),
        tool_calls=tool_calls(reply.tool_calls),
        usage=checked(reply.usage),
        served_by=reply.served_by and fact(reply.served_by),
        terms=msgspec.convert(reply.terms, Terms | None),
        other_work=tuple(work._replace(usage=checked(work.usage)) for work in reply.other_work),
        raw_usage=plain(reply.raw_usage),
        data=plain(reply.data),
    )


class CheckedKernels:
    def __init__(self, kernels: Kernels) -> None:
        if isinstance(kernels, type) or not isinstance(kernels, Kernels):
            raise InvalidInput("kernels must be an object with the methods prepare and start: see docs/plugins.md")
        self._kernels = kernels

    def prepare(self, directory: Path) -> None:
        self._kernels.prepare(directory)

    async def start(self, spec: KernelSpec, host: HostCall) -> Kernel:
        if not isinstance(kernel := await _own(self._kernels.start(spec, host)), Kernel):
            raise PluginError("start must return an object with alive, execute, save, restore and close")
        return _CheckedKernel(kernel)


class _CheckedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    @property
    def alive(self) -> bool:
        return self._kernel.alive

    async def execute(self, code: str, timeout: float) -> CellResult:
        try:
            return _checked(await _own(self._kernel.execute(code, timeout)), CellResult)
        except KernelError as error:
            return CellResult("error", f"The kernel failed, and the cell may have had effects: {error}", True)

    async def save(self) -> Variables:
        return _checked(await _own(self._kernel.save()), Variables)

    async def restore(self) -> Variables | None:
        restored = await _own(self._kernel.restore())
        return None if restored is None else _checked(restored, Variables)

    async def close(self) -> None:
        await self._kernel.close()


def _checked(result: object, kind: type[S]) -> S:
    """A struct does not check its fields when it is made."""
    if not isinstance(result, kind):
        raise PluginError(f"a kernel must give an rlmlog.plugins.{kind.__name__}, not a {type(result).__name__}")
    try:
        return msgspec.convert(msgspec.structs.asdict(result), kind, from_attributes=True)
    except msgspec.ValidationError as error:
        raise PluginError(f"a kernel's {kind.__name__} cannot be recorded: {error}") from None
