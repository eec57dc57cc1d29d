"""Requests that were recorded at the wire. Each is stored as what it adds to an earlier one.

A request is cut between the items of its JSON, never inside a text, so that masking and erasure find every text whole.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing, suppress
from hashlib import blake2b
from heapq import nlargest
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from rlmlog.core.errors import RequestRedacted
from rlmlog.core.events import HttpRequested
from rlmlog.core.ports.store import Store
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.log import reading

Piece = str | bytes

_BASES = 1024
"""A request builds on one of this many before it. That is part of the format."""
_CANDIDATES = 3
_MOST_FILLED_IN = 2**18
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


class _Stored(NamedTuple):
    """A request as the log has it, with a digest for each piece. An erased piece is None."""

    base: int
    parts: list[bytes | slice | None]
    place: int
    """How many requests came before it."""


class RequestIndex:
    """Adding a request costs only what it stores, as each opening of a session adds them all."""

    def __init__(self) -> None:
        self._stored: dict[int, _Stored] = {}
        self.stored_in: dict[bytes, int] = {}
        """By digest, the seq of the latest request that has the piece itself."""
        self._filled_in: dict[int, list[bytes | None]] = {}
        self._filled_in_pieces = 0

    def add(self, event: HttpRequested) -> None:
        parts: list[bytes | slice | None] = []
        for piece in event.body.data or ():
            if not isinstance(piece, str | bytes):
                parts.append(slice(*piece))
            elif event.erased and isinstance(piece, str) and REDACTED in piece:
                parts.append(None)
            else:
                parts.append(digest := digest_of(piece))
                self.stored_in[digest] = event.seq
        self._stored[event.seq] = _Stored(event.base or 0, parts or [None], len(self._stored))

    def digests(self, seq: int) -> list[bytes | None]:
        """Those of all its pieces."""
        if seq not in self._filled_in:
            chain, base = [], seq
            while base in self._stored and base not in self._filled_in:
                chain.append(self._stored[base].parts)
                base = min(self._stored[base].base, base - 1)
            digests = list(self._filled_in.get(base, ()))
            for parts in reversed(chain):
                _build_on(digests, parts)
            while self._filled_in_pieces > _MOST_FILLED_IN:
                self._filled_in_pieces -= len(self._filled_in.pop(next(iter(self._filled_in))))
            self._filled_in[seq] = digests
            self._filled_in_pieces += len(digests)
        return self._filled_in[seq]

    def shortened(self, pieces: Sequence[Piece], digests: Sequence[bytes]) -> tuple[int | None, list[Any]]:
        """The earlier request that has the most of these pieces, and the pieces with ranges of it in their place."""
        sizes = dict(zip(digests, map(len, pieces), strict=True))
        best = max(
            self._candidates(sizes),
            key=lambda seq: sum(map(sizes.__getitem__, sizes.keys() & self.digests(seq))),
            default=None,
        )
        base = self.digests(best) if best else []
        place_of = dict(zip(reversed(base), reversed(range(len(base))), strict=True))
        stored: list[Any] = []
        for piece, digest in zip(pieces, digests, strict=True):
            if stored and isinstance(run := stored[-1], list) and base[run[1] : run[1] + 1] == [digest]:
                run[1] += 1
            elif digest in place_of and len(piece) >= _SHORTEST_SHARED:
                stored.append([place_of[digest], place_of[digest] + 1])
            else:
                stored.append(piece)
        return (best if any(isinstance(part, list) for part in stored) else None), stored

    def _candidates(self, sizes: dict[bytes, int]) -> list[int]:
        """The last request, those that stored the latest of these pieces, and those that stored the most of them."""
        held = Counter[int]()
        for digest, size in sizes.items():
            if size >= _SHORTEST_SHARED and (seq := self.stored_in.get(digest)):
                held[seq] += size
        oldest = len(self._stored) - _BASES
        near = [seq for seq in held if self._stored[seq].place >= oldest]
        last = islice(reversed(self._stored), 1)
        return sorted({*last, *nlargest(_CANDIDATES, near), *nlargest(_CANDIDATES, near, held.__getitem__)})[::-1]


def _build_on(digests: list[bytes | None], parts: list[bytes | slice | None]) -> None:
    """Turns the digests of a base into those of a request. Its longest range stays in place, so that this is quick."""

    def filled_in(some: list[bytes | slice | None]) -> list[bytes | None]:
        return [one for part in some for one in (digests[part] if isinstance(part, slice) else [part])]

    ranges = {place: part for place, part in enumerate(parts) if isinstance(part, slice)}
    if not ranges:
        digests[:] = filled_in(parts)
        return
    digests += [None] * (max(part.stop for part in ranges.values()) - len(digests))  # The base was erased.
    place, kept = max(ranges.items(), key=lambda one: one[1].stop - one[1].start)
    digests[kept.stop :], digests[: kept.start] = filled_in(parts[place + 1 :]), filled_in(parts[:place])


async def recorded_body(store: Store, session: str, seq: int) -> bytes:
    """The body of the `http_requested` event `seq`."""
    requests = RequestIndex()
    async with aclosing(reading.events(store, session, limit=seq)) as events:
        async for event in events:
            if isinstance(event, HttpRequested):
                requests.add(event)
    digests = requests.digests(seq)
    holders = await reading.fetch(store, session, (requests.stored_in[digest] for digest in digests if digest))
    stored = (piece for event in holders.values() for piece in event.body.data or ())
    pieces: dict[bytes | None, Piece] = {digest_of(one): one for one in stored if isinstance(one, str | bytes)}
    if not pieces.keys() >= {*digests}:
        raise RequestRedacted(f"the request of event {seq - 1} was redacted: it held text that has since been erased")
    return b"".join(_as_bytes(pieces[digest]) for digest in digests)
