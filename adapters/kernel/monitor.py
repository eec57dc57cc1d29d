"""The monitor: the parent process of one kernel.

It runs none of the model's code, so it can always do its three jobs: collect the kernel's output, pass signals on,
and leave no process or file behind when the kernel or the host ends.
"""

import os
import select
import shutil
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from rlmlog.adapters.kernel.output import Output, Taken
from rlmlog.adapters.kernel.processes import Signals, adopt_orphans, die_with_parent, kill_descendants, reap
from rlmlog.adapters.kernel.wire import frame, receive
from rlmlog.adapters.sandbox.confinement import Confinement

# A socket's whole path must fit in 104 bytes.
_LONGEST_TEMP_ROOT = 70
_SHORT_TEMP_ROOT = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
# At least a pipe's capacity, so that one read empties it.
_READ_BYTES = 2**20


class Monitor:
    def __init__(self, host: socket.socket, confinement: Confinement | None) -> None:
        self._host, self._confinement = host, confinement
        self._output = Output()
        self._ended: dict[int, int] = {}

    def run(self, bridge: int, run_kernel: Callable[[int, str, str], NoReturn]) -> None:
        try:
            _, launch = receive(self._host)
        except (EOFError, OSError):
            return
        adopt_orphans()
        self._signals = Signals()
        self._pipe, kernel_output = os.pipe()
        os.set_blocking(self._pipe, False)
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_ROOT
        directory = tempfile.mkdtemp(prefix="rlmlog-", dir=None if short else _SHORT_TEMP_ROOT)
        try:
            self._kernel = os.fork()
            if not self._kernel:
                try:
                    self._become_kernel(launch, kernel_output)
                    run_kernel(bridge, directory, launch["key"])
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            os.close(bridge)
            os.close(kernel_output)
            with suppress(EOFError, OSError):
                self._host.sendall(frame({"directory": directory}))
                self._watch()
            self._ended |= kill_descendants()
            # On macOS an orphan is no longer our descendant, but it is usually still in the process group.
            self._signal(signal.SIGKILL)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
        with suppress(OSError):
            self._host.sendall(frame({"status": self._ended.get(self._kernel), "output": self._take_output()}))

    def _become_kernel(self, launch: dict[str, Any], output: int) -> None:
        os.setsid()
        die_with_parent()
        self._signals.close()
        self._host.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.close(self._pipe)
        os.environ.update({name: os.fsdecode(bytes.fromhex(value)) for name, value in launch["env"].items()})
        os.chdir(bytes.fromhex(launch["cwd"]))
        if self._confinement:
            self._confinement.enter_kernel()

    def _watch(self) -> None:
        sources: list[Any] = [self._host, self._signals, self._pipe]
        while self._kernel not in self._ended:
            ready = select.select(sources, [], [])[0]
            if self._pipe in ready and not self._read_output():
                sources.remove(self._pipe)
            if self._signals in ready:
                if self._signals.told_to_end():
                    return
                self._ended |= reap()
            elif self._host in ready:
                _, order = receive(self._host)
                if order == "output":
                    self._host.sendall(frame({"output": self._take_output()}))
                else:
                    self._signal(order)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._kernel, number)

    def _read_output(self) -> bool:
        """False once nothing can write any more."""
        try:
            data = os.read(self._pipe, _READ_BYTES)
        except BlockingIOError:
            return True
        self._output.add(data)
        return bool(data)

    def _take_output(self) -> Taken:
        self._read_output()
        return self._output.take()
