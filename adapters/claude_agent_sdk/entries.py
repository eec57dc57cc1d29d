"""The SDK's entries, which are the lines of Claude Code's transcript files. Each is kept whole in an event."""

import json
from typing import Any

import msgspec

from rlmlog.adapters.frameworks.data_shapes import CLAUDE_AGENT_SDK
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT, Body, Custom, Event
from rlmlog.core.text import plain

Entry = dict[str, Any]
MAIN = ""
"""The subpath of the main transcript."""
ENTRY, ENTRY_AS_TEXT = f"{CLAUDE_AGENT_SDK.name}.entry", f"{CLAUDE_AGENT_SDK.name}.entry-as-text"


def to_event(subpath: str, entry: object) -> Custom:
    """The entry is the event's data, so a redaction that would change one of its keys is refused."""
    if not isinstance(entry, dict):
        raise InvalidInput(f"an entry must be a dict, not {type(entry).__name__}")
    try:
        return Custom(agent=ROOT, kind=ENTRY, body=Body(name=subpath, data=plain(entry)))
    except InvalidInput:  # A model's tool input may be nested deeper than the log's data can be.
        try:
            text = json.dumps(entry, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"an entry must be JSON-like: {error}") from None
        return Custom(agent=ROOT, kind=ENTRY_AS_TEXT, body=Body(name=subpath, data={"json": text}))


def is_entry(event: Event) -> bool:
    return isinstance(event, Custom) and event.kind in (ENTRY, ENTRY_AS_TEXT)


def entry_of(event: Event) -> Entry | None:
    """None if it was erased whole, or a redaction has left its text unreadable."""
    if not isinstance(event, Custom) or event.body.data is None:
        return None
    try:
        entry: Entry = event.body.data if event.kind == ENTRY else json.loads(event.body.data["json"])
    except ValueError:
        return None
    return entry


def to_line(entry: Entry) -> bytes:
    """A compact form for memory, which `json.loads` reads back exactly."""
    try:
        return msgspec.json.encode(entry)
    except UnicodeEncodeError:  # JSON's escapes would merge two lone surrogates into one character.
        return json.dumps(entry, ensure_ascii=False).encode(errors="surrogatepass")


def as_in_a_file(line: bytes) -> bytes:
    """With any lone surrogates escaped, as Claude Code writes them."""
    return line if line.isascii() else line.decode(errors="surrogatepass").encode(errors="backslashreplace")
