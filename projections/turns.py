"""An index of the assistant messages: whose each is, and what it cost. Older rows are packed, about 35 bytes each."""

from bisect import bisect_left
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import msgspec

from rlmlog.core.missing import Missing
from rlmlog.core.usage import Usage

_PAGE_ROWS = 1024
_Row = tuple[str, int | None, int, int, int, int, Decimal | None, bool | tuple[Missing, ...]]
"""The last is what is missing, or else whether the usage is complete."""
# Corrections come in runs, and would each decode the same page.
_decode_page = lru_cache(maxsize=4)(msgspec.msgpack.Decoder(dict[int, _Row]).decode)


class IndexedTurn(NamedTuple):
    agent: str
    target: int | None
    usage: Usage


class TurnIndex(msgspec.Struct):
    page_ends: list[int] = []
    pages: list[bytes] = []
    recent: dict[int, _Row] = {}

    def add(self, seq: int, agent: str, target: int | None, usage: Usage) -> None:
        recent = self.recent
        recent[seq] = (
            agent,
            target,
            usage.input,
            usage.output,
            usage.cache_read,
            usage.cache_write,
            usage.cost_usd,
            usage.missing or usage.complete,
        )
        if len(recent) == _PAGE_ROWS:
            self.page_ends.append(seq)
            self.pages.append(msgspec.msgpack.encode(recent))
            self.recent = {}

    def get(self, seq: int) -> IndexedTurn | None:
        page = bisect_left(self.page_ends, seq)
        row = (self.recent if page == len(self.pages) else _decode_page(self.pages[page])).get(seq)
        if row is None:
            return None
        lacks = row[7] if isinstance(row[7], tuple) else ()
        return IndexedTurn(row[0], row[1], Usage(*row[2:7], row[7] is True, lacks))
