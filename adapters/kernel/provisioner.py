"""Talks to a kernel with jupyter_client. Slow to import, so the pool loads it in the background."""

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase

from rlmlog.adapters.kernel.launcher import MonitorLink
from rlmlog.adapters.kernel.names import PORTS, SOCKET_PREFIX


def new_context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, 8192)
    # The host connects while the kernel is still starting, and by default would try only every 100 ms.
    context.setsockopt(zmq.RECONNECT_IVL, 2)
    return context


class MonitorProvisioner(KernelProvisionerBase):
    """Launches a kernel through the fork server, under a monitor."""

    monitor: MonitorLink

    @property
    def has_process(self) -> bool:
        return bool(self.connection_info)

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        return {"cmd": [], **kwargs}

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        manager: Any = self.parent
        directory = await self.monitor.launch(kwargs["cwd"], kwargs["env"], manager.session.key.decode())
        manager.connection_file = os.path.join(directory, "connection.json")
        manager.load_connection_info({"transport": "ipc", "ip": os.path.join(directory, SOCKET_PREFIX), **PORTS})
        info: KernelConnectionInfo = manager.get_connection_info()
        self.connection_info = info
        return info

    async def poll(self) -> int | None:
        return await self.wait() if self.monitor.ended.done() else None

    async def wait(self) -> int:
        await asyncio.shield(self.monitor.ended)
        return -signal.SIGKILL if self.monitor.status is None else self.monitor.status

    async def send_signal(self, signum: int) -> None:
        self.monitor.signal(signum)

    async def kill(self, restart: bool = False) -> None:
        await self.monitor.end()

    async def terminate(self, restart: bool = False) -> None:
        self.monitor.signal(signal.SIGTERM)

    async def cleanup(self, restart: bool = False) -> None:
        await self.monitor.end()


class ShellClient:
    """Requests on a kernel's shell channel, one at a time. Output goes to the monitor, so IOPub is not read."""

    def __init__(self, context: zmq.asyncio.Context, monitor: MonitorLink) -> None:
        self._context = context
        self._manager = AsyncKernelManager(context=context, transport="ipc")
        provisioner = MonitorProvisioner(parent=self._manager)
        provisioner.monitor = monitor
        self._manager.provisioner = provisioner
        self._channel: Any = None

    async def start(self, cwd: str, env: Mapping[str, str]) -> None:
        await self._manager.start_kernel(cwd=cwd, env=env)
        self._channel = self._manager.client(context=self._context).shell_channel

    def shut_others_out(self) -> None:
        """Once the kernel has answered: remove its sockets' names, so that no other kernel can connect to them."""
        if (control := self._manager._control_socket) is not None:
            control.close(linger=0)  # Nothing uses it. If it is still connecting, it would try for ever.
        for port in PORTS.values():
            with suppress(OSError):
                os.unlink(f"{self._manager.ip}-{port}")

    async def request(self, kind: str, content: dict[str, Any]) -> dict[str, Any]:
        message = self._manager.session.msg(kind, content)
        self._channel.send(message)
        while True:
            reply = await self._channel.get_msg()
            if reply["parent_header"].get("msg_id") == message["msg_id"]:
                return dict(reply["content"])

    async def interrupt(self) -> None:
        await self._manager.signal_kernel(signal.SIGINT)

    async def close(self) -> None:
        """End the kernel and release the sockets."""
        if self._channel is not None:
            self._channel.close()
        await self._manager.cleanup_resources()
