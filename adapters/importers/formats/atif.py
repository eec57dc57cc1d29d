"""Imports ATIF 1.x: one JSON document for each agent, with children embedded or in files beside it."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.atif_extras import has_failed, workplace_of
from rlmlog.adapters.importers.formats.atif_metrics import Metrics, charge, final_charge
from rlmlog.adapters.importers.stated_totals import dollars_beyond, paid_replies, spent
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    Content,
    EndStep,
    MessageStep,
    ReplyStep,
    ResultStep,
    Source,
    SourceAgent,
    SourceFile,
    Transcript,
    repeated_key,
)
from rlmlog.adapters.importers.values import (
    Count,
    Moment,
    content,
    digest,
    label,
    model_name,
    moment,
    session_id,
    tool_call,
)
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT
from rlmlog.core.usage import Usage, total


class _Reference(Struct):
    trajectory_id: str | None = None
    trajectory_path: str | None = None
    session_id: str | None = None


class _Result(Struct):
    content: Any = None
    source_call_id: str | None = None
    subagent_trajectory_ref: list[_Reference] | None = None
    extra: Any = None


class _Observation(Struct):
    results: list[_Result] = []


class _Call(Struct):
    tool_call_id: str
    function_name: str
    arguments: Any = None


class _Step(Struct):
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


def _prompt_tokens(step: _Step) -> int | None:
    count = (step.metrics or {}).get("prompt_tokens")
    return None if count is None else int(count)


class _Identity(Struct):
    name: str = ""
    version: Any = ""
    extra: Any = None
    model_name: str | None = None


class _Document(Struct):
    agent: _Identity
    steps: list[_Step]
    schema_version: str = "ATIF-v1"
    session_id: str | None = None
    trajectory_id: str | None = None
    final_metrics: Metrics | None = None
    continued_trajectory_ref: str | None = None
    subagent_trajectories: "list[_Document] | None" = None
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


_DOCUMENT = source_files.decoder(_Document)


def _beside(path: str, reference: str | None) -> str | None:
    """The file that a reference names, or None unless it is under the referring file's folder.

    Stored paths go stale when files are moved, so the bare file name is tried as well.
    """
    folder = os.path.dirname(path)
    for name in (reference, reference.replace("\\", "/").rpartition("/")[2]) if reference else ():
        target = os.path.realpath(os.path.join(folder, name))
        if Path(target).is_relative_to(folder) and os.path.isfile(target):
            return target
    return None


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    heading = meta if isinstance(meta := record.get("meta"), dict) and record.get("type") == "meta" else record
    if not str(version := heading.get("schema_version")).startswith("ATIF-"):
        return None
    if not str(version).startswith("ATIF-v1"):
        raise InvalidInput(
            f"{path} is {version!s:.40}, and rlmlog reads ATIF 1.x: convert it with atif migrate --to v1"
        )
    document = source_files.read_document(path, _DOCUMENT)
    references = [_beside(path, one) for one in document.paths()]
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


def read(source: Source) -> Transcript:
    reader, path = _Reader(), source.files[0].path
    reader.agent(SourceAgent(), document := source_files.read_document(path, _DOCUMENT), path)
    home = workplace_of(document.agent.extra) or workplace_of(document.extra)
    return Transcript(list(reader.agents.values()), reader.remarks, reader.continuations, workplace=home)


class _Reader:
    def __init__(self) -> None:
        self.agents: dict[str, SourceAgent] = {}
        self.remarks: list[str] = []
        self.continuations: list[str] = []
        self._paths: set[str] = set()

    def agent(self, agent: SourceAgent, document: _Document, path: str) -> Usage:
        """Read the agent with its continuations and descendants, and return what they all spent."""
        self.agents[agent.id] = agent
        agent.name, agent.model = document.agent.name, model_name(document.agent.model_name)
        agent.alone = document.session() if agent.parent else ""
        below, segment = [], 0
        while True:
            self._paths.add(path)
            embedded: dict[str, _Document] = {}
            for number, child in enumerate(document.subagent_trajectories or ()):
                id = child.trajectory_id or str(number)
                while id in embedded:
                    id += f"+{number}"
                embedded[id] = child
            for step in document.steps:
                if not (segment and step.is_copied_context):
                    below += self._step(agent, step, f"{agent.id}/{segment}/{step.key}", embedded, path)
            for id in list(embedded):
                below += self._child(agent, _Reference(id), embedded, path, SourceAgent())
            following = self._open(agent, path, document.continued_trajectory_ref)
            if following is None:
                status: Any = (document.extra or {}).get("status")
                # A deleted child's trajectory may be imported alone, and a root cannot be deleted.
                if status in ("done", "failed", "cancelled") or (status == "deleted" and agent.parent):
                    agent.steps.append(EndStep(f"{agent.id}/{len(agent.steps)}/{status}", "", status))
                return self._reconcile(agent, document.final_metrics, total(below), path)
            (document, path), segment = following, segment + 1
            self.continuations.append(document.session())

    def _open(self, agent: SourceAgent, path: str, reference: str | None) -> tuple[_Document, str] | None:
        target = _beside(path, reference)
        if reference is None or target in self._paths:
            return None
        try:
            if target is not None:
                return source_files.read_document(target, _DOCUMENT), target
            problem = f"{path}: {reference} was not found in this file's folder"
        except InvalidInput as error:
            problem = str(error)
        if agent.steps:
            agent.gap("continuation", missing.UNREAD_FILE, problem)
        else:
            agent.missing = problem
        return None

    def _step(
        self, agent: SourceAgent, step: _Step, key: str, embedded: dict[str, _Document], path: str
    ) -> list[Usage]:
        at, said, steps = moment(step.timestamp), content(step.message), agent.steps
        management = (step.extra or {}).get("context_management")
        if step.source == "agent":
            said.thinking = step.reasoning_content or ""
            said.calls = tuple(tool_call(c.tool_call_id, c.function_name, c.arguments) for c in step.tool_calls or ())
            usage, terms, *_ = charge(step.metrics, step.llm_call_count)
            is_paid = not step.is_copied_context and (step.metrics is not None or step.llm_call_count != 0)
            model = model_name(step.model_name) or agent.model
            place = workplace_of(step.extra)
            steps.append(ReplyStep(key, at, [said], model, usage if is_paid else None, terms=terms, workplace=place))
            if is_paid and not usage.complete and "metrics" not in agent.gaps:
                problem = f"{path}: step {step.step_id} is a call whose usage is not fully on record"
                agent.gap("metrics", missing.IN_USAGE, problem)
        elif (step.extra or {}).get("event") == "gap":
            agent.gap(key, missing.UNSTATED, f"{path}: step {step.step_id}: {said.text}")
        elif isinstance(management, dict) and management.get("boundary") == "replace":
            summary = "\n".join(filter(None, (content(result.content).text for result in step.results)))
            steps += [MessageStep(key, at, "system", said), CompactionStep(f"{key}/summary", at, summary or said.text)]
        elif step.source == "user" and agent.parent and not steps and not said.blocks:
            steps.append(agent.task(at, said.text))
        else:
            steps.append(MessageStep(key, at, "user" if step.source == "user" else "system", said))
        below, after = [], steps[-1] if steps else MessageStep(key, at, "system", said)
        for number, result in enumerate(step.results):
            # Some agents leave the id out where there is only one call to answer.
            only = said.calls[0].id if len(said.calls) == 1 else None
            call = label(result.source_call_id) if result.source_call_id else only
            for reference in () if step.is_copied_context else result.subagent_trajectory_ref or ():
                below += self._child(agent, reference, embedded, path, SourceAgent(tool_call=call, after=after.key))
            if not isinstance(after, CompactionStep) and (call or content(result.content) != Content()):
                output = content(result.content)
                failed = has_failed(output.text, result.extra, step.extra if len(step.results) == 1 else None)
                steps.append(ResultStep(f"{key}/{number}", "", call or key, output, failed))
        return below

    def _child(
        self, parent: SourceAgent, to: _Reference, embedded: dict[str, _Document], path: str, child: SourceAgent
    ) -> list[Usage]:
        file_name = to.trajectory_path and to.trajectory_path.replace("\\", "/").rpartition("/")[2]
        child.id, child.parent = label(to.trajectory_id or file_name or to.session_id or "child"), parent.id
        document = embedded.pop(to.trajectory_id or "", None)
        found = (document, path) if document else self._open(child, path, to.trajectory_path)
        if found is None and not child.missing and (to.trajectory_path or child.id in self.agents):
            return []  # A second reference to one child.
        if child.id in self.agents:
            child.id = parent.key(child.id)
        if found is not None:
            return [self.agent(child, *found)]
        child.missing = child.missing or f"{path}: the trajectory {child.id} is neither embedded nor given a path"
        self.agents[child.id] = child
        return []

    def _reconcile(self, agent: SourceAgent, totals: Metrics | None, below: Usage, path: str) -> Usage:
        """Check the steps' usage against `final_metrics`, and return what the agent and its descendants spent.

        `final_metrics` may or may not include the children, so it is billed only if no step has any usage.
        """
        own = spent(replies := paid_replies([agent]))
        (stated, terms, *_), known = final_charge(totals), own + below
        is_all = bool(stated.total_tokens and not known.total_tokens)
        # Without usage it takes back what an earlier import billed, before the steps had theirs.
        agent.steps.append(ReplyStep(f"{agent.id}/usage", "", [], agent.model, stated if is_all else None, terms=terms))
        if is_all:
            for reply in replies:
                reply.usage = None
            agent.gaps.pop("metrics", None)
            return stated
        family = [agent] if agent.parent else self.agents.values()
        if unknown := [one.reason for one in stated.missing if one.code == missing.UNKNOWN_FIELD]:
            agent.gap("final_metrics", unknown[0], f"{path}: final_metrics has a field that rlmlog does not know")
        if stated.total_tokens > known.total_tokens:
            output = stated.output - known.output
            problem = (
                f"{path}: final_metrics has {stated.total_tokens - known.total_tokens - output:,} input and {output:,} "
                "output tokens that no step accounts for. They are unattributed, and left out of the total"
            )
            agent.gap("unattributed", missing.STATED_TOTAL, problem)
        elif (agent.parent is None or not below.total_tokens) and (
            beyond := dollars_beyond(float(stated.cost_usd or 0), paid_replies(family))
        ):
            problem = f"{path}: final_metrics has ${beyond:,.4f} that no step accounts for"
            agent.gap("unattributed", missing.STATED_TOTAL, problem)
        elif stated.total_tokens and stated.total_tokens < known.total_tokens and agent.parent is None:
            why = (
                "it leaves out the children" if stated.total_tokens == own.total_tokens else "its steps add up to more"
            )
            short = known.total_tokens - stated.total_tokens
            self.remarks.append(
                f"The trajectory's own total is {short:,} tokens ({short / known.total_tokens:.1%}) short: {why}."
            )
        elif agent.parent is None and (
            beyond := dollars_beyond(float(stated.cost_usd or 0), paid_replies(family), sign=-1)
        ):
            self.remarks.append(f"The trajectory's own total is ${beyond:,.4f} below the cost of its steps.")
        return known
