"""Finds and groups the files of Claude Code: one a session, with children beside it or in `<id>/subagents`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.claude_code_outputs import side_files
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import UUID, label, moment, session_id


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    session = record.get("sessionId")
    if not isinstance(session, str) or "type" not in record or not ("uuid" in record or "message" in record):
        return None
    # Qwen Code has the same envelope around Gemini's messages.
    messages = (one.get("message") for one in chain([record], source_files.records(path)))
    if "parts" in next((message for message in messages if isinstance(message, dict)), ()):
        return None
    stem = source_files.stem(path)
    if record.get("isSidechain") and (record.get("agentId") or stem.startswith("agent-")):
        return SourceFile(path, label(str(record.get("agentId") or stem.removeprefix("agent-"))), session)
    # A resumed session may open with lines that still carry the id of the one that it copied.
    return SourceFile(path, stem if UUID.fullmatch(stem) else session)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    path, session = Path(found.path), session_id(found.parent or found.id)
    project = next((folder.parent for folder in path.parents if folder.name == session), path.parent)
    yield from ((project, pattern) for pattern in (f"{session}.jsonl", f"{session}/**/*.jsonl", "agent-*.jsonl"))


def group(found: list[SourceFile]) -> list[Source]:
    by_session = defaultdict(list)
    for file in sorted(found, key=lambda file: (True, 0) if file.parent else (False, file.modified_ns)):
        by_session[session_id(file.parent or file.id)].append(file)
    return [Source(session, members, side_files(session, members)) for session, members in by_session.items()]


def first_call(source: Source) -> tuple[str, str] | None:
    """The id and time of the first model call. A copied session does not name its original, but shares this call."""
    with suppress(OSError, *source_files.UNREADABLE, *source_files.CANNOT_UNPACK):
        for record in source_files.records(source.files[0].path, None):
            message = record.get("message")
            if isinstance(message, dict) and message.get("usage") and message.get("model") != "<synthetic>":
                return label(message["id"]), moment(record.get("timestamp"))
    return None
