"""JSON as the exports write it."""

from collections.abc import Iterable, Iterator

import msgspec

from rlmlog.core.text import map_strings, valid_unicode

_encode = msgspec.json.Encoder(decimal_format="number").encode


def as_json(data: object) -> bytes:
    """A decimal keeps all its digits, and a lone surrogate is replaced."""
    try:
        return _encode(data)
    except UnicodeEncodeError:
        return _encode(map_strings(data, valid_unicode))


def members(**fields: object) -> bytes:
    """An object without its braces, for one that is too large to encode at once."""
    return as_json(fields)[1:-1]


def elements(values: Iterable[object]) -> Iterator[bytes]:
    """Likewise, an array without its brackets, a value at a time."""
    for place, value in enumerate(values):
        yield b"," + as_json(value) if place else as_json(value)
