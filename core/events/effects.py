"""Events about what a caller's own program did, from which it gets the same results when it runs again."""

from typing import Literal

from rlmlog.core.events.base import Event, Traits


class StepStarted(Event, kw_only=True, tag="step_started"):
    """A function that is not safe to repeat is about to run."""

    traits = Traits("bookkeeping")
    step: str
    """The caller's name for it, which is its key."""


class StepEnded(Event, kw_only=True, tag="step_ended"):
    """`body.data` is the function's result, or `body.text` its error."""

    traits = Traits("detail", data_is_foreign=True, data_is_content=True)
    step: str
    """The caller's name for it."""
    outcome: Literal["ok", "error"]
    """After an error it has no result, and may have had effects."""


class HttpRequested(Event, kw_only=True, tag="http_requested"):
    """The request of the `model_called` just before it. `body.name` is its path, and `body.data` its pieces.

    A piece is a text, or `[start, end]` for those pieces of the request `base`. Joined, they are the request's body.
    """

    traits = Traits("bookkeeping", data_is_foreign=True)
    base: int | None = None
    """The seq of an earlier `http_requested`."""


class HttpReplied(Event, kw_only=True, tag="http_replied"):
    """A whole reply as the server sent it. `body.name` is its content type, and `body.data` its body."""

    traits = Traits("bookkeeping", data_is_foreign=True)
    request: int
    """The seq of its `http_requested`."""
    status: int
    """Its HTTP status."""
