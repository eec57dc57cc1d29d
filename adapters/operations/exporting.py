"""A session as HTML, CSV, ATIF or OTLP."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct

from rlmlog.adapters.exporters.event_table import export_csv
from rlmlog.adapters.exporters.output_file import write_whole
from rlmlog.adapters.exporters.spans import export_otlp
from rlmlog.adapters.exporters.trajectory import export_atif
from rlmlog.adapters.operations.session_file import export_html
from rlmlog.core.errors import DamagedLog, InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.projections.timeline import Timeline
from rlmlog.runtime.audit.timelines import read_timeline
from rlmlog.stores.disk import check_path
from rlmlog.stores.threads import in_thread

ExportFormat = Literal["html", "csv", "atif", "otlp"]
_EXPORTERS: dict[ExportFormat, Callable[[Timeline], bytes]] = {
    "csv": export_csv,
    "atif": export_atif,
    "otlp": export_otlp,
}


class Export(Struct, frozen=True):
    content: bytes
    state: State
    damage: DamagedLog | None
    """Set only with `up_to_damage`."""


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
    if not isinstance(format, str) or format not in (*_EXPORTERS, "html"):
        raise InvalidInput(f"format must be one of {', '.join(_EXPORTERS)}, not {format!r:.40}")
    if with_text and format != "otlp":
        raise InvalidInput("only the otlp format can be asked for its text: the others always hold it")
    path = None if output is None else Path(check_path(output, "output"))
    if format == "html":
        content, state, damage = await export_html(store, session)
        if damage and not up_to_damage:
            raise damage
        if path is not None:
            await in_thread(lambda: write_whole(path, content), abandon=path.is_fifo())
        return Export(content, state, damage)
    timeline = await read_timeline(store, session)
    if timeline.damage and True:
        raise timeline.damage
    render = partial(export_otlp, with_text=True) if with_text else _EXPORTERS[format]
    content = await in_thread(lambda: render(timeline), abandon=True)
    if path is not None:
        await in_thread(lambda: write_whole(path, content), abandon=path.is_fifo())  # No one may ever read a pipe.
    return Export(content, timeline.state, timeline.damage)
