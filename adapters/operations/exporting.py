"""A session as HTML, CSV, ATIF or OTLP."""

import asyncio
import io
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from rlmlog.adapters.exporters.event_table import export_csv
from rlmlog.adapters.exporters.output_file import is_stream, write_whole
from rlmlog.adapters.exporters.spans import export_otlp
from rlmlog.adapters.exporters.trajectory import export_atif
from rlmlog.adapters.operations.session_file import export_html
from rlmlog.core.errors import DamagedLog, InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.runtime.audit.indexed_log import IndexedLog, read_indexed
from rlmlog.stores import spool
from rlmlog.stores.disk import check_path, failure
from rlmlog.stores.threads import in_thread

ExportFormat = Literal["html", "csv", "atif", "otlp"]
_EXPORTERS: dict[ExportFormat, Callable[[IndexedLog], Iterator[bytes]]] = {
    "csv": export_csv,
    "atif": export_atif,
    "otlp": export_otlp,
}


class Rendering(NamedTuple):
    """An export that is made as its `pieces` are taken, which can be done once. It needs the store no more."""

    pieces: Iterable[bytes]
    state: State
    damage: DamagedLog | None


class Export:
    def __init__(self, read: Callable[[], bytes], state: State, damage: DamagedLog | None) -> None:
        self._read, self.state = read, state
        self.damage = damage
        """Set only with `up_to_damage`."""

    @cached_property
    def content(self) -> bytes:
        """That of a large file is read back when it is first asked for."""
        return self._read()


async def export(
    store: Store,
    session: str,
    format: ExportFormat,
    *,
    output: str | os.PathLike[str] | None = None,
    with_text: bool = False,
    up_to_damage: bool = False,
) -> Export:
    """Verify a session and render it. With `output`, also write that file, whole or not at all.

    `with_text` adds replies, cells and their outputs to OTLP spans. With `up_to_damage`, a damaged session gives an
    HTML page of the events before the damage. No other format can say that it holds only a part.
    """
    path = None if output is None else Path(check_path(output, "output"))
    pieces, state, damage = await render(store, session, format, with_text=with_text, up_to_damage=up_to_damage)
    if path is not None and not is_stream(path):
        await save(pieces, path)
        return Export(await in_thread(partial(_reader_of, path)), state, damage)
    content = io.BytesIO()
    await in_thread(partial(content.writelines, _until_cancelled(pieces)), abandon=True)
    if path is not None:
        await save([content.getvalue()], path)
    return Export(content.getvalue, state, damage)


async def render(
    store: Store, session: str, format: ExportFormat, *, with_text: bool = False, up_to_damage: bool = False
) -> Rendering:
    if not isinstance(format, str) or format not in get_args(ExportFormat):
        raise InvalidInput(f"format must be one of {', '.join(get_args(ExportFormat))}, not {format!r:.40}")
    if with_text and format != "otlp":
        raise InvalidInput("only the otlp format can be asked for its text: the others always hold it")
    if format == "html":
        content, state, damage = await export_html(store, session)
        if damage and not up_to_damage:
            raise damage
        return Rendering([content], state, damage)
    log = await read_indexed(store, session)
    pieces = export_otlp(log, with_text=True) if with_text else _EXPORTERS[format](log)
    return Rendering(map(b"".join, spool.in_parts(pieces)), log.state, None)


async def save(pieces: Iterable[bytes], path: Path) -> None:
    # No one may ever read a pipe.
    await in_thread(partial(write_whole, path, _until_cancelled(pieces)), abandon=is_stream(path))


def _until_cancelled(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """For a thread, which would otherwise render all the rest after its task was cancelled."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()

    def checked(piece: bytes) -> bytes:
        if task.cancelling() > before:
            raise asyncio.CancelledError
        return piece

    return map(checked, pieces)


def _reader_of(path: Path) -> Callable[[], bytes]:
    """A large file is kept open, so that it can still be read once it has been moved, replaced or deleted."""
    try:
        if path.stat().st_size <= spool.IN_MEMORY_BYTES:
            return io.BytesIO(path.read_bytes()).getvalue
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise failure("read", str(path), error) from error

    def read() -> bytes:
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return file.read()

    weakref.finalize(read, os.close, descriptor)
    return read
