"""Finds and groups Gemini CLI's chats: `chats/session-*`, with sub-agents in `chats/<parent's id>/`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.importer import LookAlike, families
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import UUID, digest, label, moment, session_id
from rlmlog.core.errors import InvalidInput

MESSAGE_TYPES = frozenset({"user", "gemini", "info", "warning", "error"})


class Chat(Struct):
    started_at: str
    is_document: bool


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    if not isinstance(record.get("sessionId"), str) or "projectHash" not in record or "type" in record:
        return None
    has_messages = isinstance(record.get("messages"), list)
    messages = record["messages"] if has_messages else source_files.records(path)
    others = set()
    for message in messages:
        if isinstance(message, dict) and message.get("type") == "gemini":
            break
        if isinstance(message, dict) and ("model" in message or "tokens" in message):
            others.add(str(message.get("type")))
    else:
        if others := others - MESSAGE_TYPES:
            raise LookAlike("Qwen Code" if "qwen" in others else "a fork of Gemini CLI")
    id, folder = session_id(record["sessionId"]), Path(path).parent
    chat = Chat(str(record.get("startTime")), has_messages and not source_files.unpacked_name(path).endswith(".jsonl"))
    if record.get("kind") != "subagent":
        return SourceFile(path, id, details=chat)
    if folder.name != id and (folder.parent.name == "chats" or UUID.fullmatch(folder.name)):
        return SourceFile(path, id, session_id(folder.name), details=chat)
    if Path(path).name.startswith("session-"):  # Older sub-agents have their parent's id, and lie beside it.
        return SourceFile(path, digest((id, chat.started_at)), id, details=chat)
    return SourceFile(path, id, details=chat)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    folder = Path(found.path).parent
    chats = folder.parent if folder.name == found.parent else folder
    yield from ((chats, pattern) for pattern in ("session-*.json", "session-*.jsonl"))
    yield chats, "*/*.jsonl" if chats.name == "chats" else f"{found.parent or found.id}/*.jsonl"


def group(found: list[SourceFile]) -> list[Source]:
    oldest_first = sorted(found, key=lambda file: file.details.started_at)
    return [Source(root, files) for root, files in families(oldest_first).items()]


def call_id(message: str, at: str) -> str:
    return label(f"{message}/{at}")


def first_call(source: Source) -> tuple[str, str]:
    """`--session-file` copies a chat's messages under a new session id, with their ids and times."""
    file = source.files[0]
    with suppress(InvalidInput, OSError, *source_files.UNREADABLE, *source_files.CANNOT_UNPACK):
        is_document = file.details.is_document
        records = [source_files.read_document(file.path, source_files.OBJECT)] if is_document else None
        for record in records or source_files.records(file.path, None):
            for message in record.get("$set", record).get("messages") or [record]:
                if message.get("tokens"):
                    at = moment(message.get("timestamp"))
                    return call_id(message["id"], at), at
    return source.session, ""
