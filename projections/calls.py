"""The model calls and MCP calls in flight, and the results that are kept for work that is run again."""

from rlmlog.core.events import (
    CallEnded,
    McpCalled,
    McpReturned,
    Message,
    Metered,
    ModelCalled,
    ReplyReused,
    StepEnded,
    StepStarted,
    ToolResult,
)
from rlmlog.core.state import OpenCall
from rlmlog.core.usage import EXACT, FREE, Usage
from rlmlog.projections.state import State

_RESERVED_BY_0_1_0 = 4096


def called(state: State, event: ModelCalled) -> None:
    reserve = event.reserve or event.estimate + _RESERVED_BY_0_1_0
    state.calls[event.seq] = OpenCall(
        event.agent, event.model, event.purpose, event.estimate, event.estimate_usd, reserve
    )


def ended(state: State, event: Metered) -> None:
    if event.call is None:
        return
    call, usage = state.calls.pop(event.call), event.usage
    # Without this, a server that reports no usage could be called for ever.
    guess = event.guess
    if guess is None and usage is not None and not usage.complete and not usage.total_tokens:
        share = EXACT.divide(call.estimate, call.reserve)  # Its host was killed, so only the request is known.
        guess = Usage(call.estimate, cost_usd=EXACT.multiply(call.estimate_usd or FREE, share))
    if guess is not None:
        state.guessed_tokens += guess.total_tokens
        state.guessed_usd = EXACT.add(state.guessed_usd, guess.cost_usd or FREE)


def mcp_called(state: State, event: McpCalled) -> None:
    state.mcp_calls[event.seq] = event.agent


def mcp_returned(state: State, event: McpReturned) -> None:
    del state.mcp_calls[event.call]


def replied(state: State, event: CallEnded) -> None:
    ended(state, event)
    if event.reply:
        state.agents[event.agent].replies[event.seq] = event.kept


def reused(state: State, event: ReplyReused) -> None:
    replies = state.agents[event.agent].replies
    if not replies[event.of]:
        raise ValueError("a cell gets one reply twice")
    replies[event.of] = event.kept


def cell_ended(state: State, event: ToolResult) -> None:
    agent = state.agents[event.agent]
    if agent.replies:
        keeps_all = event.outcome != "ok" or event.paused
        agent.replies = {seq: True for seq, is_kept in agent.replies.items() if is_kept or keeps_all}


def step_changed(state: State, event: StepStarted | StepEnded) -> None:
    state.steps[event.step] = event.seq


FOLDS = {
    StepStarted: step_changed,
    StepEnded: step_changed,
    ModelCalled: called,
    Message: ended,
    CallEnded: replied,
    ReplyReused: reused,
    ToolResult: cell_ended,
    McpCalled: mcp_called,
    McpReturned: mcp_returned,
}
