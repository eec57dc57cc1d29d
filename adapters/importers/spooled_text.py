"""Keeps the text of a large transcript out of memory. Each stand-in reads its fields back when they are used."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.steps import Content, NoteStep
from rlmlog.core.events import NO_BODY, Body
from rlmlog.stores.spool import Spool

T = TypeVar("T")
LARGE_BYTES = 32 * 2**20
"""Up to this size, text stays in memory, which is quicker."""


class TextSpool:
    """`size` is the source's. For a small one, everything is handed back as it is."""

    def __init__(self, size: int = 0) -> None:
        self._is_large = size > LARGE_BYTES
        self._records = Spool()
        self._latest: tuple[int, Any] = -1, None

    def put(self, value: object) -> int:
        return self._records.append(pickle.dumps(value))

    def get(self, index: int) -> Any:
        if self._latest[0] != index:
            self._latest = index, pickle.loads(self._records[index])
        return self._latest[1]

    def content(self, content: Content) -> Content:
        return SpooledContent(spool=self, index=self.put(content)) if self._is_large else content

    def note(self, note: NoteStep) -> NoteStep:
        return SpooledNote(note.key, note.at, note.kind, None, self, self.put(note)) if self._is_large else note

    def body(self, body: Body) -> Body:
        return SpooledBody(spool=self, index=self.put(body)) if self._is_large and body != NO_BODY else body

    def line(self, raw: bytes, typed: "msgspec.json.Decoder[T]") -> Callable[[], T]:
        """For a line that is needed later. One that cannot be decoded raises now."""
        decoded = source_files.decode(raw, typed)
        return partial(self._decoded, self._records.append(raw), typed) if self._is_large else lambda: decoded

    def _decoded(self, index: int, typed: "msgspec.json.Decoder[T]") -> T:
        return source_files.decode(self._records[index], typed)


def _spooled(*names: str) -> list[Any]:
    def field(name: str) -> property:
        return property(lambda self: getattr(self.spool.get(self.index), name))

    return [*map(field, names)]


class SpooledContent(Content, kw_only=True):
    spool: TextSpool
    index: int
    text, thinking, calls, blocks = _spooled(*Content.__struct_fields__)


class SpooledNote(NoteStep):
    spool: TextSpool
    index: int
    [data] = _spooled("data")


class SpooledBody(Body, frozen=True, kw_only=True):
    spool: TextSpool
    index: int
    text, name, tool_calls, data, raw_usage, binary = _spooled(*Body.__struct_fields__)
