"""Reading a request's query."""

from collections.abc import Iterator
from typing import TypeVar

import msgspec
from starlette.requests import Request

from rlmlog.core.errors import InvalidInput

T = TypeVar("T", bound=msgspec.Struct)


def parameters(request: Request, kind: type[T]) -> T:
    """A field that is a list takes a name that is repeated."""

    def given() -> Iterator[tuple[str, object]]:
        for field in msgspec.structs.fields(kind):
            if values := request.query_params.getlist(field.encode_name):
                yield field.encode_name, values if field.type == list[str] else values[-1]

    try:
        return msgspec.convert(dict(given()), kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the address is not valid: {error}") from None
