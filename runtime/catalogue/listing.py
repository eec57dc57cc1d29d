"""Choosing sessions: by their labels, days and status, and by the start of an id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from rlmlog.core.errors import InvalidInput, SessionNotFound
from rlmlog.core.events import Status
from rlmlog.core.ports.catalogue import Catalogue, CatalogueUnavailable
from rlmlog.core.ports.store import Store
from rlmlog.core.text import check_labels, is_session_id
from rlmlog.runtime.catalogue.days import Day, Period, Zone
from rlmlog.runtime.catalogue.follower import ask, live_sessions
from rlmlog.runtime.catalogue.refreshing import ask_afresh, forget_all
from rlmlog.runtime.catalogue.rows import folded, label_line, model_line
from rlmlog.runtime.log.reading import head_at, not_found
from rlmlog.runtime.log.summaries import SUMMARIES, Summary

Order = Literal["updated", "started", "cost", "tokens", "events", "agents"]
Wanted = Mapping[str, str | None]
"""Labels to choose by. A value of None asks for no such label."""
STATUSES = (*get_args(Status), "paused", "damaged")
LEDGER = "_forgotten-"
"""Starts the id of each log in which a store remembers removals and erasures. Listings leave those out."""
NO_LEDGER = f"substr(id, 1, {len(LEDGER)}) <> '{LEDGER}'"
_COLUMNS = {"updated": "updated_at", "started": "started_at", "cost": "coalesce(cost_usd, -1)"}


class Where:
    """The conditions of an SQL statement, and its arguments."""

    def __init__(self, arguments: list[object] | None = None) -> None:
        self.arguments = [] if arguments is None else arguments
        self._conditions = ["TRUE"]

    def mark(self, value: object) -> str:
        self.arguments.append(value)
        return f"${len(self.arguments)}"

    def add(self, condition: str) -> None:
        self._conditions.append(condition)

    def __str__(self) -> str:
        return " AND ".join(self._conditions)


def check_wanted(labels: Wanted | None) -> dict[str, str | None]:
    """Labels to choose by."""
    if not isinstance(labels, Mapping):
        return {**check_labels(labels)}
    check_labels({key: "any" if value is None else value for key, value in labels.items()})
    return {**labels}


def sessions_where(catalogue: Catalogue, labels: Wanted, period: Period) -> Where:
    """Those that were active in the period, and whose latest labels these are."""
    where = Where()
    where.add(NO_LEDGER)
    for key, value in labels.items():
        where.add(f"{catalogue.position}(labelled, {where.mark(label_line(key, value))}) {'>' if value else '='} 0")
    if period.is_bounded:
        start, end = map(where.mark, period.times)
        where.add(f"last_active >= {start} AND first_active < {end} AND events > 0")
    return where


def ever_labelled(where: Where, key: str, value: str) -> str:
    """A query for the sessions that have had this label."""
    return f"SELECT session FROM @.labels WHERE key = {where.mark(key)} AND value = {where.mark(value)}"


def check_page(limit: int | None, offset: int = 0) -> None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidInput(f"limit must be a whole number from 1, not {limit!r:.40}")
    if type(offset) is not int or offset < 0:
        raise InvalidInput(f"offset must be a whole number from 0, not {offset!r:.40}")


@dataclass(frozen=True)
class Choice:
    """Which sessions to list or count."""

    labels: Wanted
    period: Period
    status: str | None = None
    model: str | None = None
    complete: bool | None = None
    live: bool | None = None
    title: str | None = None

    def __post_init__(self) -> None:
        if self.status is not None and self.status not in STATUSES:
            raise InvalidInput(f"status must be one of {', '.join(STATUSES)}, not {self.status!r:.40}")
        for name, kind in (("model", str), ("title", str), ("complete", bool), ("live", bool)):
            if not isinstance(given := getattr(self, name), kind | None):
                raise InvalidInput(f"{name} must be a {kind.__name__} or None, not {given!r:.40}")

    @property
    def needs_calls(self) -> bool:
        return self.period.is_bounded or self.model is not None

    async def where(self, store: Store, catalogue: Catalogue) -> Where:
        where = sessions_where(catalogue, self.labels, self.period)
        if self.status == "damaged":  # Also one that has lost its last events, and so keeps the status that it had.
            where.add("damage <> ''")
        elif self.status is not None:
            where.add(f"status = {where.mark(self.status)}")
        if self.complete is not None:
            where.add(f"complete = {int(self.complete)}")
        if self.model is not None:
            where.add(f"{catalogue.position}(models, {where.mark(model_line(self.model))}) > 0")
        if self.title:
            where.add(f"{catalogue.position}(folded, {where.mark(folded(self.title))}) > 0")
        if self.live is not None:
            held = ", ".join(map(where.mark, sorted(await live_sessions(store, catalogue)))) or "''"
            where.add(f"id {'IN' if self.live else 'NOT IN'} ({held})")
        return where

    async def count(self, store: Store) -> int:
        async def counted(catalogue: Catalogue) -> int:
            where = await self.where(store, catalogue)
            [(count,)] = await catalogue.query(f"SELECT count(*) FROM @.sessions WHERE {where}", *where.arguments)
            return int(count)

        return await ask(store, counted, calls=self.needs_calls)

    async def page(
        self,
        store: Store,
        sort: Order = "updated",
        reverse: bool = False,
        limit: int | None = None,
        offset: int = 0,
        *,
        afresh: bool = False,
    ) -> list[Summary]:
        check_page(limit, offset)
        if sort not in get_args(Order):
            raise InvalidInput(f"sort must be one of {', '.join(get_args(Order))}, not {sort!r:.40}")
        way = "ASC" if reverse else "DESC"

        async def chosen(catalogue: Catalogue) -> list[Summary]:
            where, column = await self.where(store, catalogue), _COLUMNS.get(sort, sort)
            if sort == "started" and str(where) != str(sessions_where(catalogue, {}, Period.of())):
                column += " || ''"  # Its index lacks what the filters read, and fetching that is slower than sorting.
            order = f"ORDER BY {column} {way}, id {way}"
            choice = f"WHERE {where} {order} LIMIT {min(limit or 2**62, 2**62)} OFFSET {min(offset, 2**61)}"
            if limit:  # Sorting is much quicker without the summaries.
                choice = f"WHERE id IN (SELECT id FROM @.sessions {choice}) {order}"
            return await summaries(catalogue, choice, where.arguments)

        listed = await (ask_afresh if afresh else ask)(store, chosen, calls=self.needs_calls)
        if live := await store.live([one.session for one in listed]):
            for one in listed:
                one.live = one.session in live
        return listed


async def sessions(
    store: Store,
    *,
    labels: Wanted | None = None,
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    status: str | None = None,
    limit: int | None = None,
) -> list[Summary]:
    """For operations that act on the answer, so it never lags. Users call the one in `operations.listing`."""
    choice = Choice(check_wanted(labels), Period.of(since, until, tz), status)
    return await choice.page(store, limit=limit, afresh=True)


async def damage(catalogue: Catalogue) -> dict[str, str]:
    """Why each of these sessions, or its end, cannot be read."""
    # It repeats the condition of a partial index, which SQLite would not use otherwise.
    query = "SELECT id, damage FROM @.sessions WHERE (damage <> '' OR unsettled = 1) AND damage <> '' ORDER BY id"
    return dict(await catalogue.query(query))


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
