"""Finds and groups the files in a Prime Agent or pi home folder.

The paths stored in them go stale when the home is moved, so only their last components are used.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import UUID, session_id

CHILD_FILE = "rlm-subagent.json"
OLD_REGISTRY = "rlm-subagents.jsonl"

_ARTIFACTS = "session-artifacts"
_CHILD_FOLDER = re.compile(r"sub-[\w-]{1,60}", re.ASCII)
_ENTRY_TYPES = ("message", "custom_message", "model_change", "child_usage_attributed")


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", path)


def _session_in(path: str) -> str:
    stem = source_files.unpacked_name(_parts(path)[-1]).removesuffix(".jsonl")
    return session_id([stem, *UUID.findall(stem)][-1])


def place(path: str) -> tuple[str, list[str]]:
    """From a transcript's path: its root session's id, and the ids of the children that lead down to it."""
    *folders, _ = _parts(path)
    line: list[str] = []
    while folders and _CHILD_FOLDER.fullmatch(folders[-1]):
        line.insert(0, folders.pop())
    return (session_id(folders[-1]), line) if line and folders else (_session_in(path), [])


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    header = record.get("type") == "session" and isinstance(record.get("id"), str) and "timestamp" in record
    if not header and not (record.get("type") in _ENTRY_TYPES and "parentId" in record):
        return None
    # Droid's messages look the same, and have no usage.
    if not header and next(source_files.records(path), record).get("type") == "session_start":
        return None
    id = session_id(record["id"]) if header else _session_in(path)
    origin = record.get("parentSession") or record.get("branchedFrom")
    root, line = place(path)
    if line and record.get("rlmDepth") != 0:
        return SourceFile(path, id, root, details=line)
    if origin and record.get("rlmDepth"):  # A child's file that was taken out of its folder.
        root, line = place(origin)
        tasks = (str((entry.get("details") or {}).get("id")) for entry in source_files.records(path))
        child = next((task.removeprefix("spawn:") for task in tasks if task.startswith("spawn:")), None)
        if child and _CHILD_FOLDER.fullmatch(child):
            return SourceFile(path, id, root, details=[*line, child])
    return SourceFile(path, id, fork_of=origin and _session_in(origin), details=[])


def _home(found: SourceFile) -> Path:
    parents = Path(found.path).parents
    return parents[min(len(found.details) + 2 if found.parent else 1, len(parents) - 1)]


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    root = found.parent or found.id
    yield _home(found), f"{_ARTIFACTS}/{root}/**/*.jsonl"
    if found.parent:
        yield _home(found), f"*/*{root}.jsonl"


def group(found: list[SourceFile]) -> list[Source]:
    by_root = defaultdict(list)
    for file in sorted(found, key=lambda file: (len(file.details), file.id)):
        by_root[file.parent or file.id].append(file)
    ledgers = {home: _ledger(home) for home in {_home(members[0]) for members in by_root.values()}}
    sources = []
    for root, members in by_root.items():
        home = _home(members[0])
        folder = home / _ARTIFACTS / root
        beside = sorted(str(path) for name in (CHILD_FILE, OLD_REGISTRY) for path in folder.rglob(name))
        sources.append(Source(root, members, beside, ledgers[home].get(root, []), members[0].fork_of))
    return sources


def _ledger(home: Path) -> dict[str, list[dict[str, Any]]]:
    """The spawn ledger's records by root. It adds names and deletions to what the folders show, and holds no spend."""
    by_root = defaultdict(list)
    for path in sorted((home / "rlm-ledger").glob("*.jsonl")):
        with suppress(OSError):
            for record in source_files.records(str(path), None):
                if isinstance(record.get("child"), str):
                    root, line = place(record["child"])
                    by_root[root].append({**record, "child": line, "ledger": path.name})
    return by_root
