"""Starts kernels and ends them all."""

import asyncio
import importlib
import os
import resource
import socket
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from rlmlog.adapters.kernel.call_server import CallServer
from rlmlog.adapters.kernel.kernel import LiveKernel
from rlmlog.adapters.kernel.launcher import ForkServer, MonitorLink, NoMonitor
from rlmlog.adapters.sandbox.policy import Policy
from rlmlog.adapters.task_groups import concurrently
from rlmlog.core.masking import Secrets
from rlmlog.core.ports.kernels import HostCall, Kernel, KernelError, KernelSpec
from rlmlog.stores.threads import in_thread, until_done

MAX_CONCURRENT_STARTS = 8
# The most that macOS grants when the hard limit is infinite.
_OPEN_FILES = 10_240


class KernelPool:
    """Implements `Kernels`, as an async context manager.

    `env` is the whole environment of every kernel, `policy` confines them, and `secrets` are masked in their output.
    With `fork`, kernels are copies of one warm process; without it, each is a new interpreter. A start may take
    `start_seconds` from its turn in the queue.
    """

    def __init__(
        self,
        env: Mapping[str, str],
        policy: Policy | None = None,
        secrets: Secrets | None = None,
        *,
        fork: bool = sys.platform == "linux",
        start_seconds: float = 60,
    ) -> None:
        self._server, self._secrets = ForkServer(env, fork, policy), secrets or Secrets()
        self._start_seconds = start_seconds
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_STARTS)
        self._kernels: set[LiveKernel] = set()
        self._unrestored: set[Path] = set()
        self._context: Any = None
        self._open = False
        self._started = 0

    async def __aenter__(self) -> Self:
        _raise_open_file_limit()
        with suppress(OSError):  # The first start tries again, and reports it.
            self._server.ensure_running()
        # jupyter_client is slow to import, so it loads in a thread while the fork server warms up.
        self._jupyter = asyncio.create_task(
            in_thread(lambda: importlib.import_module("rlmlog.adapters.kernel.provisioner"))
        )
        self._open = True
        return self

    async def confined(self) -> str:
        """Call it once, before the first start. Returns the mechanism or "off", or raises `NoSandbox`."""
        await self._server.require_confined()
        return self._server.confinement.mechanism if self._server.confinement else "off"

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        await until_done(closing := asyncio.create_task(self._shut_down()))
        closing.result()

    async def _shut_down(self) -> None:
        try:
            await concurrently(*(kernel.close for kernel in self._kernels))
        finally:
            await self._server.stop()
            if self._context is not None:
                self._context.destroy(linger=0)
            await asyncio.wait([self._jupyter])

    def prepare(self, directory: Path) -> None:
        try:
            for missing in reversed([path for path in (directory, *directory.parents) if not path.is_dir()]):
                missing.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise KernelError(f"cannot make {directory}: {error.strerror}. Check the path and its owner") from None

    async def start(self, spec: KernelSpec, host: HostCall) -> Kernel:
        self._check_open()
        cwd = _working_directory(spec)
        self.prepare(spec.directory)
        try:
            await self._take_slot()
            try:
                async with asyncio.timeout(self._start_seconds):
                    kernel = await self._start_with_retry(spec, cwd, host)
            finally:
                self._slots.release()
        except TimeoutError:
            raise KernelError(
                f"no kernel was ready within {self._start_seconds:g} seconds: check the machine's load and free memory"
            ) from None
        except OSError as error:
            raise KernelError(f"a kernel could not be started: {error}. Lower max_live_kernels") from None
        self._started += 1
        return kernel

    async def _take_slot(self) -> None:
        """Wait for a turn, for as long as the starts ahead keep succeeding."""
        while True:
            seen = self._started
            try:
                async with asyncio.timeout(self._start_seconds):
                    await self._slots.acquire()
                return
            except TimeoutError:
                if self._started == seen:
                    raise

    async def _start_with_retry(self, spec: KernelSpec, cwd: str, host: HostCall) -> Kernel:
        # A dying server closes its sockets a moment before it can be seen to have ended.
        for pause in (0, 0.02, 0.2):
            await asyncio.sleep(pause)
            with suppress(NoMonitor):
                return await self._start(spec, cwd, host)
        self._check_open()
        raise KernelError(
            f"a kernel could not be started: {self._server.last_error() or 'the fork server was killed'}. "
            f"Check that {sys.executable} can import rlmlog and ipykernel"
        )

    async def _start(self, spec: KernelSpec, cwd: str, host: HostCall) -> Kernel:
        jupyter = await asyncio.shield(self._jupyter)
        with ExitStack() as theirs, ExitStack() as on_failure:
            control, their_control = await _socket_pair(on_failure, theirs)
            bridge, their_bridge = await _socket_pair(on_failure, theirs)
            self._check_open()
            self._context = self._context or jupyter.new_context()
            self._server.fork_monitor(their_control, their_bridge)
            on_failure.pop_all()
        monitor = MonitorLink(*control, self._secrets)
        shell = jupyter.ShellClient(self._context, monitor)
        kernel = LiveKernel(spec, shell, monitor, CallServer(*bridge, host), self._unrestored, self._server.confinement)
        self._kernels.add(kernel)
        kernel.closed.add_done_callback(lambda _: self._kernels.discard(kernel))
        try:
            await kernel.boot(spec, cwd)
        except BaseException:
            await kernel.close()
            raise
        return kernel

    def _check_open(self) -> None:
        if not self._open:
            raise KernelError("the kernel pool is closed: start kernels inside its `async with` block")


async def _socket_pair(
    near: ExitStack, far: ExitStack
) -> tuple[tuple[asyncio.StreamReader, asyncio.StreamWriter], socket.socket]:
    """Streams on one end and the other end, each closed by its stack."""
    ours, theirs = socket.socketpair()
    far.enter_context(theirs)
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    near.callback(writer.close)
    return (reader, writer), theirs


def _working_directory(spec: KernelSpec) -> str:
    with suppress(FileNotFoundError):
        cwd = os.path.abspath(spec.cwd or os.curdir)
        if os.path.isdir(cwd):
            return cwd
    raise KernelError(f"the working directory {spec.cwd or os.curdir} is gone: make it again, then resume")


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
