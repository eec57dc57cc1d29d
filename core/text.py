"""Checks and rewrites of the text and data that callers put on the log."""

import math
import re
from collections.abc import Callable
from typing import Any

import msgspec

from rlmlog.core.errors import InvalidInput

OUTPUT_CUT = 10_000
"""A model sees this many characters from each end of a cell's output."""
MAX_TEXT = 32 * 2**20
MAX_LABEL = 256
MAX_NESTING = 100
SURROGATE = re.compile("[\ud800-\udfff]")
_SESSION_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+=:-]{0,127}")


def is_session_id(text: object) -> bool:
    return isinstance(text, str) and _SESSION_ID.fullmatch(text) is not None


def check_session_id(session: str) -> str:
    if not is_session_id(session):
        raise InvalidInput(
            f"{session!r:.140} is not a session id: use 1 to 128 of A-Z a-z 0-9 _ . @ + = : - "
            "and start with a letter, a digit or _"
        )
    return session


def check_text(text: str, what: str) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a str, not {type(text).__name__}")
    if len(text) > MAX_TEXT:
        raise InvalidInput(f"{what} has {len(text):,} characters and the limit is {MAX_TEXT:,}: put it in a file")
    return text


def check_label(label: str, what: str, limit: int = MAX_LABEL) -> str:
    """A short printable string: a name, a model, a key or a tool call's id."""
    if not isinstance(label, str) or not 0 < len(label) <= limit or not label.isprintable():
        raise InvalidInput(f"{what} must be a str of 1 to {limit} printable characters, not {label!r:.80}")
    return label


def valid_unicode(text: str) -> str:
    """The text with each lone surrogate replaced, as providers and terminals demand."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def plain(data: Any) -> Any:
    """The data as JSON's own types. Dataclasses and msgspec structs become dicts."""
    try:
        builtins = msgspec.to_builtins(data, str_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"data must be JSON-like: {error}") from None
    _check_nesting((builtins,), 0)
    return builtins


def _check_nesting(values: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InvalidInput(f"data is nested more than {MAX_NESTING} deep: flatten it")
    for value in values:
        kind = type(value)
        if kind is dict:
            _check_nesting(value.values(), depth + 1)
        elif kind is list or kind is tuple:
            _check_nesting(value, depth + 1)
        elif kind is float and not math.isfinite(value):
            raise InvalidInput(f"data holds {value}, which JSON cannot: store it as a string")


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """JSON-like data with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value
