"""Reading a tool call's arguments, which are JSON text as a model wrote it."""

import json
from typing import Any

from rlmlog.core.events import ToolCall
from rlmlog.core.text import plain


def parse_arguments(text: str, *, strict: bool = False) -> dict[str, Any] | None:
    """The arguments by name, or None if the text is not a JSON object.

    Models put raw line breaks and tabs inside strings. JSON forbids that, but the meaning is plain, so it is accepted
    unless `strict` asks whether the text is valid as it stands.
    """
    try:
        value = plain(json.loads(text, strict=strict))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def well_formed(call: ToolCall) -> ToolCall:
    """The call with such line breaks escaped, for a server that parses the arguments of past calls."""
    if call.arguments.isprintable() or parse_arguments(call.arguments, strict=True) is not None:
        return call
    arguments = parse_arguments(call.arguments)
    return call if arguments is None else ToolCall(call.id, call.name, json.dumps(arguments, ensure_ascii=False))
