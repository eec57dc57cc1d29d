"""The operator's channel in a file store: a post is a file in its session's directory, which no cell can reach."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from rlmlog.core.ports.channel import Channel
from rlmlog.core.text import check_session_id
from rlmlog.stores.disk import QUICK_BYTES, Disk, failure
from rlmlog.stores.doorbell import Doorbell
from rlmlog.stores.session_directory import POST, POST_FILE

# A ring does not reach another container, and nothing rings where there are no abstract sockets.
_LOOK_SECONDS = 1


class DirectoryChannel(Channel):
    """`path` holds a directory for each session."""

    def __init__(self, disk: Disk, path: str, *, rings: bool = True) -> None:
        self._disk, self._path, self._rings = disk, path, rings

    async def post(self, session: str, name: str, data: bytes) -> None:
        def write() -> None:
            self._disk.write_file(f"{path}.new", data)
            self._disk.rename(f"{path}.new", path)

        with self._in(session) as directory:
            path = f"{directory}/{POST}{name}"
            await self._disk.run(write, small=len(data) <= QUICK_BYTES)
        if self._rings:
            self._bell(session).ring()

    async def posts(self, session: str) -> dict[str, bytes]:
        found = {}
        with self._in(session) as directory:
            for file in self._disk.names(directory):
                if POST_FILE.fullmatch(file) and not file.endswith(".new"):
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        found[file.removeprefix(POST)] = self._disk.read_file(f"{directory}/{file}")
        return found

    async def has(self, session: str, name: str) -> bool:
        with self._in(session) as directory:
            return f"{POST}{name}" in self._disk.names(directory)
        return False

    async def drop(self, session: str, name: str) -> None:
        for ending in (".new", ""):
            with self._in(session) as directory:
                self._disk.unlink(f"{directory}/{POST}{name}{ending}")

    async def erase(self, session: str) -> None:
        with self._in(session) as directory:
            if files := list(filter(POST_FILE.fullmatch, self._disk.names(directory))):
                for file in files:
                    await self.drop(session, file.removeprefix(POST))
                self._disk.sync_directory(directory)

    async def wait(self, session: str) -> bool:
        rung = asyncio.Event()
        with contextlib.closing(self._bell(session)) as bell:
            if not (self._rings and bell.listen(rung.set)):
                return False
            if not await self.posts(session):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_SECONDS):
                        await rung.wait()
        return True

    def _bell(self, session: str) -> Doorbell:
        return Doorbell(f"posts in {os.path.realpath(self._path)}", session)

    @contextlib.contextmanager
    def _in(self, session: str) -> Iterator[str]:
        """A post or a session that has gone meanwhile is no error."""
        directory = f"{self._path}/{check_session_id(session)}"
        try:
            yield directory
        except FileNotFoundError:
            pass
        except OSError as error:
            raise failure("use", directory, error) from error
