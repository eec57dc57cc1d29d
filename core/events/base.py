"""What every event has."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from msgspec import Struct

FORMAT = 1
ROOT = "root"


class ToolCall(Struct, frozen=True, gc=False):
    """A model's request to use a tool."""

    id: str
    """What the result names to say which call it answers."""
    name: str
    """The tool."""
    arguments: str = "{}"
    """JSON text as the model wrote it, which may not be valid."""


class Body(Struct, frozen=True, omit_defaults=True, gc=False):
    """The erasable part of an event. Each event type says what it keeps here."""

    text: str = ""
    """A message, an output, a prompt or a reason."""
    name: str = ""
    """The name of an agent or a tool."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that an assistant message makes."""
    data: Any = None
    """Anything JSON-like."""
    raw_usage: Any = None
    """The usage object as the provider sent it."""
    binary: tuple[tuple[str | int, ...], ...] = ()
    """The keys and indexes that lead to each `bytes` in `data`, which the line holds as base64."""


NO_BODY = Body()


class Traits(NamedTuple):
    """How code that handles events in general treats one type. Every type declares its own."""

    prominence: Literal["headline", "detail", "reference", "bookkeeping"]
    """Progress output shows only headlines. Unless it is asked for everything, `replay` gives only the length of a
    reference text, and leaves out bookkeeping, which repeats what the events around it say."""
    body_is_folded: bool = False
    """A fold reads the body. Replay decodes no other bodies, so the folds are never given them."""
    data_is_foreign: bool = False
    """`body.data` comes from a caller, a tool or a provider, so redaction also looks for encoded text in it."""
    data_is_content: bool = False
    """`body.data` is what the event has to say, so it is shown and searched like text."""
    is_output: bool = False
    """The body comes from a cell, a tool or a server, so it loses even the secrets that look like ordinary text."""


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="type", gc=False):
    """Something that happened in a session."""

    traits: ClassVar[Traits]

    seq: int = 0
    """Its place in the log, from 1. The journal sets it."""
    at: str = ""
    """When it happened, in UTC. The journal sets it."""
    agent: str
    """The id of the agent that it is about."""
    key: str | None = None
    """The caller's idempotency key, on the first event of its commit."""
    more: bool = False
    """The next event is in the same commit."""
    erased: bool = False
    """Its body was redacted. Readers set it."""
    hash: str = ""
    """Its hash in the chain. Readers set it when they decode the body."""
    body: Body = NO_BODY
    """All of its free text."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def text(self) -> str:
        return self.body.text


Rule: TypeAlias = Iterator[Event]
"""The events of one commit, as a generator. `rlmlog.core.rules` explains how one is run."""
