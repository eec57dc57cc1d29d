"""Replacing the usage of earlier calls."""

from collections.abc import Mapping
from typing import NamedTuple

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Event, Message, Metered, Rule, UsageAttributed, UsageCorrected
from rlmlog.core.usage import NOTHING, Terms, Usage
from rlmlog.projections.state import State
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import price


class Bill(NamedTuple):
    """A call's usage, with its `rates` if it has been priced."""

    usage: Usage | None
    terms: Terms | None = None
    rates: str | None = None


async def corrections(journal: Journal, bills: Mapping[int, Bill]) -> dict[int, Rule]:
    """Looks these calls up by seq, and returns the rules that correct them at the prices of their own times."""
    state = journal.state
    await journal.sync()
    # A child's call is followed by the event that says whose bill it is on.
    seqs = {seq + step for seq in bills for step in (0, 1) if 1 <= seq + step <= journal.durable}
    events = await reading.fetch(journal.store, journal.session, sorted(seqs)) if seqs else {}
    rules = {}
    for seq, bill in bills.items():
        call = events.get(seq)
        if not isinstance(call, Metered) or (isinstance(call, Message) and call.role != "assistant"):
            raise InvalidInput(f"event {seq!r} is not a model call: give the seq that record or spend returned")
        if seq < state.forked_at:
            raise InvalidInput(f"event {seq} was paid for in session {state.forked_from}: correct it there")
        rules[seq] = correction(state, call, events.get(seq + 1) if call.more else None, bill)
    return rules


def correction(state: State, call: Metered, following: Event | None, bill: Bill) -> Rule:
    """`following` is the next event of the call's commit."""
    billed = following if isinstance(following, UsageAttributed) else state.turns.get(call.seq)
    priced, rates = price(bill.usage or NOTHING, call.model, call.at, state.settings, bill.terms)
    yield UsageCorrected(
        agent=call.agent,
        of=call.seq,
        model=call.model,
        day=call.at[:10],
        target=billed.target if billed else None,
        was=state.corrections.get(call.seq, call.usage or NOTHING),
        usage=priced,
        rates=rates or bill.rates,
        terms=bill.terms,
    )
