"""Saves a kernel's variables to one file, and loads them in another kernel.

Variables that share an object are pickled as one group, which keeps them sharing it. Groups load
independently, so a value that fails to load costs no variable outside its own group.
"""

import io
import os
import pickle
import re
import signal
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmlog.adapters.kernel.names import PARTIAL_VARIABLES_FILE, VARIABLES_FILE
from rlmlog.adapters.kernel.pickling import CellPickler, CellUnpickler

MAX_VARIABLE_BYTES = 64 * 2**20
MAX_TOTAL_BYTES = 256 * 2**20
VARIABLE_SECONDS = 10.0
PASS_SECONDS = 25.0
_MISSING = object()
_INTERNAL = re.compile(r"_+|__\w+__")


class _OverLimit(BaseException):
    """Not an `Exception`, so that a value's own pickling code cannot swallow it."""


class _Buffer(io.BytesIO):
    def __init__(self, limit: int, complaint: str) -> None:
        self._limit, self._complaint = limit, complaint

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._limit:
            raise _OverLimit(self._complaint)
        return super().write(data)


@dataclass(eq=False)
class _Group:
    names: list[str]
    has_code: bool
    pickled: bytes | None


@contextmanager
def _attempt(names: list[str], lost: dict[str, str], deadline: float, seconds: float) -> Iterator[None]:
    """Run a step with a time limit. If it fails in any way, note the reason in `lost` for each name and carry on."""

    def give_up(*_: object) -> None:
        raise _OverLimit("it took too long")

    handler = signal.signal(signal.SIGALRM, give_up)
    try:
        try:
            # Allow 20 ms even past the deadline, so that slow values do not cost the quick ones after them.
            signal.setitimer(signal.ITIMER_REAL, max(0.02, min(seconds, deadline - time.monotonic())))
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        reason = str(error) if isinstance(error, _OverLimit) else f"{type(error).__name__}: {error}"
        lost.update(dict.fromkeys(names, reason[:200]))
    finally:
        signal.signal(signal.SIGALRM, handler)


class _Surroundings:
    """What cells changed outside their variables: working directory, environment and import path."""

    def __init__(self) -> None:
        self._cwd, self._env, self._path = os.getcwd(), dict(os.environ), list(sys.path)

    def changes(self) -> dict[str, Any]:
        cwd = self._cwd
        with suppress(OSError):
            cwd = os.getcwd()
        return {
            "cwd": None if cwd == self._cwd else cwd,
            "env": dict(os.environ.items() - self._env.items()),
            "path": [(at, str(entry)) for at, entry in enumerate(sys.path) if entry not in self._path],
        }

    def apply(self, changes: dict[str, Any]) -> None:
        if changes["cwd"] and os.path.isdir(changes["cwd"]):
            os.chdir(changes["cwd"])
        os.environ.update(changes["env"])
        for at, entry in changes["path"]:
            sys.path.insert(at, entry)


class VariablesFile:
    """Saves and restores `namespace`. The names in `given`, such as `rlm`, are saved only if a cell rebound them."""

    def __init__(self, directory: Path, namespace: dict[str, Any], given: dict[str, Any]) -> None:
        self._directory = directory
        self._namespace, self._given = namespace, given
        self._surroundings = _Surroundings()

    def save(self) -> dict[str, Any]:
        values = {
            name: value
            for name, value in list(self._namespace.items())
            if self._given.get(name, _MISSING) is not value and not _INTERNAL.fullmatch(name)
        }
        lost: dict[str, str] = {}
        records, room = [], MAX_TOTAL_BYTES
        groups = _group(values, lost)
        deadline = time.monotonic() + PASS_SECONDS
        for group in groups:
            with _attempt(group.names, lost, deadline, PASS_SECONDS):
                buffer = _Buffer(room, f"all variables together are over {MAX_TOTAL_BYTES >> 20} MiB")
                if group.pickled is None:
                    pickler = CellPickler(buffer)
                    for name in group.names:
                        pickler.dump(values[name])
                else:
                    buffer.write(group.pickled)
                pickled, group.pickled = buffer.getvalue(), None
                records.append((group.names, group.has_code, zlib.crc32(pickled), pickled))
                room -= len(pickled)
        self._write((sys.version_info[:2], self._surroundings.changes(), lost, records))
        return {"kept": [name for name in values if name not in lost], "lost": lost}

    def restore(self) -> dict[str, Any] | None:
        """None if the file is damaged."""
        with open(self._directory / VARIABLES_FILE, "rb") as file:
            try:
                python, changes, lost, groups = pickle.load(file)
            except OSError:
                raise
            except Exception:
                return None
        self._surroundings.apply(changes)
        kept: list[str] = []
        deadline = time.monotonic() + PASS_SECONDS
        for names, has_code, checksum, pickled in groups:
            if zlib.crc32(pickled) != checksum:
                lost.update(dict.fromkeys(names, "its saved copy is damaged"))
            elif has_code and python != sys.version_info[:2]:
                lost.update(dict.fromkeys(names, "its code was compiled by another version of Python"))
            else:
                kept += self._load(names, pickled, lost, deadline)
        return {"kept": kept, "lost": lost}

    def _load(self, names: list[str], pickled: bytes, lost: dict[str, str], deadline: float) -> list[str]:
        unpickler = CellUnpickler(io.BytesIO(pickled))
        for at, name in enumerate(names):
            with _attempt([name], lost, deadline, VARIABLE_SECONDS):
                self._namespace[name] = unpickler.load()
            if name in lost:
                lost.update(dict.fromkeys(names[at + 1 :], f"it shares data with {name}, which failed to load"))
                return names[:at]
        return names

    def _write(self, contents: tuple[Any, ...]) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)  # A cell may have tidied it away.
        partial = self._directory / PARTIAL_VARIABLES_FILE
        try:
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                pickle.dump(contents, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._directory / VARIABLES_FILE)
        finally:
            with suppress(OSError):
                partial.unlink()
        directory = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _group(values: dict[str, Any], lost: dict[str, str]) -> list[_Group]:
    """Pickle each value alone, to find those that cannot be saved and those that share objects."""
    deadline = time.monotonic() + PASS_SECONDS
    groups: dict[str, _Group] = {}
    # Holding each object keeps its id from being used again.
    owners: dict[int, tuple[str, Any]] = {}
    held = 0
    for name, value in values.items():
        with _attempt([name], lost, deadline, VARIABLE_SECONDS):
            buffer = _Buffer(MAX_VARIABLE_BYTES, f"it is over {MAX_VARIABLE_BYTES >> 20} MiB")
            pickler = CellPickler(buffer)
            pickler.dump(value)
            objects, has_code = pickler.contents()
        if name in lost:
            continue
        held += buffer.tell()
        group = groups[name] = _Group([name], has_code, buffer.getvalue() if held <= MAX_TOTAL_BYTES else None)
        for other in {groups[owners[key][0]] for key in objects.keys() & owners.keys()}:
            group = _merge(group, other, groups)
        owners.update({key: (name, item) for key, item in objects.items()})
    order = {name: at for at, name in enumerate(values)}
    distinct = list(dict.fromkeys(groups.values()))
    for group in distinct:
        group.names.sort(key=order.__getitem__)
    return distinct


def _merge(one: _Group, other: _Group, groups: dict[str, _Group]) -> _Group:
    small, large = sorted((one, other), key=lambda group: len(group.names))
    large.names += small.names
    large.has_code |= small.has_code
    large.pickled = None
    groups.update(dict.fromkeys(small.names, large))
    return large
