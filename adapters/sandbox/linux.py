"""The Linux calls that both of its mechanisms need, and that Python has no function for."""

import ctypes
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)

# The only ones that cells can open. A disk's own device would show the store's bytes.
DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "nvidia*", "dri", "kfd", "dxg", "accel")

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION = 0x20080522
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID and NET_BIND_SERVICE: root still works in another user's folder, and unpacks
# archives. None of them passes a mount or a Landlock rule.
_KEPT_BY_ROOT = 0b100_0001_1011


def syscall(name: str, number: int, *arguments: int | bytes | None) -> int:
    """For calls that are newer than some C libraries. Those have the same number on every common architecture."""
    return checked(
        name, libc.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in (number, *arguments)))
    )


def checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, value: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def drop_privileges() -> None:
    """For good: no program that is run later gains any, not even a set-user-id one."""
    kept = _KEPT_BY_ROOT if os.geteuid() == 0 else 0
    header, sets = (
        ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION, 0)),
        ctypes.create_string_buffer(24),
    )
    checked("capget", libc.capget(header, sets))
    for capability in range(64):
        if not kept >> capability & 1:
            prctl(_PR_CAPBSET_DROP, capability)  # It fails for one that does not exist, and where we have none.
    kept &= struct.unpack_from("=II", sets)[1]
    checked("capset", libc.capset(header, struct.pack("=6I", kept, kept, 0, 0, 0, 0)))
    checked("prctl", prctl(_PR_SET_NO_NEW_PRIVS, 1))
