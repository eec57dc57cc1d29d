"""Packing caches so that a damaged or outdated one is simply not there."""

import zlib
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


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
        packed = memoryview(cache or b"")[4:]
        if cache is None or zlib.crc32(packed, self.version).to_bytes(4) != cache[:4]:
            return None
        try:
            return self._decode(packed)
        except msgspec.DecodeError:
            return None
