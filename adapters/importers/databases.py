"""Reading another program's SQLite database, without changing or adding a byte beside it."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from rlmlog.adapters.importers import source_files
from rlmlog.core.errors import InvalidInput

_MAGIC = b"SQLite format 3\0"
_SMALL_WAL = 8 * 2**20


class Database(NamedTuple):
    """One read transaction. Text comes as bytes."""

    path: str
    connection: sqlite3.Connection
    tables: frozenset[str]


def is_database(path: str) -> bool:
    with source_files.opened(path) as file:
        return file.read(len(_MAGIC)) == _MAGIC


def is_quick_to_open(path: str) -> bool:
    """Otherwise each opening copies the database, or may have to go through a long WAL."""
    return not _needs_copy(path) and not (os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal") > _SMALL_WAL)


def _needs_copy(path: str) -> bool:
    """SQLite cannot read a WAL without its index, and would make one beside it."""
    lacks_index = os.path.exists(f"{path}-wal") and not os.path.exists(f"{path}-shm")
    return lacks_index or path != source_files.unpacked_name(path)


@contextmanager
def reading(path: str) -> Iterator[Database]:
    with ExitStack() as stack:
        target, is_unlocked, before = path, False, os.stat(path)
        if _needs_copy(path):
            target, options = _copy(path, stack.enter_context(TemporaryDirectory())), "mode=rw"
        elif os.path.exists(f"{path}-wal") or os.path.exists(f"{path}-journal"):
            options = "mode=ro&readonly_shm=1"
        else:  # Nobody has it open for writing. A mere `mode=ro` would leave a new WAL and index behind.
            options, is_unlocked = "immutable=1", True
        try:
            address = f"{Path(target).absolute().as_uri()}?{options}"
            connection = stack.enter_context(closing(sqlite3.connect(address, uri=True, isolation_level=None)))
            connection.text_factory = bytes
            connection.execute("BEGIN")
            names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            yield Database(path, connection, frozenset(name.decode(errors="replace") for (name,) in names))
        except sqlite3.Error as error:
            raise InvalidInput(f"{path} cannot be read: {error}") from None
        if is_unlocked and os.stat(path).st_mtime_ns != before.st_mtime_ns:
            raise InvalidInput(f"{path} changed while it was read: import it again")


def _copy(path: str, folder: str) -> str:
    copy, wal = os.path.join(folder, "copy.db"), f"{source_files.unpacked_name(path)}-wal"
    wals = (wal + suffix for suffix in ("", *source_files.COMPRESSED) if os.path.exists(wal + suffix))
    for source, target in ((path, copy), (next(wals, None), f"{copy}-wal")):
        if source:
            with source_files.opened(source) as original, open(target, "wb") as file:
                shutil.copyfileobj(original, file)
    return copy
