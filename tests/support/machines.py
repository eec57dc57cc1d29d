"""Other kinds of machine, made from this one. Each is what goes before a command."""

import asyncio
import ctypes
import functools
import os
import platform
import struct
import sys
import tempfile

_UNSHARE = {"x86_64": 272, "aarch64": 97}.get(platform.machine(), 0)
_LANDLOCK = 444

ORDINARY_USER = ("unshare", "--user", "--map-user=1000", "--map-group=1000")
WITHOUT_NAMESPACES = (sys.executable, __file__, f"{_UNSHARE}")
"""As under Docker's default profile."""
WITHOUT_LANDLOCK = (sys.executable, __file__, f"{_LANDLOCK}")
WITHOUT_EITHER = (sys.executable, __file__, f"{_UNSHARE},{_LANDLOCK}")


@functools.cache
def best_sandbox():
    from rlmlog.adapters.operations.workspaces import can_confine

    with tempfile.TemporaryDirectory() as cwd:
        return asyncio.run(can_confine(cwd))


def require(has_it, what):
    import pytest

    if not has_it:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this machine has no {what}")


def _forbid(calls):
    """With a seccomp filter, which the command and all that it starts inherit."""
    load_number, if_equal, answer, allow, not_permitted = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50001
    steps = [(load_number, 0, 0, 0)]
    for call in calls:
        steps += [(if_equal, 0, 1, call), (answer, 0, 0, not_permitted)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0
    assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    _forbid(map(int, sys.argv[1].split(",")))
    os.execvp(sys.argv[2], sys.argv[2:])
