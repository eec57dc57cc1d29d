"""Replacing the usage of an earlier call."""

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Message, Metered, Rule, UsageAttributed, UsageCorrected
from rlmlog.core.usage import NOTHING, Usage
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing import price


async def correction(journal: Journal, seq: int, usage: Usage, *, cache_write_1h: int = 0) -> Rule:
    """Looks the call up, and returns the rule that corrects it at the prices of its own time."""
    state = journal.state
    call = await journal.fetch(seq) if type(seq) is int and 1 <= seq <= state.seq else None
    if not isinstance(call, Metered) or (isinstance(call, Message) and call.role != "assistant"):
        raise InvalidInput(f"event {seq!r:.40} is not a model call: give the seq that record() or spend() returned")
    if seq < state.forked_at:
        raise InvalidInput(f"event {seq} was paid for in session {state.forked_from}: correct it there")
    following = await journal.fetch(seq + 1) if call.more else None
    billed = following if isinstance(following, UsageAttributed) else state.turns.get(seq)
    priced, rates = price(usage, call.model, call.at, state.settings.models, cache_write_1h)

    def rule() -> Rule:
        yield UsageCorrected(
            agent=call.agent,
            of=seq,
            day=call.at[:10],
            model=call.model,
            target=billed.target if billed else None,
            was=state.corrections.get(seq, call.usage or NOTHING),
            usage=priced,
            rates=rates,
        )

    return rule()
