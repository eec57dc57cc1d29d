"""A store of your own: one file an append, renamed into place, so that no crash leaves part of one.

Run this file for a short session. `rlmlog.testkit.conformance` and `rlmlog fuzz --store` test it: see docs/testkit.md.
"""

import asyncio
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path

from rlmlog import Session, Store, Usage, Writer, replay
from rlmlog.errors import Displaced, SessionLocked
from rlmlog.plugins import Footprint

BATCH_LINES = 1000


class SegmentStore(Store):
    """`DIR/<session>/<first seq>.lines` holds one append."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.writers: set[Writer] = set()

    async def writer(self, session: str) -> Writer:
        for directory in (self.path, self.path / session):
            directory.mkdir(0o700, exist_ok=True)
            sync_directory(directory.parent)
        lock = os.open(self.path / session, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It ends with its process.
        except BlockingIOError:
            os.close(lock)
            raise SessionLocked(session) from None
        os.fsync(lock)  # A killed writer may have renamed a file and not synced that.
        self.writers.add(writer := SegmentWriter(self, session, lock))
        return writer

    async def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        seq = 1
        while (segment := self.path / session / f"{seq}.lines").exists():
            lines = segment.read_bytes().splitlines()
            for index in range(max(start - seq, 0), len(lines), BATCH_LINES):
                yield lines[index : index + BATCH_LINES]
            seq += len(lines)

    async def sessions(self) -> dict[str, bytes | None]:
        return {first.parent.name: None for first in self.path.glob("*/1.lines")}

    def directory(self, session: str) -> Path:
        """For the agents' own files."""
        return self.path / session / "files"

    async def footprint(self) -> Footprint:
        """What the sandbox hides from cells."""
        return Footprint((str(self.path),))

    async def close(self) -> None:
        for writer in list(self.writers):
            await writer.close()


class SegmentWriter(Writer):
    def __init__(self, store: SegmentStore, session: str, lock: int) -> None:
        self._store, self._session, self._lock = store, session, lock

    def _directory(self) -> Path:
        if self not in self._store.writers:
            raise Displaced(self._session)
        return self._store.path / self._session

    async def append(self, first: int, lines: Sequence[bytes]) -> None:
        directory = self._directory()
        with open(os.open(directory / "next", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(b"\n".join(lines))
            file.flush()
            os.fsync(file.fileno())
        os.replace(directory / "next", directory / f"{first}.lines")
        sync_directory(directory)

    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        lines = [old async for batch in self._store.read(self._session) for old in batch]
        # One new first segment holds everything, so readers skip the others from this step on.
        await self.append(1, [*(replacements.get(at, old) for at, old in enumerate(lines, 1)), line])
        for segment in self._directory().glob("*.lines"):
            if segment.stem != "1":
                segment.unlink()

    async def remove(self) -> None:
        shutil.rmtree(self._directory())

    async def close(self) -> None:
        if self in self._store.writers:
            self._store.writers.remove(self)
            os.close(self._lock)


def sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


async def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        async with SegmentStore(directory) as store:
            async with Session.open(store, "example") as session:
                child = await session.spawn("root", "Review the auth flow")
                await session.record(child.id, "assistant", "Two findings.", usage=Usage(input=5000, output=700))
            print("input tokens of the whole tree:", (await replay(store, "example")).tree.total.input)


if __name__ == "__main__":
    asyncio.run(main())
