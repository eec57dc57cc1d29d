"""Finds and groups Codex's rollouts. A child names its parent in its first line."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import UUID, digest, session_id

_FOLDERS = ("sessions", "archived_sessions")
_NAMES = "session_index.jsonl"
_LINE_TYPES = ("session_meta", "turn_context", "response_item", "event_msg")


class Rollout(Struct):
    """One file of a thread. A thread that is reverted goes on in another, which `follows` an earlier one's `id`."""

    thread: str
    id: str
    root: str | None = None
    follows: str | None = None
    at: str = ""


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    meta = record.get("payload")
    if record.get("type") not in _LINE_TYPES or not isinstance(meta, dict):
        return None
    stem, is_meta = source_files.stem(path), record["type"] == "session_meta"
    in_name = UUID.findall(stem)[-2:]
    thread = session_id(meta["id"] if is_meta else [*in_name, stem][0])
    rollout = Rollout(
        thread, in_name[1] if in_name[1:] and in_name[0] == thread else thread, at=str(record.get("timestamp"))
    )
    parent = fork_of = None
    if is_meta:
        spawn = meta
        for field in ("source", "subagent", "thread_spawn"):
            spawn = inner if isinstance(inner := spawn.get(field), dict) else {}
        parent, base = spawn.get("parent_thread_id") or meta.get("parent_thread_id"), meta.get("history_base")
        # A fork with a `history_base` refers to its source's history instead of copying it, so it repeats no calls.
        fork_of = None if parent or base else meta.get("forked_from_id")
        parent, fork_of, rollout.root = (
            session_id(id) if id else None for id in (parent, fork_of, meta.get("session_id"))
        )
        follows = base.get("thread_id") if isinstance(base, dict) else None
        if follows == thread and rollout.id == thread:  # The file has been renamed.
            rollout.id = digest((rollout.at, base))
        rollout.follows = str(follows) if follows and rollout.id != thread else None
    return SourceFile(path, thread if rollout.id == thread else f"{thread}_{rollout.id}", parent, fork_of, rollout)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    if home := _home(found):
        yield from ((home / folder, "**/*.jsonl") for folder in _FOLDERS)
        yield home, _NAMES
    else:
        yield Path(found.path).parent, "*.jsonl"


def _home(found: SourceFile) -> Path | None:
    return next((folder.parent for folder in Path(found.path).parents[:4] if folder.name in _FOLDERS), None)


def _names(home: Path) -> dict[str, list[str]]:
    """By thread, each name that it has been given. They are the source's `details`, so a new one has it read again."""
    names = defaultdict(list)
    with suppress(OSError):
        for record in source_files.records(str(home / _NAMES), None) if (home / _NAMES).is_file() else ():
            if isinstance(name := record.get("thread_name"), str):
                names[str(record.get("id"))].append(name)
    return names


def group(found: list[SourceFile]) -> list[Source]:
    found = sorted(found, key=lambda file: file.details.at if file.id != file.details.thread else "")
    threads = {file.details.thread: file for file in reversed(found)}
    by_root = defaultdict(list)
    for file in found:
        line = [file.details.thread]
        while (top := threads[line[-1]]).parent in threads and top.parent not in line:
            line.append(top.parent)
        root = (
            line[-1]
            if top.parent is None
            else top.details.root
            if top.details.root not in (None, line[-1])
            else top.parent
        )
        by_root[root].append((len(line) + (top.parent is not None), file))
    sources, names = [], {home: _names(home) if home else {} for home in set(map(_home, found))}
    for root, members in by_root.items():
        parents_first = [file for _, file in sorted(members, key=lambda member: member[0])]
        given = names[_home(parents_first[0])].get(root, [])
        sources.append(Source(root, parents_first, details=given, fork_of=parents_first[0].fork_of))
    return sources
