"""The storage port. A store keeps each session's lines in order and knows nothing of what they mean.

A backend implements the abstract methods; the others are optional. Failures are raised as `StoreError`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.ports.catalogue import Catalogue
from rlmlog.core.ports.channel import Channel


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


DONE: Awaitable[None] = _Done()
Found = tuple[str, list[bytes] | StoreError]
"""A session, and some of its lines or why it cannot be read."""


class Footprint(NamedTuple):
    """Every way to a store from this machine. The sandbox closes them all to cells."""

    paths: tuple[str, ...] = ()
    """Files, folders and Unix sockets."""
    port: int | None = None
    """The TCP port of its server, unless that is on another machine and asks for a password."""
    open_to_all: bool = False
    """The server asked for no password."""


class Stamps(NamedTuple):
    lines: list[str]
    """For each session: its id, a space, and a text that changes whenever its log does, or nothing if there is none."""
    size: int = 0
    """The store's bytes, roughly, if it has few sessions."""


class Closing(ABC):
    """Usable in `async with`."""

    @abstractmethod
    async def close(self) -> None:
        """Release everything. Closing twice is harmless."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.close()


class Writer(Closing):
    """The one right to change a session. It ends with `close` or with its process. Calls do not overlap."""

    @abstractmethod
    def append(self, first: int, lines: Sequence[bytes]) -> Awaitable[None]:
        """Add events `first`, `first + 1`, ... and return once they are durable.

        All of them land or none do, also on cancellation. A writer that has lost the session raises `Displaced`.
        Write it as `async def`. A plain method may instead do a quick write at once and return `DONE`.
        A fork's `lines` are a whole log, which is read from a file as it is iterated, so take a part at a time.
        """

    @abstractmethod
    async def erase(self, replacements: Mapping[int, bytes], seq: int, line: bytes) -> None:
        """In one step, replace the given events and append `line` as event `seq`.

        Drop the snapshot and summary too, and leave no trace of the replaced bytes.
        """

    @abstractmethod
    async def remove(self) -> None:
        """Delete the session with its caches and its directory. Until all of that is gone, it stays listed."""

    async def save_snapshot(self, snapshot: bytes) -> None:
        """Keep a cache for `Store.snapshot`. It need not be durable."""
        return

    async def save_summary(self, summary: bytes) -> None:
        """Keep a cache for `Store.sessions`, good until the log next changes. It need not be durable."""
        return

    async def set_aside(self, after: int) -> tuple[str, int]:
        """For a store that `tears`: keep a copy of all that follows event `after`, and return its name and size.

        The next append takes the place of those bytes.
        """
        raise StoreError("this store cannot move an unfinished commit aside")

    def on_displaced(self, callback: Callable[[StoreError], None]) -> None:
        """For a store that can learn between appends that the session is lost: whom to tell."""
        return


class Store(Closing):
    tears = False
    """Whether a crash can leave part of an append behind, as it can in a plain file."""

    secrets: tuple[str, ...] = ()
    """Passwords that the store was opened with. They are masked in everything logged."""

    namespace = "default"
    """For a store with no `directory`: a folder name that keeps its agents' files apart from other stores'."""

    in_memory = False
    """Whether its sessions end with this object. Their agents' files are then temporary too."""
    location = ""
    """What names it for `--store`, with no password. Pages show it in the commands that they suggest."""
    import_worker_location: str | None = None
    """If set, other processes may open the same store by giving this to `open_store`, to share a large import."""

    @abstractmethod
    async def writer(self, session: str) -> Writer:
        """Lock the session, or raise `SessionLocked`. A new session exists from its first append."""

    @abstractmethod
    def read(self, session: str, start: int = 1) -> AsyncGenerator[list[bytes], None]:
        """The durable lines from event `start` on, without line ends, in non-empty batches of bounded size.

        An unknown session has no lines. Reading changes nothing and needs no lock.
        """

    @abstractmethod
    async def sessions(self) -> dict[str, bytes | None]:
        """Every session's id, with its summary if the log has not changed since that was saved."""

    async def stamps(self) -> Stamps:
        listed = (await self.sessions()).items()
        return Stamps([f"{session} {sha256(summary).hexdigest() if summary else ''}" for session, summary in listed])

    def overall_stamp(self) -> str:
        """A text that changes whenever any log does, if that is much quicker to get than `stamps`."""
        return ""

    def catalogue(self) -> Catalogue | None:
        """One that outlasts the process. Without it, each process builds its own in memory."""
        return None

    def lines_with(self, sessions: Sequence[str], words: Sequence[str]) -> AsyncGenerator[Found, None] | None:
        """For a store that can search faster than it reads: at least the lines that hold any of the words, in any case.

        They come in the order of `sessions`, and then of the log.
        """
        return None

    def line_at(self, session: str, start: int, end: int) -> bytes | None:
        """For a store that can do it at once: the line between these bytes of the log, counting one for each line end.

        None if no whole line is there.
        """
        return None

    def erasing_in_bulk(self) -> AbstractAsyncContextManager[object]:
        """Meanwhile, old copies of what is erased or removed may stay. They go at its end."""
        return nullcontext()

    async def snapshot(self, session: str) -> bytes | None:
        return None

    async def last_summary(self, session: str) -> bytes | None:
        """The saved summary, even if the log has changed since. It shows up a log that has been shortened.

        A store that `tears` drops it before it appends.
        """
        return None

    async def purge(self) -> str:
        """After an erasure or a removal: drop the old copies that the storage keeps, and say where any stay."""
        return ""

    async def footprint(self) -> Footprint:
        """Called while a session is open for writing."""
        return Footprint()

    async def changed(self, session: str, after: int) -> bool:
        """Wait until there may be events past `after`. A store that cannot wait returns False, and is polled."""
        return False

    async def live(self, sessions: Collection[str]) -> set[str]:
        """Those of the sessions that a writer holds now. Asking changes nothing, and never turns a writer away."""
        return set()

    @cached_property
    def operator_channel(self) -> Channel:
        """How `send` and `cancel` reach the process that holds a session."""
        return Channel()

    def directory(self, session: str) -> Path | None:
        """Where the session's agents keep their files, if the store has a place for them."""
        return None

    async def locate(self, session: str, seq: int) -> str:
        """Where event `seq` is kept, in words for an error message."""
        return ""

    async def close(self) -> None:
        return


def check_store(store: Store) -> Store:
    if not isinstance(store, Store):
        kind = f"{type(store).__module__}.{type(store).__name__}".removeprefix("builtins.")
        raise InvalidInput(f"store must be an rlmlog.Store, as from rlmlog.open_store, not a {kind}")
    return store
