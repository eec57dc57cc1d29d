"""Puts a source's files on record, and notices when they no longer say what was imported from them.

A file that still begins with the bytes on record has only grown, wherever it now lies. For any other, the source's
steps are compared with the log's, since many programs rewrite their files. Digests are in an event's body, and an
erasure blanks them, as they could confirm a guess at the text.
"""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256

import msgspec
from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.discovery import fingerprint
from rlmlog.adapters.importers.logged_steps import LoggedSteps
from rlmlog.adapters.importers.session_links import LIVE
from rlmlog.adapters.importers.steps import Source, SourceAgent
from rlmlog.adapters.importers.values import digest

_CHUNK = 2**18
_LISTED = 10


class FileRecord(Struct, frozen=True):
    """The size and the digest of a compressed file are those of what it unpacks to."""

    path: str
    size: int
    sha256: str


class Audit(Struct):
    path: str = ""
    files: list[FileRecord] = []
    findings: list[str] = []
    is_news: bool = False
    """Whether there are findings, or the files hold other bytes than those on record."""


def stamp_of(source: Source) -> str:
    """Changes when the files may have. An edit can keep a file's size and modification time, but not its ctime."""
    times = []
    for path in [*(file.path for file in source.files if not file.digest), *source.beside]:
        with suppress(OSError):
            times.append(os.stat(path).st_ctime_ns)
    return fingerprint(source) + digest(times)[:8]


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def audit(source: Source, agents: list[SourceAgent], logged: LoggedSteps, *, only_appends: bool) -> Audit:
    data = (logged.imports[-1].body.data if logged.imports else None) or {}
    main, recorded = _printable(source.files[0].path), []
    with suppress(msgspec.ValidationError):  # An erasure may have changed its keys.
        recorded = msgspec.convert(data.get("files", []), list[FileRecord])
    logged.erasures.learn(data.get("path", ""), main)
    files, broken, absent = _read(source, recorded)
    findings, elsewhere, mask = [], [], logged.erasures.mask_parts
    for was in absent:
        if was.size and os.path.isfile(was.path) and not os.path.getsize(was.path):
            findings.append(f"{was.path} was shortened: it is empty.")
        elif os.path.exists(was.path):  # It was not among the files that this import was given.
            elsewhere.append(was)
        else:
            findings.append(f"{was.path} has vanished since it was imported.")
    for was, now in broken if only_appends else ():
        if now.size < was.size:
            findings.append(f"{now.path} was edited or shortened: it has {now.size:,} bytes of {was.size:,}.")
        elif was.sha256:
            findings.append(f"{now.path} was edited: it no longer begins with the bytes that were imported.")
    # What an agent appended as it ran was not read from these files.
    is_live = bool(logged.imports) and logged.imports[-1].fingerprint.startswith(LIVE)
    if logged.events and (broken or not (recorded or is_live)):
        found, path = logged.compare(agents), broken[0][1].path if broken else main
        said = [f"{path} was edited: it now differs from {_events(found.edited)}."] if found.edited else []
        # Without a record of the files, an agent's absence may only mean that its file was not given.
        if found.removed and not elsewhere and (recorded or not any(agent.missing for agent in agents)):
            said.append(f"{path} was shortened: it no longer has {_events(found.removed)}.")
        # The log keeps the first wording, so a difference stays however the source grows.
        told = {line for event in logged.imports for line in event.text.split("\n")}
        findings += [one for one in said if mask(one) not in told]
    if logged.has_erasures:
        files = [FileRecord(mask(one.path), one.size, "") for one in files]
    files += elsewhere
    is_news = bool(findings) or _contents(files) != _contents(recorded)
    return Audit(mask(main), files, list(map(mask, findings)), is_news)


def _contents(files: list[FileRecord]) -> Counter[tuple[int, str]]:
    return Counter((one.size, one.sha256) for one in files)


def _events(seqs: list[int]) -> str:
    more = f" and {len(seqs) - _LISTED:,} more" * (len(seqs) > _LISTED)
    return f"event{'s' * (len(seqs) > 1)} {', '.join(map(str, seqs[:_LISTED]))}{more}"


def _read(
    source: Source, recorded: list[FileRecord]
) -> tuple[list[FileRecord], list[tuple[FileRecord, FileRecord]], list[FileRecord]]:
    """The files as they are; each record that its file does not bear out, with that file; and those with no file."""
    paths = {_printable(path): path for path in (*(file.path for file in source.files), *source.beside)}
    in_place = {was.path: was for was in recorded if was.path in paths}
    away = [was for was in recorded if was.path not in paths]
    files, broken, arrivals, shared = [], [], [], [file for file in source.files if file.digest]
    for shown, path in paths.items():
        was, beginnings = in_place.get(shown), set[str]()
        if parts := [file for file in shared if file.path == path]:
            digests = [part.digest for part in parts]  # A database has a part for each agent.
            whole = sha256("".join(sorted(digests)).encode()).hexdigest() if parts[1:] else digests[0]
            now = FileRecord(shown, sum(part.size for part in parts), whole)
        elif hashed := _hash(path, {one.size for one in ([was] if was else away)}):
            now, beginnings = FileRecord(shown, *hashed[:2]), hashed[2]
        else:
            away += [was] if was else []
            continue
        files.append(now)
        beginnings.add(now.sha256)
        if was and was.sha256 not in beginnings:
            broken.append((was, now))
        elif not was:
            moved = next((one for one in away if one.sha256 in beginnings), None)
            away = [one for one in away if one is not moved]
            arrivals += [] if moved else [now]
    absent = []
    for was in away:
        if successor := _successor(was, arrivals, is_main=was is recorded[0]):
            arrivals.remove(successor)
            broken.append((was, successor))
        else:
            absent.append(was)
    return files, broken, absent


def _successor(was: FileRecord, arrivals: list[FileRecord], *, is_main: bool) -> FileRecord | None:
    """The file that has taken the place of one that moved and changed: a namesake, or the new main file."""
    name = source_files.stem(was.path)
    namesake = next((one for one in arrivals if source_files.stem(one.path) == name), None)
    return namesake or (arrivals[0] if is_main and arrivals else None)


def _hash(path: str, cuts: Collection[int]) -> tuple[int, str, set[str]] | None:
    """The file's size and digest, and the digests of its beginnings of these sizes. None if it cannot be opened."""
    hasher, size, beginnings = sha256(), 0, set()
    try:
        # What is cut short or wrongly compressed has a gap of its own.
        with suppress(*source_files.CANNOT_UNPACK), source_files.opened(path) as file:
            for cut in [*sorted(cuts), None]:
                while chunk := file.read(_CHUNK if cut is None else min(_CHUNK, cut - size)):
                    hasher.update(chunk)
                    size += len(chunk)
                beginnings.add(hasher.hexdigest())
    except OSError:
        return None
    return size, hasher.hexdigest(), beginnings
