"""Events about calls to models and tools, and about what they cost."""

from decimal import Decimal
from typing import Literal

from rlmlog.core.events.agents import Origin
from rlmlog.core.events.base import Event, Traits
from rlmlog.core.usage import Terms, Usage

Role = Literal["system", "user", "assistant", "tool"]
CallOutcome = Literal["ok", "failed", "interrupted", "cancelled"]
ToolOutcome = Literal["ok", "error", "timeout", "unknown", "cancelled"]


class ModelCalled(Event, kw_only=True, tag="model_called"):
    """A request is about to be sent. `body.data` has its hash, and the recipe that rebuilds it."""

    traits = Traits("detail")
    model: str
    """The model that it goes to."""
    purpose: str
    """`turn`, `compaction`, `model_call` or `llm_query`."""
    estimate: int = 0
    """The request's tokens, as estimated."""
    estimate_usd: Decimal | None = None
    """The most that the call can cost, if the session has a limit on cost."""
    reserve: int = 0
    """The most tokens that it can use. Budgets hold back these and `estimate_usd` while the call is in flight."""


class Metered(Event, kw_only=True):
    """The base of the events that can carry spend."""

    call: int | None = None
    """The seq of the `model_called` that this ends, if there is one."""
    model: str | None = None
    """The model that was paid."""
    usage: Usage | None = None
    """Its tokens and cost. None if nothing was spent, or if that is counted elsewhere."""
    rates: str | None = None
    """The dollars a million tokens that the cost was worked out with, joined by `/`."""
    terms: Terms | None = None
    """What else the price depends on, such as a service tier or a count of searches."""
    guess: Usage | None = None
    """For a call without its full usage: what its text suggests beyond that. Only budgets count it."""


class Message(Metered, kw_only=True, tag="message"):
    """Enters the agent's context. `body.data` is what must go back to the provider with it, such as signed thinking."""

    traits = Traits("headline", data_is_foreign=True)
    role: Role
    """Who speaks."""
    tool_calls: tuple[str, ...] = ()
    """The ids of `body.tool_calls`. They stand here too so that results find their calls after an erasure."""
    context_tokens: int = 0
    """The tokens of the call that wrote it, where that call is billed on another event."""


class CallEnded(Metered, kw_only=True, tag="call_ended"):
    """A model call that adds no message to the context. `body.text` is its reply or its error."""

    traits = Traits("headline")
    purpose: str
    """As on its `model_called`, or the caller's own label."""
    outcome: CallOutcome
    """`interrupted` if the host stopped during the call, and `cancelled` if the agent was stopped."""
    reply: Literal["whole", "cut_off"] | None = None
    """Set if `body.text` is a reply to a cell, which a later cell may get again if this one does not succeed."""
    kept: bool = False
    """No cell is waiting for that reply any more, so it is kept for the next identical call."""


class ReplyReused(Event, kw_only=True, tag="reply_reused"):
    """A cell gets a reply that was kept from an identical call, at no cost."""

    traits = Traits("detail")
    of: int
    """The seq of the `call_ended` that has it."""
    kept: bool = False
    """That cell has ended too, so the reply stays kept."""


class CellStarted(Event, kw_only=True, tag="cell_started"):
    """A kernel is about to run a tool call's code. From here on, the code is never run again."""

    traits = Traits("bookkeeping")
    tool_call: str
    """The id of that tool call."""
    sandbox: str | None = None
    """How the kernel is confined: namespaces, landlock, seatbelt or off; or `kernels=` if it is the caller's own."""


class ToolResult(Event, kw_only=True, tag="tool_result"):
    """Enters the agent's context as the answer to a tool call. `body.text` is the output.

    `body.data["images"]` has those that the cell displayed.
    """

    traits = Traits("headline", data_is_foreign=True, is_output=True)
    tool_call: str
    """The id of the call that it answers."""
    outcome: ToolOutcome
    """`unknown` if the host stopped during the call, which may have had effects."""
    denied: str | None = None
    """If the output shows that the sandbox stopped something: the setting that would allow it."""
    paused: bool = False
    """A pause refused one of the cell's model calls, so its replies are kept as if it had failed."""


class LateToolResult(ToolResult, kw_only=True, tag="late_tool_result"):
    """The result of a call that recovery had answered as unknown. That answer leaves the context.

    In an imported session, it amends the call's result, and the context stays as it is.
    """

    traits = ToolResult.traits


class McpCalled(Event, kw_only=True, tag="mcp_called"):
    """A cell calls a tool. `body.name` is `server.tool`, or a caller's function, and `body.data` the arguments."""

    traits = Traits("detail", data_is_foreign=True, data_is_content=True)
    approval: int | None = None
    """The seq of the `approval_requested` that was allowed for it."""


class McpReturned(Event, kw_only=True, tag="mcp_returned"):
    """An MCP call has ended. `body.data` is its result, or `body.text` its error."""

    traits = Traits("detail", data_is_foreign=True, data_is_content=True, is_output=True)
    call: int
    """The seq of its `mcp_called`."""
    outcome: ToolOutcome
    """`unknown` if no result came, so that the tool may have had effects."""


class UsageAttributed(Event, kw_only=True, tag="usage_attributed"):
    """Puts a child's call on the bill of a message of its parent, `agent`. It repeats spend and adds none."""

    traits = Traits("bookkeeping")
    child: str
    """The id of the agent that made the call."""
    of: int
    """The seq of the call, which is the event just before this one."""
    origin: Origin
    """What started the child's run."""
    target: int | None = None
    """The seq of the parent's assistant message that is billed. None if the parent had none."""
    usage: Usage
    """The call's usage."""


class UsageCorrected(Event, kw_only=True, tag="usage_corrected"):
    """Replaces an earlier call's usage. It repeats what the folds need of that call, so they need not read it."""

    traits = Traits("detail")
    of: int
    """The seq of the call."""
    day: str
    """The call's UTC day."""
    model: str | None = None
    """The call's model."""
    target: int | None = None
    """The message that the call was attributed to."""
    was: Usage
    """The usage that is replaced."""
    usage: Usage
    """The usage from now on."""
    rates: str | None = None
    """The rates that the new cost was worked out with."""
    terms: Terms | None = None
    """What else it depends on."""
