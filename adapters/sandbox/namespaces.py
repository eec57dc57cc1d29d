"""Confinement by Linux namespaces: a file system, a process table and, if asked, a network of the cells' own.

The process that calls `enter` stays outside, and keeps the covers in place. Its child goes on as process 1 inside,
so when that ends, the kernel ends everything that cells started.
"""

import fcntl
import os
import signal
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rlmlog.adapters.sandbox import mounts
from rlmlog.adapters.sandbox.linux import PR_SET_PDEATHSIG, checked, drop_privileges, libc, prctl
from rlmlog.adapters.sandbox.policy import Policy

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_AWAITED = {signal.SIGCHLD, signal.SIGTERM, signal.SIGIO}


def enter(policy: Policy, inside_only: Iterable[int]) -> None:
    """`inside_only` are descriptors that the waiting process must not keep open."""
    host = os.getppid()
    _unshare(_NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | (0 if policy.network else _NEW_NETWORK))
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    arranged, arranging = os.pipe()
    if child := os.fork():
        for fd in (*inside_only, arranging):
            os.close(fd)
        _wait_outside(child, host, policy if os.read(arranged, 1) else None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    mounts.arrange(policy)
    os.write(arranging, b".")
    os.close(arranging)
    os.close(arranged)
    if not policy.network:  # Cells can still serve and reach one another on 127.0.0.1.
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    drop_privileges()


def _unshare(kinds: int) -> None:
    """Root needs no user namespace, in which it would lose its rights over other users' files."""
    user, group = os.geteuid(), os.getegid()
    if user == 0 and libc.unshare(kinds) == 0:
        return
    checked("unshare", libc.unshare(kinds | _NEW_USERS))
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)


def _wait_outside(child: int, host: int, policy: Policy | None) -> NoReturn:
    """A cover falls off when its file is replaced from outside, as when git or a login rewrites its credentials."""
    covered = mounts.plainly_covered(policy) if policy else []
    for folder in {os.path.dirname(path) for path in covered}:
        with suppress(OSError):  # Then it is only looked at every second.
            fcntl.fcntl(os.open(folder, os.O_RDONLY), fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)
    while not os.waitpid(child, os.WNOHANG)[0]:
        mounts.cover_again(covered)
        received = signal.sigtimedwait(_AWAITED, 1)
        if os.getppid() != host or (received and received.si_signo == signal.SIGTERM):
            os.kill(child, signal.SIGTERM)
    os._exit(0)
