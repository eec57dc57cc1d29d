"""Choosing sessions: by their labels, days and status, and by the start of an id."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from rlmlog.core.errors import InvalidInput, SessionNotFound
from rlmlog.core.events import Status
from rlmlog.core.ports.catalogue import Catalogue, CatalogueUnavailable
from rlmlog.core.ports.store import Store
from rlmlog.core.text import check_labels, is_session_id
from rlmlog.runtime.catalogue.days import Day, Period, Zone
from rlmlog.runtime.catalogue.refreshing import ask, forget_all
from rlmlog.runtime.log.reading import head_at, not_found
from rlmlog.runtime.log.summaries import SUMMARIES, Summary

Order = Literal["updated", "started", "cost", "tokens", "events", "agents"]
STATUSES = (*get_args(Status), "paused", "damaged")
LEDGER = "_forgotten-"
"""Starts the id of each log in which a store remembers removals and erasures. Listings leave those out."""
_COLUMNS = {"updated": "updated_at", "started": "started_at", "cost": "coalesce(cost_usd, -1)"}


class Where:
    """The conditions of an SQL statement, and its arguments."""

    def __init__(self) -> None:
        self.arguments: list[object] = []
        self._conditions = ["TRUE"]

    def mark(self, value: object) -> str:
        self.arguments.append(value)
        return f"${len(self.arguments)}"

    def add(self, condition: str) -> None:
        self._conditions.append(condition)

    def __str__(self) -> str:
        return " AND ".join(self._conditions)


def sessions_where(labels: Mapping[str, str], period: Period, *, latest: bool = True) -> Where:
    """Those that were active in the period and have the labels, or without `latest`, that ever had them."""
    where = Where()
    where.add(f"substr(id, 1, {len(LEDGER)}) <> '{LEDGER}'")
    for key, value in labels.items():
        pair = f"key = {where.mark(key)} AND value = {where.mark(value)}"
        where.add(f"id IN (SELECT session FROM @.labels WHERE {pair}{' AND latest = 1' * latest})")
    if period.is_bounded:
        start, end = map(where.mark, period.times)
        where.add(f"last_active >= {start} AND first_active < {end} AND events > 0")
    return where


def check_page(limit: int | None, offset: int = 0) -> None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidInput(f"limit must be a whole number from 1, not {limit!r:.40}")
    if type(offset) is not int or offset < 0:
        raise InvalidInput(f"offset must be a whole number from 0, not {offset!r:.40}")


async def sessions(
    store: Store,
    *,
    labels: Mapping[str, str] | None = None,
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    status: str | None = None,
    sort: Order = "updated",
    reverse: bool = False,
    limit: int | None = None,
    offset: int = 0,
) -> list[Summary]:
    """The sessions that have all these labels and were active on those days, the newest or largest first."""
    check_page(limit, offset)
    where = sessions_where(check_labels(labels), period := Period.of(since, until, tz))
    if sort not in get_args(Order):
        raise InvalidInput(f"sort must be one of {', '.join(get_args(Order))}, not {sort!r:.40}")
    if status is not None:
        if status not in STATUSES:
            raise InvalidInput(f"status must be one of {', '.join(STATUSES)}, not {status!r:.40}")
        where.add(f"status = {where.mark(status)}")
    way = "ASC" if reverse else "DESC"
    choice = f"""WHERE {where} ORDER BY {_COLUMNS.get(sort, sort)} {way}, id {way}
                 LIMIT {min(limit or 2**62, 2**62)} OFFSET {min(offset, 2**61)}"""
    listed = await ask(store, lambda catalogue: summaries(catalogue, choice, where.arguments), calls=period.is_bounded)
    if live := await store.live([one.session for one in listed]):
        for one in listed:
            one.live = one.session in live
    return listed


async def summaries(catalogue: Catalogue, choice: str, arguments: Sequence[object]) -> list[Summary]:
    """`choice` is the SQL that follows the table's name."""
    rows = await catalogue.query(f"SELECT summary FROM @.sessions {choice}", *arguments)
    if len(found := [one for (saved,) in rows if (one := SUMMARIES.unpack(saved))]) < len(rows):
        await forget_all(catalogue)
        raise CatalogueUnavailable("the catalogue is damaged")
    return found


async def find_session(store: Store, reference: str | None) -> str:
    """The session with that id or unique prefix, or else the latest."""
    if reference is None:
        listed = await sessions(store, limit=1)
        if not listed:
            raise SessionNotFound("this store has no sessions: start one with rlmlog run, or name another --store")
        return listed[0].session
    if not reference:
        raise InvalidInput("the session's id is empty: rlmlog ls lists them")
    if is_session_id(reference) and await head_at(store, reference, 1):
        return reference
    matches = sorted(line.partition(" ")[0] for line in (await store.stamps()).lines if line.startswith(reference))
    if reference in matches or len(matches) == 1:
        return matches[0]
    if matches:
        raise InvalidInput(
            f"{len(matches)} sessions start with {reference!r}: pick one, such as {', '.join(matches[:3])}"
        )
    raise not_found(reference)
