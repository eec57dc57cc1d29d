"""The model calls and MCP calls in flight."""

from rlmlog.core.events import CallEnded, McpCalled, McpReturned, Message, Metered, ModelCalled
from rlmlog.core.rules.budgets import RESERVED_OUTPUT_TOKENS
from rlmlog.core.state import OpenCall
from rlmlog.core.usage import EXACT, FREE
from rlmlog.projections.state import State


def called(state: State, event: ModelCalled) -> None:
    state.calls[event.seq] = OpenCall(event.agent, event.model, event.purpose, event.estimate, event.estimate_usd)


def ended(state: State, event: Metered) -> None:
    if event.call is None:
        return
    call, usage = state.calls.pop(event.call), event.usage
    # Without this, a server that reports no usage could be called for ever.
    if usage is not None and not usage.complete and not usage.total_tokens:
        state.guessed_tokens += call.estimate
        share = EXACT.divide(call.estimate, call.estimate + RESERVED_OUTPUT_TOKENS)
        state.guessed_usd = EXACT.add(state.guessed_usd, EXACT.multiply(call.estimate_usd or FREE, share))


def mcp_called(state: State, event: McpCalled) -> None:
    state.mcp_calls[event.seq] = event.agent


def mcp_returned(state: State, event: McpReturned) -> None:
    del state.mcp_calls[event.call]


FOLDS = {ModelCalled: called, Message: ended, CallEnded: ended, McpCalled: mcp_called, McpReturned: mcp_returned}
