"""Recognises ATIF files, and groups those of one run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers.formats.atif_document import beside, read_document
from rlmlog.adapters.importers.formats.atif_metrics import charge, final_charge
from rlmlog.adapters.importers.steps import Source, SourceFile
from rlmlog.adapters.importers.values import digest
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT
from rlmlog.core.usage import Usage


class DocumentSketch(Struct):
    """What discovery keeps of a document, to group files and to recognise one that was imported before.

    `calls` has the key and usage of each of the root's replies, and `final` the tokens that only its summary states.
    `texts` tell runs apart that are in one import, and are never stored. `uncounted` is the session that it was before
    its steps had metrics.
    """

    marks: list[object]
    references: list[str | None]
    calls: list[tuple[str, Usage | None]]
    final: int
    texts: list[str]
    uncounted: str
    run: str | None
    is_ours: bool

    def continues(self, other: "DocumentSketch") -> bool:
        count = len(other.marks)
        is_another_total = count == len(self.marks) and self.final != other.final and self.final and other.final
        return (self.marks[:count], self.texts[:count]) == (other.marks, other.texts) and not is_another_total


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    heading = meta if isinstance(meta := record.get("meta"), dict) and record.get("type") == "meta" else record
    if not str(version := heading.get("schema_version")).startswith("ATIF-"):
        return None
    if not str(version).startswith("ATIF-v1"):
        raise InvalidInput(
            f"{path} is {version!s:.40}, and rlmlog reads ATIF 1.x: convert it with atif migrate --to v1"
        )
    document = read_document(path)
    references = [beside(path, one) for one in document.paths()]
    calls = [
        (f"{ROOT}/0/{step.key}", charge(step.metrics).usage if step.metrics else None)
        for step in document.steps
        if step.source == "agent"
    ]
    outline = DocumentSketch(
        document.marks(),
        references,
        calls,
        0 if any(usage for _, usage in calls) else final_charge(document.final_metrics).usage.total_tokens,
        # An edited step with a time is still the same step.
        [
            "" if step.timestamp else digest((step.message, step.model_name or document.agent.model_name))
            for step in document.steps
        ],
        document.session(counted=not all(step.timestamp for step in document.steps)),
        document.session_id,
        str(document.agent.version).startswith("rlmlog "),
    )
    return SourceFile(path, path, document.session(), details=outline)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    yield Path(found.path).parent, "*.json"


def group(found: list[SourceFile]) -> list[Source]:
    by_path = {file.path: file for file in found}
    referred = {path for file in found for path in file.details.references if path != file.path}
    sources: dict[str, list[Source]] = {}
    covered: set[str] = set()
    for root in sorted(found, key=lambda file: (file.path in referred, -len(file.details.marks), file.path)):
        if root.path in covered:
            continue
        paths = [root.path]
        for path in paths:
            paths += (
                dict.fromkeys(one for one in by_path[path].details.references if one and one not in paths)
                if path in by_path
                else ()
            )
        covered.update(paths)
        runs = sources.setdefault(str(root.parent), [])
        if not any(one.files[0].details.continues(root.details) for one in runs):
            members = [by_path[path] for path in paths if path in by_path]
            runs.append(Source(str(root.parent), members, [path for path in paths if path not in by_path]))
    return [source for runs in sources.values() for source in runs]
