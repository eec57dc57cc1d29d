"""JSON as the exports write it."""

import msgspec

from rlmlog.core.text import map_strings, valid_unicode

_encode = msgspec.json.Encoder(decimal_format="number").encode


def as_json(data: object) -> bytes:
    """A decimal keeps all its digits, and a lone surrogate is replaced."""
    try:
        return _encode(data)
    except UnicodeEncodeError:
        return _encode(map_strings(data, valid_unicode))
