"""Many conversations on one store, within bounded descriptors and memory.

A write takes the session's lock, which is kept for the next write until it has rested or another process asks for it.
A read takes none: it brings the cached view up to date with the log.
"""

import asyncio
import os
import resource
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, Self, TypeVar

from rlmlog.adapters.frameworks.cached_log import CachedLog
from rlmlog.adapters.frameworks.view import View, session_id
from rlmlog.core.errors import InvalidInput, RlmlogError, SessionClosed, SessionLocked, StoreError
from rlmlog.core.events import Event, Rule
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session import blocking
from rlmlog.runtime.session.opening import when_unlocked
from rlmlog.stores import open_store
from rlmlog.stores.doorbell import Doorbell, store_identity

T = TypeVar("T")
V = TypeVar("V", bound=View)
StoreLike = Store | blocking.Store | str | os.PathLike[str]

REST_SECONDS = 0.5
PATIENCE_SECONDS = 10.0
_BRIEF_REST_SECONDS, _BRIEF_FOR_SECONDS = 0.002, 10.0
"""Where another writer cannot ring, as from another host, the lock is given up this soon, for this long."""
_RING_SECONDS, _MOST_RINGS = 0.001, 20
_GIVE_WAY_SECONDS = 0.003
"""After a ring, the lock is left alone for long enough that the process that rang can take it."""
_MOST_LOCKS = 256
_CACHED_VIEWS, _CACHED_BYTES = 1024, 64 * 2**20


class _Entry(CachedLog[V]):
    def __init__(self, store: Store, session: str, view: type[V], bell: Doorbell) -> None:
        super().__init__(store, session, view)
        self.bell = bell
        self.opening, self.folding = asyncio.Lock(), asyncio.Lock()
        self.users = self.queued = 0
        self.used_at = self.brief_until = self.give_way_until = 0.0
        self.timer: asyncio.TimerHandle | None = None


class Pool(Generic[V]):
    """Works on one event loop: that of `async with`, or else the background one. Calls may come from anywhere."""

    def __init__(self, store: StoreLike, view: type[V]) -> None:
        self._owns_store = not isinstance(store, Store | blocking.Store)
        self._loop: asyncio.AbstractEventLoop | None = None
        if isinstance(store, blocking.Store):
            self._loop, store = blocking.background_loop(), store.wrapped
        self.store = store if isinstance(store, Store) else open_store(store)
        self._view = view
        self._entries: dict[str, _Entry[V]] = {}
        self._held: dict[_Entry[V], None] = {}
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # A lock takes up to three descriptors, and half of them are left to the program.
        self._room = asyncio.Semaphore(min(_MOST_LOCKS, descriptors // 6) if descriptors > 0 else _MOST_LOCKS)
        self._waiting_for_room = 0
        self._identity = store_identity(self.store)
        self._releases: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        self._loop = self._loop or blocking.background_loop()
        return self._loop

    def use_running_loop(self) -> None:
        self._loop = self._loop or asyncio.get_running_loop()

    def loop_to_wait_on(self) -> asyncio.AbstractEventLoop:
        if self._closed and self.loop is not blocking.background_loop():
            raise _closed()
        if blocking.runs_here(self.loop):
            raise InvalidInput(
                "a blocking call would stop the event loop that serves it: "
                "use the async one (such as ainvoke), call it in a thread, or open with `with`, not `async with`"
            )
        return self.loop

    async def read(self, name: str, answer: Callable[[V], T]) -> T:
        return await self.on_own_loop(self._read, session_id(name), answer)

    async def write(self, name: str, decide: Callable[[V, Journal], Iterable[Event]]) -> None:
        """Commit what `decide` returns. It may raise, but the events, once begun, must not."""

        def begun(view: V, journal: Journal) -> Iterable[Event]:
            if view.seq and view.name is None:
                raise InvalidInput(f"session {journal.session} was not made by this adapter: use another id")
            events = decide(view, journal)
            return events if view.seq else begin(journal, events)

        def begin(journal: Journal, events: Iterable[Event]) -> Rule:
            yield from journal.begin("embedded", {})
            yield self._view.event("opened", text=name)
            yield from events

        await self.on_own_loop(self._write, session_id(name), begun)

    async def create(self, name: str, events: Callable[[], Iterable[Event]]) -> None:
        """Start a conversation with these events, the first of which starts the session."""

        def decide(view: V, journal: Journal) -> Iterable[Event]:
            if view.seq:
                raise InvalidInput(f"{name!r:.80} already exists: delete it first, or use another id")
            return events()

        await self.on_own_loop(self._write, session_id(name), decide)

    async def remove(self, name: str) -> None:
        """Delete the conversation's session, text and spend. A session that is not the adapter's is left alone."""
        if await self.read(name, lambda view: view.name is not None):
            await self.on_own_loop(self._remove, session_id(name))

    async def rewrite(self, name: str, change: Callable[[Journal], Awaitable[bool]]) -> None:
        """Let `change` erase events, through a journal that nothing else uses. It returns whether it did."""
        await self.on_own_loop(self._rewrite, session_id(name), change)

    async def names(self) -> list[str]:
        return await self.on_own_loop(self._names)

    async def events(self, name: str) -> list[Event]:
        async def collect() -> list[Event]:
            return [event async for event in reading.events(self.store, session_id(name))]

        return await self.on_own_loop(collect)

    async def close(self) -> None:
        if not self._closed:
            await self.on_own_loop(self._close)

    def on_own_loop(self, function: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
        if self._closed:
            raise _closed()
        if asyncio.get_running_loop() is self.loop:
            return function(*args)

        async def call() -> T:
            return await function(*args)

        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(), self.loop))

    @contextmanager
    def _using(self, session: str) -> Iterator[_Entry[V]]:
        if (entry := self._entries.pop(session, None)) is None:
            self._forget_old_views()
            entry = _Entry(self.store, session, self._view, Doorbell(self._identity, session))
        self._entries[session] = entry
        entry.users += 1
        try:
            yield entry
        finally:
            entry.users -= 1

    def _forget_old_views(self) -> None:
        size = sum(entry.view.size for entry in self._entries.values())
        # The latest stays whatever its size, or each turn of a huge conversation would read its whole log.
        for entry in list(self._entries.values())[:-1]:
            if len(self._entries) < _CACHED_VIEWS and size <= _CACHED_BYTES:
                break
            if not entry.users and entry not in self._held:
                size -= self._entries.pop(entry.session).view.size

    async def _read(self, session: str, answer: Callable[[V], T]) -> T:
        with self._using(session) as entry:
            if entry.journal and entry.journal.failure:
                await self._release(entry)
            if entry.journal is None:
                async with entry.folding:
                    if entry.journal is None:
                        await entry.catch_up()
            result = answer(entry.view)
            if entry.journal is not None:
                await entry.journal.sync()
            return result

    async def _write(self, session: str, decide: Callable[[V, Journal], Iterable[Event]]) -> None:
        with self._using(session) as entry:
            journal = entry.journal
            if journal is None or journal.failure or entry.queued:
                entry.queued += 1
                try:
                    async with entry.opening:
                        journal = await self._locked(entry)
                finally:
                    entry.queued -= 1
            view = entry.view
            for event in journal.stage(decide(view, journal)):
                view.apply(event)
            await journal.sync()
            entry.used_at = self.loop.time()
            if self._waiting_for_room and entry.users == 1:
                await self._release(entry)

    async def _remove(self, session: str) -> None:
        with self._using(session) as entry:
            async with entry.opening:
                await self._locked(entry)
                await self._let_go(entry, remove=True)

    async def _rewrite(self, session: str, change: Callable[[Journal], Awaitable[bool]]) -> None:
        with self._using(session) as entry:
            async with entry.opening:
                await self._let_go(entry)
                entry.bell.ring()
                journal = await when_unlocked(lambda: Journal.open(self.store, session), PATIENCE_SECONDS)
                # Only the writer is closed: the journal would save caches of the log as it was.
                async with journal.writer:
                    changed = await change(journal)
                if changed:
                    with suppress(SessionLocked):  # Then that writer saves them.
                        await (await Journal.open(self.store, session)).close()

    async def _locked(self, entry: _Entry[V]) -> Journal:
        if entry.journal and entry.journal.failure:
            await self._let_go(entry)
        if entry.journal is None and (early := entry.give_way_until - self.loop.time()) > 0:
            await asyncio.sleep(early)
        deadline, pause, answered = self.loop.time() + PATIENCE_SECONDS, 0.001, False
        while entry.journal is None:
            for _ in range(_MOST_RINGS):
                if not entry.bell.ring():
                    break
                answered = True
                await asyncio.sleep(_RING_SECONDS)
            try:
                await self._take_lock(entry)
            except SessionLocked:
                if self.loop.time() > deadline:
                    raise
                entry.has_other_writer = True
                await asyncio.sleep(pause := min(pause * 1.5, 0.05))
            else:
                self._hold(entry, answered=answered)
        return entry.journal

    async def _take_lock(self, entry: _Entry[V]) -> None:
        await self._make_room()
        try:
            if self._closed:
                raise _closed()
            async with entry.folding:
                await entry.lock()
        except BaseException:
            self._room.release()
            raise

    def _hold(self, entry: _Entry[V], *, answered: bool) -> None:
        """`answered` says that the last holder heard the bell, so that it can also ring it."""
        entry.used_at, self._held[entry] = self.loop.time(), None
        listens = entry.bell.listen(lambda: self._release_soon(entry, rung=True))
        if not listens or (entry.has_other_writer and not answered):
            entry.brief_until = entry.used_at + _BRIEF_FOR_SECONDS
        elif answered:
            entry.brief_until = 0.0
        self._release_when_rested(entry)

    def _release_when_rested(self, entry: _Entry[V]) -> None:
        now = self.loop.time()
        rest = _BRIEF_REST_SECONDS if now < entry.brief_until else REST_SECONDS
        if (left := rest if entry.users else entry.used_at + rest - now) > 0:
            entry.timer = self.loop.call_later(left, self._release_when_rested, entry)
        else:
            self._release_soon(entry)

    def _release_soon(self, entry: _Entry[V], *, rung: bool = False) -> None:
        async def release() -> None:
            await self._release(entry, rung=rung)
            if not rung:
                self._forget_old_views()

        self._releases.add(task := self.loop.create_task(release()))
        task.add_done_callback(self._releases.discard)

    async def _make_room(self) -> None:
        if self._room.locked() and (idle := next((entry for entry in self._held if not entry.users), None)):
            with self._using(idle.session):
                await self._release(idle)
        self._waiting_for_room += 1
        try:
            await self._room.acquire()
        finally:
            self._waiting_for_room -= 1

    async def _release(self, entry: _Entry[V], *, rung: bool = False) -> None:
        async with entry.opening:
            # The commits are durable or were refused already, so a failure here is not the caller's.
            with suppress(StoreError):
                await self._let_go(entry)
            if rung:
                entry.give_way_until = self.loop.time() + _GIVE_WAY_SECONDS

    async def _let_go(self, entry: _Entry[V], *, remove: bool = False) -> None:
        async with entry.folding:
            if entry.journal is None:
                return
            if entry.timer is not None:
                entry.timer.cancel()
            try:
                await entry.unlock(remove=remove, last=self._closed)
            finally:
                entry.bell.close()
                del self._held[entry]
                self._room.release()

    async def _names(self) -> list[str]:
        names = []
        for session in await self.store.sessions():
            view = self._view()
            # One unreadable session, which may be another program's, must not hide all conversations.
            with suppress(StoreError):
                async for event in reading.events(self.store, session, limit=3):
                    View.apply(view, event)
            if view.name is not None:
                names.append(view.name if session_id(view.name) == session else await self._name_of_copy(session))
        return names

    async def _name_of_copy(self, session: str) -> str:
        name = await self._read(session, lambda view: view.name or "")
        return name if session_id(name) == session else session

    async def _close(self) -> None:
        self._closed = True
        for entry in list(self._entries.values()):
            await self._release(entry)
            if entry.lacks_summary:
                with suppress(RlmlogError):  # If another process has the lock, that one saves it.
                    async with entry.folding:
                        await entry.lock()
                        await entry.unlock(last=True)
        if self._releases:
            await asyncio.wait(self._releases)
        self._entries.clear()
        if self._owns_store:
            await self.store.close()


class Pooled(Generic[V]):
    """An adapter's life cycle: `async with`, `with`, or neither."""

    _pool: Pool[V]

    async def __aenter__(self) -> Self:
        self._pool.use_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        blocking.wait(self.aclose, self._pool.loop_to_wait_on())


def _closed() -> SessionClosed:
    return SessionClosed("this adapter is closed: use it inside its `with` block")
