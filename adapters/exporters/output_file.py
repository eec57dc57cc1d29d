"""Writing an export: private to the user, and whole or not at all."""

import os
import tempfile
from pathlib import Path

from rlmlog.core.errors import InvalidInput, RlmlogError

_STORE_FILES = (b'{"type":"session_started"', b"SQLite format 3\0")


def write_whole(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device must not be replaced.
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise RlmlogError(f"cannot write {path}: {error.strerror}. Name another file") from None


def _replace(target: Path, content: bytes) -> None:
    if target.exists():
        with target.open("rb") as existing:
            start = existing.read(32)
        if any(mark in start for mark in _STORE_FILES):
            raise InvalidInput(f"{target} is a session's log or a database: name another file")
    descriptor, draft = tempfile.mkstemp(prefix=".rlmlog-", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)
