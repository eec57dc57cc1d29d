"""Requests that were recorded at the wire. Each is stored as what it adds to an earlier one.

A request is cut between the items of its JSON, never inside a text, so that masking and erasure find every text whole.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from hashlib import blake2b
from typing import Any, Generic, TypeVar

import msgspec

from rlmlog.core.errors import RequestRedacted
from rlmlog.core.events import HttpRequested
from rlmlog.core.ports.store import Store
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.log import reading

T = TypeVar("T")
Piece = str | bytes

_BASES = 1024
"""A request builds on one of this many before it. That is part of the format."""
_CANDIDATES = 4
_SHORTEST_SHARED = 16
_values = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


def pieces_of(body: bytes) -> list[Piece]:
    """Each value of a JSON object, and each item of a list there, with the punctuation before it."""
    with suppress(ValueError, RecursionError):
        pieces: list[Piece] = []
        start = 0
        for value in _values(body).values():
            for item in _items(value) if memoryview(value)[0] == ord("[") else [value]:
                end = body.index(item, start) + len(item)
                pieces.append(body[start:end].decode())
                start = end
        return [*pieces, body[start:].decode()]
    try:
        return [body.decode()]
    except ValueError:
        return [body]


def digest_of(piece: Piece) -> bytes:
    return blake2b(_as_bytes(piece), digest_size=16).digest()


def _as_bytes(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else piece.encode(errors="surrogatepass")


class RecentRequests(Generic[T]):
    """The requests that a new one can build on, with `keep` of each of their pieces. An erased piece is None."""

    def __init__(self, keep: Callable[[Piece], T]) -> None:
        self._keep = keep
        self.by_seq: dict[int, list[T | None]] = {}

    def add(self, event: HttpRequested) -> list[T | None]:
        base, kept = self.by_seq.get(event.base or 0, []), list[T | None]()
        for piece in event.body.data or ():
            if isinstance(piece, str | bytes):
                is_erased = event.erased and isinstance(piece, str) and REDACTED in piece
                kept.append(None if is_erased else self._keep(piece))
            else:
                start, end = piece
                kept += base[start:end] if end <= len(base) else [None] * (end - start)
        self.by_seq[event.seq] = kept = kept or [None]
        if len(self.by_seq) > _BASES:
            del self.by_seq[next(iter(self.by_seq))]
        return kept


class RequestIndex(RecentRequests[bytes]):
    def __init__(self) -> None:
        super().__init__(digest_of)
        self._latest_with: dict[bytes | None, int] = {}

    def add(self, event: HttpRequested) -> list[bytes | None]:
        digests = super().add(event)
        self._latest_with.update(dict.fromkeys(digests, event.seq))
        return digests

    def shortened(self, pieces: Sequence[Piece], digests: Sequence[bytes]) -> tuple[int | None, list[Any]]:
        """The earlier request that has the most of these pieces, and the pieces with ranges of it in their place."""
        sizes, holders = dict(zip(digests, map(len, pieces), strict=True)), Counter[int]()
        for digest, size in sizes.items():
            if (seq := self._latest_with.get(digest, 0)) in self.by_seq:
                holders[seq] += size
        candidates = [seq for seq, _ in holders.most_common(_CANDIDATES)]
        best = max(candidates, key=lambda seq: sum(sizes[one] for one in sizes.keys() & self.by_seq[seq]), default=None)
        base = self.by_seq.get(best or 0, [])
        place_of = {digest: place for place, digest in reversed(list(enumerate(base)))}
        stored: list[Any] = []
        for piece, digest in zip(pieces, digests, strict=True):
            if stored and isinstance(run := stored[-1], list) and base[run[1] : run[1] + 1] == [digest]:
                run[1] += 1
            elif digest in place_of and len(piece) >= _SHORTEST_SHARED:
                stored.append([place_of[digest], place_of[digest] + 1])
            else:
                stored.append(piece)
        return best, stored


async def recorded_body(store: Store, session: str, seq: int) -> bytes:
    """The body of the `http_requested` event `seq`."""
    requests = RecentRequests(_as_bytes)
    async with aclosing(reading.events(store, session, limit=seq)) as events:
        async for event in events:
            if isinstance(event, HttpRequested):
                requests.add(event)
    if None in (pieces := requests.by_seq[seq]):
        raise RequestRedacted(f"the request of event {seq - 1} was redacted: it held text that has since been erased")
    return b"".join(filter(None, pieces))
