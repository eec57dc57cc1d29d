"""Writing an export: private to the user, and whole or not at all."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rlmlog.core.errors import InvalidInput, RlmlogError

_STORE_FILES = (b'{"type":"session_started"', b"SQLite format 3\0")
_OPEN_FILES = "/proc/self/fd"


def is_stream(path: Path) -> bool:
    """A pipe or a device, which must not be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    try:
        if is_stream(path):
            with path.open("wb") as file:
                file.writelines(pieces)
        else:
            _replace(Path(os.path.realpath(path)), pieces)
    except OSError as error:
        raise RlmlogError(f"cannot write {path}: {error.strerror}. Name another file") from None


def _replace(target: Path, pieces: Iterable[bytes]) -> None:
    if target.exists():
        with target.open("rb") as existing:
            start = existing.read(32)
        if any(mark in start for mark in _STORE_FILES):
            raise InvalidInput(f"{target} is a session's log or a database: name another file")
    draft, nameless = target.with_name(f".rlmlog-{os.urandom(8).hex()}"), _nameless_file(target.parent)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600) if nameless is None else nameless
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(descriptor)
            if nameless is not None:  # Python follows the link only if it is given some directory's descriptor.
                os.link(f"{_OPEN_FILES}/{nameless}", draft, src_dir_fd=nameless)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> int | None:
    """On Linux a file can get its name once it is whole, so that a kill leaves no part of it behind."""
    if (flag := getattr(os, "O_TMPFILE", 0)) and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return os.open(folder, flag | os.O_WRONLY, 0o600)
    return None
