from decimal import Decimal

import pytest

from rlmlog.core import events as e
from rlmlog.core.usage import Usage
from rlmlog.projections.fold import BrokenRule
from support.staging import Log

MODEL_CALL = {"model": "p/m", "purpose": "turn"}


@pytest.mark.parametrize(
    ("start", "start_fields", "end", "end_fields"),
    [
        (e.ModelCalled, MODEL_CALL, e.Message, {"role": "assistant"}),
        (e.ModelCalled, MODEL_CALL, e.CallEnded, {"purpose": "turn", "outcome": "failed"}),
        (e.McpCalled, {}, e.McpReturned, {"outcome": "ok"}),
    ],
)
def test_a_call_is_in_flight_until_it_ends_once(start, start_fields, end, end_fields):
    log = Log()
    first, second = log.add(start, **start_fields), log.add(start, **start_fields)
    log.add(end, call=first, **end_fields)
    assert [*log.state.calls, *log.state.mcp_calls] == [second]
    with pytest.raises(BrokenRule):
        log.add(end, call=first, **end_fields)


@pytest.mark.parametrize(
    ("usage", "guess"), [(Usage(complete=False), (1024, 1)), (Usage(), (0, 0)), (Usage(9, complete=False), (0, 0))]
)
def test_a_call_without_counts_is_guessed_at_its_input_and_kept_off_the_bill(usage, guess):
    log = Log()
    # The $5 are for 1,024 tokens of input and the reserve of 4,096 for output.
    log.say(call=log.add(e.ModelCalled, **MODEL_CALL, estimate=1024, estimate_usd=Decimal(5)), usage=usage)
    assert (log.state.guessed_tokens, log.state.guessed_usd) == guess
    assert log.state.tree.total.input == usage.input
