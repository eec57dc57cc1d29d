"""Finds Copilot CLI's sessions, `session-state/<id>/events.jsonl`, and reads what lies around them."""

import functools
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlmlog.adapters.importers import databases, source_files
from rlmlog.adapters.importers.importer import LookAlike
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import UUID, label, session_id
from rlmlog.core.errors import InvalidInput

_NAME = re.compile(r"^(?:name|summary): *([^|>\s].*?)\s*$", re.MULTILINE)


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    kind, data = record.get("type"), record.get("data")
    if not isinstance(data, dict):
        return None
    if kind == "session.start" and isinstance(data.get("sessionId"), str):
        if "vscodeVersion" in data:
            raise LookAlike("Copilot Chat in VS Code")
        return SourceFile(path, session_id(data["sessionId"]))
    # Without its first line, a session is known by its folder.
    folder = Path(path).parent.name
    return SourceFile(path, folder) if kind == "assistant.message" and UUID.fullmatch(folder) else None


def group(found: list[SourceFile]) -> list[Source]:
    return [Source(file.id, [file], [str(Path(file.path).with_name("workspace.yaml"))]) for file in found]


def first_call(source: Source) -> tuple[str, str]:
    """A fork begins with its source's events, ids and all. So they share the first prompt, and no time is needed."""
    with suppress(OSError, *source_files.CANNOT_UNPACK):
        for record in source_files.records(source.files[0].path, None):
            if record.get("type") == "user.message" and record.get("id"):
                return label(str(record["id"])), ""
    return source.session, ""


def title(source: Source) -> str:
    """From `workspace.yaml`, if it is on one line there."""
    with suppress(OSError, ValueError):
        if found := _NAME.search(Path(source.beside[0]).read_text("utf-8-sig")):
            text = found[1]
            return (
                str(json.loads(text)) if text[0] == '"' else text[1:-1].replace("''", "'") if text[0] == "'" else text
            )
    return ""


def stored_tokens(source: Source) -> int:
    """By `session-store.db`, which keeps the calls that a rewind removes and leaves out those that a fork copies."""
    for folder in Path(source.files[0].path).parents[:2]:
        if folder.name == "session-state":
            statuses = (path.stat() for path in sorted(folder.parent.glob("session-store.db*")))
            with suppress(OSError):
                stamp = tuple((status.st_size, status.st_mtime_ns) for status in statuses)
                return _stored_totals(str(folder.parent / "session-store.db"), stamp).get(source.session.encode(), 0)
    return 0


@functools.lru_cache(maxsize=4)
def _stored_totals(path: str, stamp: object) -> dict[bytes, int]:
    """Read once for all sessions, and again when `stamp` changes. Older versions have no such table."""
    query = "SELECT session_id, total(input_tokens) + total(output_tokens) FROM assistant_usage_events GROUP BY 1"
    with suppress(InvalidInput), databases.reading(path) as database:
        return {session: int(tokens) for session, tokens in database.connection.execute(query)}
    return {}
