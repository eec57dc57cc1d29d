"""What a store remembers of removals and erasures, so that the next import does not undo them.

It is an ordinary log under an id that starts with `LEDGER`, so every store can keep it, and `copy --all` and
`verify --all` cover it. It holds digests, and no id or text.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from hashlib import sha256

import msgspec
from msgspec import Struct

from rlmlog.core.errors import DamagedLog, SessionLocked, SessionNotFound, StoreError
from rlmlog.core.events import ROOT, Body, Custom
from rlmlog.core.masking import Secrets
from rlmlog.core.ports.store import Store
from rlmlog.core.spellings import Spellings, readings
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.catalogue.listing import LEDGER
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import events
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.tails import require_whole

_SKETCH_BYTES = 12
_TWO_BITS = bytes(b"abcd"[(byte ^ byte >> 2 ^ byte >> 4) & 3] for byte in range(256))


class RemovedSession(Struct, frozen=True, tag="removed"):
    digest: str
    """Of its id, or of the mark of a pruned history that other sessions may repeat."""
    stamp: str
    """Of its source files, as they were last imported."""
    text_until: str = ""
    """For a history, or a session that was kept for its spend: the time up to which its text is gone."""


class ErasedText(Struct, frozen=True, tag="erased"):
    """Hashing every stretch of a transcript would take too long. `sketch` picks out the few that are worth it."""

    length: int
    sketch: str
    """Two bits of each of the text's first bytes."""
    salt: str
    digest: str

    @classmethod
    def of(cls, text: str) -> "ErasedText":
        raw, salt = _bytes(text), SYSTEM_CLOCK.salt()
        return cls(len(raw), raw[:_SKETCH_BYTES].translate(_TWO_BITS).decode(), salt, _digest(salt.encode() + raw))

    def find(self, raw: bytes, sketched: bytes) -> str | None:
        sketch, salt = self.sketch.encode(), self.salt.encode()
        start = sketched.find(sketch)
        while 0 <= start <= len(raw) - self.length:
            if _digest(salt + (stretch := raw[start : start + self.length])) == self.digest:
                return stretch.decode(errors="surrogatepass")
            start = sketched.find(sketch, start + 1)
        return None


Record = RemovedSession | ErasedText


class Ledger(Struct):
    removed: dict[str, RemovedSession] = {}
    erased: list[ErasedText] = []

    def removal_of(self, session: str) -> RemovedSession | None:
        return self.removed.get(id_digest(session)) if self.removed else None

    def erased_in(self, text: str) -> Iterator[str]:
        for spelling in readings(text):
            sketched = (raw := _bytes(spelling)).translate(_TWO_BITS)
            yield from filter(None, (one.find(raw, sketched) for one in self.erased))


class WithErasures(Secrets):
    """For a journal: it masks what was erased before, as well as the secrets."""

    def __init__(self, secrets: Iterable[str], ledger: Ledger) -> None:
        super().__init__(secrets)
        self._ledger, self.masks_anything = ledger, self.masks_anything or bool(ledger.erased)

    def masked(self, text: str) -> str:
        return super().masked(self._redacted(text))

    def masked_output(self, text: str) -> str:
        return super().masked_output(self._redacted(text))

    def _redacted(self, text: str) -> str:
        found = {*self._ledger.erased_in(text)}
        return Spellings(found, cut=True).replace(REDACTED, text) if found else text


def id_digest(session: str) -> str:
    return _digest(session.encode())


async def read_ledger(store: Store) -> Ledger:
    """Raises if any of it is damaged, as an import would then bring back what it has lost."""
    sound, damaged = await _logs(store)
    for session, why in damaged.items():
        raise StoreError(
            f"the ledger of what was removed and erased is damaged ({why}), so an import could bring that back. "
            f"Restore it from a backup, or run rlmlog rm {session} and then prune and redact again"
        )
    return await _read(store, sound)


async def _read(store: Store, sessions: list[str]) -> Ledger:
    ledger = Ledger()
    for session in sessions:
        async with aclosing(events(store, session)) as recorded:
            async for event in recorded:
                for record in msgspec.convert(event.body.data or [], list[Record]) if isinstance(event, Custom) else ():
                    if isinstance(record, ErasedText):
                        ledger.erased.append(record)
                    else:
                        ledger.removed[record.digest] = record
    return ledger


async def remember_texts(store: Store, texts: Iterable[str]) -> None:
    ledger = await _read(store, (await _logs(store))[0])
    await remember(store, [ErasedText.of(text) for text in dict.fromkeys(texts) if text not in ledger.erased_in(text)])


async def remember(store: Store, records: Sequence[Record]) -> None:
    """Durable when it returns. It never waits for another writer: it starts another log instead."""
    for session in [*(await _logs(store))[0], LEDGER + SYSTEM_CLOCK.random_hex(4)] if records else ():
        with suppress(SessionLocked):
            async with await Journal.open(store, session) as journal:
                event = Custom(agent=ROOT, kind="forgotten", body=Body(data=msgspec.to_builtins([*records])))
                await journal.commit(journal.begin("embedded", {}), [event])
            return


async def _logs(store: Store) -> tuple[list[str], dict[str, str]]:
    """Those that are sound, and what is wrong with the others."""
    sound, damaged = [], {}
    for session in sorted(line.partition(" ")[0] for line in (await store.stamps()).lines if line.startswith(LEDGER)):
        try:
            require_whole(session, await replay(store, session, cache=False))
            sound.append(session)
        except DamagedLog as damage:
            if damage.seq > 1 or await store.last_summary(session):  # Or else its first write was cut off.
                damaged[session] = damage.reason
        except SessionNotFound:
            continue
    return sound, damaged


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest(raw: bytes) -> str:
    return sha256(raw).hexdigest()
