"""Sessions of one store that begin with the same events: forks, and copies under another name."""

from itertools import groupby
from typing import NamedTuple

from rlmlog.core.ports.catalogue import Catalogue
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log.reading import head_at

_COPIES = """SELECT origin, id, events FROM @.sessions WHERE origin IN (
                 SELECT origin FROM @.sessions WHERE origin <> '' GROUP BY origin HAVING count(*) > 1
             ) ORDER BY origin, events DESC, id"""


class Shared(NamedTuple):
    """A copy's events up to `last` are counted under the session `payer`."""

    payer: str
    last: int


async def relatives(store: Store, session: str) -> list[str]:
    """One without events counts too: it may be a fork that was killed while it held a copy of the text."""
    first = await head_at(store, session, 1)
    others = sorted((await store.sessions()).keys() - {session})
    return [other for other in others if await head_at(store, other, 1) in (first, None)]


async def shared_events(store: Store, catalogue: Catalogue) -> dict[str, Shared]:
    """For each copy of a longer session, what they have in common."""
    shared = {}
    for _, rows in groupby(await catalogue.query(_COPIES), lambda row: row[0]):
        copies = [(session, events) for _, session, events in rows]
        for count, (copy, events) in enumerate(copies[1:], 1):
            common = [Shared(other, await _last_in_common(store, copy, events, other)) for other, _ in copies[:count]]
            shared[copy] = max(common, key=lambda one: one.last)
    return shared


async def _last_in_common(store: Store, copy: str, events: int, other: str) -> int:
    low, high = 1, events
    while low < high:
        middle = (low + high + 1) // 2
        same = await head_at(store, copy, middle) == await head_at(store, other, middle)
        low, high = (middle, high) if same else (low, middle - 1)
    return low
