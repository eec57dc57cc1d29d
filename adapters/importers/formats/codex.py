"""Imports Codex CLI's threads."""

from collections import Counter
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.codex_calls import Meter, Report
from rlmlog.adapters.importers.formats.codex_home import Rollout
from rlmlog.adapters.importers.formats.exit_codes import shows_failure
from rlmlog.adapters.importers.projects import is_within
from rlmlog.adapters.importers.steps import (
    FORK_GAP,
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
    Workplace,
)
from rlmlog.adapters.importers.titles import own_words
from rlmlog.adapters.importers.values import (
    Moment,
    content,
    is_after_copying,
    label,
    moment,
    session_id,
    token_count,
    tool_call,
    workplace,
)
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Status
from rlmlog.core.text import plain
from rlmlog.core.usage import UNKNOWN

_ENDINGS: dict[str, Status] = {"task_complete": "done", "turn_complete": "done", "turn_aborted": "cancelled"}
# These events repeat the text of a response item.
_TYPED = ("user_message", "UserMessage")
_ECHOES = (*_TYPED, "agent_message", "agent_reasoning", "AgentMessage", "Reasoning")
# Notes for the model that come between turns.
_ASIDES = ("<turn_aborted>", "<user_shell_command>", "<subagent_notification>")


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


def read(source: Source) -> Transcript:
    agents = {ROOT: SourceAgent(missing=f"{source.files[0].path}: the rollout of its root thread was not found")}
    threads: dict[str, _Thread] = {}
    for file in source.files:
        id = file.details.thread
        if id not in threads:
            parent = None if id == source.session else ROOT if file.parent in (None, source.session) else file.parent
            if parent and parent not in agents:
                agents[parent] = SourceAgent(parent, ROOT, missing=f"{file.path}: its parent's rollout was not found")
            agent = agents[id if parent else ROOT] = SourceAgent(id if parent else ROOT, parent)
            threads[id] = _Thread(id, agent, threads.get(file.parent or ""))
        threads[id].read(file)
    _leave_out_inheritance([thread for thread in threads.values() if thread.doubtful])
    addresses = {thread.address: thread.agent.id for thread in threads.values()}
    for thread in threads.values():
        thread.finish()
        for mail, author in thread.mail:
            mail.sender = addresses.get(author)
        for id, spawn in thread.spawns.items():
            if id not in agents:
                lost = f"{spawn.place}: the rollout of the child that this call started was not found"
                agents[id] = SourceAgent(id, thread.agent.id, spawn.name, missing=lost)
                agents[id].steps += [agents[id].task(spawn.at, spawn.prompt)] if spawn.prompt else []
            agents[id].tool_call = spawn.call
    # Older children do not name their root. Without their parent's file, they are imported under its id.
    for agent in agents.values():
        agent.alone = agent.id if agent.parent else ""
    first = next(iter(threads.values()))
    title = (source.details or [first.name])[-1] or first.first_words if first.agent.id == ROOT else ""
    return Transcript(list(agents.values()), title=title, workplace=first.started_in)


def _leave_out_inheritance(orphans: list["_Thread"]) -> None:
    """Children whose parent's rollout is absent may begin with its calls. Those that look so are left unbilled."""
    holders = Counter((thread.agent.parent, call) for thread in orphans for call, _, _ in thread.doubtful)
    for thread in orphans:
        agent = thread.agent
        for call, at, reply in thread.doubtful:
            if holders[agent.parent, call] == 1 and is_after_copying(agent.started_at, at):
                break
            reply.usage = None
        problem = "its parent's rollout is needed to tell the calls that it inherited from its own"
        agent.gap(FORK_GAP, missing.FORK, f"{thread.path}:1: {problem}")


class _Thread:
    def __init__(self, id: str, agent: SourceAgent, parent: "_Thread | None") -> None:
        self.agent, self._id = agent, id
        self.path, self.address = "", "/root"
        self.name = self.first_words = ""
        self.started_in: Workplace | None = None
        self._workplace: Workplace | None = None
        self._compaction: CompactionStep | None = None
        self._failed: set[str] = set()
        self.mail: list[tuple[MailStep, str]] = []
        self.spawns: dict[str, _Spawn] = {}
        self.calls: set[str] = set()
        self.doubtful: list[tuple[str, str, ReplyStep]] = []
        """The id, time and reply of each call that may be its parent's, if that parent's rollout is absent."""
        self._replayed = parent.calls if parent else set()
        self._prompt = parent.spawns[id].prompt if parent and id in parent.spawns else None
        self._meter = Meter()
        self._base: object = None
        self._rollouts: set[str] = set()
        self._own_from = self._number = 0
        self._reply: ReplyStep | None = None
        self._paid: ReplyStep | None = None
        self._unpaid: dict[str, str] = {}
        self._compactions: dict[str, tuple[object, str]] = {}
        self._is_orphan = agent.parent is not None and parent is None
        self._copied = self._tasked = self._may_repeat = False

    def read(self, file: SourceFile) -> None:
        rollout: Rollout = file.details
        self.path, self._reply = file.path, None
        if rollout.id != self._id and {self._id, rollout.follows} - {*self._rollouts, self._base, None}:
            problem = f"{file.path}:1: this thread goes on from an earlier rollout, which was not found"
            self.agent.gap(f"before/{rollout.id}", missing.UNREAD_FILE, problem)
        self._rollouts.add(rollout.id)
        self._meter.start_file(inherits=rollout.id != self._id or bool(file.parent or file.fork_of))
        source_files.read_lines(file.path, _LINE, self.agent, self._take)

    def _take(self, line: _Line, number: int, raw: bytes) -> None:
        at, payload, agent = moment(line.timestamp), line.payload, self.agent
        kind = payload.get("type") if line.type in ("event_msg", "response_item") else line.type
        self._number, self._copied = number, line.ordinal is not None and line.ordinal < self._own_from
        key = agent.key(f"{at}/{label(str(kind))}")
        if kind == "token_count":
            self._measure(payload.get("info") or {})
            self._pay(key, at, payload.get("info") and self._meter.count(payload["info"]))
        elif kind == "token_usage_record":
            self._copied |= agent.parent is not None and payload.get("thread_id") not in (None, self._id)
            self._pay(key, at, self._meter.record(payload, key))
        elif line.type == "response_item" and self._item(key, at, str(kind), payload):
            pass
        elif kind == "compacted":
            self._compaction = CompactionStep(key, at, content(payload.get("message")).text)
            agent.steps.append(self._compaction)
            self._reply = None
            if not self._copied:
                self._compactions[key] = (payload.get("compaction_response_id"), self._place)
        elif kind in _ENDINGS:
            self._reply = None
            if isinstance(error := payload.get("error"), dict) and not self._copied:
                agent.steps.append(EndStep(key, at, "failed", str(error.get("message") or "")))
            elif not self._copied:
                agent.steps.append(EndStep(key, at, _ENDINGS[kind], str(payload.get("reason") or "")))
        elif kind not in _ECHOES and (payload.get("item") or {}).get("type") not in _ECHOES:
            source_files.keep(agent, key, at, str(kind), raw, self._place, is_known=self._copied)
            self._learn(at, str(kind), payload)
        elif not self.first_words and (typed := payload.get("item") or payload).get("type") in _TYPED:
            self.first_words = own_words(content(typed.get("message") or typed.get("content")).text)

    def _measure(self, info: dict[str, Any]) -> None:
        """After a compaction, a count with no input is the size of the context."""
        last = info.get("last_token_usage") or {}
        if self._compaction and not last.get("input_tokens"):
            self._compaction.context_tokens = token_count(last.get("total_tokens")) or self._compaction.context_tokens

    def _move(self, payload: dict[str, Any]) -> None:
        git = git if isinstance(git := payload.get("git"), dict) else {}
        place, start = workplace(payload.get("cwd"), git.get("branch"), git.get("repository_url")), self.started_in
        if place:  # A turn gives only its folder.
            self._workplace = start if start and not git and is_within(place.directory, start.directory) else place
            self.started_in = start or place

    @property
    def _place(self) -> str:
        return f"{self.path}:{self._number}"

    def _learn(self, at: str, kind: str, payload: dict[str, Any]) -> None:
        agent, item = self.agent, payload.get("item") or payload
        is_own_meta = kind == "session_meta" and (not agent.started_at or payload.get("id") == self._id)
        if is_own_meta or kind == "turn_context":
            self._move(payload)
        elif kind == "thread_name_updated":
            self.name = str(payload.get("thread_name") or "")
        elif item.get("exit_code") or item.get("success") is False or item.get("status") in ("failed", "declined"):
            self._failed.add(label(str(item.get("call_id") or item.get("id"))))
        if kind == "session_meta" and not agent.started_at:
            agent.started_at = moment(payload.get("timestamp")) or at
            agent.name = str(payload.get("agent_nickname") or "")
            self.address = str(payload.get("agent_path") or ("/root" if agent.id == ROOT else agent.id))
            self._own_from = int(payload.get("subagent_history_start_ordinal") or 0)
            self._meter.configure(payload)
            if base := payload.get("history_base"):
                self._base = base.get("thread_id")
                self._meter.start_file(inherits=True)
            self._may_repeat = bool(payload.get("forked_from_id")) and not (base or self._own_from)
        elif kind == "session_meta":
            self._may_repeat |= payload.get("id") != self._id and not self._own_from
        elif kind == "turn_context":
            self._meter.configure(payload)
        elif kind == "thread_settings_applied":
            self._meter.configure(payload.get("thread_settings") or payload, sets_tier=True)
        child = item.get("new_thread_id") or (item.get("kind") == "started" and item.get("agent_thread_id"))
        spawner = payload.get("sender_thread_id") or payload.get("thread_id") or self._id
        if child and not self._copied and session_id(spawner) == self._id:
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
                asks = role == "user" and not said.text.startswith(_ASIDES)
                steps.append(MessageStep(key, at, "user" if role == "user" else "system", said, starts_run=asks))
        elif kind == "agent_message":
            said = content(item.get("content"))
            text = said.text + "".join(str(block.get("encrypted_content", block)) for block in said.blocks)
            first = self.agent.parent is not None and not (self._tasked or self._copied)
            steps.append(mail := self.agent.task(at, text) if first else MailStep(key, at, "message", None, text))
            self._tasked |= first
            self.mail.append((mail, str(item.get("author"))))
        elif kind.endswith("_output") and "call_id" in item:
            said = content(item.get("output", item.get("tools")))
            steps.append(ResultStep(key, at, label(item["call_id"]), said, shows_failure(said.text)))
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
            self._reply = ReplyStep(key, at, [], self._meter.model, None if self._copied else UNKNOWN)
            self._reply.workplace, self._compaction = self._workplace, None
            self.agent.steps.append(self._reply)
            if not self._copied:
                self._unpaid[key] = self._place
        self._reply.parts.append(part)

    def _pay(self, key: str, at: str, report: Report | None) -> None:
        if not report:
            return
        call, usage = report.call, report.charge.usage
        self.calls.add(call)
        if report.repeats:
            if self._paid and self._paid.usage:
                self._paid.usage = self._paid.usage.lacking(*(one.reason for one in usage.missing))
            return
        reply, self._reply = self._reply or ReplyStep(key, at, [], usage=None, workplace=self._workplace), None
        self._unpaid.pop(reply.key, None)
        self._paid = reply
        if not reply.parts:
            self.agent.steps.append(reply)
        if self._copied or call in self._replayed:
            reply.usage = None
            self._forget_inherited_gaps()
            return
        self._replayed = set()
        reply.model, reply.usage, reply.terms = self._meter.model, usage, report.charge.terms
        reply.call = call and (call if self.agent.id == ROOT else f"{self.agent.id}/{call}")
        if self._is_orphan and self._may_repeat:
            self.doubtful.append((call, at, reply))

    def _forget_inherited_gaps(self) -> None:
        """All steps so far were copied from the parent, so unknown usage among them is no gap of this thread.

        Gaps for unreadable lines stay, since those are faults of this file.
        """
        self._unpaid.clear()
        self._compactions.clear()
        self.agent.gaps = {key: text for key, text in self.agent.gaps.items() if key.startswith(("line/", "before/"))}

    def finish(self) -> None:
        agent, model = self.agent, None
        # A call can come before the first line that names a model.
        for step in reversed(agent.steps):
            if isinstance(step, ReplyStep):
                model = step.model = step.model or model or self._meter.model
                agent.model = model if step.usage else agent.model
                if step.key in self._unpaid:
                    agent.gap(
                        step.key, missing.IN_USAGE, f"{self._unpaid[step.key]}: this reply has no usage on record"
                    )
                elif step.usage is UNKNOWN:
                    step.usage = None
            elif isinstance(step, ResultStep) and step.tool_call in self._failed:
                step.failed = True
        for key, (call, place) in self._compactions.items():
            if not (isinstance(call, str) and call in self._meter.ids):
                agent.gap(
                    key, missing.COMPACTION, f"{place}: the call that made this compaction has no usage on record"
                )
        if agent.parent and not any(
            isinstance(step, EndStep) or (isinstance(step, ReplyStep) and step.usage) for step in agent.steps
        ):
            agent.gap("empty", missing.NO_USAGE, f"{self.path}: this child's rollout stops before its first call")
        if self._meter.unexplained > 0:
            problem = f"its running total has {self._meter.unexplained:,} tokens that no call accounts for"
            agent.gap("stated", missing.STATED_TOTAL, f"{self.path}: {problem}")
