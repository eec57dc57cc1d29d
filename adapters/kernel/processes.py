"""How the fork server and the monitors track and kill their descendants."""

import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from rlmlog.adapters.sandbox.linux import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, prctl

_KILL_SECONDS = 3
_WATCHED_SIGNALS = (signal.SIGCHLD, signal.SIGTERM)


def adopt_orphans() -> None:
    """On Linux, a descendant whose parent ends becomes this process's child, so none can slip away."""
    if sys.platform == "linux":
        prctl(PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    if sys.platform == "linux":
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class Signals:
    """Makes the end of a child, and SIGTERM, readable for `select`."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        for number in _WATCHED_SIGNALS:
            signal.signal(number, lambda *_: None)

    def fileno(self) -> int:
        return self._read

    def told_to_end(self) -> bool:
        return signal.SIGTERM in os.read(self._read, 4096)

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in _WATCHED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.close(self._read)
        os.close(self._write)


def reap() -> dict[int, int]:
    """The exit status of each child that has ended, by process id. A signal is a negative status."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def kill_descendants(spare: Collection[int] = ()) -> dict[int, int]:
    """Kill all descendants, except the children in `spare` and theirs. Gives exit statuses, as `reap` does."""
    ended = reap()
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        children = [child for child in psutil.Process().children() if child.pid not in spare]
        if not children:
            break
        for child in children:
            family = [child]
            with suppress(psutil.Error):
                family += child.children(recursive=True)
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
        time.sleep(0.003)
        ended |= reap()
    return ended
