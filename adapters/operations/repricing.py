"""Correcting costs on the record, to the user's own prices or to a newer price table."""

import dataclasses
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any

from msgspec import Struct

from rlmlog.adapters.config.prices import PriceSource, read_prices
from rlmlog.core import settings
from rlmlog.core.errors import RlmlogError
from rlmlog.core.events import Metered, UsageCorrected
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
from rlmlog.runtime.session.corrections import Bill, corrections
from rlmlog.stores.threads import in_thread

_OWN_PRICE = "own-price"
"""The key of a correction to the user's prices, which the table's do not replace."""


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
            await _changes(store, await replay(store, session), prices, outcome)
        else:
            async with await Journal.open(store, session) as journal:
                await _record(journal, prices, await _changes(store, journal.state, prices, outcome))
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


async def _changes(store: Store, state: State, prices: settings.Prices, outcome: Repriced) -> dict[int, Bill]:
    given = settings.changed(settings.Settings(), {"models": prices}).models
    names = {id(spec): name for name, spec in given.items()}
    current = dataclasses.replace(state.settings, models=given) if prices else state.settings
    calls: dict[int, tuple[str | None, str, Bill]] = {}
    by_user: set[int] = set()
    async with aclosing(Scan(store, outcome.session, state.forked_at).batches()) as scanned:
        async for events, _ in scanned:
            for event in events:
                if isinstance(event, Metered):
                    calls[event.seq] = (event.model, event.at, Bill(event.usage, _terms(event), event.rates))
                elif isinstance(event, UsageCorrected) and event.of in calls:
                    model, at, earlier = calls[event.of]
                    calls[event.of] = (model, at, Bill(event.usage, event.terms or earlier.terms, event.rates))
                    by_user |= {event.of} if event.key == _OWN_PRICE else set()
    changes: dict[int, Bill] = {}
    for seq, (model, at, (usage, terms, rates)) in calls.items():
        spec = spec_for(model or "", given)
        outcome.models |= {names[id(spec)]} if spec else set()
        if usage is None or not usage.total_tokens or (spec is None and (prices or seq in by_user)):
            continue
        priced, new_rates = price(unpriced(usage, rates), model, at, current, terms)
        if priced != usage:
            changes[seq] = Bill(priced, terms, new_rates)
    outcome.calls, outcome.now = len(changes), total(bill.usage or NOTHING for bill in changes.values())
    outcome.was = total(calls[seq][2].usage or NOTHING for seq in changes)
    return changes


def _terms(call: Metered) -> Terms | None:
    """Release 0.1.0 kept what a price depends on only in the raw usage."""
    raw = call.body.raw_usage
    if call.terms or not isinstance(raw, dict):
        return call.terms
    return with_hourly_writes(disjoint_usage(raw)[0].terms, raw.get("cache_write_1h", 0))


async def _record(journal: Journal, prices: settings.Prices, changes: dict[int, Bill]) -> None:
    state = journal.state
    is_imported = state.mode == "imported"
    at = state.updated_at if is_imported else ""
    rules = await corrections(journal, changes)
    if is_imported and prices:  # So that the calls of a later import get them too.
        journal.stage(journal.begin("imported", {"models": _laid_over(state, prices)}), at=at)
    for rule in rules.values():
        journal.stage(rule, key=_OWN_PRICE if prices else None, at=at)
    await journal.sync()
