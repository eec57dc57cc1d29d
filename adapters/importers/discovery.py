"""Finding sessions by the content of their files."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rlmlog.adapters.importers import databases, source_files
from rlmlog.adapters.importers.importer import IMPORTERS, LookAlike, titles
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import digest
from rlmlog.core.errors import InvalidInput

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DATABASES = (".db", ".sqlite", ".sqlite3")
# Backups. They are not read, but named if they hold usage.
_MAY_HOLD_USAGE = re.compile(r"\.jsonl\W|\.db[._](?!json)")
_PACKED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
_SKIPPED_FOLDERS = frozenset({"node_modules", ".git"})
_LAYOUT = (
    "it is not one JSON object a line. If it was pretty-printed, made an array or saved with CR line ends, "
    "restore it with: jq -c 'arrays[], objects'"
)
_SAMPLE_BYTES = 2**20
REVISION = "r3-"
"""Starts each fingerprint. Raise it when the importers count differently, so that earlier imports are corrected."""


class Discovery(NamedTuple):
    sources: list[Source]
    unreadable: dict[str, str]
    """What is wrong with each file that looks like a transcript of a known format."""
    skipped: dict[str, str]
    """Why each other file that may hold spend was passed over."""
    empty: list[str]
    """The files that are named like transcripts, and hold nothing."""


def discover(paths: Iterable[str]) -> Discovery:
    """Finds the sessions that have a file among the paths."""
    search = _Search()
    for path in paths:
        search.add(path)
    wanted = {file.path for file in search.found}
    search.widen()
    sources = []
    for name, importer in search.importers.items():
        mine = sorted((file for file in search.found if file.format == name), key=lambda file: (file.size, file.path))
        asked = {(file.id, file.parent) for file in mine if file.path in wanted}
        distinct, rivals = _distinct(mine)
        left_out = defaultdict(list)
        for file, other in rivals:
            if importer.merges_files:
                distinct.append(file)
            elif (file.id, file.parent) in asked and not file.path.endswith(".json"):
                left_out[other.path].append(file.path)
                search.problems[file.path] = (
                    f"{file.path} was left out, as it differs from {other.path}, which has the same id: "
                    "import it alone into another --store"
                )
        grouped = importer.group(sorted(distinct, key=lambda file: file.path))
        for one in grouped if left_out else ():
            one.left_out = [path for file in one.files for path in left_out[file.path]]
        sources += [one for one in grouped if any((file.id, file.parent) in asked for file in one.files)]
    read = {path for source in sources for path in source.beside} if search.skipped else set()
    skipped = {path: why for path, why in search.skipped.items() if path not in read}
    return Discovery(sources, search.problems, skipped, search.empty)


def _distinct(by_size: list[SourceFile]) -> tuple[list[SourceFile], list[tuple[SourceFile, SourceFile]]]:
    """Each agent's longest file; and each shorter one that conflicts with it, paired with it.

    A file that the longest begins with, such as an archived copy, is no conflict.
    """
    longest = {(file.id, file.parent): file for file in by_size}
    pairs = ((file, longest[file.id, file.parent]) for file in by_size)
    rivals = [(file, other) for file, other in pairs if file is not other and not _is_within(file, other)]
    return list(longest.values()), rivals


def _is_within(file: SourceFile, other: SourceFile) -> bool:
    return file.digest == other.digest if file.digest or other.digest else source_files.begins(other.path, file.path)


def fingerprint(source: Source) -> str:
    stamps: list[object] = [file.digest or (file.size, file.modified_ns) for file in source.files]
    for path in source.beside:
        with suppress(OSError):
            stamps.append(((status := os.stat(path)).st_size, status.st_mtime_ns))
    return REVISION + digest((stamps, len(source.details or ()), len(source.left_out)))


class _Search:
    def __init__(self) -> None:
        self.importers = {name: IMPORTERS[name] for name in IMPORTERS.names()}
        self._line_sign = _any_of(one.line_sign for one in self.importers.values())
        self._document_sign = _any_of(one.document_sign for one in self.importers.values())
        self.found: list[SourceFile] = []
        self.problems: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.empty: list[str] = []
        self._seen: set[str] = set()
        self._walked: set[str] = set()
        self._folders: list[str] = []

    def add(self, given: str) -> None:
        path = os.path.realpath(os.path.expanduser(given))
        if not os.path.exists(path):
            if os.path.exists(given):  # Such as /dev/stdin, whose real path is a pipe's name.
                raise InvalidInput(f"{given} is not a regular file: save it as one first")
            raise InvalidInput(f"{given} does not exist: give a transcript, or a folder that holds some")
        if not os.path.isdir(path):
            self._look(path, named=True)
            return
        self._folders.append(os.path.join(path, ""))
        for folder, folders, names in os.walk(path, onerror=self._closed_folder, followlinks=True):
            real = os.path.realpath(folder)
            # A link to a folder above would lead out to the whole disk.
            if real in self._walked or (real != path and Path(path).is_relative_to(real)):
                folders.clear()
                continue
            self._walked.add(real)
            # Folders come before links, so that each is searched under its own name.
            folders[:] = sorted(
                set(folders) - _SKIPPED_FOLDERS, key=lambda name: (os.path.islink(f"{folder}/{name}"), name)
            )
            for name in names:
                self._consider(os.path.join(folder, name), source_files.unpacked_name(name).lower())

    def _consider(self, path: str, name: str) -> None:
        is_transcript = name.endswith(_SUFFIXES)
        if (is_transcript or "." not in name) and not os.path.exists(path) and os.path.islink(path):
            self.skipped[path] = f"{path} is a link to {os.readlink(path)}, which does not exist"
        elif is_transcript:
            self._look(path)
        elif name.endswith((".jsonl.bz2", ".jsonl.xz", ".jsonl.zip")):
            self.skipped[path] = f"{path} is compressed: unpack it first"
        elif name.endswith(_DATABASES):
            self._look(path)
        elif _MAY_HOLD_USAGE.search(name) and os.path.isfile(path):
            with suppress(OSError, *source_files.CANNOT_UNPACK):
                self._name_if_it_has_usage(path, "is not named like a transcript: name it to try it")

    def _name_if_it_has_usage(self, path: str, why: str) -> None:
        if source_files.has_usage(b"".join(_sample(path))):
            self.skipped[path] = f"{path} has token counts, but {why}"

    def _closed_folder(self, error: OSError) -> None:
        self.problems[error.filename] = f"{error.filename} cannot be searched: {source_files.cause(error)}"

    def widen(self) -> None:
        """A session is imported whole, whichever of its files was named."""
        tried: set[tuple[Path, str]] = set()
        problems, skipped, searched = dict(self.problems), dict(self.skipped), tuple(self._folders)
        for file in self.found:
            for folder, pattern in self.importers[file.format].surroundings(file):
                if (folder, pattern) not in tried and not f"{folder}/".startswith(searched):
                    tried.add((folder, pattern))
                    with suppress(OSError):
                        for suffix in ("", *source_files.COMPRESSED) if pattern.endswith(".jsonl") else ("",):
                            for path in folder.glob(pattern + suffix):
                                self._look(str(path))
        self.problems, self.skipped = problems, skipped

    def _look(self, path: str, named: bool = False) -> None:
        if path in self._seen:
            return
        self._seen.add(path)
        may_be_database = source_files.unpacked_name(path).lower().endswith(_DATABASES)
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                if named:
                    raise InvalidInput(f"{path} is not a regular file: save it as one first")
            elif (named or may_be_database) and databases.is_database(path):
                self._look_in_database(path, named, status.st_mtime_ns)
            elif may_be_database and not named:
                self._name_if_it_has_usage(path, "is not a SQLite database")
            elif found := self._recognise(path, named):
                found.size, found.modified_ns = status.st_size, status.st_mtime_ns
                self.found.append(found)
        except LookAlike as program:
            why = f"{path} looks like a transcript of {program}, which rlmlog does not read"
            (self.problems if named else self.skipped)[path] = why
        except InvalidInput as error:
            self.problems[path] = str(error)
        except FileNotFoundError:
            pass  # Its agent has just removed it.
        except (OSError, *source_files.UNREADABLE, *source_files.CANNOT_UNPACK) as error:
            self.problems[path] = f"{path} cannot be read: {source_files.cause(error)}"

    def _look_in_database(self, path: str, named: bool, modified_ns: int) -> None:
        # Its WAL lies beside the file itself, not beside a link to it.
        path, found = os.path.realpath(path), []
        try:
            with databases.reading(path) as database:
                for name, importer in self.importers.items():
                    for file in importer.sessions_in(database):
                        file.format, file.modified_ns = name, modified_ns
                        found.append(file)
        except InvalidInput as error:
            # A browser's locked database is no reason to fail the import of a home folder.
            if named or source_files.has_usage(b"".join(_sample(path))):
                raise
            self.skipped[path] = str(error)
            return
        self.found += found
        if named and not found:
            raise InvalidInput(f"{path} is a database that holds no messages of {titles()}")
        if not found:
            self._name_if_it_has_usage(path, "is not a database of a program that rlmlog reads")

    def _recognise(self, path: str, named: bool) -> SourceFile | None:
        name = source_files.unpacked_name(path).lower()
        if name.endswith((".zip", ".tar", ".tgz", ".xz", ".bz2")):
            raise InvalidInput(f"{path} is compressed: unpack it first")
        by_line = named or not name.endswith(".json")
        readable = False
        for record in source_files.records(path) if by_line else ():
            readable = True
            if found := self._ask_importers(path, record):
                return found
        head, tail = _sample(path)
        sample = (head + tail).replace(b"\0", b"")
        # Bookkeeping lines, which name no session, can fill the start of a file.
        for record in source_files.records(path, None) if readable and self._line_sign.search(sample) else ():
            if found := self._ask_importers(path, record):
                return found
        if self._document_sign.search(sample) and not (readable and name.endswith(".jsonl")):
            if found := self._ask_importers(path, source_files.read_document(path, source_files.OBJECT)):
                return found
        elif by_line and not readable and sample.strip() and (named or self._line_sign.search(sample)):
            raise InvalidInput(f"{path} cannot be read: {source_files.cause(ValueError(_LAYOUT), head)}")
        if named:
            raise InvalidInput(f"{path} is empty" if not head else f"{path} holds no messages of {titles()}")
        if not head:
            self.empty.append(path)
        elif head.startswith(_PACKED):
            self.skipped[path] = f"{path} is compressed: give it its suffix, or unpack it"
        elif source_files.has_usage(sample) or (readable and self._line_sign.search(sample) and b'"message"' in sample):
            self.skipped[path] = f"{path} may be a transcript, but not of a program that rlmlog reads"
        return None

    def _ask_importers(self, path: str, record: dict[str, Any]) -> SourceFile | None:
        for name, importer in self.importers.items():
            try:
                found = importer.recognise(path, record)
            except (LookupError, TypeError, AttributeError):
                if importer.checks_itself:
                    raise
                continue  # A plug-in that trips over another program's record must not hide that file.
            if found:
                if not (isinstance(found, SourceFile) and isinstance(found.id, str) and found.path == path):
                    raise InvalidInput(f"{path} was left out: the {name} importer must give SourceFile(path, id: str)")
                found.format = name
                return found
        return None


def _sample(path: str) -> tuple[bytes, bytes]:
    """The file's start, and its end if that can be reached without unpacking it all."""
    with source_files.opened(path) as file:
        head = file.read(_SAMPLE_BYTES)
        if len(head) < _SAMPLE_BYTES or path != source_files.unpacked_name(path):
            return head, b""
        file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, len(head)))
        return head, file.read()


def _any_of(signs: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(filter(None, signs)))
