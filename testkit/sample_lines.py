"""Lines for tests of a store alone, and the shortest ways to write and read them."""

from rlmlog.core.events import ROOT, Body, Custom
from rlmlog.core.format import lines
from rlmlog.core.ports.store import Store


def sample_lines(first: int, count: int, text: str = "text") -> list[bytes]:
    """Well-formed lines that are not chained to each other, for tests that use the store without checking hashes."""
    tail = lines.encode_tail(Body(text), lambda: "0" * 32)
    heads = (lines.encode_head(Custom(seq=seq, agent=ROOT, kind="test")) for seq in range(first, first + count))
    return [lines.seal(lines.GENESIS, head, tail, more=False, synced=first - 1)[0] for head in heads]


async def read_lines(store: Store, session: str = "s", start: int = 1) -> list[bytes]:
    return [line async for batch in store.read(session, start) for line in batch]


async def write_lines(store: Store, written: list[bytes], session: str = "s", first: int = 1) -> None:
    async with await store.writer(session) as writer:
        await writer.append(first, written)
