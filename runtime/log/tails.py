"""Judging the end of a log. No later line vouches for its last commit, but a cache may say how long it once was."""

import asyncio
from contextlib import aclosing

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import ROOT, Body, Gap, Rule
from rlmlog.core.format.scanner import Tail
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.runtime.log.caches import LAST_VERSION, CacheCodec, unpack_any_version
from rlmlog.runtime.log.reading import Scan

# Long enough for a live writer to get further with the commit that a reader caught half-written.
SECOND_LOOK_SECONDS = 0.02


class _SnapshotLength(Struct):
    seq: int


class _SummaryLength(Struct, array_like=True):
    """Every version of a summary starts with these."""

    session: str
    status: str
    title: str
    events: int


async def judge(
    store: Store, session: str, seq: int, unread: Tail | None, snapshot: bytes | None, *, locked: bool = False
) -> Tail | None:
    """What is wrong with the end of a log that was read up to event `seq`, leaving the bytes `unread`.

    Unless the caller has it `locked`, a writer may only have been ahead of the reader.
    """
    summary = unpack_any_version(await store.last_summary(session), _SummaryLength)
    folded = unpack_any_version(snapshot, _SnapshotLength)
    closed_at = summary.events if summary else None
    lacking = max(closed_at or 0, folded.seq if folded else 0, seq) - seq
    if unread is None and not lacking:
        return None
    if not locked and await _has_moved_on(store, session, seq, unread):
        return None
    tail = unread or Tail(seq)
    return replace(tail, missing=lacking, harmless=closed_at == seq and not tail.altered and not lacking)


async def _has_moved_on(store: Store, session: str, seq: int, unread: Tail | None) -> bool:
    await asyncio.sleep(SECOND_LOOK_SECONDS if unread else 0)
    async with aclosing((again := Scan(store, session, seq, bodies=False)).batches()) as scanned:
        async for _ in scanned:
            return True
    return again.tail != unread


def require_whole(session: str, state: State) -> None:
    """For what would otherwise destroy or pass over the events at an end that was edited or has been lost."""
    if state.tail and state.tail.is_loss:
        raise DamagedLog(session, state.seq + 1, str(state.tail))


def promise_of(seq: int) -> bytes:
    """In place of a snapshot: it says only that the log is not whole until it has event `seq`."""
    return CacheCodec(_SnapshotLength, LAST_VERSION).pack(_SnapshotLength(seq)) or b""


def mark_totals(state: State) -> None:
    """The commit that may be missing could be any agent's, so a reader shows each total as a lower bound."""
    if state.tail and not state.tail.harmless:
        for agent in state.agents.values():
            agent.gaps.append(state.seq + 1)
        state.gap_reasons[state.seq + 1] = missing.LOST_EVENTS


def record_loss(state: State, what: str) -> Rule:
    """Keep the totals marked for good, in a log that goes on after a loss."""
    for agent in [ROOT, *(agent.id for agent in state.agents.values() if agent.parent and agent.working)]:
        yield Gap(agent=agent, reason=missing.LOST_EVENTS, body=Body(f"Events were lost: {what}."))
