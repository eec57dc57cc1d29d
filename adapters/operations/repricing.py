"""Correcting costs on the record, to the user's own prices or to a newer price table."""

import dataclasses
import sys
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from msgspec import Struct

from rlmlog.adapters.config.prices import PriceSource, read_prices
from rlmlog.core import settings
from rlmlog.core.errors import RlmlogError
from rlmlog.core.events import Event, Metered, UsageCorrected
from rlmlog.core.metering import disjoint_usage
from rlmlog.core.ports.store import Store, check_store
from rlmlog.core.usage import NOTHING, Terms, Usage, total, with_hourly_writes
from rlmlog.projections.state import State
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan, require_session
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.pricing.costs import price, unpriced
from rlmlog.runtime.pricing.table import spec_for
from rlmlog.runtime.session.arguments import one_or_several
from rlmlog.runtime.session.corrections import Bill, correction
from rlmlog.stores.threads import in_thread

_OWN_PRICE = "own-price"
"""The key of a correction to the user's prices, which the table's do not replace."""
_CORRECTIONS_A_SYNC = 5000


class Repriced(Struct):
    """`was` and `now` add up the `calls` whose cost changes. `models` are the given ones that the session used."""

    session: str
    calls: int = 0
    was: Usage = NOTHING
    now: Usage = NOTHING
    models: set[str] = set()
    error: str | None = None


class RepriceReport(Struct):
    sessions: list[Repriced]
    unused: list[str]
    """The given models that no call has. Their names may be misspelt."""


async def reprice(
    store: Store,
    prices: PriceSource | None = None,
    *,
    sessions: str | Iterable[str] | None = None,
    dry_run: bool = False,
) -> RepriceReport:
    """Price the calls of these sessions again, or those of all. A cost that a provider or a caller stated stays.

    With `prices`, only those models' calls change. Without, every call takes the installed table's price for its time,
    unless it has the user's. A session that fails does not stop the others.
    """
    table = await in_thread(lambda: read_prices(prices))
    chosen = sorted(await check_store(store).sessions()) if sessions is None else [*map(str, one_or_several(sessions))]
    for session in () if sessions is None else chosen:
        await require_session(store, session)
    outcomes = [await reprice_session(store, session, table, dry_run) for session in chosen]
    return RepriceReport(outcomes, sorted(table.keys() - {model for one in outcomes for model in one.models}))


async def reprice_session(store: Store, session: str, prices: settings.Prices, dry_run: bool = False) -> Repriced:
    outcome = Repriced(session)
    try:
        if dry_run:
            await _Changes(store, session, await replay(store, session), prices).add_up(outcome)
        else:
            async with await Journal.open(store, session) as journal:
                # Nothing is written until the whole log has been read, and so has proved undamaged.
                await (changes := _Changes(store, session, journal.state, prices)).add_up(outcome)
                await _record(journal, prices, changes if outcome.calls else None)
    except RlmlogError as error:
        return Repriced(session, error=str(error))
    return outcome


def _laid_over(state: State, prices: settings.Prices) -> dict[str, Any]:
    """An imported session's `models`. The given prices replace those under any spelling of the same name."""
    models = settings.as_data(state.settings)["models"]
    for model in prices:
        for other in [
            other for other in models if other.partition("/")[2] == model or model.partition("/")[2] == other
        ]:
            del models[other]
    return {**models, **prices}


class _Change(NamedTuple):
    call: Metered
    following: Event | None
    """The next event of the call's commit."""
    was: Usage
    bill: Bill


class _Changes:
    """The calls whose cost changes. They are found anew in each pass over the log, as there may be very many."""

    def __init__(self, store: Store, session: str, state: State, prices: settings.Prices) -> None:
        self._store, self._session, self._state, self._last = store, session, state, state.seq
        self._given = settings.changed(settings.Settings(), {"models": prices}).models
        self._settings = dataclasses.replace(state.settings, models=self._given) if prices else state.settings
        self._models: set[str] = set()
        self._corrected: dict[int, tuple[Terms | None, str | None]] = {}
        """The terms and rates of each call's latest correction."""
        self._by_user: set[int] = set()

    async def add_up(self, outcome: Repriced) -> None:
        if self._state.corrections:
            await self._read_corrections()
        async with aclosing(self.batches()) as batches:
            async for changes in batches:
                outcome.calls += len(changes)
                outcome.was = total([outcome.was, *(one.was for one in changes)])
                outcome.now = total([outcome.now, *(one.bill.usage or NOTHING for one in changes)])
        specs = [spec_for(model, self._given) for model in self._models]
        outcome.models = {name for name, given in self._given.items() if any(given is spec for spec in specs)}

    async def batches(self) -> AsyncGenerator[list[_Change], None]:
        async with aclosing(self._scan(bodies=True)) as scanned:
            async for events in scanned:
                if changes := [*filter(None, map(self._change, events, [*events[1:], None]))]:
                    yield changes

    async def _scan(self, *, bodies: bool) -> AsyncGenerator[list[Event], None]:
        async with aclosing(Scan(self._store, self._session, self._state.forked_at, bodies=bodies).batches()) as scan:
            async for events, _ in scan:
                yield [event for event in events if event.seq <= self._last]

    async def _read_corrections(self) -> None:
        async with aclosing(self._scan(bodies=False)) as scanned:
            async for events in scanned:
                for event in events:
                    if isinstance(event, UsageCorrected):
                        terms, _ = self._corrected.get(event.of, (None, None))
                        self._corrected[event.of] = event.terms or terms, event.rates and sys.intern(event.rates)
                        self._by_user |= {event.of} if event.key == _OWN_PRICE else set()

    def _change(self, call: Event, following: Event | None) -> _Change | None:
        if not isinstance(call, Metered):
            return None
        self._models.add(call.model or "")
        was = self._state.corrections.get(call.seq, call.usage)
        if was is None or not was.total_tokens:
            return None
        if spec_for(call.model or "", self._given) is None and (self._given or call.seq in self._by_user):
            return None
        terms, rates = self._corrected.get(call.seq, (None, call.rates))
        terms = terms or _terms(call)
        priced, new_rates = price(unpriced(was, rates), call.model, call.at, self._settings, terms)
        if priced == was:
            return None
        return _Change(call, following if call.more else None, was, Bill(priced, terms, new_rates))


def _terms(call: Metered) -> Terms | None:
    """Release 0.1.0 kept what a price depends on only in the raw usage."""
    raw = call.body.raw_usage
    if call.terms or not isinstance(raw, dict):
        return call.terms
    return with_hourly_writes(disjoint_usage(raw)[0].terms, raw.get("cache_write_1h", 0))


async def _record(journal: Journal, prices: settings.Prices, changes: _Changes | None) -> None:
    state = journal.state
    is_imported = state.mode == "imported"
    at = state.updated_at if is_imported else ""
    if is_imported and prices:  # So that the calls of a later import get them too.
        journal.stage(journal.begin("imported", {"models": _laid_over(state, prices)}), at=at)
    if changes is not None:
        async with aclosing(changes.batches()) as batches:
            async for batch in batches:
                for call, following, _, bill in batch:
                    journal.stage(correction(state, call, following, bill), key=_OWN_PRICE if prices else None, at=at)
                if state.seq - journal.durable > _CORRECTIONS_A_SYNC:
                    await journal.sync()
    await journal.sync()
