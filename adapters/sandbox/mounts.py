"""Arranging a new mount namespace as a policy says. It needs the mount calls of Linux 5.12."""

import contextlib
import glob
import os
import stat
import struct

from rlmlog.adapters.sandbox.linux import DEVICES, checked, libc, syscall
from rlmlog.adapters.sandbox.policy import Policy, is_beneath, parents

_AT_CWD, _AT_NO_FOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
_CLONE, _MOVE_FROM_DESCRIPTOR = 1, 4
_RECURSIVELY_PRIVATE = 0x4000 | 0x40000
_READ_ONLY, _NO_SETUID, _NO_DEVICES = 1, 2, 4
_SHARED_MEMORY = "/dev/shm"
# Root could change the whole machine through these, with no capability.
_KERNEL_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi", "/sys")
# It also keeps git from adding or cleaning the folder.
_SIGN = b"# rlmlog's sandbox hides this folder from cells.\n*\n"


def arrange(policy: Policy) -> None:
    _mount("none", "/", flags=_RECURSIVELY_PRIVATE)
    # These views are taken first, while the tree is as the host has it.
    shown = [(path, access) for path, access in policy.rules.items() if access != "hide" and path != "/"]
    views = {path: _view(path, _flags(path, access)) for path, access in shown}
    devices = [path for name in DEVICES for path in glob.glob(f"/dev/{name}") if path not in policy.rules]
    device_views = {path: _view(path, _NO_SETUID) for path in devices}
    is_folder = {path: os.path.isdir(path) for path in policy.rules}
    _pin(policy)

    root_flags = _NO_SETUID | _NO_DEVICES | (0 if policy.access("/") == "write" else _READ_ONLY)
    _restrict(_AT_CWD, "/", root_flags)
    for path, view in device_views.items():
        _attach(view, path)
    _mount_own_systems()
    _make_mount_points(_SHARED_MEMORY, policy, is_folder)

    for path, access in policy.in_order():
        if path in views:
            _attach(views[path], path)
        elif access == "hide" and os.path.lexists(path):  # Or else it is beneath another cover.
            if is_folder[path]:
                _cover_folder(path, policy, is_folder)
            else:
                _cover_file(path)
    for path in policy.sockets:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            _cover_file(path)
    os.chdir("/")  # The old working directory is in the old tree.


def plainly_covered(policy: Policy) -> list[str]:
    """The hidden paths beneath which nothing is shown."""
    shown = [path for path, access in policy.rules.items() if access != "hide"]
    hidden = [path for path, access in policy.rules.items() if access == "hide"]
    return [path for path in (*hidden, *policy.sockets) if not any(is_beneath(one, path) for one in shown)]


def cover_again(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            mode = os.lstat(path).st_mode
            if stat.S_ISREG(mode) or stat.S_ISSOCK(mode):
                _cover_file(path)
            elif stat.S_ISDIR(mode) and not os.path.ismount(path):
                _mount("tmpfs", path, "mode=0755", _READ_ONLY)


def _flags(path: str, access: str) -> int:
    if access == "read":
        return _READ_ONLY | _NO_SETUID | _NO_DEVICES
    return _NO_SETUID if path == "/dev" or is_beneath(path, "/dev") else _NO_SETUID | _NO_DEVICES


def _pin(policy: Policy) -> None:
    """Keep cells from moving a folder or link on the way to what is protected, which would move its cover along.

    Nothing that has a mount on it can be renamed. These mounts end up beneath the views, so a rename from one of these
    folders to another does not cross a mount.
    """
    steps = {step for path in policy.protected() for step in (path, *parents(path)) if os.path.lexists(step)}
    for step in sorted(steps - {"/"} - policy.rules.keys(), key=len, reverse=True):
        if policy.access(os.path.realpath(os.path.dirname(step))) == "write":
            _attach(_view(step, 0), step)


def _mount_own_systems() -> None:
    _mount("proc", "/proc", flags=_NO_SETUID | _NO_DEVICES)
    for path in filter(os.path.exists, _KERNEL_CONTROLS):
        _attach(_view(path, _READ_ONLY), path)
    if os.path.isdir(_SHARED_MEMORY):
        _mount("tmpfs", _SHARED_MEMORY, flags=_NO_SETUID | _NO_DEVICES)
    if os.path.isdir("/dev/pts"):  # The operator's terminal is among the host's.
        _mount("devpts", "/dev/pts", "newinstance,ptmxmode=0666,mode=0620")
        if not os.path.islink("/dev/ptmx"):
            _attach(_view("/dev/pts/ptmx", 0), "/dev/ptmx")


def _cover_file(path: str) -> None:
    _attach(_view("/dev/null", _READ_ONLY | _NO_DEVICES), path)  # Nobody can open that, not even root.


def _cover_folder(folder: str, policy: Policy, is_folder: dict[str, bool]) -> None:
    _mount("tmpfs", folder, "mode=0755", _NO_SETUID | _NO_DEVICES)
    with open(f"{folder}/.gitignore", "wb") as sign:
        sign.write(_SIGN)
    _make_mount_points(folder, policy, is_folder)
    for link, target in policy.links.items():
        if policy.deciding(link) == folder:
            os.symlink(target, link)
    _restrict(_AT_CWD, folder, _READ_ONLY)


def _make_mount_points(empty: str, policy: Policy, is_folder: dict[str, bool]) -> None:
    for path, access in policy.rules.items():
        if access != "hide" and is_beneath(path, empty):
            os.makedirs(path if is_folder[path] else os.path.dirname(path), exist_ok=True)
            if not is_folder[path]:
                os.close(os.open(path, os.O_CREAT, 0o600))


def _mount(kind: str, target: str, options: str = "", flags: int = 0) -> None:
    checked(f"mount {target}", libc.mount(kind.encode(), os.fsencode(target), kind.encode(), flags, options.encode()))


def _view(path: str, flags: int) -> int:
    """A descriptor for a copy of the mounts at a path, which is attached nowhere yet."""
    how = _CLONE | os.O_CLOEXEC | _AT_RECURSIVE | _AT_NO_FOLLOW
    view = syscall(f"open_tree {path}", 428, _AT_CWD, os.fsencode(path), how)
    _restrict(view, "", flags)
    return view


def _restrict(directory: int, path: str, flags: int) -> None:
    attributes = struct.pack("=4Q", flags, 0, 0, 0)
    how = _AT_RECURSIVE | _AT_EMPTY_PATH
    syscall(f"mount_setattr {path}", 442, directory, os.fsencode(path), how, attributes, len(attributes))


def _attach(view: int, path: str) -> None:
    try:
        syscall(f"move_mount {path}", 429, view, b"", _AT_CWD, os.fsencode(path), _MOVE_FROM_DESCRIPTOR)
    finally:
        os.close(view)
