"""Packing caches so that a damaged or outdated one is simply not there."""

import contextlib
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")
LAST_VERSION = 32


class CacheCodec(Generic[T]):
    """Raise `version` whenever the type, or a fold that fills it, changes. tests/projections/test_fold.py insists."""

    def __init__(self, kind: type[T], version: int) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self.version = version

    def pack(self, value: T) -> bytes | None:
        try:
            packed = msgspec.msgpack.encode(value)
        except (UnicodeEncodeError, OverflowError):
            return None
        return zlib.crc32(packed, self.version).to_bytes(4) + packed

    def unpack(self, cache: bytes | None) -> T | None:
        return _unpack(cache, (self.version,), self._decode)


def unpack_any_version(cache: bytes | None, kind: type[T]) -> T | None:
    """For a `kind` that has only what all versions have in common."""
    return _unpack(cache, range(1, LAST_VERSION + 1), partial(msgspec.msgpack.decode, type=kind))


def _unpack(cache: bytes | None, versions: Iterable[int], decode: Callable[[memoryview], T]) -> T | None:
    if not cache:
        return None
    packed, checksum = memoryview(cache)[4:], int.from_bytes(cache[:4])
    for version in versions:
        if zlib.crc32(packed, version) == checksum:
            with contextlib.suppress(msgspec.DecodeError):
                return decode(packed)
    return None
