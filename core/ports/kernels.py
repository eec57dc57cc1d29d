"""The port to kernels."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from msgspec import Struct

from rlmlog.core.errors import RlmlogError
from rlmlog.core.images import Image

HostCall: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[Any]]
"""Answers one kernel's calls: a method and its arguments in, JSON-like data out. It is bound to that kernel's agent."""

MODEL_METHODS = ("llm_query", "model_call")

off_the_clock: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar("off_the_clock", default=nullcontext)
"""Set by kernels around a `HostCall`. The host enters it while it waits for a person, to stop the cell's clock."""


class KernelError(RlmlogError):
    """A kernel could not be started, or could not save its variables."""


class OutcomeUnknown(RlmlogError):
    """A tool was called and gave no result, so it may have had effects."""


class ExternalTool(Struct, frozen=True):
    """A tool of an MCP server. Cells call it as `await <server>.<name>(...)`.

    With an empty `server` it is a function of the caller's, and they call it as `await <name>(...)`.
    """

    server: str
    name: str
    description: str
    parameters: dict[str, Any]


class KernelSpec(Struct, frozen=True, kw_only=True):
    directory: Path
    cwd: str | None
    depth: int
    max_depth: int | None
    context: str | None = None
    tools: tuple[ExternalTool, ...] = ()
    session_directory: Path | None = None
    """The root's `directory`, in which those of all other agents lie."""


class CellResult(Struct, frozen=True):
    """`text` is what the model is shown. With `kernel_lost` the kernel is gone, and its variables with it."""

    outcome: Literal["ok", "error", "timeout"]
    text: str
    kernel_lost: bool = False
    denied: str | None = None
    """If the sandbox seems to have stopped the cell from doing something: the setting that would allow it."""
    images: tuple[Image, ...] = ()
    unfinished: tuple[str, ...] = ()
    """The tasks, threads and processes that cells started, and that still run."""


class Variables(Struct, frozen=True):
    """The names that were saved or restored, and why each of the others was not."""

    kept: tuple[str, ...] = ()
    lost: dict[str, str] = {}


@runtime_checkable
class Kernel(Protocol):
    @property
    def alive(self) -> bool: ...

    async def execute(self, code: str, timeout: float) -> CellResult:
        """Run one cell. It ends by the timeout plus a short grace, whatever the cell does.

        The time during which it waits for `llm_query` or `model_call` should not count.

        Cancelling interrupts the cell in the same way, so the kernel keeps its variables if it can.
        """

    async def save(self) -> Variables:
        """Write the variables to the agent's directory. On `KernelError` the last good save remains."""

    async def restore(self) -> Variables | None:
        """Load the saved variables; None if this machine has none. On `KernelError` the kernel is unusable."""

    async def close(self) -> None:
        """End the kernel and every process that it started."""


@runtime_checkable
class Kernels(Protocol):
    def prepare(self, directory: Path) -> None:
        """Make an agent's directory, private to the user, if it is not there."""

    async def start(self, spec: KernelSpec, host: HostCall) -> Kernel:
        """Raises `KernelError` if no kernel is ready by a deadline."""


class Toolbox(Protocol):
    """The MCP servers of a session, and the caller's functions."""

    tools: tuple[ExternalTool, ...]

    def as_received(self, server: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the tool would get them, which is what an approver must judge."""
        return arguments

    async def call(self, server: str, name: str, arguments: dict[str, Any]) -> Any:
        """The tool's result as JSON-like data. A tool's own error is raised as `RlmlogError`."""
