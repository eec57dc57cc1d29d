"""Checks and rewrites of the text and data that callers put on the log."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import msgspec

from rlmlog.core.errors import InvalidInput

OUTPUT_CUT = 10_000
"""A model sees this many characters from each end of a cell's output."""
MAX_TEXT = 32 * 2**20
MAX_LABEL = 256
MAX_NESTING = 100
SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_ERROR = 10_000
_BYTES = (bytes, bytearray, memoryview)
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


def check_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    if labels is not None and not isinstance(labels, Mapping):
        raise InvalidInput(f'labels must be a dict such as {{"user": "u1"}}, not {labels!r:.60}')
    return {
        check_label(key, "a label's key"): check_label(value, f"label {key}", 4096)
        for key, value in (labels or {}).items()
    }


def check_wait(wait: float) -> None:
    if type(wait) not in (int, float) or not wait >= 0:
        raise InvalidInput(f"wait must be a number of seconds from 0, not {wait!r:.40}")


def key_reused(key: str | None) -> InvalidInput:
    return InvalidInput(f"the key {key!r} was already used for a different call: give each call its own")


def valid_unicode(text: str) -> str:
    """The text with each lone surrogate replaced, as providers and terminals demand."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]


def plain(data: Any, *, keep_bytes: bool = False) -> Any:
    """The data as JSON's own types. Dataclasses, msgspec structs and pydantic models become dicts."""
    try:
        builtins = msgspec.to_builtins(data, str_keys=True, builtin_types=_BYTES * keep_bytes, enc_hook=_of_model)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"data must be JSON-like: {error}") from None
    _check_nesting((builtins,), 0)
    return builtins


def _of_model(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if not hasattr(type(value), "model_dump"):
        raise TypeError(f"a {type(value).__name__} has no form as JSON")
    try:
        return value.model_dump(mode="json", by_alias=False, round_trip=True)
    except ValueError:  # It has bytes that are not text.
        return value.model_dump(by_alias=False, round_trip=True)


def paths_of_bytes(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[str | int, ...]]:
    if isinstance(value, _BYTES):
        yield path
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) is not str:
                yield from paths_of_bytes(item, (*path, key))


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
