"""Folding a log into its state, at the end or at any earlier point."""

from contextlib import aclosing
from datetime import datetime
from itertools import takewhile

from rlmlog.core.errors import DamagedLog, InvalidInput
from rlmlog.core.events import Event
from rlmlog.core.format.lines import GENESIS, split
from rlmlog.core.ports.store import Store, check_store
from rlmlog.core.text import check_session_id
from rlmlog.projections.fold import BrokenRule, fold
from rlmlog.projections.state import State
from rlmlog.runtime.log import tails
from rlmlog.runtime.log.clock import timestamp
from rlmlog.runtime.log.reading import Scan, head_at, not_found
from rlmlog.runtime.log.snapshots import SNAPSHOTS

Point = int | datetime | None


async def replay(store: Store, session: str, *, at: Point = None, cache: bool = True) -> State:
    """The state after event `at`, or at that time, or else now. `cache=False` checks and folds every event."""
    if at is not None and not isinstance(at, datetime) and (type(at) is not int or at < 1):
        raise InvalidInput(f"at must be a seq from 1 or a datetime, not {at!r:.40}")
    state, _ = await load(store, session, at=at, cache=cache)
    if state.seq == 0 and isinstance(at, datetime) and await head_at(store, session, 1):
        raise InvalidInput(f"session {session} had not started at {timestamp(at)}: give a later time")
    if state.seq == 0 and state.tail:
        reason = str(state.tail) if state.tail.missing else "it holds no whole commit"
        raise DamagedLog(session, 1, reason, await store.locate(session, 1))
    if state.seq == 0:
        raise not_found(session)
    if isinstance(at, int) and state.seq < at:
        raise InvalidInput(f"session {session} has no event {at}: its last is {state.seq}")
    state.goes_on = at is not None and await head_at(store, session, state.seq + 1) is not None
    tails.mark_totals(state)
    return state


async def load(
    store: Store, session: str, *, at: Point = None, cache: bool = True, locked: bool = False
) -> tuple[State, int]:
    """The state, which is empty for a new session, and the seq of the snapshot that it started from."""
    snapshot = await check_store(store).snapshot(check_session_id(session))
    state = (await _start_from(snapshot, store, session, at) if cache else None) or State(head=GENESIS.decode())
    start, unused = state.seq, None if state.seq else snapshot
    scan = Scan(store, session, start, bodies=False)
    if start != at:
        async with aclosing(scan.batches()) as scanned:
            async for events, lines in scanned:
                wanted = up_to(events, at)
                await fold_checked(store, session, state, wanted)
                if wanted:
                    state.head = split(lines[len(wanted) - 1])[1].decode()
                if len(wanted) < len(events) or state.seq == at:
                    break
            else:
                state.tail = await tails.judge(store, session, state.seq, scan.tail, unused, locked=locked)
    return state, start


def up_to(events: list[Event], at: Point) -> list[Event]:
    """The leading events up to a seq, or before the first that is later than a time."""
    if at is None:
        return events
    if isinstance(at, int):
        return events[: max(at - events[0].seq + 1, 0)]
    limit = timestamp(at)
    return list(takewhile(lambda event: event.at <= limit, events))


async def fold_checked(store: Store, session: str, state: State, events: list[Event]) -> None:
    try:
        fold(state, events)
    except BrokenRule as broken:
        raise DamagedLog(session, broken.seq, str(broken), await store.locate(session, broken.seq)) from None


async def _start_from(snapshot: bytes | None, store: Store, session: str, at: Point) -> State | None:
    state = None if isinstance(at, datetime) else SNAPSHOTS.unpack(snapshot)
    if state is None or (isinstance(at, int) and at < state.seq):
        return None
    return state if await head_at(store, session, state.seq) == state.head else None
