"""Reading a session's events, with every hash checked."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress

from msgspec.structs import replace

from rlmlog.core.errors import DamagedLog, InvalidInput, SessionNotFound
from rlmlog.core.events import Event, MessageSent
from rlmlog.core.format.lines import GENESIS, seq_of, split
from rlmlog.core.format.scanner import Scanner, Tail
from rlmlog.core.ports.provider import Turn
from rlmlog.core.ports.store import Store, check_store
from rlmlog.core.text import check_session_id, map_strings
from rlmlog.projections.transcript import as_turn
from rlmlog.runtime.log.priority import give_way

Batch = tuple[list[Event], list[bytes]]

_POLL_SECONDS = 0.05
# Past this distance it is quicker to seek to an event than to read up to it.
_SEEK_DISTANCE = 100


class Scan:
    """One pass over the whole commits after event `after`. When it has ended, `tail` is what was left out."""

    def __init__(self, store: Store, session: str, after: int = 0, *, bodies: bool = True) -> None:
        self._store, self._session = check_store(store), check_session_id(session)
        self._after, self._bodies = after, bodies
        self.tail: Tail | None = None

    async def batches(self) -> AsyncGenerator[Batch, None]:
        store, session = self._store, self._session
        given, last_line = self._after, b""
        # If a repair or an erasure rewrites the log during a read, the reader sees parts of two logs, which looks like
        # damage. So the log is read a second time, and only damage that is still there is reported.
        with suppress(DamagedLog):
            async with aclosing(self._look()) as scanned:
                async for events, lines in scanned:
                    given, last_line = events[-1].seq, lines[-1]
                    yield events, lines
            return
        same_log = not last_line
        try:
            async with aclosing(self._look()) as scanned:
                async for events, lines in scanned:
                    known = max(given + 1 - events[0].seq, 0)
                    if 0 < known <= len(lines):
                        same_log = split(lines[known - 1])[1] == split(last_line)[1]
                    if same_log and known < len(lines):
                        yield events[known:], lines[known:]
        except DamagedLog as damage:
            raise DamagedLog(session, damage.seq, damage.reason, await store.locate(session, damage.seq)) from None
        if not same_log:
            raise SessionNotFound(f"session {session} was removed or replaced while it was being read: read it again")

    async def _look(self) -> AsyncGenerator[Batch, None]:
        store, session, after = self._store, self._session, self._after
        scanner: Scanner | None = None
        async with aclosing(store.read(session, max(after, 1))) as stored:
            async for lines in stored:
                if scanner is None:
                    if after and seq_of(lines[0]) != after:
                        raise DamagedLog(session, after, "its line is missing or unreadable")
                    head, lines = (split(lines[0])[1], lines[1:]) if after else (GENESIS, lines)
                    scanner = Scanner(session, after, head, bodies=self._bodies, tears=store.tears)
                batch = scanner.feed(lines)
                if batch[0]:
                    yield batch
                if scanner.damaged:
                    break
                await give_way()
        self.tail = scanner.end() if scanner else None


def not_found(session: str) -> SessionNotFound:
    return SessionNotFound(f"this store has no session {session}: rlmlog ls lists them")


async def head_at(store: Store, session: str, seq: int) -> str | None:
    """The hash that event `seq` states, if the log has that event."""
    async with aclosing(store.read(session, seq)) as stored:
        async for lines in stored:
            return split(lines[0])[1].decode(errors="replace") if seq_of(lines[0]) == seq else None
    return None


async def require_session(store: Store, session: str) -> None:
    """Raises `SessionNotFound` without taking a lock, which would create the session's directory."""
    # A session whose first line is damaged has no first hash, but is listed.
    if not await head_at(check_store(store), check_session_id(session), 1) and session not in await store.sessions():
        raise not_found(session)


async def batches(store: Store, session: str, *, after: int = 0, follow: bool = False) -> AsyncGenerator[Batch, None]:
    """Events with their lines. With `follow` it never ends, and waits for the session if that does not exist yet."""
    while True:
        async with aclosing(Scan(store, session, after).batches()) as scanned:
            async for batch in scanned:
                after = batch[0][-1].seq
                yield batch
        if not follow:
            break
        if not await store.changed(session, after):
            await asyncio.sleep(_POLL_SECONDS)
    if not await head_at(store, session, 1):
        raise not_found(session)


async def events(
    store: Store, session: str, *, after: int = 0, limit: int | None = None, follow: bool = False
) -> AsyncGenerator[Event, None]:
    """Up to `limit` events after seq `after`, in order. With `follow`, also those that are yet to be written."""
    if type(after) is not int or after < 0 or (limit is not None and (type(limit) is not int or limit < 1)):
        raise InvalidInput(f"after must be 0 or more and limit 1 or more, not {after!r} and {limit!r}")
    async with aclosing(batches(store, session, after=after, follow=follow)) as scanned:
        async for found, _ in scanned:
            for event in found:
                yield event
                if limit is not None and event.seq >= after + limit:
                    return


async def fetch(store: Store, session: str, seqs: Iterable[int]) -> dict[int, Event]:
    """The given events, which must exist."""
    wanted = sorted(set(seqs), reverse=True)
    found: dict[int, Event] = {}
    while wanted:
        sought = wanted[-1]
        async with aclosing(Scan(store, session, sought - 1).batches()) as scanned:
            async for batch, _ in scanned:
                while wanted and wanted[-1] <= batch[-1].seq:
                    seq = wanted.pop()
                    found[seq] = batch[seq - batch[0].seq]
                if not wanted or wanted[-1] - batch[-1].seq > _SEEK_DISTANCE:
                    break
        if sought not in found:
            raise DamagedLog(session, sought, "it is no longer in the log")
    return found


async def turns(
    store: Store, session: str, seqs: Sequence[int], known: Mapping[int, Event] = {}, *, whole: bool = False
) -> list[Turn]:
    """Context entries as turns. Events in `known` are not read again."""

    async def look_up(wanted: list[int]) -> dict[int, Event]:
        held = {seq: known[seq] for seq in wanted if seq in known}
        return held | await fetch(store, session, (seq for seq in wanted if seq not in held))

    entries = await look_up(list(seqs))
    quotes = {seq: mail.quotes for seq, mail in entries.items() if isinstance(mail, MessageSent) and mail.quotes}
    quoted = await look_up(list(quotes.values()))
    return [_own_copy(as_turn(entries[seq], quoted.get(quotes.get(seq, 0)), whole=whole)) for seq in seqs]


def _own_copy(turn: Turn) -> Turn:
    """The journal keeps its recent events, and a caller who changed their data would change the next answer."""
    return turn if turn.data is None else replace(turn, data=map_strings(turn.data, str))
