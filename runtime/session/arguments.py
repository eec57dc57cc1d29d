"""Checking what callers give a `Session`, before any rule runs: a rule that fails half-way closes the session."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Body, ToolCall
from rlmlog.core.format.lines import encode_tail
from rlmlog.core.text import check_label, check_text, map_strings, paths_of_bytes, plain

T = TypeVar("T")


def exact(value: T) -> T:
    """A subclass of str, such as an enum member or numpy's, as the plain str that the encoder needs."""
    if type(value) is str or not isinstance(value, str):
        return value
    return str.__str__(value)  # type: ignore[return-value]


def label(value: str, what: str) -> str:
    return check_label(exact(value), what)


def body(text: str, data: Any = None, calls: tuple[ToolCall, ...] = (), raw_usage: Any = None) -> Body:
    if data is None and not calls and raw_usage is None:
        return Body(check_text(exact(text), "text"))
    data = plain(data, keep_bytes=True)
    checked = Body(check_text(exact(text), "text"), "", calls, data, raw_usage, tuple(paths_of_bytes(data)))
    try:
        encode_tail(checked, str)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the data cannot be stored: {error}") from None
    return checked


def copied(data: Any) -> Any:
    """As a reader of the log gets it, with lists for tuples."""
    return map_strings(data, str)


def tool_calls(given: Iterable[ToolCall], taken: Collection[str] = ()) -> tuple[ToolCall, ...]:
    """The calls of one message. `taken` are the ids of earlier calls that are still open."""
    calls = tuple(given) if isinstance(given, Iterable) else None
    if calls is None or not all(isinstance(call, ToolCall) for call in calls):
        raise InvalidInput("tool_calls must be a list of rlmlog.ToolCall")
    calls = tuple(
        ToolCall(
            label(call.id, "a tool call's id"),
            label(call.name, "a tool's name"),
            check_text(exact(call.arguments), "a tool call's arguments"),
        )
        for call in calls
    )
    if len({call.id for call in calls if call.id not in taken}) < len(calls):
        raise InvalidInput("each open tool call needs an id of its own")
    return calls


def count(value: int, what: str) -> int:
    if type(value) is not int or value < 0:
        raise InvalidInput(f"{what} must be a whole number from 0, not {value!r:.40}")
    return value


def one_or_several(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
