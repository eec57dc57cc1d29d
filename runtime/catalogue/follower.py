"""Keeping a catalogue up to date in the background, so that a process which asks often need not check each time.

A check compares every log's stamp and reads what has changed. A question waits for a new check if checks are quick.
Otherwise it rests on the latest one, but only while the store's own catalogue has the generation that it had then,
which shows that nothing was erased. A store without such a catalogue is checked for every question.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.ports.catalogue import Catalogue, CatalogueUnavailable
from rlmlog.core.ports.store import Store, check_store
from rlmlog.runtime.catalogue.refreshing import ask_afresh, progress
from rlmlog.runtime.log.priority import Priority, at_priority

T = TypeVar("T")
Question = Callable[[Catalogue], Awaitable[T]]
QUICK_SECONDS = 0.03
"""How long a question waits for a check that it could do without."""
TICK_SECONDS = 0.25
_REST, _LONGEST_REST_SECONDS = 19, 20
"""Work in the background rests for this many times as long as it took."""
_MANY_SESSIONS, _MOST_RECENT = 50, 1000
_ATTEMPTS = 3
_KEPT_ANSWERS, _KEPT_ROWS = 200, 400_000
_followers: dict[int, "Follower"] = {}


class Edition(NamedTuple):
    """While it stays the same, so do the catalogue's rows."""

    generation: int
    changes: int


class Settled(NamedTuple):
    """The sessions that were last written by a certain change. While they stay as many, their rows stay the same."""

    generation: int
    written: int
    sessions: int = 0

    async def now(self, catalogue: Catalogue) -> "Settled":
        query = """SELECT generation, (SELECT count(*) FROM @.sessions)
                       - (SELECT count(*) FROM @.sessions WHERE written > $1) FROM @.state"""
        [(generation, sessions)] = await catalogue.query(query, self.written)
        return Settled(generation, self.written, sessions)


class _Check(NamedTuple):
    number: int
    catalogue: Catalogue
    generation: int
    erasures: int | None
    """The generation of the store's own catalogue, which is another one if that cannot be written."""


async def edition_of(catalogue: Catalogue) -> Edition:
    return Edition(*(await catalogue.query("SELECT generation, changes FROM @.state"))[0])


def follower_of(store: Store) -> "Follower | None":
    follower = _followers.get(id(check_store(store)))
    return follower if follower and follower.loop is asyncio.get_running_loop() else None


async def ask(store: Store, question: Question[T], *, calls: bool = False) -> T:
    """As `ask_afresh`, unless the store is followed."""
    follower = follower_of(store)
    return await (follower.ask(question) if follower else ask_afresh(store, question, calls=calls))


async def remembered(store: Store, key: Hashable, work: Callable[[], Awaitable[T]], rows: Callable[[T], int]) -> T:
    """While the store is followed, the work is done once for a key, until an erasure. Leave its result unchanged."""
    follower = follower_of(store)
    return await (follower.remembered(key, work, rows) if follower else work())


async def settled_part(store: Store, catalogue: Catalogue) -> Settled:
    """While the store is followed, new sessions leave it the same, and so do writes to those that changed lately."""
    part, follower = Settled(*await edition_of(catalogue)), follower_of(store)
    if follower:
        later = f"SELECT 1 FROM @.sessions WHERE written > $1 LIMIT 1 OFFSET {_MOST_RECENT}"
        if follower.settled.generation != part.generation or await catalogue.query(later, follower.settled.written):
            follower.settled = part
        part = follower.settled
    return await part.now(catalogue)


async def live_sessions(store: Store, catalogue: Catalogue) -> set[str]:
    follower = follower_of(store)
    return await store.live(await (follower.ids if follower else _Ids()).of(catalogue))


def _after_a_rest(began: float) -> float:
    """When to repeat work that has just ended."""
    took = (now := time.monotonic()) - began
    return now + min(_REST * took, max(_LONGEST_REST_SECONDS, took / 4))


class _Ids:
    """The ids in a catalogue. Within a generation they only grow."""

    def __init__(self) -> None:
        self._edition, self._ids = Edition(0, 0), frozenset[str]()

    async def of(self, catalogue: Catalogue) -> frozenset[str]:
        if (edition := await edition_of(catalogue)) != self._edition:
            ids, after = (self._ids, self._edition.changes) if edition[0] == self._edition[0] else (frozenset(), -1)
            query = f"SELECT {catalogue.join_lines.format('id')} FROM @.sessions WHERE written > $1"
            [(joined,)] = await catalogue.query(query, after)
            new = joined.split("\n") if joined else []
            self._edition, self._ids = edition, ids if ids.issuperset(new) else ids.union(new)
        return self._ids


class Follower:
    """Use it in `async with`."""

    def __init__(self, store: Store) -> None:
        self.version = os.urandom(8).hex()
        """It changes whenever an answer may have."""
        self.reading: tuple[int, int] | None = None
        """While many sessions are being read into the catalogue: how many are done, and how many due."""
        self.loop, self.ids, self.settled = asyncio.get_running_loop(), _Ids(), Settled(0, 0)
        self._store = check_store(store)
        self._latest: _Check | None = None
        self._checking: asyncio.Task[None] | None = None
        self._checks, self._began, self._took, self._due = 0, 0.0, 0.0, 0.0
        self._seen: dict[str, object] = {"live": set()}
        self._news = asyncio.Event()
        self._kept: dict[Hashable, tuple[Any, int]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> "Follower":
        if _followers.setdefault(id(self._store), self) is not self:
            raise InvalidInput("this store is followed already: share that follower, or open the store again")
        self.start(self._follow)
        return self

    async def __aexit__(self, *_: object) -> None:
        del _followers[id(self._store)]
        self._latest, self._kept = None, {}
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def start(self, work: Callable[[], Any]) -> "asyncio.Task[None]":
        """Run a coroutine function for no longer than the store is followed."""
        self._tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def changed(self, version: str, seconds: float | None) -> str:
        """Wait until the version is another, or for that long. Returns the present one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.version == version:
                    await self._news.wait()
        return self.version

    async def live(self) -> set[str]:
        """The sessions that a process is writing."""
        return await self.ask(lambda catalogue: live_sessions(self._store, catalogue))

    async def ask(self, question: Question[T]) -> T:
        with at_priority(Priority.LONG):
            for _ in range(_ATTEMPTS):
                if (check := await self._good_enough()) is None:
                    break
                with contextlib.suppress(CatalogueUnavailable):
                    answer = await question(check.catalogue)
                    # An erasure takes a session's rows away, and the answer may then lack them.
                    if (edition := await edition_of(check.catalogue)).generation == check.generation:
                        self._see(edition=edition)
                        return answer
                if self._latest is check:
                    self._latest = None
            return await ask_afresh(self._store, question, calls=True)

    async def remembered(self, key: Hashable, work: Callable[[], Awaitable[T]], rows: Callable[[T], int]) -> T:
        kept = self._kept  # An erasure replaces it, so what was worked out before one is not kept after it.
        result: T = kept.pop(key)[0] if key in kept else await work()
        kept[key] = result, rows(result)
        while len(kept) > _KEPT_ANSWERS or sum(size for _, size in kept.values()) > _KEPT_ROWS:
            del kept[next(iter(kept))]
        return result

    async def _good_enough(self) -> _Check | None:
        """None once the store is no longer followed."""
        asked_after = self._checks
        while _followers.get(id(self._store)) is self:
            if (check := self._latest) and check.number > asked_after:
                return check
            if check and await self._still_holds(check):
                if self._took > QUICK_SECONDS:
                    return check
                checking = self._check()
                await asyncio.wait([checking], timeout=max(self._began + QUICK_SECONDS - time.monotonic(), 0))
                if not checking.done():
                    return check
            else:
                await asyncio.wait([checking := self._check()])
            if not checking.cancelled():
                checking.result()
        return None

    async def _still_holds(self, check: _Check) -> bool:
        """Not after an erasure, nor once another's listing has written a session's rows without its calls."""
        if check.erasures is not None and check.erasures == await self._erasures():
            with contextlib.suppress(CatalogueUnavailable):
                return not await check.catalogue.query("SELECT 1 FROM @.sessions WHERE behind = 1 LIMIT 1")
        return False

    def _check(self) -> "asyncio.Task[None]":
        """The one that is under way, or else a new one."""
        if self._checking is None or self._checking.done():
            self._checks, self._began = self._checks + 1, time.monotonic()
            self._checking = self.start(self._compare)
            self._checking.add_done_callback(lambda task: task.cancelled() or task.exception())  # Those who ask see it.
        return self._checking

    async def _compare(self) -> None:
        async def found(catalogue: Catalogue) -> tuple[Catalogue, Edition]:
            return catalogue, await edition_of(catalogue)

        progress.set(self._progress)
        try:
            erasures = await self._erasures()
            with at_priority(Priority.LONG):
                catalogue, edition = await ask_afresh(self._store, found, calls=True)
            erasures = edition.generation if catalogue is self._store.catalogue() else erasures
            if not self._latest or (self._latest.generation, self._latest.erasures) != (edition.generation, erasures):
                self._kept = {}
            self._latest = _Check(self._checks, catalogue, edition.generation, erasures)
            self._see(edition=edition)
        except Exception:
            self._latest, self._kept = None, {}
            self._see(edition=None)
            raise
        finally:
            self.reading, self._took = None, time.monotonic() - self._began
            self._due = _after_a_rest(self._began)

    def _progress(self, done: int, due: int) -> None:
        self.reading = (done, due) if due >= _MANY_SESSIONS else None

    async def _erasures(self) -> int | None:
        with contextlib.suppress(CatalogueUnavailable):
            if (shared := self._store.catalogue()) is not None:
                return (await edition_of(shared)).generation
        return None

    async def _follow(self) -> None:
        live_due = 0.0
        while True:
            with contextlib.suppress(StoreError, OSError):
                check = self._latest
                if time.monotonic() >= self._due or (check and check.erasures != await self._erasures()):
                    self._check()
                if check:
                    self._see(edition=await edition_of(check.catalogue))
                if check and (began := time.monotonic()) >= live_due:
                    self._see(live=await live_sessions(self._store, check.catalogue))
                    live_due = _after_a_rest(began)
            await asyncio.sleep(TICK_SECONDS)

    def _see(self, **facts: object) -> None:
        if not facts.items() <= self._seen.items():
            self._seen, self.version = self._seen | facts, os.urandom(8).hex()
            self._news.set()
            self._news = asyncio.Event()
