"""A seal: every session's head, and what has been erased so far. Checking a whole store, against one or not."""

from collections.abc import AsyncGenerator
from typing import Literal

import msgspec
from msgspec import Struct

from rlmlog.core.errors import (
    DamagedLog,
    ErasedSince,
    HeadMissing,
    NewerFormat,
    SealBroken,
    SessionNotFound,
    StoreError,
)
from rlmlog.core.ports.store import Store, check_store
from rlmlog.runtime.audit.verification import Verified, verify
from rlmlog.runtime.log.reading import head_at

SEAL_FORMAT = 1
Problem = Literal["damaged", "removed", "shortened", "rewritten", "erased"]


class SealedSession(Struct, frozen=True):
    events: int
    head: str
    erased: dict[int, str]
    """By the seq of each erased event, the SHA-256 of what stands in place of its body."""


class Seal(Struct, frozen=True):
    rlmlog_seal: int
    """The version of this format."""
    sealed_at: str
    sessions: dict[str, SealedSession]
    left_out: dict[str, str] = {}
    """The sessions that did not verify, and why."""

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @classmethod
    def decode(cls, content: bytes) -> "Seal":
        try:
            seal = msgspec.json.decode(content, type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise SealBroken(f"that file is signed, but is not a seal of rlmlog ({error})") from None
        if seal.rlmlog_seal > SEAL_FORMAT:
            raise NewerFormat("that seal was made by a later rlmlog: upgrade rlmlog")
        return seal


class Verdict(Struct, frozen=True):
    """One session of `verify_all`: what `verify` gave, or else what is wrong."""

    session: str
    verified: Verified | None = None
    problem: Problem | None = None
    error: str = ""
    events: list[int] = []
    """The first damaged event, or those that have been erased since the seal."""


async def verdicts(store: Store, seal: Seal | None = None) -> AsyncGenerator[Verdict, None]:
    """For each session of the store or the seal, by id."""
    sealed = seal.sessions if seal else {}
    for session in sorted({*await check_store(store).sessions(), *sealed}):
        if verdict := await _verdict(store, session, sealed.get(session)):
            yield verdict


async def _verdict(store: Store, session: str, sealed: SealedSession | None) -> Verdict | None:
    try:
        return Verdict(session, await verify(store, session, head=sealed.head if sealed else None))
    except ErasedSince as error:
        return Verdict(session, None, "erased", str(error), error.events)
    except HeadMissing as error:
        is_as_long = sealed and await head_at(store, session, sealed.events)
        return Verdict(session, None, "rewritten" if is_as_long else "shortened", str(error))
    except DamagedLog as error:
        return Verdict(session, None, "damaged", str(error), [error.seq])
    except SessionNotFound:
        if sealed:
            return Verdict(session, None, "removed", f"session {session} had {sealed.events:,} events, and is gone")
        if session in await store.sessions():
            return Verdict(session, None, "damaged", f"session {session} has no events, but has left files: rm it")
        return None
    except StoreError as error:
        await store.stamps()  # It raises if the whole store is out of reach, which says nothing of this session.
        return Verdict(session, None, "damaged", str(error))


async def heads(store: Store, now: str) -> Seal:
    seal = Seal(SEAL_FORMAT, now, {})
    async for verdict in verdicts(store):
        if found := verdict.verified:
            erased = dict(sorted(found.remains.items()))
            seal.sessions[verdict.session] = SealedSession(found.state.seq, found.state.head, erased)
        else:
            seal.left_out[verdict.session] = verdict.error.partition("\n")[0]
    return seal
