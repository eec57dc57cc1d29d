"""Imports OpenCode's sessions. A sub-agent is a session that names its parent.

Every layout keeps a message's id, so a session that was migrated, or that lies in several files, is merged by id.
"""

from typing import Any

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats import opencode_calls
from rlmlog.adapters.importers.formats.opencode_home import Record, SessionInfo, load
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    Content,
    EndStep,
    MessageStep,
    NoteStep,
    ReplyStep,
    ResultStep,
    Source,
    SourceAgent,
    SourceFile,
    Transcript,
    Workplace,
)
from rlmlog.adapters.importers.values import content, digest, label, model_name, moment, session_id, tool_call
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Status
from rlmlog.core.metering import fact
from rlmlog.core.text import plain
from rlmlog.core.usage import CUT_OFF, UNKNOWN, Usage
from rlmlog.runtime.pricing.costs import HOST

_OUTCOMES: dict[str, Status] = {"succeeded": "done", "failed": "failed", "interrupted": "cancelled"}
_SPOKEN = ("text", "reasoning", "tool", "file")
_ROUNDING_USD = 0.0001
_OVERPRICED = (
    "This version of OpenCode priced reasoning or cached tokens twice, so those calls are priced from the table."
)

_Part = dict[str, Any]


def read(source: Source) -> Transcript:
    files: dict[str, list[SourceFile]] = {}
    for file in source.files:
        files.setdefault(ROOT if file.id == source.session else file.id, []).append(file)
    agents = {ROOT: SourceAgent(missing=f"{source.files[0].path}: the session of its parent was not found")}
    threads: list[_Thread] = []
    for id, its_files in files.items():
        parent = None if id == ROOT else ROOT if its_files[0].parent == source.session else its_files[0].parent
        agents[id] = SourceAgent(id, parent, its_files[-1].details.title, alone=id if parent else "")
        threads.append(_Thread(agents[id], its_files, threads[0].workplace if threads else None))
    for thread in threads:
        for id, call in thread.spawns.items():
            lost = f"{thread.path}: the session {id}, which a call of {thread.agent.id} started, was not found"
            if id != source.session:
                agents.setdefault(id, SourceAgent(id, thread.agent.id, missing=lost)).tool_call = call
    root, agents[ROOT].name = threads[0], ""
    title = "" if root.title.startswith("New session - ") else root.title
    if title and root.began_in_version_1 and root.agent.parent is None:
        problem = "OpenCode 1 has a model write the title, and records no usage for that"
        root.agent.gap("title", missing.NO_USAGE, f"{root.path}: {problem}")
    remarks = [_OVERPRICED] * any(thread.is_overpriced for thread in threads)
    return Transcript(list(agents.values()), remarks, title=title or root.prompt, workplace=root.workplace)


def _created(record: Record) -> str:
    try:
        return moment(record.info["time"]["created"])
    except source_files.UNREADABLE:
        return ""


def _fullness(record: Record) -> tuple[bool, bool, int]:
    """Of two records of one message, the greater is read. Version 2 drops usage from what it migrates."""
    time = record.info.get("time")
    is_ended = record.info.get("role") == "user" or (isinstance(time, dict) and "completed" in time)
    return is_ended, "role" in record.info, len(record.parts)


def _steps(parts: list[_Part]) -> list[list[_Part]]:
    """Older versions, and retries, make several calls in one message."""
    steps: list[list[_Part]] = [[]]
    marks: set[object] = set()
    for part in parts:
        kind = part.get("type")
        if (kind == "step-start" and marks) or (kind == "step-finish" and kind in marks):
            steps.append([])
            marks.clear()
        if kind in ("step-start", "step-finish"):
            marks.add(kind)
        steps[-1].append(part)
    return steps


def _is_settled(part: _Part) -> bool:
    if part["type"] == "tool":
        return part["state"].get("status") not in ("pending", "streaming")
    return bool({"end", "completed"} & {*(part.get("time") or ())})


def _said(part: _Part) -> Content:
    if part["type"] == "tool":
        call = part.get("callID") or part["id"]
        return Content(calls=(tool_call(call, part.get("tool") or part["name"], part["state"].get("input")),))
    if part["type"] == "file":
        return Content(blocks=(plain(part),))
    text = str(part.get("text") or "")
    return Content(text) if part["type"] == "text" else Content(thinking=text)


def _words(error: Any) -> str:
    return (
        str(error.get("message") or (error.get("data") or {}).get("message") or "")
        if type(error) is dict
        else str(error)
    )


class _Thread:
    """Translates one session of OpenCode's into the steps of one agent."""

    def __init__(self, agent: SourceAgent, files: list[SourceFile], usual: Workplace | None) -> None:
        session: SessionInfo = files[-1].details
        self.agent, self.path, self.title = agent, files[-1].path, session.title
        self.spawns: dict[str, str] = {}
        self.prompt, self.is_overpriced = "", False
        self._version, agent.started_at = opencode_calls.version_of(files[0].details.version), moment(session.created)
        self._tokens, self._dollars = [0, 0], [0.0, 0.0]
        """As OpenCode states them: for all messages, and for those that are not copies."""
        self._compactions: dict[str, str | None] = {}
        self._is_copy = self._is_last = self._has_ended = False
        records = self._merge(files)
        # A fork takes its title from its source, and version 2 counts the title's call in its totals.
        self.began_in_version_1 = (
            bool(records) and "role" in records[0].info and _created(records[0]) >= agent.started_at
        )
        paths = (path for record in records if isinstance(path := record.info.get("path"), dict))
        self.workplace = usual or self._workplace(next(paths, {"cwd": session.directory}))
        self._here = Workplace(session.directory) if session.directory != self.workplace.directory else self.workplace
        replies = [record for record in records if "assistant" in (record.info.get("role"), record.info.get("type"))]
        for record in records:
            self._is_last = bool(replies) and record is replies[-1]
            try:
                self._take(record)
            except source_files.UNREADABLE as error:
                id = label(str(record.info.get("id")))
                problem = f"{self.path}: the message {id} cannot be read: {source_files.cause(error)}"
                agent.gap(id, missing.UNREADABLE, problem)
        self._compare([stated for file in files for stated in file.details.stated])

    def _merge(self, files: list[SourceFile]) -> list[Record]:
        merged: dict[str, Record] = {}
        for record in (record for file in files for record in load(file, self.agent)):
            id = str(record.info.get("id"))
            merged[id] = max(record, merged.get(id, record), key=_fullness)
        self.agent.missing = "" if merged else self.agent.missing
        return sorted(merged.values(), key=_created)

    @staticmethod
    def _workplace(path: dict[str, Any]) -> Workplace:
        root = str(path.get("root") or "")
        return Workplace(str(path.get("cwd") or ""), repository="" if root == "/" else root)

    def _take(self, record: Record) -> None:
        info, agent = record.info, self.agent
        key, at, kind = label(info["id"]), moment(info["time"]["created"]), info.get("role") or info["type"]
        self._is_copy = at < agent.started_at
        if record.is_reverted and kind == "user":
            agent.steps.append(NoteStep(f"{key}/rewind", at, "rewind", {"removed": key}))
        if kind == "assistant":
            self._reply(key, at, info, record.parts or info.get("content") or [])
        elif kind == "user":
            self._prompt(key, at, info, record.parts)
        elif kind in ("synthetic", "system", "skill"):
            agent.steps.append(MessageStep(key, at, "system", content(info.get("text"))))
        elif kind == "compaction":
            self._compaction(key, at, info)
        elif kind == "idle":
            if not self._has_ended:
                self._end(key, at, _OUTCOMES.get(info["outcome"], "unknown"), info.get("error"))
        else:
            self._note(key, at, kind, info)
            if kind == "location-switched":
                self._here = Workplace(str(info["location"]["directory"]))

    def _note(self, key: str, at: str, kind: object, data: dict[str, Any]) -> None:
        self.agent.steps.append(NoteStep(key, at, label(str(kind)), plain(data)))
        if data.get("tokens") or data.get("usage") or data.get("cost"):
            problem = f"{self.path}: {key} has usage, and is of a kind that rlmlog does not know"
            self.agent.gap(key, f"{missing.UNKNOWN_LINE}:{label(str(kind))}", problem)

    def _end(self, key: str, at: str, status: Status, error: Any = None) -> None:
        self.agent.steps.append(EndStep(f"{key}/end", at, status, _words(error or "")))
        self._has_ended = True

    def _prompt(self, key: str, at: str, info: dict[str, Any], parts: list[_Part]) -> None:
        agent, self._has_ended = self.agent, False
        if "text" in info:
            parts = [
                {"type": "text", "text": info["text"]},
                *({"type": "file", **one} for one in info.get("files") or ()),
            ]
        texts = [part for part in parts if part["type"] == "text"]
        typed = "\n".join(part["text"] for part in texts if not part.get("synthetic"))
        blocks = tuple(plain(part) for part in parts if part["type"] not in ("text", "compaction"))
        said = Content("\n".join(part["text"] for part in texts), blocks=blocks)
        for part in parts:
            if part["type"] == "compaction":
                self._compactions[key] = part.get("tail_start_id")
        if agent.parent and typed and not self.prompt:
            agent.steps.append(agent.task(at, said.text))
        elif said.text or blocks:
            agent.steps.append(MessageStep(key, at, "user" if typed or blocks else "system", said))
        self.prompt = self.prompt or typed

    def _reply(self, key: str, at: str, info: dict[str, Any], parts: list[_Part]) -> None:
        error, ended = info.get("error"), moment(info["time"].get("completed"))
        is_summary, steps, self._has_ended = info.get("summary") is True, _steps(parts), False
        tools = [part for part in parts if part["type"] == "tool"]
        dollars = self._dollars[0]
        for number, step in enumerate(steps, 1):
            its_key, is_last = key if number == 1 else f"{key}/{number}", number == len(steps)
            counted = next((part for part in step if part["type"] == "step-finish"), None)
            if counted is None and len(steps) == 1 and opencode_calls.stated_tokens(info.get("tokens")):
                counted = info
            spoken = [part for part in step if part["type"] in _SPOKEN]
            if not (counted or ended or error) and self._is_last and is_last:
                # Words that are still coming are left for the next import, as a logged part never changes.
                spoken = spoken[: next((n for n, part in enumerate(spoken) if not _is_settled(part)), len(spoken))]
            reply = self._call(its_key, at, info, counted, tools)
            if counted is None:
                reply.usage = self._uncounted(info, step) if is_last else CUT_OFF
            reply.parts = [] if is_summary else [*map(_said, spoken)]
            for index, part in enumerate(step):
                if part["type"] == "tool":
                    self._result(its_key, part)
                elif part["type"] not in (*_SPOKEN, "step-start", "step-finish"):
                    self._note(f"{its_key}/part/{index}", "", part["type"], part)
        if (info.get("cost") or 0) - (self._dollars[0] - dollars) > _ROUNDING_USD:
            self.agent.gap(key, missing.STATED_TOTAL, f"{self.path}: the message {key} costs more than its steps")
        if error:
            self._end(key, ended, "cancelled" if opencode_calls.was_aborted(error) else "failed", error)
        elif ended and is_summary:
            summary = "\n".join(part["text"] for part in parts if part["type"] == "text")
            asked = label(info.get("parentID") or key)
            self.agent.steps.append(CompactionStep(f"{asked}/summary", ended, summary, self._compactions.get(asked)))
        elif ended and info.get("finish") != "tool-calls" and not any(part["type"] == "tool" for part in steps[-1]):
            self._end(key, ended, "done")

    def _call(self, key: str, at: str, info: dict[str, Any], counted: _Part | None, tools: list[_Part]) -> ReplyStep:
        named = info.get("model") or {}
        host, model = (
            str(info.get("providerID") or named.get("providerID") or ""),
            info.get("modelID") or named.get("id"),
        )
        reply = ReplyStep(key, at, [], model_name(model), is_forked=self._is_copy)
        reply.terms = {HOST: fact(host)} if host else None
        here = self._workplace(info["path"]) if info.get("path") else self._here
        reply.workplace = here if here != self.workplace else None
        tokens = (counted or {}).get("tokens") or {}
        # A fork's copy has new ids, so a call is known by its millisecond, its counts and its first tool call.
        first_tool = tools and (tools[0].get("callID") or tools[0]["id"])
        reply.call = f"{at}/{digest((model, tokens.get('output'), first_tool or None))}"
        if counted:
            version, cost = opencode_calls.writer_of(info, at, self._version, self._is_copy), counted.get("cost")
            reply.usage, is_overpriced = opencode_calls.usage_of(tokens, cost, host, str(model), version)
            self.is_overpriced |= is_overpriced
            for scope in range(1 if self._is_copy else 2):
                self._tokens[scope] += opencode_calls.stated_tokens(tokens)
                self._dollars[scope] += cost if isinstance(cost, int | float) else 0
        self.agent.model = self.agent.model or reply.model
        self.agent.steps.append(reply)
        return reply

    @staticmethod
    def _uncounted(info: dict[str, Any], step: list[_Part]) -> Usage | None:
        kinds = {part["type"] for part in step}
        if info.get("error"):
            return opencode_calls.usage_of_failure(info["error"], has_begun=bool(kinds & {*_SPOKEN}))
        if kinds == {"tool"} and "role" in info:  # The user's own shell command or subtask, which no model asked for.
            return None
        return UNKNOWN.lacking(missing.NO_USAGE if info["time"].get("completed") else missing.IN_FLIGHT)

    def _result(self, key: str, part: _Part) -> None:
        state, call = part["state"], label(part.get("callID") or part["id"])
        metadata = state.get("metadata") or {}
        child = metadata.get("sessionId") or metadata.get("sessionID")
        if child and (part.get("tool") or part["name"]) in ("task", "subagent") and not self._is_copy:
            self.spawns.setdefault(session_id(child), call)
        if state.get("status") in ("completed", "error"):
            said = content(state.get("output") or state.get("content"))
            said.text = "\n".join(filter(None, (said.text, _words(state.get("error") or ""))))
            said.blocks += tuple(plain(state.get("attachments") or ()))
            at = moment((state.get("time") or {}).get("end") or (part.get("time") or {}).get("completed"))
            failed = state["status"] == "error" or bool(metadata.get("exit"))
            self.agent.steps.append(ResultStep(label(f"{key}/{call}"), at, call, said, failed))

    def _compaction(self, key: str, at: str, info: dict[str, Any]) -> None:
        if info.get("tokens"):
            self._call(f"{key}/call", at, info, info, [])
        elif not self._is_copy:
            self.agent.gap(key, missing.COMPACTION, f"{self.path}: the compaction {key} has no usage on record")
        if info.get("status", "completed") == "completed":
            self.agent.steps.append(CompactionStep(f"{key}/summary", at, str(info.get("summary") or "")))

    def _compare(self, totals: list[tuple[Any, Any, bool]]) -> None:
        for tokens, dollars, is_own in totals:
            excess = tokens - self._tokens[is_own]
            cost = dollars - self._dollars[is_own] if type(dollars) in (int, float) else 0
            if excess > 0 or cost > _ROUNDING_USD:
                problem = f"its totals have {max(excess, 0):,} tokens and ${max(cost, 0):.4f} that no message has"
                why = "as for a title or a reverted turn"
                self.agent.gap("stated", missing.STATED_TOTAL, f"{self.path}: {problem}, {why}")
