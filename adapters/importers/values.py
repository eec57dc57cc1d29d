"""Values as sources write them: ids, times, counts, money and message content."""

import functools
import re
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any

import msgspec

from rlmlog.adapters.importers.steps import Content, Workplace
from rlmlog.core.events import ToolCall
from rlmlog.core.text import is_session_id, plain
from rlmlog.core.usage import MAX_TOKENS
from rlmlog.runtime.log.clock import timestamp

Count = Annotated[int, msgspec.Meta(ge=0, lt=MAX_TOKENS)] | None
Dollars = Annotated[float, msgspec.Meta(ge=0, lt=10**12)] | None
Moment = str | float | None

UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_is_label = re.compile(r"[\w.:/@+=|\[\]<>-]{1,200}", re.ASCII).fullmatch
_encode = msgspec.json.Encoder().encode
_TEXT_BLOCKS = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})
_CALL_ARGUMENTS = {"tool_use": "input", "toolCall": "arguments"}
# Later than this, a count of seconds since 1970 is one of milliseconds.
_LAST_SECOND = 10**11


def digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:16]


def label(text: str) -> str:
    """An id that may stand in an event's facts: the text itself, unless it looks like prose."""
    return text if _is_label(text) else digest(text)


@functools.lru_cache(maxsize=256)
def model_name(text: str | None) -> str | None:
    return label(text.replace(" ", "-")) if text else None


def session_id(text: str) -> str:
    if is_session_id(text):
        return text
    return f"{re.sub('[^A-Za-z0-9]+', '-', text).strip('-')[:64] or 'session'}-{digest(text)[:8]}"


def moment(value: Moment) -> str:
    """An ISO time, which is UTC if it has no zone, or a time since 1970."""
    if not value:
        return ""
    try:
        if not isinstance(value, str) or value[:10].isdecimal():
            count = float(value)
            return timestamp(datetime.fromtimestamp(count if count < _LAST_SECOND else count / 1000, UTC))
        parsed = datetime.fromisoformat(value)
        if value[10::13] == "TZ" and value[19] == ".":  # JavaScript's form, and most of all times.
            return value[:23] + "000Z"
        return timestamp(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{value!r:.40} is not an ISO time") from None


def tool_call(id: str, name: Any, arguments: Any) -> ToolCall:
    text = arguments if isinstance(arguments, str) else _encode({} if arguments is None else arguments).decode()
    return ToolCall(label(id), str(name), text)


def content(value: Any) -> Content:
    """Text, or a list of blocks in the shape of any of the formats."""
    if type(value) is str:
        return Content(value)
    if value is None:
        return Content()
    texts, thoughts, calls, blocks = [], [], [], []
    for block in value if type(value) is list else [value]:
        kind = block.get("type") if type(block) is dict else None
        if kind in _TEXT_BLOCKS:
            texts.append(block.get("text") or "")
        elif kind in _CALL_ARGUMENTS:
            calls.append(tool_call(block["id"], block["name"], block.get(_CALL_ARGUMENTS[kind])))
        elif kind == "thinking":
            thoughts.append(block.get("thinking") or "")
        else:
            blocks.append(plain(block))
    return Content("\n".join(texts), "\n".join(thoughts), tuple(calls), tuple(blocks))


def token_count(value: object) -> int:
    """For a size that nothing is billed by: 0 if it is not a count."""
    return value if type(value) is int and 0 < value < MAX_TOKENS else 0


def workplace(directory: object, branch: object = None, repository: object = None) -> Workplace | None:
    """What is not text is left out: a label is no reason to lose a line."""
    texts = [text if type(text) is str else "" for text in (directory, branch, repository)]
    return Workplace(*texts) if any(texts) else None


def is_after_copying(started_at: str, at: str) -> bool:
    """A Codex thread writes what it inherits within a second of its start, under new timestamps."""
    return (
        bool(started_at and at)
        and (datetime.fromisoformat(at) - datetime.fromisoformat(started_at)).total_seconds() >= 1
    )
