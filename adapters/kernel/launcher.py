"""The host's connections to the fork server and to each kernel's monitor."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlmlog.adapters.kernel.names import READY
from rlmlog.adapters.kernel.output import shown
from rlmlog.adapters.kernel.wire import frame, read_frame
from rlmlog.adapters.sandbox import seatbelt
from rlmlog.adapters.sandbox.confinement import MECHANISMS, Confinement
from rlmlog.adapters.sandbox.policy import Policy
from rlmlog.core.errors import NoSandbox
from rlmlog.core.masking import Secrets
from rlmlog.core.ports.kernels import KernelError
from rlmlog.stores.threads import in_thread

_STOP_SECONDS = 5


class ForkServer:
    """Starts the server when it is needed, and again if it has died."""

    def __init__(self, env: Mapping[str, str], fork: bool, policy: Policy | None) -> None:
        self._env = dict(env)
        self._untried = [Confinement(mechanism, policy) for mechanism in MECHANISMS] if policy else []
        self.confinement = self._untried.pop(0) if policy else None
        self._mode = "fork" if fork else "cold"
        self._process: subprocess.Popen[bytes] | None = None
        self._in_transit: deque[list[socket.socket]] = deque()

    def ensure_running(self) -> None:
        """Returns at once: requests wait in the socket while the server warms up."""
        if self._process is not None:
            if self._process.poll() is None:
                return
            self._release()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        confinement = self.confinement
        wrapper = seatbelt.command(confinement.policy) if confinement and confinement.mechanism == "seatbelt" else []
        with theirs:
            self._process = subprocess.Popen(
                [*wrapper, sys.executable, "-P", "-m", "rlmlog.adapters.kernel.server", self._mode, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=self._env,
                start_new_session=True,
            )
        with suppress(ConnectionError):
            # As ASCII text, since paths need not be valid Unicode.
            self._socket.sendall(frame(confinement and (confinement.mechanism, json.dumps(confinement.policy))))
        self._socket.setblocking(False)

    async def require_confined(self) -> None:
        """Wait until a new server has confined itself, trying each mechanism in turn. Raises `NoSandbox`."""
        reasons = []
        while self.confinement:
            try:
                if self._process is None:
                    self.ensure_running()
                assert self._process and self._process.stdout
                report = (await in_thread(self._process.stdout.read)).decode(errors="replace")
            except OSError as error:
                report = str(error)
            if report == READY:
                return
            reasons.append(f"{self.confinement.mechanism} ({report or self.last_error() or 'the server was killed'})")
            await self.stop()
            if not self._untried:
                raise NoSandbox(f"not by {', nor by '.join(reasons)}")
            self.confinement = self._untried.pop(0)

    def fork_monitor(self, control: socket.socket, bridge: socket.socket) -> None:
        """Ask the server for a monitor that uses these sockets. If the server dies first, they are closed."""
        self.ensure_running()
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [b"k"], [control.fileno(), bridge.fileno()])
            # Keep copies until the server confirms: macOS can break a socket that is closed while in transit.
            self._in_transit.append([control.dup(), bridge.dup()])
            asyncio.get_running_loop().add_reader(self._socket, self._read_receipts)

    def _read_receipts(self) -> None:
        """The server confirms each pair of sockets with a byte. If it has died, no pair needs keeping."""
        receipts = b""
        with suppress(ConnectionError):
            receipts = self._socket.recv(len(self._in_transit))
        self._close_copies(len(receipts) or len(self._in_transit))

    def _close_copies(self, pairs: int) -> None:
        for _ in range(pairs):
            for end in self._in_transit.popleft():
                end.close()
        if pairs and not self._in_transit:
            asyncio.get_running_loop().remove_reader(self._socket)

    def last_error(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]

    async def stop(self) -> None:
        if (process := self._process) is None:
            return
        process.terminate()
        self._release()
        try:
            await in_thread(lambda: process.wait(_STOP_SECONDS))
        except subprocess.TimeoutExpired:
            process.kill()
            await in_thread(process.wait)

    def _release(self) -> None:
        if self._process and self._process.stdout:
            self._process.stdout.close()
        self._process = None
        self._close_copies(len(self._in_transit))
        self._socket.close()
        self._errors.close()


class NoMonitor(KernelError):
    """The fork server ended before it had made a monitor. Nothing has run, so it is safe to try again."""


class MonitorLink:
    """Talks to one monitor. `ended` is done when the kernel and all that it started are gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secrets: Secrets) -> None:
        self._secrets = secrets
        self.status: int | None = None
        self._directory: str | None = None
        self._writer = writer
        self._output: list[str] = []
        self._answered = asyncio.Event()
        self.ended = asyncio.create_task(self._listen(reader))

    async def launch(self, cwd: str, env: Mapping[str, str], key: str) -> str:
        """Start the kernel. Returns the private directory for its sockets."""
        # Paths need not be valid Unicode, so they travel as their bytes.
        exact_env = {name: os.fsencode(value).hex() for name, value in env.items()}
        await self._ask({"cwd": os.fsencode(cwd).hex(), "env": exact_env, "key": key})
        if self._directory is None:
            raise NoMonitor("the fork server ended")
        return self._directory

    async def take_output(self) -> str:
        await self._ask("output")
        text = self._secrets.masked_output("".join(self._output))
        self._output.clear()
        return text

    def signal(self, number: int) -> None:
        """Signal the kernel's process group."""
        self._send(int(number))

    async def end(self) -> None:
        with suppress(OSError):
            self._writer.write_eof()
        await asyncio.wait([self.ended], timeout=_STOP_SECONDS if self._directory else 0)
        self._writer.close()
        await asyncio.wait([self.ended])

    def _send(self, order: Any) -> None:
        # Writing fails after `end`, which is harmless: the monitor is already ending the kernel.
        with suppress(RuntimeError):
            self._writer.write(frame(order))

    async def _ask(self, order: Any) -> None:
        if not self.ended.done():
            self._answered.clear()
            self._send(order)
            await self._answered.wait()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    message = json.loads((await read_frame(reader))[1])
                    self._directory = message.get("directory", self._directory)
                    if "output" in message:
                        self._output.append(shown(message["output"], self._secrets.spans_in_output))
                    if "status" in message:
                        self.status = message["status"]
                        return
                    self._answered.set()
            if self._directory and os.path.basename(self._directory).startswith("rlmlog-"):
                # The monitor was killed and could not remove it.
                shutil.rmtree(self._directory, ignore_errors=True)
        finally:
            self._answered.set()
