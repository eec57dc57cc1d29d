"""Mends any context into a history that every API accepts. Recorded requests depend on every byte of the result."""

import json
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from rlmlog.core.events import ToolCall
from rlmlog.core.images import images_in
from rlmlog.core.ports.provider import Request, Tool, Turn
from rlmlog.core.text import SURROGATE, valid_unicode
from rlmlog.core.tool_arguments import parse_arguments

Json = dict[str, Any]

EMPTY = "[empty]"
_GO_ON = Turn("user", "[continue]")
_NO_RESULT = "[no result was recorded]"
_NOT_IN_NAME = re.compile("[^A-Za-z0-9_-]")
# The standard encoder, as its output does not change between releases.
_dump = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_read_strings = msgspec.json.Decoder(dict[str, str]).decode


def encode(value: Any) -> bytes:
    return valid_unicode(_dump(value)).encode()


def tool_name(name: str) -> str:
    return _NOT_IN_NAME.sub("_", name[:64]) or "unnamed"


def section(data: Any, name: str) -> Json:
    """The object under that name, or an empty one. A turn's data may be a caller's own, or partly erased."""
    found = data.get(name) if isinstance(data, dict) else None
    return found if isinstance(found, dict) else {}


def mended(request: Request, valid_id: re.Pattern[str]) -> Request:
    """The request with no blank text, no system turn, a user's turn at each end, and results right after calls."""
    lead = next((place for place, turn in enumerate(request.turns) if turn.role != "system"), len(request.turns))
    texts = [request.system or "", *(turn.text for turn in request.turns[:lead])]
    history = _History(request.model, valid_id)
    for turn in request.turns[lead:]:
        history.add(turn)
    history.yield_to_assistant()
    request = replace(request, system="\n\n".join(filter(str.strip, texts)) or None, turns=history.turns)
    if request.tool is None and history.ids:
        # Past calls are refused unless some tool is declared.
        name = next(call.name for turn in history.turns for call in turn.tool_calls)
        return replace(request, tool=Tool(name, "Not available.", {"type": "object"}), may_call_tool=False)
    return request


class _History:
    def __init__(self, model: str, valid_id: re.Pattern[str]) -> None:
        self.model, self.valid_id = model, valid_id
        self.turns: list[Turn] = []
        self.ids: set[str] = set()
        self.awaited: dict[str | None, list[str]] = {}  # From a recorded id to the ids that it is sent as.
        self.held: list[Turn] = []  # User turns wait for the results that must come before them.

    def add(self, turn: Turn) -> None:
        text = turn.text if turn.text.strip() else ""
        if turn.role == "assistant":
            self.yield_to_assistant()
            calls = tuple(map(self._call, turn.tool_calls))
            data = turn.data if turn.model in (None, self.model) else None
            self.turns.append(Turn("assistant", text or ("" if calls else EMPTY), calls, data=data))
        elif turn.role == "tool" and (ids := self.awaited.get(turn.tool_call)):
            shown = turn.data if turn.data and images_in(turn.data) else None
            self.turns.append(Turn("tool", text or EMPTY, (), ids.pop(0), turn.is_error, shown))
        else:
            self.held.append(Turn("user", text or EMPTY))

    def yield_to_assistant(self) -> None:
        for ids in filter(None, self.awaited.values()):
            self.turns += [Turn("tool", _NO_RESULT, tool_call=id, is_error=True) for id in ids]
        self.turns += self.held
        self.awaited, self.held = {}, []
        if not self.turns or self.turns[-1].role == "assistant":
            self.turns.append(_GO_ON)

    def _call(self, call: ToolCall) -> ToolCall:
        id, number = call.id, len(self.ids)
        while id in self.ids or not self.valid_id.fullmatch(id):
            id, number = f"call_{number}", number + 1
        self.ids.add(id)
        self.awaited.setdefault(call.id, []).append(id)
        return ToolCall(id, tool_name(call.name), _arguments(call.arguments))


def _arguments(text: str) -> str:
    """A JSON object, as servers parse past arguments: the model's own text wherever that will do."""
    try:
        _read_strings(text)  # Every turn checks every past call. This settles the usual one, and refuses surrogates.
    except (msgspec.DecodeError, UnicodeError):
        value = parse_arguments(text, strict=True)
    else:
        return text
    if value is None:
        return _dump({"invalid_json": text} if text.strip() else {})
    unescaped = _dump(value)
    return unescaped if SURROGATE.search(unescaped) else text


def extras(request: Request) -> Json:
    """The part of `extra_body` that may be sent."""
    fixed = {"model", "messages", "system", "tools", "stream"}
    if request.tool is None or not request.may_call_tool:
        fixed |= {"tool_choice", "parallel_tool_calls"}
    return {name: value for name, value in request.extra_body.items() if name not in fixed}
