"""Sessions of one store that begin with the same events: forks, and copies under another name."""

from collections import defaultdict
from contextlib import aclosing

from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import ROOT, Forked
from rlmlog.core.ports.store import Store
from rlmlog.projections import context_tree
from rlmlog.runtime.log.reading import Scan, head_at
from rlmlog.runtime.log.replay import fold_checked, replay
from rlmlog.runtime.log.summaries import SpendRow, Summary, sessions, spend_rows


async def relatives(store: Store, session: str) -> list[str]:
    """One without events counts too: it may be a fork that was killed while it held a copy of the text."""
    first = await head_at(store, session, 1)
    others = sorted((await store.sessions()).keys() - {session})
    return [other for other in others if await head_at(store, other, 1) in (first, None)]


async def bills(store: Store) -> tuple[list[Summary], dict[str, str]]:
    """Every session's summary, with the spend that several copies share left on only one of them.

    The dict says, for each of the other copies, which session that is.
    """
    listed = await sessions(store)
    by_start, by_hash = defaultdict(list), defaultdict(list)
    for one in listed:
        by_start[one.started_at].append(one)
    for one in sorted(listed, key=lambda one: (-one.events, one.session)):
        if one.events and len(by_start[one.started_at]) > 1:
            by_hash[await head_at(store, one.session, one.forked_at or 1)].append(one)
    payers = {}
    for copies in by_hash.values():
        for count, copy in enumerate(copies[1:], 1):
            common = {other.session: await _last_in_common(store, copy, other.session) for other in copies[:count]}
            payer = max(common, key=common.__getitem__)
            try:
                copy.spend = await _spend_after(store, copy, common[payer], payer)
                payers[copy.session] = payer
            except DamagedLog as damage:
                copy.status, copy.title, copy.spend = "damaged", str(damage).partition("\n")[0], []
    return listed, payers


async def _last_in_common(store: Store, copy: Summary, other: str) -> int:
    low, high = 1, copy.events
    while low < high:
        middle = (low + high + 1) // 2
        same = await head_at(store, copy.session, middle) == await head_at(store, other, middle)
        low, high = (middle, high) if same else (low, middle - 1)
    return low


async def _spend_after(store: Store, copy: Summary, seq: int, payer: str) -> list[SpendRow]:
    """The copy is folded as if it had been forked there."""
    if seq == copy.events:
        return []
    state = await replay(store, copy.session, at=seq)
    context_tree.forked(state, Forked(seq=seq, agent=ROOT, source=payer))
    async with aclosing(Scan(store, copy.session, seq, bodies=False).batches()) as scanned:
        async for events, _ in scanned:
            await fold_checked(store, copy.session, state, events)
    return spend_rows(state)
