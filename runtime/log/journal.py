"""The write path of one session: decide, fold, append.

A rule runs against a state that includes the commits still on their way to the disk, so that any number of them can
share one fsync. Nothing decided is returned or announced until it is durable, and if a write fails, that state is
thrown away with the journal.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

from rlmlog.core import settings
from rlmlog.core.errors import SessionClosed, StoreError
from rlmlog.core.events import FORMAT, NO_BODY, ROOT, Body, Configured, Event, Mode, Recovered, Rule, SessionStarted
from rlmlog.core.format import lines
from rlmlog.core.format.scanner import Tail
from rlmlog.core.masking import Secrets
from rlmlog.core.ports.provider import Turn
from rlmlog.core.ports.store import DONE, Closing, Store, Writer, check_store
from rlmlog.core.text import check_session_id
from rlmlog.projections.fold import fold_new
from rlmlog.projections.state import State
from rlmlog.runtime.log import reading, tails
from rlmlog.runtime.log.clock import SYSTEM_CLOCK, Clock
from rlmlog.runtime.log.replay import load
from rlmlog.runtime.log.snapshots import SnapshotSchedule
from rlmlog.runtime.log.summaries import SUMMARIES, forgetting, summarise
from rlmlog.stores.threads import until_done

_RECENT_EVENTS, _RECENT_BYTES = 512, 256 * 1024


class Journal(Closing):
    def __init__(self, store: Store, session: str, writer: Writer, state: State, clock: Clock) -> None:
        self.store, self.session, self.writer, self.state, self.clock = store, session, writer, state, clock
        self.durable = state.seq
        self.listeners: list[Callable[[list[Event]], None]] = []
        """Called with each group of events once it is durable, and with none when the journal fails."""
        self.failure: BaseException | None = None
        self.now = ""
        """The time of the commit that is being decided."""
        self.secrets = Secrets(store.secrets)
        """Masked in every event from now on."""
        self._staged: list[tuple[Event, bytes, bytes]] = []
        self.staged_bytes = 0
        """The size of the bodies that wait for the next append."""
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._scheduled = False
        self._flusher: asyncio.Task[None] | None = None
        self._recent: dict[int, Event] = {}
        self._recent_bytes = 0
        self._closed = False
        self._repair: Iterable[Event] = ()
        """What is to be recorded of a damaged end, in a log that has not begun."""
        self.snapshots = SnapshotSchedule()
        writer.on_displaced(self._fail)

    @classmethod
    async def open(cls, store: Store, session: str, *, clock: Clock = SYSTEM_CLOCK, cache: bool = True) -> Self:
        """Take the session's lock and fold its log. A new session has `state.seq == 0`, and `begin` starts it."""
        writer = await check_store(store).writer(check_session_id(session))
        try:
            state, snapshot_seq = await load(store, session, cache=cache, locked=True)
            journal = cls(store, session, writer, state, clock)
            journal.snapshots = SnapshotSchedule(snapshot_seq)
            if state.tail is not None:
                await journal._repair_end(state.tail)
        except BaseException:
            await writer.close()
            raise
        return journal

    async def _repair_end(self, tail: Tail) -> None:
        state = self.state
        moved_to, size = await self.writer.set_aside(state.seq) if tail.size else (None, 0)
        recovered = Recovered(agent=ROOT, torn_bytes=size, moved_to=moved_to)
        state.tail, self._repair = None, chain([recovered], tails.record_loss(state, str(tail)) if tail.is_loss else ())
        if state.seq:
            await self.commit(self._repair)
        if tail.missing:  # Or they would report the same loss again.
            await self.writer.save_snapshot(b"")
            if state.seq:
                await self.writer.save_summary(b"")

    def begin(self, mode: Mode, given: dict[str, Any] | settings.Settings) -> Rule:
        """Start a new session with these settings, or record those that differ from an existing session's.

        A dict is checked, and laid over the session's settings.
        """
        old = self.state.settings
        new = settings.changed(old, given) if isinstance(given, dict) else given
        if self.state.seq == 0:
            yield SessionStarted(agent=ROOT, format=FORMAT, mode=mode, body=Body(data=settings.at_start(new)))
            yield from self._repair
        elif changes := settings.difference(old, new):
            yield Configured(agent=ROOT, body=Body(data=changes))

    async def commit(self, *rules: Iterable[Event], key: str | None = None) -> list[Event]:
        """Run the rules as one commit, and return its events once they and all earlier ones are durable."""
        events = self.stage(*rules, key=key)
        await self.sync()
        return events

    def stage(self, *rules: Iterable[Event], key: str | None = None, at: str = "") -> list[Event]:
        """Decide a commit and start writing it. Nothing may rest on it until `sync` returns.

        `at` is when it happened, if that is not now. An event that is copied from another session keeps its own time.
        """
        if self.failure or self._closed:
            raise self._refusal()
        state, staged, secrets = self.state, self._staged, self.secrets
        now = self.now = at or self.clock.now()
        events: list[Event] = []
        touched = False
        try:
            for event in chain(*rules):
                event.seq, event.at = state.seq + 1, event.at or now
                if events:
                    events[-1].more = True
                else:
                    event.key = key
                if secrets.masks_anything and event.body is not NO_BODY:
                    mask = secrets.masked_output if event.traits.is_output else secrets.masked
                    event.body = lines.map_body(event.body, mask)
                entry = (event, lines.encode_head(event), lines.encode_tail(event.body, self.clock.salt))
                touched = True
                fold_new(state, event)
                staged.append(entry)
                self.staged_bytes += len(entry[2])
                events.append(event)
        except BaseException as error:
            if touched:
                self._fail(error)
            raise
        if events:
            self._schedule_flush()
        return events

    async def sync(self) -> None:
        """Wait until all that was decided so far is durable."""
        if self.failure:
            raise self._refusal()
        wanted = self.state.seq
        if self.durable < wanted and self._scheduled:
            await asyncio.sleep(0)  # The flush runs first, and on a quick disk it is then done.
        if self.durable < wanted:
            if self.failure:
                raise self._write_error()
            self._waiters.append((wanted, waiter := asyncio.get_running_loop().create_future()))
            await waiter

    async def fetch(self, seq: int) -> Event:
        await self.sync()
        return self._recent.get(seq) or (await reading.fetch(self.store, self.session, [seq]))[seq]

    async def turns(self, seqs: Sequence[int], *, whole: bool = False) -> list[Turn]:
        wanted = list(seqs)
        await self.sync()
        return await reading.turns(self.store, self.session, wanted, self._recent, whole=whole)

    async def remove(self) -> None:
        """Delete the session. Nothing more is written, not even a cache."""
        await self.sync()
        self._fail(SessionClosed("it was removed"))
        async with forgetting(self.store, self.session):
            await self.writer.remove()

    async def close(self, *, save_caches: bool = True) -> None:
        from anyio import CancelScope

        if not self._closed:
            self._closed = True
            # When a web server's client leaves, an anyio scope cancels every await, and so would drop the last commits.
            with CancelScope(shield=True):
                await self._close(save_caches)

    async def _close(self, save_caches: bool) -> None:
        try:
            with contextlib.suppress(StoreError):
                await self.sync()
            if self._flusher is not None:
                await asyncio.wait([self._flusher])
            if save_caches and not self.failure and self.state.seq:
                with contextlib.suppress(StoreError):
                    await self._save_caches()
        except asyncio.CancelledError as cancelled:
            # No write may be under way, or begin, once the lock is given up.
            if self.durable < self.state.seq:
                self._fail(cancelled)
            if self._flusher is not None:
                self._flusher.cancel()
                await until_done(self._flusher)
            raise
        finally:
            await self.writer.close()

    def _schedule_flush(self) -> None:
        """At the event loop's next turn, so that all the commits of this one share an fsync."""
        if not self._scheduled and self._flusher is None:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._scheduled = False
        if not self._staged:
            return
        try:
            events, sealed = self._seal()
            snapshot = self.snapshots.pack_if_due(self.state)
            appended = self.writer.append(self.durable + 1, sealed)
            if appended is DONE and snapshot is None:
                self._acknowledge(events)
            else:
                self._flusher = asyncio.create_task(self._finish(appended, events, snapshot))
                self._flusher.add_done_callback(partial(self._abandon_unstarted, appended))
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise

    async def _finish(self, appended: Awaitable[None], events: list[Event], snapshot: bytes | None) -> None:
        try:
            await appended
            self._acknowledge(events)
            if snapshot:
                with contextlib.suppress(StoreError):
                    await self.writer.save_snapshot(snapshot)
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._flusher = None
        if self._staged:
            self._schedule_flush()

    def _abandon_unstarted(self, appended: Awaitable[None], flusher: asyncio.Task[None]) -> None:
        """A task that is cancelled before its first step, as at the end of `asyncio.run`, runs none of its code."""
        if self._flusher is flusher:
            self._flusher = None
            self._fail(asyncio.CancelledError())
            if isinstance(appended, Coroutine):
                appended.close()

    def _seal(self) -> tuple[list[Event], list[bytes]]:
        group, self._staged, self.staged_bytes = self._staged, [], 0
        events, sealed, digest, synced = [], [], self.state.head.encode(), self.durable
        for event, head, tail in group:
            line, digest = lines.seal(digest, head, tail, more=event.more, synced=synced)
            events.append(event)
            sealed.append(line)
        self.state.head = digest.decode()
        size = sum(map(len, sealed))
        self.snapshots.bytes_since += size
        self._recent_bytes += size
        return events, sealed

    def _acknowledge(self, events: list[Event]) -> None:
        self.durable = events[-1].seq
        while self._waiters and self._waiters[0][0] <= self.durable:
            if not (waiter := self._waiters.popleft()[1]).done():
                waiter.set_result(None)
        # An agent's next request needs the events just written; this saves reading them back.
        if self._recent_bytes > _RECENT_BYTES or len(self._recent) > _RECENT_EVENTS:
            self._recent, self._recent_bytes = {}, 0
        for event in events:
            self._recent[event.seq] = event
        for listener in self.listeners:
            listener(events)

    async def _save_caches(self) -> None:
        if snapshot := self.snapshots.pack_if_due(self.state, closing=True):
            await self.writer.save_snapshot(snapshot)
        first = self._recent.get(self.state.first_prompt or 0)
        if summary := SUMMARIES.pack(await summarise(self.store, self.session, self.state, first)):
            await self.writer.save_summary(summary)

    def _fail(self, error: BaseException) -> None:
        if self.failure:
            return
        self.failure = error
        for _, waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(self._write_error())
        self._waiters, self._staged = deque(), []
        for listener in self.listeners:
            listener([])

    def _write_error(self) -> StoreError:
        return self.failure if isinstance(self.failure, StoreError) else self._refusal()

    def _refusal(self) -> SessionClosed:
        if self.failure:
            cause = "a write was cancelled" if isinstance(self.failure, asyncio.CancelledError) else self.failure
            return SessionClosed(f"session {self.session} takes no writes until it is opened again: {cause!s}")
        return SessionClosed(f"session {self.session} is closed: open it again")
