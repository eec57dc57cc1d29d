"""Copying and forking sessions. Lines move as they are, so every hash stays the same."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

from rlmlog.core.errors import DamagedLog, InvalidInput, StoreError
from rlmlog.core.events import ROOT, Event, Forked, Redacted
from rlmlog.core.format import lines
from rlmlog.core.ports.store import Store, Writer, check_store
from rlmlog.core.rules.recovery import interrupt_call
from rlmlog.core.text import check_session_id
from rlmlog.core.usage import NOTHING
from rlmlog.projections.state import State
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log import tails
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Batch, Scan, events, head_at
from rlmlog.runtime.log.replay import Point, load, replay
from rlmlog.stores.spool import Spool

_APPEND_BYTES = 8 * 2**20


async def copy_log(
    source: Store, session: str, target: Store, name: str, *, salvage: bool, then: Callable[[], Awaitable[None]]
) -> State:
    """Verify the session and copy it; an earlier or interrupted copy is brought up to date.

    With `salvage`, a damaged session gives its whole commits before the damage, and a record of the loss.
    `then` runs under the copy's lock.
    """
    lost = ""
    try:
        last = (await verify(source, session)).state.seq
    except DamagedLog as damage:
        if not salvage or not await _has_commit(source, session, damage.seq - 1):
            raise
        last, lost = damage.seq - 1, f"this is a copy of {session}, which is damaged at event {damage.seq}"
    async with await check_store(target).writer(check_session_id(name)) as writer:
        present, _ = await load(target, name, cache=False, locked=True)
        if present.seq:
            if present.seq > last or await head_at(source, session, present.seq) != present.head:
                raise InvalidInput(f"the target has a different session named {name}: give the new session another id")
            await _refuse_stale_text(source, session, name, present.seq, last)
        if present.tail and present.tail.size:
            await writer.set_aside(present.seq)
        await _transfer(source, session, writer, present.seq, last)
        await then()
    async with await Journal.open(target, name) as journal:
        if lost:
            await journal.commit(tails.record_loss(journal.state, lost))
        return journal.state


async def fork(store: Store, session: str, name: str, at: Point = None) -> State:
    """A new session with the source's history to the end of the commit that holds `at`. The source is only read."""
    source = await replay(store, session, at=at)
    last, tail = source.seq, source.tail
    del source  # The fork gets a state of its own, which is as large.
    async with aclosing(events(store, session, after=last - 1)) as following:
        async for event in following:
            last = event.seq
            if not event.more:
                break
    async with await store.writer(check_session_id(name)) as writer:
        if await _holds_anything(store, name):
            raise InvalidInput(f"session {name} exists: give the new session another id")
        try:
            await _transfer(store, session, writer, 0, last, [Forked(agent=ROOT, source=session)])
        except BaseException:
            with suppress(StoreError):  # It is listed, so rm can finish this.
                await writer.remove()
            raise
    async with await Journal.open(store, name) as journal:
        # The source paid for the calls that were in flight.
        for seq in list(journal.state.calls):
            journal.stage(interrupt_call(journal.state, seq, NOTHING))
        if tail and not tail.harmless:
            journal.stage(tails.record_loss(journal.state, f"in {session}, {tail}"))
        await journal.sync()
        return journal.state


async def _holds_anything(store: Store, session: str) -> bool:
    """Also a log that cannot be read, or what is left of one that was lost."""
    async with aclosing(store.read(session)) as stored:
        async for _ in stored:
            return True
    files = store.directory(session)
    return bool(await store.last_summary(session) or await store.snapshot(session) or (files and files.exists()))


async def _has_commit(source: Store, session: str, last: int) -> bool:
    """Whether a whole commit ends by event `last`."""
    async with aclosing(_batches_up_to(source, session, 0, last)) as scanned:
        async for found, _ in scanned:
            return any(not event.more and event.seq <= last for event in found)
    return False


async def _refuse_stale_text(source: Store, session: str, name: str, after: int, last: int) -> None:
    if after < last:
        async with aclosing(events(source, session, after=after, limit=last - after)) as added:
            async for event in added:
                if isinstance(event, Redacted) and min(event.remains, default=last) <= after:
                    raise InvalidInput(
                        f"the earlier copy {name} holds text that was since erased: rm it, and copy again"
                    )


async def _batches_up_to(source: Store, session: str, after: int, last: int) -> AsyncGenerator[Batch, None]:
    try:
        async with aclosing(Scan(source, session, after, bodies=False).batches()) as scanned:
            async for batch in scanned:
                yield batch
                if batch[0][-1].seq >= last:
                    return
    except DamagedLog as damage:
        if damage.seq <= last:
            raise


async def _transfer(
    source: Store, session: str, writer: Writer, after: int, last: int, closing: Sequence[Event] = ()
) -> None:
    """Append the whole commits from `after` up to `last`, and then the `closing` events."""
    # A fork lands in one append: without its closing event, its spend would count twice.
    pending: list[bytes] | Spool = Spool(source) if closing else []
    size, head = 0, b""
    unrecorded: dict[int, str] = {}
    async with aclosing(_batches_up_to(source, session, after, last)) as scanned:
        async for found, stored in scanned:
            count = max(min(len(found), last - found[0].seq + 1), 0)
            while count and found[count - 1].more:
                count -= 1
            if size > _APPEND_BYTES and not closing:
                await writer.append(after + 1, pending)
                await writer.save_snapshot(tails.promise_of(last))  # Or a killed copy would look whole.
                after, pending, size = after + len(pending), [], 0
            for event, line in zip(found[:count], stored, strict=False):
                if event.erased:
                    unrecorded[event.seq] = lines.remains_digest(line)
                if isinstance(event, Redacted):
                    unrecorded = {seq: digest for seq, digest in unrecorded.items() if event.remains.get(seq) != digest}
                pending.append(line)
                size += len(line)
                head = lines.split(line)[1]
    # The record of an erasure may lie past the cut, so it is made again.
    added = [*([Redacted(agent=ROOT, remains=unrecorded)] if unrecorded else []), *closing]
    synced = after + len(pending)
    for seq, event in enumerate(added, synced + 1):
        event.seq, event.at = seq, SYSTEM_CLOCK.now()
        line, head = lines.seal_event(head, event, SYSTEM_CLOCK.salt, synced=synced)
        pending.append(line)
    if pending:
        await writer.append(after + 1, pending)
