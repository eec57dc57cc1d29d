"""The port to models: what a request is made of, and what comes back."""

from collections.abc import Callable
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from msgspec import Struct

from rlmlog.core.errors import InvalidInput, RlmlogError
from rlmlog.core.events import Role, ToolCall
from rlmlog.core.usage import UNKNOWN, Charge, Terms, Usage


class Turn(Struct, frozen=True, gc=False):
    """One entry of an agent's context. On an assistant turn, `data` is what its provider needs back unchanged.

    On a tool's, it has the images that the cell displayed.
    """

    role: Role
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call: str | None = None
    is_error: bool = False
    data: Any = None
    model: str | None = None
    seq: int = 0


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]


class Request(Struct, frozen=True, kw_only=True):
    """`model` is `provider/id`. With `may_call_tool` false the tool is declared, as its past calls need, but off."""

    model: str
    system: str | None
    turns: list[Turn]
    tool: Tool | None = None
    may_call_tool: bool = True
    max_output_tokens: int | None = None
    extra_body: dict[str, Any] = {}
    api: str | None = None
    """Which of its provider's APIs it is for, if not the first."""
    alternating: bool = False
    """Whether a user's turn may follow only an assistant's, as some servers demand."""


class Reply(Struct, frozen=True, kw_only=True):
    """A whole reply. `usage` is not yet priced; `cache_write_1h` is the part of its cache writes kept for an hour."""

    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    usage: Usage = UNKNOWN
    cache_write_1h: int = 0
    raw_usage: Any = None
    data: Any = None
    terms: Terms | None = None
    """What else its price depends on."""
    served_by: str | None = None
    """The model that the reply names."""
    other_work: tuple[Charge, ...] = ()
    """What the call was charged beyond its own counts, such as an advisor's tokens."""


Failure = Literal["transient", "overflow", "refused", "withheld", "quota", "key"]
"""A transient failure is retried, and an overflow compacts the context. A request that is refused, or a reply that is
withheld by a filter, fails the agent. A spent quota or a bad key pauses the session."""


class ProviderError(RlmlogError):
    """One attempt failed. `usage` is a known zero for an HTTP refusal, and incomplete for a call that was cut off."""

    def __init__(
        self, failure: Failure, message: str, usage: Usage = UNKNOWN, retry_after: float | None = None
    ) -> None:
        if failure not in get_args(Failure):
            raise InvalidInput(
                f"a ProviderError's failure is one of {', '.join(get_args(Failure))}, not {failure!r:.60}"
            )
        super().__init__(message)
        self.failure, self.usage, self.retry_after = failure, usage, retry_after
        self.terms: Terms | None = None
        self.is_overload = retry_after is not None
        """Whether fewer calls at once might have helped."""


@runtime_checkable
class Provider(Protocol):
    def render(self, request: Request) -> bytes:
        """The exact body to send. A pure function, so that a request can be rebuilt from the log."""

    async def send(self, model: str, body: bytes, *, stall_seconds: float, on_text: Callable[[str], None]) -> Reply:
        """Make one attempt, with no retry. Raises `ProviderError`."""
