"""Landlock. It adds to the namespaces what they lack, and confines alone where they cannot be had.

Its rules only allow, and pass downwards. So alone it cannot hide what lies beneath a writable path, and it covers
neither the names in a folder, a file's mode, nor Unix sockets.
"""

import contextlib
import glob
import os
import stat
import struct
from collections.abc import Iterator

from rlmlog.adapters.sandbox.linux import DEVICES, drop_privileges, syscall
from rlmlog.adapters.sandbox.policy import Policy, Unconfinable, is_beneath

_WITH_PORTS, _WITH_SCOPES = 4, 6
_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _REFER, _TRUNCATE, _IOCTL = 1, 2, 4, 8, 1 << 13, 1 << 14, 1 << 15
_EVERYTHING = (1 << 16) - 1
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL
_CONNECT = 2
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2


def version() -> int:
    """0 if this kernel has no Landlock."""
    try:
        return syscall("landlock", 444, None, 0, 1)
    except OSError:
        return 0


def close_connections(policy: Policy) -> None:
    """Under namespaces: those to the store's port and to the host's abstract sockets, as far as this kernel can."""
    available = version()
    if policy.port_must_close and available < _WITH_PORTS:
        raise Unconfinable(
            "the store's server lets anyone in without a password, and closing its port takes Linux 6.7 with Landlock. "
            "Give the server a password, or set network = false"
        )
    port = policy.port if available >= _WITH_PORTS else None
    if port or available >= _WITH_SCOPES:
        _restrict({}, port, _ABSTRACT_SOCKETS if available >= _WITH_SCOPES else 0)


def isolate_kernel(*, alone: bool) -> None:
    """Keep a kernel from signalling or tracing the other kernels, its monitor and the fork server."""
    if version() >= _WITH_SCOPES:
        # Where files are restricted, each further layer forbids renames between folders unless it allows them.
        _restrict({"/": _REFER} if alone else {}, None, _SIGNALS, handled=_REFER)


def enter(policy: Policy) -> None:
    if version() < _WITH_SCOPES:
        raise Unconfinable("it takes Linux 6.12 with Landlock enabled")
    if not policy.network:
        raise Unconfinable("alone, it cannot cut off the network")
    if sockets := [path for path in policy.store if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode)]:
        raise Unconfinable(f"alone, it cannot close the store's socket {sockets[0]}")
    hidden = [path for path, access in policy.rules.items() if access == "hide"]
    rights = {"/": _LIST, "/dev/shm": _EVERYTHING} if not _first_beneath("/dev/shm", hidden) else {"/": _LIST}
    for path, access in {"/": "read", **policy.rules}.items():
        if access != "hide":
            for part in _around(path, [*hidden, "/dev"]):
                rights[part] = rights.get(part, 0) | _READ_FILE | _EXECUTE
        if access == "write":
            if not (inside := _first_beneath(path, hidden)):
                rights[path] = _EVERYTHING
            elif path not in policy.temporary:
                raise Unconfinable(f"alone, it cannot hide {inside} beneath the writable {path}. Keep those apart")
    rights |= {path: _ON_FILES for name in DEVICES for path in glob.glob(f"/dev/{name}")}
    if policy.spare_temporary and rights.get(os.path.realpath(os.environ.get("TMPDIR") or "/tmp")) != _EVERYTHING:
        os.environ["TMPDIR"] = policy.spare_temporary
    drop_privileges()
    _restrict(rights, policy.port, _ABSTRACT_SOCKETS | _SIGNALS)


def _first_beneath(directory: str, paths: list[str]) -> str | None:
    return next((path for path in paths if is_beneath(path, directory)), None)


def _around(path: str, hidden: list[str]) -> Iterator[str]:
    """The fewest paths that cover all of this one but what is hidden."""
    if not _first_beneath(path, hidden):
        yield path
        return
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            if entry.path not in hidden and not entry.is_symlink():
                yield from _around(entry.path, hidden)


def _restrict(rights: dict[str, int], closed_port: int | None, scopes: int, handled: int = _EVERYTHING) -> None:
    attributes = struct.pack("=3Q", handled if rights else 0, _CONNECT if closed_port else 0, scopes)
    ruleset = syscall("landlock_create_ruleset", 444, attributes, len(attributes), 0)
    try:
        for path, allowed in rights.items():
            with contextlib.suppress(FileNotFoundError, PermissionError):
                _allow(ruleset, path, allowed)
        for port in {*range(65536)} - {closed_port} if closed_port else ():
            syscall("landlock_add_rule", 445, ruleset, 2, struct.pack("=2Q", _CONNECT, port), 0)
        syscall("landlock_restrict_self", 446, ruleset, 0)
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, allowed: int) -> None:
    fd = os.open(path, os.O_PATH)
    try:
        fitting = allowed if stat.S_ISDIR(os.fstat(fd).st_mode) else allowed & _ON_FILES
        syscall("landlock_add_rule", 445, ruleset, 1, struct.pack("=Qi", fitting, fd), 0)
    finally:
        os.close(fd)
