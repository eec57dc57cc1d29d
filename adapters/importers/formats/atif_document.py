"""The shape of an ATIF 1.x document, the ids of its steps, and the files that it refers to."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.atif_metrics import Metrics
from rlmlog.adapters.importers.steps import repeated_key
from rlmlog.adapters.importers.values import Count, Moment, content, digest, moment, session_id


class Reference(Struct):
    trajectory_id: str | None = None
    trajectory_path: str | None = None
    session_id: str | None = None


class _Result(Struct):
    content: Any = None
    source_call_id: str | None = None
    subagent_trajectory_ref: list[Reference] | None = None
    extra: Any = None


class _Observation(Struct):
    results: list[_Result] = []


class _Call(Struct):
    tool_call_id: str
    function_name: str
    arguments: Any = None


class DocumentStep(Struct):
    step_id: int
    source: Literal["system", "user", "agent"]
    message: Any = None
    timestamp: Moment = None
    model_name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    observation: _Observation | None = None
    metrics: Metrics | None = None
    is_copied_context: bool | None = False
    llm_call_count: Count = None
    extra: dict[str, Any] | None = None
    rlmlog_repeats: int = 0
    """How many earlier steps have its number, time and source. Its document sets this."""

    @property
    def results(self) -> list[_Result]:
        return self.observation.results if self.observation else []

    @property
    def mark(self) -> str:
        """Tells this step from the same step of another run.

        It ends up in the session's id, which cannot be erased, so it uses at most the length of the text.
        """
        return self.key if self.timestamp else f"{self.key}-{len(content(self.message).text)}"

    @property
    def key(self) -> str:
        """The step's id for a repeated import. It leaves out the text, so that an edited step is not a new one."""
        return repeated_key(digest((self.step_id, moment(self.timestamp), self.source))[:8], self.rlmlog_repeats)


def _prompt_tokens(step: DocumentStep) -> int | None:
    count = (step.metrics or {}).get("prompt_tokens")
    return None if count is None else int(count)


class _Identity(Struct):
    name: str = ""
    version: Any = ""
    extra: Any = None
    model_name: str | None = None


class Document(Struct):
    agent: _Identity
    steps: list[DocumentStep]
    schema_version: str = "ATIF-v1"
    session_id: str | None = None
    trajectory_id: str | None = None
    final_metrics: Metrics | None = None
    continued_trajectory_ref: str | None = None
    subagent_trajectories: "list[Document] | None" = None
    extra: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        seen: Counter[object] = Counter()
        for step in self.steps:
            identity = step.step_id, moment(step.timestamp), step.source
            step.rlmlog_repeats = seen[identity]
            seen[identity] += 1

    def marks(self, counted: bool = True) -> list[object]:
        return [
            (step.mark, _prompt_tokens(step) if counted else None, [c.tool_call_id for c in step.tool_calls or ()])
            for step in self.steps
        ]

    def session(self, *, counted: bool = True) -> str:
        """The id to import this as. ATIF's `session_id` is not unique, so a digest of the opening steps is added."""
        opening = next((count for count, step in enumerate(self.steps, 1) if step.source == "agent"), 1)
        name = session_id(self.session_id or self.trajectory_id or "atif")[:100]
        return f"{name}-{digest((self.trajectory_id, self.marks(counted)[:opening]))[:8]}"

    def paths(self) -> Iterator[str | None]:
        yield self.continued_trajectory_ref
        for step in self.steps:
            for result in step.results:
                yield from (reference.trajectory_path for reference in result.subagent_trajectory_ref or ())
        for child in self.subagent_trajectories or ():
            yield from child.paths()


_DOCUMENT = source_files.decoder(Document)


def read_document(path: str) -> Document:
    return source_files.read_document(path, _DOCUMENT)


def file_name(reference: str) -> str:
    return reference.replace("\\", "/").rpartition("/")[2]


def beside(path: str, reference: str | None) -> str | None:
    """The file that a reference names, or None unless it is under the referring file's folder.

    Stored paths go stale when files are moved, so the bare file name is tried as well.
    """
    folder = os.path.dirname(path)
    for name in (reference, file_name(reference)) if reference else ():
        target = os.path.realpath(os.path.join(folder, name))
        if Path(target).is_relative_to(folder) and os.path.isfile(target):
            return target
    return None
