"""How a process asks another on the same machine to look at a session: to take a post, or to give up its lock.

The holder listens on a datagram socket in Linux's abstract namespace, which has no file and dies with its process. A
ring carries no data and is only a hint: the store's lock alone decides who may write.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from hashlib import sha256
from weakref import WeakSet

from rlmlog.core.ports.store import Store

_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
_listening: WeakSet[socket.socket] = WeakSet()


def _drop_inherited_sockets() -> None:
    """A forked child would keep each address taken, and never answer."""
    for inherited in list(_listening):
        inherited.close()


os.register_at_fork(after_in_child=_drop_inherited_sockets)


def store_identity(store: Store) -> str:
    """The same in every process that opens this store."""
    if store.in_memory:
        return f"{os.getpid()} {id(store)}"
    directory = store.directory("any")
    return store.namespace if directory is None else os.path.realpath(directory)


class Doorbell:
    def __init__(self, store: str, session: str) -> None:
        digest = sha256(f"{store}\0{session}".encode(errors="surrogateescape")).hexdigest()
        self._address = f"\0rlmlog-{digest[:32]}"
        self._socket: socket.socket | None = None

    def ring(self) -> bool:
        """Returns whether anyone listens."""
        if not _HAS_ABSTRACT_SOCKETS:
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"", socket.MSG_DONTWAIT, self._address)
        except OSError:
            return False
        return True

    def listen(self, on_ring: Callable[[], None]) -> bool:
        """Call `on_ring` at the first ring. Returns whether that is possible."""
        if not _HAS_ABSTRACT_SOCKETS:
            return False
        loop = asyncio.get_running_loop()

        def rung(descriptor: int) -> None:
            loop.remove_reader(descriptor)
            on_ring()

        try:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            _listening.add(self._socket)
            self._socket.bind(self._address)
        except OSError:
            self.close()
            return False
        loop.add_reader(self._socket.fileno(), rung, self._socket.fileno())
        return True

    def close(self) -> None:
        if self._socket is not None and self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
        self._socket = None
