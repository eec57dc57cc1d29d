"""Keeping SQLite connections from crossing a fork.

A child would inherit SQLite's belief that it holds the file's locks, but not the locks. Even a new connection there
would take none, and the parent could delete the WAL that the child commits to.
"""

import contextlib
import os
import threading
import weakref
from typing import Protocol


class Connected(Protocol):
    def disconnected(self) -> contextlib.AbstractContextManager[None]: ...


_files: weakref.WeakSet[Connected] = weakref.WeakSet()
_guard = threading.Lock()
_during_fork = contextlib.ExitStack()


def disconnect_at_forks(file: Connected) -> None:
    with _guard:
        _files.add(file)


def _disconnect() -> None:
    _guard.acquire()
    for file in list(_files):
        _during_fork.enter_context(file.disconnected())


def _carry_on() -> None:
    _during_fork.close()
    _guard.release()


os.register_at_fork(before=_disconnect, after_in_parent=_carry_on, after_in_child=_carry_on)
