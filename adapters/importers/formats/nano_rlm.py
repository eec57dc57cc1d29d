"""Imports nano-rlm: one folder for each agent, inside its parent's.

It records usage only as one total for each agent, written when that agent ends.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.exit_codes import shows_exception, shows_failure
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
)
from rlmlog.adapters.importers.values import (
    Moment,
    content,
    label,
    model_name,
    moment,
    session_id,
    tool_call,
    workplace,
)
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT
from rlmlog.core.metering import inclusive_usage
from rlmlog.core.usage import SUMMED, UNSPLIT

META = "meta.json"
_LOG = "messages.jsonl"
_INNER_CALLS = "programmatic_tool_calls.jsonl"


_Usage = dict[str, Any]


class _Meta(Struct):
    session_id: str | int | None = None
    model: str | None = None
    status: str = ""
    start_time: Moment = None
    prompt_preview: str = ""
    cwd: Any = None
    usage: _Usage | None = None


class _Call(Struct):
    name: str
    args: Any = None


class _Line(Struct):
    type: str = "programmatic_tool_call"
    timestamp: Moment = None
    content: Any = None
    tool_calls: list[_Call] | None = None
    child_dir: str = ""
    summary: str = ""
    reason: str = ""
    usage: _Usage | None = None


_META = source_files.decoder(_Meta)
_LINE = source_files.decoder(_Line)


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    """An agent's folder is recognised by its meta.json or its messages.jsonl, since either may be missing."""
    is_meta = {"session_id", "depth", "start_time"} <= record.keys()
    if not is_meta and not (record.get("type") in ("assistant", "tool_result") and "turn" in record):
        return None
    folder = root = Path(path).parent
    while root.name.startswith("sub-") and any((root.parent / name).exists() for name in (META, _LOG)):
        root = root.parent
    try:
        id = str(source_files.read_document(str(root / META), source_files.OBJECT)["session_id"])
    except (InvalidInput, KeyError):
        id = root.name
    line = folder.relative_to(root).parts
    return SourceFile(path, "/".join((*line, META if is_meta else _LOG)), session_id(id), details=(str(root), line))


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    yield from ((Path(found.details[0]), f"**/{name}") for name in (META, _LOG))


def group(found: list[SourceFile]) -> list[Source]:
    by_root = defaultdict(list)
    for file in sorted(found, key=lambda file: file.details[1]):
        by_root[str(file.parent)].append(file)
    return [Source(root, members) for root, members in by_root.items()]


def read(source: Source) -> Transcript:
    paths = {file.id: file.path for file in source.files}
    folders = {file.details[1]: Path(file.path).parent for file in source.files}
    agents: dict[tuple[str, ...], SourceAgent] = {(): SourceAgent()}

    def member(line: tuple[str, ...], named_in: str) -> SourceAgent:
        if line not in agents:
            parent, id = member(line[:-1], named_in), label(line[-1])
            taken = any(agent.id == id for agent in agents.values())
            lost = f"{named_in}: the files of {line[-1]} were not found"
            agents[line] = SourceAgent(label("/".join(line)) if taken else id, parent.id, missing=lost)
        return agents[line]

    home = None
    for line, folder in folders.items():
        agent = member(line, str(folder))
        agent.missing = ""
        meta, log = (paths.get("/".join((*line, name)), str(folder / name)) for name in (META, _LOG))
        reader = _Reader(agent, meta, log)
        home = home or reader.workplace
        if line and agent.tool_call is None and (calls := agents[line[:-1]].calls_until(agent.started_at)):
            agent.tool_call = calls[-1].id
        for child, (call, place) in reader.spawns.items():
            member((*line, child), place).tool_call = call
    remark = "nano-rlm drops cached-token counts, so all input is priced as cache reads and the cost is a lower bound."
    return Transcript(list(agents.values()), [remark], workplace=home)


class _Reader:
    def __init__(self, agent: SourceAgent, meta_path: str, log: str) -> None:
        self._agent, self._log = agent, log
        self.spawns: dict[str, tuple[str | None, str]] = {}
        self._open: deque[str] = deque()
        self._answered: str | None = None
        self._usage: _Usage | None = None
        self._at, self._finished = "", False
        try:
            meta = source_files.read_document(meta_path, _META)
        except InvalidInput as error:
            meta = _Meta()
            agent.gap("meta", missing.UNREAD_FILE, str(error))
        agent.model, agent.started_at = model_name(meta.model), moment(meta.start_time)
        self.workplace = workplace(meta.cwd)
        if agent.parent:
            agent.alone = session_id(str(meta.session_id or Path(log).parent.name))
        if prompt := meta.prompt_preview:
            first = MessageStep(f"{ROOT}/task", agent.started_at, "user", Content(prompt))
            agent.steps.append(agent.task(agent.started_at, prompt) if agent.parent else first)
        source_files.read_lines(log, _LINE, agent, self._take)
        if (inner := Path(log).with_name(_INNER_CALLS)).exists():
            source_files.read_lines(str(inner), _LINE, SourceAgent(), self._take_inner_call)
        stated = meta.usage or self._usage
        usage, terms, *_ = inclusive_usage(stated)
        if stated:
            # A total that does not say how much was cached has no exact cost.
            terms = {SUMMED: 1, **({} if usage.cache_read else {UNSPLIT: 1}), **(terms or {})}
            agent.steps.append(ReplyStep(f"{agent.id}/usage", self._at, [], agent.model, usage, terms=terms))
        if not (usage.total_tokens and (self._finished or meta.status != "running")):
            problem = f"{meta_path}: this agent failed, was killed or still runs, and wrote no total"
            agent.gap("usage", missing.NO_USAGE, problem)

    def _take(self, line: _Line, number: int, raw: bytes) -> None:
        agent, at = self._agent, moment(line.timestamp)
        key, self._at, self._finished = agent.key(label(line.type)), at, line.type == "done"
        if line.type == "assistant":
            said = content(line.content)
            calls = line.tool_calls or ()
            said.calls = tuple(tool_call(agent.key("call"), call.name, call.args) for call in calls)
            self._open = deque(call.id for call in said.calls)
            agent.steps.append(ReplyStep(key, at, [said], agent.model, usage=None))
        elif line.type == "tool_result":
            self._answered = self._open.popleft() if self._open else None
            said = content(line.content)
            failed = shows_exception(said.text) or shows_failure(said.text)
            agent.steps.append(ResultStep(key, at, self._answered or key, said, failed))
        elif line.type == "sub_spawn":
            self.spawns[Path(line.child_dir).name] = (self._answered, f"{self._log}:{number}")
        elif line.type == "compaction":
            agent.steps.append(CompactionStep(key, at, line.summary))
        elif line.type == "done":
            self._usage = line.usage
            agent.steps.append(EndStep(key, at, "done"))
        elif line.type == "prompt_rollback":
            agent.steps.append(EndStep(key, at, "failed" if line.reason == "error" else "cancelled", line.reason))
        else:
            source_files.keep(agent, key, at, line.type, raw, f"{self._log}:{number}")

    def _take_inner_call(self, line: _Line, number: int, raw: bytes) -> None:
        agent = self._agent
        source_files.keep(agent, agent.key("inner"), moment(line.timestamp), line.type, raw, "", is_known=True)
