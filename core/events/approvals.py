"""Events about asking for leave before a cell runs or a tool is called."""

from typing import Literal

from rlmlog.core.events.base import Event, Traits


class ApprovalRequested(Event, kw_only=True, tag="approval_requested"):
    """A cell or a tool call waits for a yes or no. A tool is `body.name`, and its arguments `body.data`."""

    traits = Traits("headline", data_is_foreign=True, data_is_content=True)
    tool_call: str | None = None
    """For a cell: the id of the tool call that has its code."""


class ApprovalDecided(Event, kw_only=True, tag="approval_decided"):
    """The wait is over. `body.name` is who decided, and `body.text` their reason."""

    traits = Traits("headline")
    request: int
    """The seq of its `approval_requested`."""
    outcome: Literal["allowed", "denied", "withdrawn"]
    """`withdrawn` if nobody decided, and nothing waits for the answer any more."""
