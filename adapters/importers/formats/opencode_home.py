"""Finds OpenCode's sessions, and loads their records from a database, from `storage/` folders or from an export."""

import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from rlmlog.adapters.importers import databases, source_files
from rlmlog.adapters.importers.databases import Database
from rlmlog.adapters.importers.formats.opencode_calls import stated_tokens, version_of
from rlmlog.adapters.importers.importer import LookAlike, families
from rlmlog.adapters.importers.steps import Source, SourceAgent, SourceFile
from rlmlog.adapters.importers.values import digest, label, session_id
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput

_FORKS = re.compile(r"kilo|mimo-?code|zcode", re.IGNORECASE)
_LAST_MAJOR_VERSION = 2
# Version 2 has tables of its own, and leaves those of version 1 as they were.
_SESSIONS = ("session", "session_v2")
_QUERIES = {
    "message": "SELECT id, '', data FROM message WHERE session_id = ? ORDER BY time_created, id",
    "part": "SELECT id, message_id, data FROM part WHERE session_id = ? ORDER BY id",
    "session_message": "SELECT id, type, data FROM session_message WHERE session_id = ? ORDER BY seq",
    "session_part": "SELECT ordinal, message_id, data FROM session_part WHERE session_id = ? ORDER BY 2, 1",
    # A revert deletes messages and takes them off the session's totals. Only the events still have them.
    "event": """SELECT seq, type, data FROM event WHERE aggregate_id = ?1 AND type LIKE 'message.%' AND EXISTS
        (SELECT 1 FROM event WHERE aggregate_id = ?1 AND type LIKE 'message.%removed%') ORDER BY seq""",
}
# Version 1 can write a message to both tables, under two ids.
_TRIAL_MESSAGES = """SELECT id, type, data FROM session_message WHERE session_id = ?1 AND time_created >
    (SELECT coalesce(max(time_updated), 0) FROM message WHERE session_id = ?1) ORDER BY time_created, id"""
_TOKENS = ("tokens_input", "tokens_output", "tokens_reasoning", "tokens_cache_read", "tokens_cache_write")

_Rows = dict[str, list[tuple[Any, Any, Any]]]


class SessionInfo(Struct):
    """What one file says of a session, besides its messages."""

    layout: Literal["database", "storage", "export"]
    id: str
    created: Any
    title: str = ""
    directory: str = ""
    version: str = ""
    stated: list[tuple[Any, Any, bool]] = []
    """Totals of tokens and dollars, and whether each leaves out what a fork has copied."""
    began: object = None
    """The time of its first message, which a fork keeps."""
    rows: _Rows | None = None
    """Kept only where opening the database again for each session would be slow."""
    files: list[str] = []


class Record(Struct):
    """A message of either version. A message of version 2 has a `type`, and one of version 1 a `role`."""

    info: dict[str, Any]
    parts: list[dict[str, Any]] = []
    is_reverted: bool = False


def _refuse_forks(home: Path, name: str, version: str) -> None:
    """A fork keeps the layout, and takes a name and version numbers of its own."""
    if fork := next((one for one in (name, home.name) if _FORKS.match(one)), None):
        raise LookAlike(f"a fork of OpenCode ({fork})")
    if home.parts[-3:-1] == (".local", "share") and "opencode" not in home.name + name:
        raise LookAlike(f"a fork of OpenCode ({home.name})")
    if version_of(version)[:1] > (_LAST_MAJOR_VERSION,):
        raise LookAlike(f"a fork or a later version of OpenCode ({version:.20})")


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    is_export = isinstance(record.get("messages"), list)
    info = record.get("info") if is_export else record
    if not (isinstance(info, dict) and str(info.get("id")).startswith("ses_") and isinstance(info.get("time"), dict)):
        return None
    directory = info.get("directory") or (info.get("location") or {}).get("directory")
    session = SessionInfo("export" if is_export else "storage", info["id"], info["time"].get("created"))
    session.title, session.directory = str(info.get("title") or ""), str(directory or "")
    session.version = str(info.get("version") or "")
    session.stated = [(stated_tokens(info.get("tokens")), info.get("cost"), bool(info.get("fork")))]
    if is_export:
        with suppress(*source_files.UNREADABLE, IndexError):
            session.began = (first := record["messages"][0]).get("info", first)["time"]["created"]
    elif Path(path).parent.parent.name != "session":
        return None
    _refuse_forks(Path() if is_export else Path(path).parent.parent.parent.parent, "", session.version)
    parent = info.get("parentID")
    return SourceFile(path, session_id(session.id), session_id(str(parent)) if parent else None, details=session)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    if found.details.layout == "storage":
        yield Path(found.path).parent, "ses_*.json*"


def sessions_in(database: Database) -> list[SourceFile]:
    tables = database.tables
    if not ({"session", "message", "part"} <= tables or {"session_v2", "session_message"} <= tables):
        return []
    found: dict[str, SourceFile] = {}
    for table in (table for table in _SESSIONS if table in tables):
        cursor = database.connection.execute(f"SELECT * FROM {table}")
        names = [column[0] for column in cursor.description]
        if not {"id", "parent_id", "time_created"} <= set(names):
            return []
        for values in cursor:
            row = {name: _text(value) for name, value in zip(names, values, strict=True)}
            parent = session_id(str(row["parent_id"])) if row["parent_id"] else None
            session = SessionInfo(
                "database", str(row["id"]), row["time_created"], version=str(row.get("version") or "")
            )
            file = found.setdefault(
                session.id, SourceFile(database.path, session_id(session.id), parent, None, session)
            )
            session = file.details
            session.title, session.directory = str(row.get("title") or ""), str(row.get("directory") or "")
            tokens = sum(row[name] for name in _TOKENS if type(row.get(name)) is int)
            session.stated.append((tokens, row.get("cost"), bool(row.get("fork_session_id"))))
            _refuse_forks(Path(database.path).parent, Path(database.path).name, session.version)
    with closing(sqlite3.connect(":memory:")) as memory:
        indexed = _indexed(database, memory)
        keeps_rows = indexed is not database or not databases.is_quick_to_open(database.path)
        for file in found.values():
            _measure(file, _rows(indexed, file.details.id), keeps_rows)
    return [file for file in found.values() if file.size]


def _text(value: object) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _owner(table: str) -> str:
    return "aggregate_id" if table == "event" else "session_id"


def _indexed(database: Database, memory: sqlite3.Connection) -> Database:
    """A database that was rebuilt without its indexes would be read whole for each session."""
    query = (
        "SELECT 1 FROM pragma_index_list(?) AS list, pragma_index_info(list.name) AS c WHERE c.seqno = 0 AND c.name = ?"
    )
    columns = [(table, _owner(table)) for table in database.tables & {*_QUERIES}]
    if not (lacking := [pair for pair in columns if not database.connection.execute(query, pair).fetchall()]):
        return database
    database.connection.backup(memory)
    memory.text_factory = bytes
    for table, column in lacking:
        memory.execute(f"CREATE INDEX rlmlog_{table} ON {table} ({column})")
    return database._replace(connection=memory)


def _rows(database: Database, id: str) -> _Rows:
    found, run = {}, database.connection.execute
    for table in (table for table in _QUERIES if table in database.tables):
        if run(f"SELECT 1 FROM {table} WHERE {_owner(table)} = ? LIMIT 1", (id,)).fetchall():
            is_trial = table == "session_message" and "session_v2" not in database.tables
            found[table] = run(_TRIAL_MESSAGES if is_trial else _QUERIES[table], (id,)).fetchall()
    return found


def _measure(file: SourceFile, rows: _Rows, keeps_rows: bool) -> None:
    """The rows are hashed as they are stored, without being parsed."""
    session: SessionInfo = file.details
    hashed = sha256(ascii((session.id, file.parent, session.title, session.directory, session.stated)).encode())
    for table, its_rows in rows.items():
        for id, owner, data in its_rows:
            raw = data if isinstance(data, bytes) else ascii(data).encode()
            hashed.update(ascii((table, id, owner, len(raw))).encode())
            hashed.update(raw)
            file.size += len(raw)
    file.digest, session.rows = hashed.hexdigest(), rows if keeps_rows else None
    with suppress(*source_files.UNREADABLE):
        first = (rows.get("message") or rows["session_message"])[0][2]
        session.began = source_files.decode(first, source_files.OBJECT)["time"]["created"]


def group(found: list[SourceFile]) -> list[Source]:
    for file in found:
        if file.details.layout == "storage":
            file.details.files = _stored_files(Path(file.path), file.id)
    databases_last = sorted(found, key=lambda file: bool(file.digest))
    return [
        Source(root, files, [path for file in files for path in file.details.files])
        for root, files in families(databases_last).items()
    ]


def _stored_files(path: Path, session: str) -> list[str]:
    """Each message's file, followed by those of its parts. The oldest layout has them all under `session/`."""
    is_oldest = path.parent.name == "info"
    storage = path.parents[1] if is_oldest else path.parents[2]
    parts = storage / "part" / session if is_oldest else storage / "part"
    messages = _documents(storage / "message" / session)
    return [one for message in messages for one in (message, *_documents(parts / source_files.stem(message)))]


def _documents(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        names = (name for name in os.listdir(folder) if source_files.unpacked_name(name).endswith(".json"))
        return [str(folder / name) for name in sorted(names)]
    return []


def first_call(source: Source) -> tuple[str, str]:
    """A fork gives the messages that it copies new ids, and keeps their times."""
    session: SessionInfo = source.files[0].details
    with suppress(InvalidInput, *source_files.UNREADABLE):
        if session.files:
            session.began = source_files.read_document(session.files[0], source_files.OBJECT)["time"]["created"]
    return label(f"opencode/{session.began or source.session}"), ""


def load(file: SourceFile, agent: SourceAgent) -> list[Record]:
    """The session's messages in this file. What cannot be read is a gap of `agent`."""
    session: SessionInfo = file.details
    if session.layout == "export":
        messages = source_files.read_document(file.path, source_files.OBJECT)["messages"]
        return [Record(one.get("info", one), one.get("parts") or []) for one in messages]
    if session.layout == "storage":
        return _load_files(file, agent)
    if (rows := session.rows) is None:
        with databases.reading(file.path) as database:
            rows = _rows(database, session.id)
    return _load_rows(file.path, rows, agent)


def _load_files(file: SourceFile, agent: SourceAgent) -> list[Record]:
    records: dict[str, Record] = {}
    if not file.details.files and not file.details.title.startswith(("New session", "Child session")):
        agent.missing = f"{file.path}: the folder of its messages was not found"
    for path in file.details.files:
        try:
            data = source_files.read_document(path, source_files.OBJECT)
        except InvalidInput as error:
            agent.gap(f"file/{digest(source_files.stem(path))}", missing.UNREAD_FILE, str(error))
            continue
        if (owner := Path(path).parent.name) == file.id:
            records[source_files.stem(path)] = Record(data)
        elif owner in records:
            records[owner].parts.append(data)
    return list(records.values())


def _load_rows(path: str, rows: _Rows, agent: SourceAgent) -> list[Record]:
    def parsed(table: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
        for id, other, data in rows.get(table, ()):
            try:
                yield str(_text(id)), _text(other), source_files.decode(data, source_files.OBJECT)
            except source_files.UNREADABLE as error:
                problem = f"{path}: the {table} {_text(id)} cannot be read: {source_files.cause(error)}"
                agent.gap(label(f"{table}/{_text(id)}"), missing.UNREADABLE, problem)

    old = {id: Record(data | {"id": id}) for id, _, data in parsed("message")}
    parts: defaultdict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for _, _, event in parsed("event"):
        if isinstance(info := event.get("info"), dict) and (id := str(info.get("id"))):
            old[id] = old[id] if id in old and not old[id].is_reverted else Record(info, is_reverted=True)
        elif isinstance(part := event.get("part"), dict):
            parts[str(part.get("messageID"))][str(part.get("id"))] = part
    for id, message, data in parsed("part"):
        parts[message][id] = data
    for id, record in old.items():
        record.parts = [part for _, part in sorted(parts.pop(id, {}).items())]
    if any(part.get("tokens") for orphans in parts.values() for part in orphans.values()):
        agent.gap("orphans", missing.UNREADABLE, f"{path}: it has usage in parts whose message is gone")
    new = {id: Record(data | {"id": id, "type": kind}) for id, kind, data in parsed("session_message")}
    for _, message, data in parsed("session_part"):
        if message in new:
            new[message].parts.append(data)
    return [*old.values(), *new.values()]
