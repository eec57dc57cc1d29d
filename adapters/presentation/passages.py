"""An event's text, parted by what it is: a command that was run is not the same as a mention of it."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rlmlog.adapters.presentation.event_words import thinking_of
from rlmlog.core import events as kinds
from rlmlog.core.events import Event
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.tool_use import tool_use

Kind = Literal["command", "file", "call", "message", "result", "data"]
_LONGEST_WORD = 200
"""A longer string of data without a space or a brace is taken for an image or a signature."""
# Their data is settings, or repeats other events.
_DATA_IS_NO_TEXT = (kinds.SessionStarted, kinds.PromptSet, kinds.Imported, kinds.HttpRequested, kinds.HttpReplied)


class Passage(NamedTuple):
    kind: Kind
    text: str
    tool: str | None = None


def passages(event: Event) -> Iterator[list[Passage]]:
    """Each list is one thing, such as a tool call, seen in ever wider ways."""
    body = event.body
    is_result = isinstance(event, kinds.ToolResult | kinds.McpReturned | kinds.StepEnded)
    if is_result or (isinstance(event, kinds.Message) and event.role == "tool"):
        yield [Passage("result", body.text), Passage("result", _text_in(body.data))]
    elif isinstance(event, kinds.Titled) and event.part_of:
        return  # Its message has the same words.
    elif isinstance(event, kinds.McpCalled):
        yield [Passage("call", f"{_text_in(body.data)}\n{body.name}", body.name)]
    elif isinstance(event, kinds.ModelCalled):
        yield [Passage("message", _text_in([turn[1:] for turn in (body.data or {}).get("turns", ())]))]
    else:
        name = body.name if isinstance(event, kinds.Spawned) else ""
        said = [Passage("data" if isinstance(event, kinds.Custom) else "message", body.text), Passage("message", name)]
        data = "" if isinstance(event, _DATA_IS_NO_TEXT) else _text_in(body.data)
        yield [*said, Passage("message", thinking_of(event)), Passage("data", data)]
    for call in body.tool_calls:
        use, arguments = tool_use(call), parse_arguments(call.arguments)
        yield [
            Passage("command", "\n".join(use.commands), call.name),
            Passage("file", "\n".join((*use.reads, *use.writes)), call.name),
            Passage("call", "\n".join([*use.commands, *_strings(arguments or call.arguments)]), call.name),
            Passage("call", f"{call.arguments}\n{call.name}", call.name),
        ]


def _text_in(data: Any) -> str:
    return "\n".join(text for text in _strings(data) if len(text) <= _LONGEST_WORD or not _is_encoded(text))


def _is_encoded(text: str) -> bool:
    return not any(sign in text for sign in " \n{") and text.isascii() and ("." not in text or text.startswith("data:"))


def _strings(data: Any) -> Iterator[str]:
    pending = [data]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, bytes):
            yield value.decode(errors="replace")
        elif isinstance(value, dict):  # A key that is a plain name is no text, or "message" would match every note.
            pending += reversed([*value.values(), *(key for key in value if not key.isidentifier())])
        elif isinstance(value, list):
            pending += reversed(value)
        elif type(value) in (int, float):
            yield str(value)
