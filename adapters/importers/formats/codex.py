"""Imports Codex CLI: one rollout file for each thread. A child names its parent in its first line."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    Content,
    EndStep,
    MailStep,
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
    Moment,
    content,
    label,
    model_name,
    moment,
    session_id,
    tool_call,
)
from rlmlog.core.events import ROOT, Status
from rlmlog.core.text import plain
from rlmlog.core.usage import UNKNOWN, Usage

_FOLDERS = ("sessions", "archived_sessions")
_LINE_TYPES = ("session_meta", "turn_context", "response_item", "event_msg")
_ENDINGS: dict[str, Status] = {"task_complete": "done", "turn_complete": "done", "turn_aborted": "cancelled"}
# These events repeat the text of a response item.
_ECHOES = ("user_message", "agent_message", "agent_reasoning", "UserMessage", "AgentMessage", "Reasoning")


class _Counts(Struct, frozen=True):
    input_tokens: Count = 0
    cached_input_tokens: Count = 0
    cache_write_input_tokens: Count = 0
    output_tokens: Count = 0

    def buckets(self) -> Usage:
        read, written = self.cached_input_tokens or 0, self.cache_write_input_tokens or 0
        return Usage(max((self.input_tokens or 0) - read - written, 0), self.output_tokens or 0, read, written)


class _Info(Struct):
    total_token_usage: _Counts
    last_token_usage: _Counts


class _Line(Struct):
    type: str
    payload: dict[str, Any]
    timestamp: Moment = None
    ordinal: int | None = None


class _Spawn(Struct):
    call: str
    at: str
    place: str
    name: str
    prompt: str


_LINE = source_files.decoder(_Line)


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    meta = record.get("payload")
    if record.get("type") not in _LINE_TYPES or not isinstance(meta, dict):
        return None
    if record["type"] != "session_meta":
        stem = Path(path).stem
        return SourceFile(path, session_id([stem, *UUID.findall(stem)][-1]))
    spawn = meta
    for field in ("source", "subagent", "thread_spawn"):
        spawn = inner if isinstance(inner := spawn.get(field), dict) else {}
    parent = spawn.get("parent_thread_id") or meta.get("parent_thread_id")
    # A fork with a `history_base` refers to its source's history instead of copying it, so it repeats no calls.
    fork_of = None if parent or meta.get("history_base") else meta.get("forked_from_id")
    parent, fork_of, root = (session_id(id) if id else None for id in (parent, fork_of, meta.get("session_id")))
    return SourceFile(path, session_id(meta["id"]), parent, fork_of, root)


def surroundings(found: SourceFile) -> Iterator[tuple[Path, str]]:
    path = Path(found.path)
    home = next((folder.parent for folder in path.parents[:4] if folder.name in _FOLDERS), None)
    yield from ((home / folder, "**/*.jsonl") for folder in _FOLDERS) if home else [(path.parent, "*.jsonl")]


def group(found: list[SourceFile]) -> list[Source]:
    threads = {file.id: file for file in found}
    by_root = defaultdict(list)
    for file in found:
        line = [file.id]
        while (top := threads[line[-1]]).parent in threads and top.parent not in line:
            line.append(top.parent)
        root = top.id if top.parent is None else top.details if top.details not in (None, top.id) else top.parent
        by_root[root].append((len(line) + (top.parent is not None), file))
    sources = []
    for root, members in by_root.items():
        parents_first = [file for _, file in sorted(members, key=lambda member: member[0])]
        sources.append(Source(root, parents_first, fork_of=parents_first[0].fork_of))
    return sources


def read(source: Source) -> Transcript:
    agents = {ROOT: SourceAgent(missing=f"{source.files[0].path}: the rollout of its root thread was not found")}
    threads: dict[str, _Thread] = {}
    for file in source.files:
        if file.id == source.session:
            agent = agents[ROOT] = SourceAgent()
        else:
            parent = ROOT if file.parent in (None, source.session) else file.parent
            if parent not in agents:
                agents[parent] = SourceAgent(parent, ROOT, missing=f"{file.path}: its parent's rollout was not found")
            agent = agents[file.id] = SourceAgent(file.id, parent)
        thread = threads[file.id] = _Thread(file, agent, threads.get(file.parent or ""))
        source_files.read_lines(file.path, _LINE, agent, thread.take)
        thread.finish()
    addresses = {thread.address: thread.agent.id for thread in threads.values()}
    for thread in threads.values():
        for mail, author in thread.mail:
            mail.sender = addresses.get(author)
        for id, spawn in thread.spawns.items():
            if id not in agents:
                lost = f"{spawn.place}: the rollout of the child that this call started was not found"
                agents[id] = SourceAgent(id, thread.agent.id, spawn.name, missing=lost)
                agents[id].steps += [agents[id].task(spawn.at, spawn.prompt)] if spawn.prompt else []
            agents[id].tool_call = spawn.call
    return Transcript(list(agents.values()))


class _Thread:
    def __init__(self, file: SourceFile, agent: SourceAgent, parent: "_Thread | None") -> None:
        self.agent, self._file = agent, file
        self.address = "/root"
        self.mail: list[tuple[MailStep, str]] = []
        self.spawns: dict[str, _Spawn] = {}
        self.calls: set[str] = set()
        self._replayed = parent.calls if parent else set()
        self._prompt = parent.spawns[file.id].prompt if parent and file.id in parent.spawns else None
        self._model: str | None = None
        self._own_from = self._number = 0
        self._reply: ReplyStep | None = None
        self._total: _Counts | None = None
        self._unpaired: tuple[str, _Counts] | None = None
        self._unpaid: dict[str, int] = {}
        self._copied = self._tasked = False

    def take(self, line: _Line, number: int, raw: bytes) -> None:
        at, payload, agent = moment(line.timestamp), line.payload, self.agent
        kind = payload.get("type") if line.type in ("event_msg", "response_item") else line.type
        self._number, self._copied = number, line.ordinal is not None and line.ordinal < self._own_from
        key = agent.key(f"{at}/{label(str(kind))}")
        if kind == "token_count":
            self._count(key, at, payload.get("info"))
        elif kind == "token_usage_record":
            counts = msgspec.convert(payload["usage"], _Counts, strict=False)
            self._model = model_name(payload.get("model")) or self._model
            self._pay(key, at, kind, counts, label(payload.get("response_id") or key))
        elif line.type == "response_item" and self._item(key, at, str(kind), payload):
            pass
        elif kind == "compacted":
            agent.steps.append(CompactionStep(key, at, content(payload.get("message")).text))
            self._reply = None
            if not self._copied:
                agent.gaps[key] = f"{self._place}: the call that made this compaction has no usage on record"
        elif kind in _ENDINGS:
            self._reply = None
            if not self._copied:
                agent.steps.append(EndStep(key, at, _ENDINGS[kind], str(payload.get("reason") or "")))
        elif kind not in _ECHOES and (payload.get("item") or {}).get("type") not in _ECHOES:
            agent.steps.append(source_files.note(key, at, str(kind), raw))
            self._learn(at, str(kind), payload)

    @property
    def _place(self) -> str:
        return f"{self._file.path}:{self._number}"

    def _learn(self, at: str, kind: str, payload: dict[str, Any]) -> None:
        agent, item = self.agent, payload.get("item") or payload
        if kind == "session_meta" and not agent.started_at:
            agent.started_at = moment(payload.get("timestamp")) or at
            agent.name = str(payload.get("agent_nickname") or "")
            self.address = str(payload.get("agent_path") or ("/root" if agent.id == ROOT else agent.id))
            self._own_from = int(payload.get("subagent_history_start_ordinal") or 0)
        elif kind == "turn_context":
            self._model = model_name(payload.get("model")) or self._model
        child = item.get("new_thread_id") or (item.get("kind") == "started" and item.get("agent_thread_id"))
        spawner = payload.get("sender_thread_id") or payload.get("thread_id") or self._file.id
        if child and not self._copied and session_id(spawner) == self._file.id:
            name, prompt = item.get("new_agent_nickname") or item.get("agent_path"), item.get("prompt")
            call = label(item.get("call_id") or item["id"])
            self.spawns[session_id(child)] = _Spawn(call, at, self._place, str(name or ""), str(prompt or ""))

    def _item(self, key: str, at: str, kind: str, item: dict[str, Any]) -> bool:
        steps, role = self.agent.steps, item.get("role")
        if kind == "message" and role != "assistant":
            said = content(item.get("content"))
            if role == "user" and said.text == self._prompt and not self._tasked:
                steps.append(self.agent.task(at, said.text))
                self._tasked = True
            else:
                steps.append(MessageStep(key, at, "user" if role == "user" else "system", said))
        elif kind == "agent_message":
            said = content(item.get("content"))
            text = said.text + "".join(str(block.get("encrypted_content", block)) for block in said.blocks)
            first = self.agent.parent is not None and not (self._tasked or self._copied)
            steps.append(mail := self.agent.task(at, text) if first else MailStep(key, at, "message", None, text))
            self._tasked |= first
            self.mail.append((mail, str(item.get("author"))))
        elif kind.endswith("_output") and "call_id" in item:
            steps.append(ResultStep(key, at, label(item["call_id"]), content(item.get("output", item.get("tools")))))
        elif kind == "message":
            self._add(key, at, content(item.get("content")))
        elif kind == "reasoning":
            thoughts = [*(item.get("summary") or ()), *(item.get("content") or ())]
            self._add(key, at, Content(thinking=content(thoughts).text))
        elif kind.endswith("_call") and item.get("call_id"):
            arguments = item.get("arguments", item.get("input", item.get("action")))
            self._add(key, at, Content(calls=(tool_call(item["call_id"], item.get("name", kind), arguments),)))
        elif kind.endswith("_call"):
            self._add(key, at, Content(blocks=(plain(item),)))
        else:
            return False
        return True

    def _add(self, key: str, at: str, part: Content) -> None:
        if self._reply is None or (self._reply.usage is None) != self._copied:
            self._reply = ReplyStep(key, at, [], self._model, None if self._copied else UNKNOWN)
            self.agent.steps.append(self._reply)
            if not self._copied:
                self._unpaid[key] = self._number
        self._reply.parts.append(part)

    def _count(self, key: str, at: str, stated: object) -> None:
        if stated is None:
            return
        info = msgspec.convert(stated, _Info, strict=False)
        before, self._total = self._total, info.total_token_usage
        if self._total != before and info.last_token_usage.buckets().total_tokens:
            # A call that is copied into a child or a fork has no id, so its token counters serve as one.
            counters = (*msgspec.structs.astuple(self._total), info.last_token_usage.input_tokens)
            self._pay(key, at, "token_count", info.last_token_usage, "-".join(str(count or 0) for count in counters))

    def _pay(self, key: str, at: str, kind: str, counts: _Counts, call: str) -> None:
        unpaired, self._unpaired = self._unpaired, (kind, counts)
        # Recent versions report each call twice, as a token_count and as a token_usage_record. Count it once.
        if unpaired and unpaired[0] != kind and unpaired[1] == counts:
            self._unpaired = None
            return
        if kind != "token_count" and call in self.calls:
            return
        self.calls.add(call)
        reply, self._reply = self._reply or ReplyStep(key, at, [], usage=None), None
        self._unpaid.pop(reply.key, None)
        if self._copied or call in self._replayed:
            reply.usage = None
            self._forget_inherited_gaps()
            return
        self._replayed = set()
        reply.model, reply.usage = self._model, counts.buckets()
        reply.call = call if self.agent.id == ROOT else f"{self.agent.id}/{call}"
        self.agent.model = self.agent.model or self._model
        if not reply.parts:
            self.agent.steps.append(reply)

    def _forget_inherited_gaps(self) -> None:
        """All steps so far were copied from the parent, so unknown usage among them is no gap of this thread.

        Gaps for unreadable lines stay, since those are faults of this file.
        """
        self._unpaid.clear()
        self.agent.gaps = {key: text for key, text in self.agent.gaps.items() if key.startswith("line/")}

    def finish(self) -> None:
        for step in self.agent.steps:
            if isinstance(step, ReplyStep) and step.usage is UNKNOWN:
                if step.key in self._unpaid:
                    place = f"{self._file.path}:{self._unpaid[step.key]}"
                    self.agent.gaps[step.key] = f"{place}: this reply has no usage on record"
                else:
                    step.usage = None
