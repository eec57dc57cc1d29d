"""Imports Claude Code: one file for each session, with children inside it, beside it or in `<session>/subagents`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.steps import (
    CompactionStep,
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
    UUID,
    Count,
    Dollars,
    Moment,
    content,
    label,
    model_name,
    moment,
    money,
    session_id,
)
from rlmlog.core.events import ROOT, Status
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage

_SPAWNING_TOOLS = ("Task", "Agent")
_NOTIFICATION = re.compile(r"<task-id>([^<]*)</task-id>.{0,2000}?<status>([^<]*)</status>", re.DOTALL)
_OUTCOMES: dict[str, Status] = {"completed": "done", "failed": "failed", "killed": "cancelled", "stopped": "cancelled"}
_LAST_WORDS = ("end_turn", "stop_sequence", "refusal")


class _CacheWrites(Struct, gc=False):
    ephemeral_1h_input_tokens: Count = 0


class _Usage(Struct, gc=False):
    input_tokens: Count = 0
    output_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    cache_creation: _CacheWrites | None = None

    def buckets(self, complete: bool, cost: float | None = None) -> Usage:
        read, written = self.cache_read_input_tokens or 0, self.cache_creation_input_tokens or 0
        stated = None if cost is None else money(cost)
        return Usage(self.input_tokens or 0, self.output_tokens or 0, read, written, stated, complete)


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: Any = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Outcome(Struct, rename="camel", gc=False):
    """A line's `toolUseResult`. Its shape differs from tool to tool, so the fields are checked only when used."""

    agent_id: Any = None
    status: Any = None
    usage: Any = None


class _Line(Struct, rename="camel", gc=False):
    type: str
    uuid: str | None = None
    parent_uuid: str | None = None
    timestamp: Moment = None
    is_sidechain: bool | None = False
    agent_id: str | None = None
    subtype: str | None = None
    is_compact_summary: bool | None = False
    is_api_error_message: bool | None = False
    cost_usd: Dollars = field(default=None, name="costUSD")
    message: _Message | str | None = None
    tool_use_result: _Outcome | list[Any] | str | float | bool | None = None


class _Spawn(Struct):
    """A call of the spawning tool, and what its result said of the child."""

    caller: SourceAgent
    at: str
    place: str
    prompt: str
    name: str
    child: str | None = None
    failed: bool = False
    last_call: Usage | None = None
    ending: EndStep | None = None


_LINE = source_files.decoder(_Line)


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    session = record.get("sessionId")
    if not isinstance(session, str) or "type" not in record or not ("uuid" in record or "message" in record):
        return None
    stem = Path(path).stem
    if record.get("isSidechain") and (record.get("agentId") or stem.startswith("agent-")):
        return SourceFile(path, label(str(record.get("agentId") or stem.removeprefix("agent-"))), session)
    # A resumed session may open with lines that still carry the id of the one that it copied.
    return SourceFile(path, stem if UUID.fullmatch(stem) else session)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    path, session = Path(found.path), session_id(found.parent or found.id)
    project = next((folder.parent for folder in path.parents if folder.name == session), path.parent)
    yield from ((project, pattern) for pattern in (f"{session}.jsonl", f"{session}/**/*.jsonl", "agent-*.jsonl"))


def group(found: list[SourceFile]) -> list[Source]:
    by_session = defaultdict(list)
    for file in sorted(found, key=lambda file: (True, 0) if file.parent else (False, file.modified_ns)):
        by_session[session_id(file.parent or file.id)].append(file)
    return [Source(session, members) for session, members in by_session.items()]


def first_call(source: Source) -> tuple[str, str] | None:
    """The id and time of the first model call. A copied session does not name its original, but shares this call."""
    with suppress(OSError, *source_files.UNREADABLE):
        for record in source_files.records(source.files[0].path, None):
            message = record.get("message")
            if isinstance(message, dict) and message.get("usage") and message.get("model") != "<synthetic>":
                return label(message["id"]), moment(record.get("timestamp"))
    return None


def read(source: Source) -> Transcript:
    reader = _Reader()
    if source.files[0].parent:
        reader.root.missing = f"{source.files[0].path}: the transcript of its session was not found"
    for file in source.files:
        reader.read(file)
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self.root = self._holder = SourceAgent()
        self._agents = {ROOT: self.root}
        self._path = ""
        self._owners: dict[str, SourceAgent] = {}
        self._replies: dict[str, tuple[SourceAgent, ReplyStep, str, int]] = {}
        self._spawns: dict[str, _Spawn] = {}
        self._prompts: dict[str, str] = {}
        self._compactions: list[tuple[SourceAgent, CompactionStep, str]] = []
        self._inline = self.root

    def read(self, file: SourceFile) -> None:
        self._path = file.path
        self._holder = self._child(file.id) if file.parent else self.root
        if file.parent:
            # The .meta.json file is optional: most versions write none, and the parent's lines give the same link.
            with suppress(ValueError):
                call = source_files.read_document(
                    file.path.removesuffix(".jsonl") + ".meta.json", source_files.OBJECT
                ).get("toolUseId")
                self._holder.tool_call = label(call) if isinstance(call, str) else None
        source_files.read_lines(file.path, _LINE, self._holder, self._take)

    def _child(self, id: str) -> SourceAgent:
        if id not in self._agents:
            self._agents[id] = SourceAgent(id, ROOT)
        return self._agents[id]

    def _take(self, line: _Line, number: int, raw: bytes) -> None:
        kind, message, agent = line.type, line.message, self._holder
        # A progress line is a copy of what a child or a tool writes elsewhere.
        if kind == "progress" or line.uuid in self._owners:
            return
        if line.is_sidechain and agent is self.root:
            agent = self._inline = self._sidechain(line)
        if line.uuid:
            self._owners[line.uuid] = agent
        if kind == "assistant" and isinstance(message, _Message):
            self._assistant(agent, line, message, number)
            return
        key, at = label(line.uuid) if line.uuid else agent.key(label(kind)), moment(line.timestamp)
        if kind == "user" and isinstance(message, _Message):
            self._user(agent, key, at, line, message, number)
        else:
            agent.steps.append(source_files.note(key, at, line.subtype or kind, raw))
            # A notification that was only queued, and perhaps never shown to the model, still says that a child ended.
            if b"<task-notification>" in raw:
                self._notified(key, at, raw.decode(errors="replace"))

    def _sidechain(self, line: _Line) -> SourceAgent:
        if line.agent_id:
            return self._child(label(line.agent_id))
        if line.parent_uuid is None and line.type == "user":
            return self._child(label(f"sidechain:{line.uuid}"))
        return self._owners.get(line.parent_uuid or "", self._inline)

    def _assistant(self, agent: SourceAgent, line: _Line, message: _Message, number: int) -> None:
        part, id, stop = content(message.content), message.id or line.uuid or agent.key("reply"), message.stop_reason
        known = self._replies.get(id)
        if known is None:
            reply = ReplyStep(label(id), moment(line.timestamp), [part], model_name(message.model), UNKNOWN)
            self._replies[id] = (agent, reply, self._path, number)
            agent.steps.append(reply)
        elif known[0] is agent:
            reply = known[1]
            reply.parts.append(part)
        else:
            return  # Another agent's reply: the transcript of a side question repeats the main history.
        if message.model == "<synthetic>":
            reply.model, reply.usage = None, NOTHING
        elif (usage := message.usage) is not None:
            was = reply.usage or UNKNOWN
            if (output := usage.output_tokens or 0) > was.output or (output == was.output and not was.complete):
                reply.usage = usage.buckets(was.complete or stop is not None, line.cost_usd)
                if usage.cache_creation is not None:
                    reply.cache_write_1h = usage.cache_creation.ephemeral_1h_input_tokens or 0
        for call in part.calls:
            if call.name in _SPAWNING_TOOLS:
                given = source_files.decode(call.arguments.encode(), source_files.OBJECT)
                prompt, name = str(given.get("prompt") or ""), str(given.get("name") or given.get("description") or "")
                self._spawns[call.id] = _Spawn(agent, reply.at, f"{self._path}:{number}", prompt, name)
        if stop in _LAST_WORDS or line.is_api_error_message:
            status: Status = "failed" if line.is_api_error_message else "done"
            if agent.steps[-1].key != (key := f"{reply.key}/end"):
                agent.steps.append(EndStep(key, moment(line.timestamp), status))

    def _user(self, agent: SourceAgent, key: str, at: str, line: _Line, message: _Message, number: int) -> None:
        rest = message.content
        if type(rest) is list:
            rest = []
            for block in message.content:
                if block.get("type") != "tool_result":
                    rest.append(block)
                    continue
                call = label(block["tool_use_id"])
                result = ResultStep(
                    f"{call}/{key[:8]}", at, call, content(block.get("content")), bool(block.get("is_error"))
                )
                agent.steps.append(result)
                if call in self._spawns:
                    self._returned(self._spawns[call], result, line.tool_use_result)
            if not rest:
                return
        said = content(rest)
        if line.is_compact_summary:
            agent.steps.append(compaction := CompactionStep(key, at, said.text))
            self._compactions.append((agent, compaction, f"{self._path}:{number}"))
        elif agent.parent and agent.id not in self._prompts and not said.blocks:
            self._prompts[agent.id] = said.text
            agent.steps.append(agent.task(at, said.text))
        else:
            agent.steps.append(MessageStep(key, at, "user", said))
            if said.text.startswith("[Request interrupted by user"):
                agent.steps.append(EndStep(f"{key}/end", at, "cancelled", "interrupted by the user"))
            elif "<task-notification>" in said.text:
                self._notified(key, at, said.text)

    def _returned(self, spawn: _Spawn, result: ResultStep, outcome: object) -> None:
        spawn.failed = result.failed
        if not isinstance(outcome, _Outcome):
            return
        if isinstance(outcome.agent_id, str):
            spawn.child = label(outcome.agent_id)
        if outcome.usage:
            spawn.last_call = msgspec.convert(outcome.usage, _Usage, strict=False).buckets(True)
        if outcome.status in (None, "completed"):
            spawn.ending = EndStep(f"{result.key}/end", result.at, "failed" if result.failed else "done")

    def _notified(self, key: str, at: str, text: str) -> None:
        """Background shell commands notify too, so only the id of a known child counts."""
        for task, status in _NOTIFICATION.findall(text):
            for spawn in self._spawns.values():
                if spawn.child == task and status in _OUTCOMES:
                    spawn.ending = EndStep(f"{key}/{task}/end", at, _OUTCOMES[status])

    def finish(self) -> Transcript:
        self._match_children()
        for call, spawn in self._spawns.items():
            self._link(call, spawn)
        for agent, reply, path, number in self._replies.values():
            agent.model = agent.model or reply.model
            if reply.usage is not None and not reply.usage.complete and "provisional" not in agent.gaps:
                agent.gaps["provisional"] = (
                    f"{path}:{number}: the final token count of this call was never written, and later calls may "
                    "lack theirs too, so the output is a lower bound"
                )
        recorded = sum(id.startswith("acompact-") for id in self._agents)
        for agent, compaction, place in self._compactions[recorded:]:
            agent.gaps[compaction.key] = f"{place}: the call that wrote this summary has no usage on record"
        return Transcript(list(self._agents.values()))

    def _match_children(self) -> None:
        """Pair each child that no tool result names with its spawning call, by the call's id or else by the prompt.

        Among children with equal prompts, pick the one whose last model call has the usage that the parent reports.
        """
        named = {spawn.child for spawn in self._spawns.values()}
        waiting = defaultdict(list)
        for id, child in self._agents.items():
            if id not in named and child.tool_call in self._spawns:
                self._spawns[child.tool_call].child = id
            elif id not in named and id in self._prompts:
                waiting[self._prompts[id]].append(child)
        for spawn in sorted(self._spawns.values(), key=lambda spawn: (spawn.last_call is None, spawn.failed)):
            if spawn.child is None and (candidates := waiting.get(spawn.prompt)):
                child = next((one for one in candidates if _reported(one, spawn.last_call)), candidates[0])
                spawn.child = child.id
                waiting[spawn.prompt] = [one for one in candidates if one is not child]

    def _link(self, call: str, spawn: _Spawn) -> None:
        lost = f"{spawn.place}: the transcript of the child that this call started was not found"
        if spawn.child is None:
            if not spawn.failed:
                spawn.caller.gaps[call] = lost
            return
        if spawn.child not in self._agents:
            child = self._child(spawn.child)
            child.missing = lost
            child.steps.append(child.task(spawn.at, spawn.prompt))
        child = self._agents[spawn.child]
        # Only the first call that names a child spawned it. Later ones resume it.
        if not child.name:
            child.parent, child.tool_call, child.name = spawn.caller.id, call, spawn.name
        if spawn.last_call and (last := _reported(child, spawn.last_call)):
            last.usage = max(spawn.last_call, last.usage or UNKNOWN, key=lambda usage: usage.output)
        if spawn.ending and not (child.steps and isinstance(child.steps[-1], EndStep)):
            child.steps.append(spawn.ending)


def _reported(child: SourceAgent, stated: Usage | None) -> ReplyStep | None:
    """The child's last call, if that is the one whose usage the parent states."""
    last = next((step for step in reversed(child.steps) if isinstance(step, ReplyStep)), None)
    if last is None or last.usage is None or stated is None:
        return None
    prompts = {(usage.input, usage.cache_read, usage.cache_write) for usage in (last.usage, stated)}
    return last if len(prompts) == 1 else None
