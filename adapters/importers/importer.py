"""The one record that describes an importer. Ours and other packages' are found by the same entry points."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmlog.adapters.importers.databases import Database
from rlmlog.adapters.importers.steps import Source, SourceFile, Transcript
from rlmlog.adapters.importers.values import session_id
from rlmlog.core.ports.entry_points import Plugins
from rlmlog.core.ports.store import Store


class LookAlike(Exception):
    """Raised, with a program's name, for a file that has an importer's shape but may count in its own way."""


def families(found: list[SourceFile]) -> dict[str, list[SourceFile]]:
    """The files by their topmost agent, which may be absent. Parents come first, and otherwise the order is kept."""
    parents, members = {file.id: file.parent for file in found}, []
    for file in found:
        line = {file.id: None}
        while (above := parents.get(next(reversed(line)))) and above not in line:
            line[above] = None
        members.append((len(line), next(reversed(line)), file))
    by_root: dict[str, list[SourceFile]] = {}
    for _, root, file in sorted(members, key=lambda member: member[0]):
        by_root.setdefault(root, []).append(file)
    return by_root


def _one_session_a_file(found: list[SourceFile]) -> list[Source]:
    return [Source(session_id(file.id), [file]) for file in found]


@dataclass(frozen=True, kw_only=True)
class Importer:
    """Translates one program's transcripts, which are JSON or JSON Lines. The entry point's name is the format's."""

    title: str
    """The program's name, for messages."""
    recognise: Callable[[str, dict[str, Any]], SourceFile | None]
    """Given a file's path and one of its first objects: what the file is, if that object is of this format."""
    read: Callable[[Source], Transcript]
    """The session in these files. It may run in a thread or in another process."""
    group: Callable[[list[SourceFile]], list[Source]] = _one_session_a_file
    """Which of the recognised files make up each session."""
    surroundings: Callable[[SourceFile], Iterable[tuple[Path, str]]] = lambda _: ()
    """Where the other files of a file's session may be: folders, each with a glob pattern."""
    line_sign: bytes = b""
    """A regular expression. A file whose first or last MiB matches it is searched past its first 200 lines."""
    document_sign: bytes = b""
    """Likewise, for a file that is one JSON document: only one that matches is read whole and shown to `recognise`."""
    sessions_in: Callable[[Database], list[SourceFile]] = lambda _: []
    """Given any SQLite database: a file for each agent in it, with its `size` and `digest`, if it is of this format."""
    merges_files: bool = False
    """Whether `read` can merge two different files of one agent. If not, the shorter is reported and left out."""
    only_appends: bool = False
    """Whether its program never rewrites a file. Then any changed byte is an edit, and not only one in a step."""
    first_call: Callable[[Source], tuple[str, str] | None] = lambda _: None
    """For a format that copies a history without naming its source: the id and time of a session's first call."""
    identify: Callable[[Store, list[Source], Mapping[str, str]], Awaitable[dict[str, str]]] | None = None
    """For a format without ids: sets each source's `session`, given the stored sessions' fingerprints by id.

    It returns, by the path of its first file, why any source must be left out.
    """
    checks_itself: bool = False
    """Whether `read` gives only valid keys, times, text and usage. If not, each step is checked first."""


IMPORTERS: Plugins[Importer] = Plugins(
    "rlmlog.importers", lambda loaded: isinstance(loaded, Importer), "an rlmlog.plugins.Importer"
)


def titles() -> str:
    *others, last = sorted((IMPORTERS[name].title for name in IMPORTERS.names()), key=str.lower)
    return f"{', '.join(others)} or {last}"
