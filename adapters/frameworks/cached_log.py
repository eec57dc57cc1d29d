"""What a pool remembers of one conversation's log, and how that follows what other processes append."""

from contextlib import aclosing
from typing import Generic, TypeVar

from rlmlog.adapters.frameworks.view import View
from rlmlog.core.events import Redacted
from rlmlog.core.format.lines import split
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.runtime.log import reading, tails
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.replay import fold_checked
from rlmlog.runtime.log.snapshots import SnapshotSchedule

V = TypeVar("V", bound=View)
_FEW_AGENTS = 32


class CachedLog(Generic[V]):
    """Its calls must not overlap."""

    def __init__(self, store: Store, session: str, view: type[V]) -> None:
        self._store, self.session, self._new_view = store, session, view
        self.view = view()
        self.journal: Journal | None = None
        self.has_other_writer = False
        """Another has appended since this one last held the lock."""
        self.lacks_summary = False
        self._summarised_at = 0
        self._parked: tuple[State, SnapshotSchedule] | None = None
        """What the last journal left. It is kept level with the view, so the next needs no replay or new snapshot."""

    async def lock(self) -> None:
        journal = None
        try:
            if self._parked is not None:
                state, snapshots = self._parked
                writer = await self._store.writer(self.session)
                journal = Journal(self._store, self.session, writer, state, SYSTEM_CLOCK)
                if await self.catch_up() or self._parked is None or await self._has_lost_events():
                    await writer.close()
                    journal = None
                else:
                    journal.snapshots, journal.durable = snapshots, state.seq
                self._parked = None
            if journal is None:
                journal = await Journal.open(self._store, self.session)
                if journal.state.head != self.view.head and (journal.state.seq or self.view.seq):
                    await self.catch_up()
        except BaseException:
            if journal is not None:
                await journal.writer.close()
            raise
        self.journal = journal

    async def _has_lost_events(self) -> bool:
        seq = self.view.seq
        return self.has_other_writer and bool(
            await tails.judge(self._store, self.session, seq, None, None, locked=True)
        )

    async def unlock(self, *, remove: bool = False, last: bool = False) -> None:
        journal, self.journal = self.journal, None
        if journal is None:
            return
        view, self.view, state = self.view, self._new_view(), journal.state
        self.has_other_writer = self.lacks_summary = False
        try:
            if remove:
                await journal.remove()
                return
            # A summary has a row for each agent, so that of a large tree waits until as many events have paid for it.
            is_due = last or len(state.agents) <= _FEW_AGENTS + abs(state.seq - self._summarised_at)
            await journal.close(save_caches=is_due)
            if not journal.failure and view.seq:
                view.head, self.view, self._parked = state.head, view, (state, journal.snapshots)
                self._summarised_at, self.lacks_summary = state.seq if is_due else self._summarised_at, not is_due
        finally:
            await journal.writer.close()

    async def catch_up(self) -> bool:
        """Returns whether the log ends in an unfinished commit."""
        if self.view.seq:
            heads: list[bytes] = []
            async with aclosing(self._store.read(self.session, self.view.seq)) as stored:
                while len(heads) < 2 and (lines := await anext(stored, None)):
                    heads += [split(line)[1] for line in lines[:2]]
            if heads[:1] != [self.view.head.encode()]:  # The session was removed, and may have been begun again.
                self.view, self._parked = self._new_view(), None
            elif len(heads) == 1:
                return False
            else:
                self.has_other_writer = True
        view = self.view
        known, scan = view.seq, reading.Scan(self._store, self.session, view.seq)
        async with aclosing(scan.batches()) as scanned:
            async for events, _ in scanned:
                parked, self._parked = self._parked, None  # It is dropped unless the whole batch is folded.
                if known and any(isinstance(event, Redacted) for event in events):
                    self.view = self._new_view()
                    return await self.catch_up()
                if parked is not None:
                    await fold_checked(self._store, self.session, parked[0], events)
                    parked[0].head = events[-1].hash
                for event in events:
                    view.apply(event)
                view.head, self._parked = events[-1].hash, parked
        return scan.tail is not None
