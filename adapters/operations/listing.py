"""Listing and counting sessions, and the labels to choose them by."""

from collections.abc import Collection
from dataclasses import replace
from typing import TypedDict, Unpack

from rlmlog.adapters.operations.spend_query import SpendQuery, irregular
from rlmlog.core.ports.catalogue import Catalogue, Rows
from rlmlog.core.ports.store import Store
from rlmlog.runtime.catalogue.days import Day, Period, Zone
from rlmlog.runtime.catalogue.follower import ask, edition_of, remembered
from rlmlog.runtime.catalogue.listing import Choice, Order, Wanted, Where, check_page, check_wanted, damage, summaries
from rlmlog.runtime.catalogue.refreshing import marks
from rlmlog.runtime.log.summaries import Summary

_MOST_KEYS = 100
_LABEL_VALUES = """SELECT key, value, sessions FROM (
                       SELECT *, row_number() OVER (PARTITION BY key ORDER BY sessions DESC, value) AS place FROM (
                           SELECT key, value, count(*) AS sessions FROM @.labels
                           WHERE latest = 1 AND value IS NOT NULL GROUP BY key, value
                       ) AS counted
                   ) AS ranked WHERE place <= $1 ORDER BY key, place"""


class SessionFilters(TypedDict, total=False):
    labels: Wanted | None
    since: Day
    until: Day
    tz: Zone
    status: str | None
    model: str | None
    """Those with a call on this model. An empty one stands for calls that name none."""
    complete: bool | None
    """False gives those whose total is a lower bound."""
    live: bool | None
    title: str | None
    """A part of the title or the id, in any case."""
    spent: bool
    """The labels, days and model are those of one call, so these are the sessions behind a row of `usage`."""


async def sessions(
    store: Store,
    *,
    sort: Order = "updated",
    reverse: bool = False,
    limit: int | None = None,
    offset: int = 0,
    **filters: Unpack[SessionFilters],
) -> list[Summary]:
    """The sessions that pass all the filters, the newest or largest first."""
    return await _choice(**filters).page(store, sort, reverse, limit, offset)


async def count_sessions(store: Store, **filters: Unpack[SessionFilters]) -> int:
    return await _choice(**filters).count(store)


async def summaries_of(store: Store, sessions: Collection[str]) -> dict[str, Summary]:
    """Of those that exist."""
    choice = f"WHERE id IN ({marks(ids := [*sessions])})"
    found = await ask(store, lambda catalogue: summaries(catalogue, choice, ids)) if ids else []
    return {one.session: one for one in found}


async def damaged_sessions(store: Store) -> dict[str, str]:
    return await ask(store, damage)


async def label_values(store: Store, *, limit: int = 20) -> dict[str, dict[str, int]]:
    """For each key, its `limit` most used values, with how many sessions have each now. At most 100 keys."""
    check_page(limit)

    async def counted(catalogue: Catalogue) -> Rows:
        key = "labels", limit, await edition_of(catalogue)
        return await remembered(store, key, lambda: catalogue.query(_LABEL_VALUES, min(limit or 2**62, 2**62)), len)

    found: dict[str, dict[str, int]] = {}
    for key, value, count in await ask(store, counted):
        found.setdefault(key, {})[value] = count
    most_used = sorted(found, key=lambda key: -sum(found[key].values()))[:_MOST_KEYS]
    return {key: found[key] for key in sorted(most_used)}


def _choice(
    *,
    labels: Wanted | None = None,
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    status: str | None = None,
    model: str | None = None,
    complete: bool | None = None,
    live: bool | None = None,
    title: str | None = None,
    spent: bool = False,
) -> Choice:
    kind = _Spenders if spent else Choice
    return kind(check_wanted(labels), Period.of(since, until, tz), status, model, complete, live, title)


class _Spenders(Choice):
    @property
    def needs_calls(self) -> bool:
        return True

    async def where(self, store: Store, catalogue: Catalogue) -> Where:
        where = await Choice.where(replace(self, labels={}, period=Period.of(), model=None), store, catalogue)
        query = SpendQuery(catalogue, self.period, self.labels, await irregular(store, catalogue))
        where.add(f"id IN ({query.spenders(where, self.model)})")
        return where
