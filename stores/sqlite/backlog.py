"""Where appends wait, durably, while another process keeps the database locked.

SQLite has one write lock, and a process that is stopped in the middle of a commit keeps it. An append that cannot get
the lock soon becomes the file `<session>/<first seq>` instead. Readers add those files to the rows, and the next
writer that gets the lock moves them in.
"""

import contextlib
from collections.abc import Iterator, Sequence

from rlmlog.stores.disk import Disk
from rlmlog.stores.jsonl.line_file import LineFile
from rlmlog.stores.spool import in_parts

_PARTIAL = "partial"


class Backlog:
    def __init__(self, disk: Disk, path: str) -> None:
        self._disk, self.path = disk, path

    def sessions(self) -> list[str]:
        return self._names(self.path)

    def firsts(self, session: str) -> list[int]:
        """The first seq of each waiting append, in order."""
        return sorted(map(int, filter(str.isdecimal, self._names(f"{self.path}/{session}"))))

    def appends(self, session: str, firsts: list[int], start: int) -> Iterator[tuple[int, list[bytes]]]:
        """The lines from seq `start` on, with the seq of each list's first. `FileNotFoundError` if they have moved."""
        self._disk.sync_directory(f"{self.path}/{session}")  # Nothing is shown before it is durable.
        for first, following in zip(firsts, [*firsts[1:], None], strict=True):
            if following is None or following > start:
                with self._disk.opened(f"{self.path}/{session}/{first}") as fd:
                    for batch in LineFile(self._disk, fd, self._disk.stat(fd).size).batches(0):
                        if lines := [line.removesuffix(b"\n") for line in batch[max(start - first, 0) :]]:
                            yield max(first, start), lines
                        first += len(batch)

    def add(self, session: str, first: int, lines: Sequence[bytes]) -> None:
        disk, directory = self._disk, f"{self.path}/{session}"
        if not self._names(directory):
            disk.make_directories(directory)
            for path in (directory, self.path):
                disk.sync_entry(path)
        with disk.opened(f"{directory}/{_PARTIAL}", write=True) as fd:
            size = 0
            for part in in_parts(lines):
                disk.write_all(fd, size, data := b"\n".join([b"", *part] if size else part))
                size += len(data)
            disk.truncate(fd, size)
            disk.sync(fd)
        disk.rename(f"{directory}/{_PARTIAL}", f"{directory}/{first}")
        disk.sync_directory(directory)

    def drop(self, session: str) -> None:
        """The latest goes first, so that a kill leaves no hole."""
        with contextlib.suppress(FileNotFoundError):
            for first in reversed(self.firsts(session)):
                self._disk.unlink(f"{self.path}/{session}/{first}")
            self._disk.remove_tree(f"{self.path}/{session}")
            self._disk.sync_directory(self.path)

    def _names(self, directory: str) -> list[str]:
        try:
            return self._disk.names(directory)
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # Someone may be given the file alone to read.
            return []
