"""Checking what users type against a declared model, with pydantic.

pydantic takes about as long to import as a whole `rlmlog ls`, and only what writes settings needs it. So the models are
plain dataclasses, and it is loaded by the first check.
"""

import functools
from collections.abc import Collection, Hashable
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, TypeAdapter

T = TypeVar("T")


class Number:
    """In `Annotated`: a number within pydantic's bounds `ge`, `gt`, `le` and `lt`. It may be given as text."""

    def __init__(self, **bounds: Any) -> None:
        self._bounds = bounds

    def __get_pydantic_core_schema__(self, source: Any, handler: "GetCoreSchemaHandler") -> Any:
        from pydantic import BeforeValidator, Field

        return handler.generate_schema(Annotated[source, Field(**self._bounds), BeforeValidator(_number)])


def _number(value: Any) -> Any:
    """On its own, pydantic would take true for 1, and would not take "1e6" for a whole number."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    if isinstance(value, str):
        with suppress(ArithmeticError):
            # Turning an exponent of millions into an integer would take minutes.
            if abs((number := Decimal(value)).adjusted()) < 100:
                return number
    return value


@functools.cache
def _adapter(model: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(model)


def validate(model: type[T], given: Any, quotable: Collection[str] = ()) -> T:
    """An instance of a dataclass. Raises `ValueError` with the place of the first fault, and what is wrong there.

    Values may be secrets, so the message has only those of the `quotable` keys.
    """
    from pydantic import ValidationError

    try:
        checked: T = _adapter(cast(Hashable, model)).validate_python(given)
        return checked
    except ValidationError as error:
        fault = error.errors()[0]
    place = f"{'.'.join(map(str, fault['loc'])):.200}"
    value = f" = {given[place]!r:.60}" if place in quotable and isinstance(given[place], str | int | float) else ""
    problem = _PLAINER.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    raise ValueError(f"{place}{value}: {problem}" if place else problem)


_PLAINER = {
    "unexpected_keyword_argument": "there is no such key",
    "dataclass_type": "Input should be a table",
    "dict_type": "Input should be a table",
    "tuple_type": "Input should be a list",
}


class StrictKeys:
    """The base of a model that refuses keys which it does not have."""

    __pydantic_config__ = {"extra": "forbid"}
