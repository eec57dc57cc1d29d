"""Imports GitHub Copilot CLI's sessions. Sub-agents' events are among their parent's."""

import re
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats import copilot_cli_home
from rlmlog.adapters.importers.formats.copilot_cli_calls import NANO_UNITS_A_DOLLAR, CopilotMeter, whole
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
    Transcript,
    Workplace,
)
from rlmlog.adapters.importers.values import Moment, content, label, model_name, moment, tool_call
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Status
from rlmlog.core.text import plain
from rlmlog.core.usage import SUMMED, UNKNOWN, Usage

# These repeat what other events have.
_ECHOES = ("tool.execution_start", "model.message", "model.response", "model.messages_snapshot")
# Their token counts are totals, or the sizes of a context.
_NOT_CALLS = ("session.shutdown", "session.usage_checkpoint", "session.compaction_complete", "session.fusion_completed")
_FAILED_COMMAND = re.compile(r"exit code -?[1-9]\d*>\s*\Z")
_POOLED = (
    "This version of Copilot CLI states input and cost only for the whole session, so the root has its sub-agents'."
)


class _Event(Struct, rename="camel"):
    type: str
    data: dict[str, Any] = {}
    id: str | None = None
    timestamp: Moment = None
    agent_id: str | None = None


_EVENT = source_files.decoder(_Event)


class _Thread(Struct):
    """One agent, and the call that it is in the middle of."""

    agent: SourceAgent
    model: str | None = None
    reply: ReplyStep | None = None
    api_call: object = None
    has_record: bool = False
    waiting: tuple[str, str] | None = None
    """The key and place of a turn that has no reply yet."""
    is_compacting: bool = False
    has_task: bool = False
    stated_tokens: int = 0


def read(source: Source) -> Transcript:
    session = _Session(source.files[0].path)
    agents = session.finish(copilot_cli_home.stored_tokens(source))
    title = copilot_cli_home.title(source) or session.title
    return Transcript(agents, [_POOLED] * session.meter.is_pooled, title=title, workplace=session.first_workplace)


class _Session:
    def __init__(self, path: str) -> None:
        self.meter, self.title = CopilotMeter(), ""
        self.first_workplace: Workplace | None = None
        self._workplace: Workplace | None = None
        self._root = SourceAgent()
        self._threads = {ROOT: _Thread(self._root)}
        self._callers: dict[str, str] = {}
        self._started_by: dict[str, str] = {}
        self._seen: set[object] = set()
        self._side_calls: dict[object, tuple[str, str]] = {}
        self._api_calls: set[object] = set()
        self._nano_units = 0
        self._path = self._place = path
        source_files.read_lines(path, _EVENT, self._root, self._take)

    def _take(self, event: _Event, number: int, raw: bytes) -> None:
        kind, data, at = event.type, event.data, moment(event.timestamp)
        key, self._place = label(event.id) if event.id else self._root.key(label(kind)), f"{self._path}:{number}"
        if key in self._seen or kind in _ECHOES:
            return
        self._seen.add(key)
        thread = self._thread(event)
        if kind in ("user.message", "system.message", "system.notification"):
            self._message(thread, key, at, kind, data)
        elif kind == "assistant.message":
            self._reply(thread, key, at, data)
        elif kind == "session.usage_record":
            self._record(thread, key, at, data["usage"])
        elif kind == "tool.execution_complete":
            self._result(thread, key, at, data)
        elif kind == "model.model_call_success":  # It has a copy of the whole request.
            if not thread.is_compacting and source_files.has_usage(raw):
                self._side_calls[(data.get("modelCall") or {}).get("api_id") or key] = key, self._place
        elif kind.startswith("assistant.turn_"):
            self._turn(thread, key, at, is_start=kind == "assistant.turn_start")
        else:
            source_files.keep(thread.agent, key, at, kind, raw, self._place, is_known=kind in _NOT_CALLS)
            self._learn(thread, key, at, kind, data)

    def _thread(self, event: _Event) -> _Thread:
        """Older versions mark a sub-agent's events only with the call that started it."""
        is_lifecycle = event.type in ("subagent.started", "subagent.completed", "subagent.failed")
        call = event.data.get("toolCallId" if is_lifecycle else "parentToolCallId")
        call = label(call) if call else None
        id = label(event.agent_id) if event.agent_id else self._started_by.get(call, call) if call else ROOT
        if id not in self._threads:
            parent = self._callers.get(call or id, ROOT)
            self._threads[id] = _Thread(SourceAgent(id, parent, tool_call=call), self._threads[parent].model)
            self._started_by[call or id] = id
        return self._threads[id]

    def _new_reply(self, thread: _Thread, key: str, at: str, usage: Usage = UNKNOWN) -> ReplyStep:
        reply = ReplyStep(key, at, [], thread.model, usage, call=key, is_forked="" < at < self._root.started_at)
        reply.workplace = self._workplace if self._workplace != self.first_workplace else None
        thread.agent.steps.append(reply)
        return reply

    def _open(self, thread: _Thread, key: str, at: str, api_call: object, is_further: bool) -> ReplyStep:
        """The reply that this event is a part of."""
        if thread.reply is None or api_call != thread.api_call or not is_further:
            thread.reply, thread.api_call, thread.has_record = self._new_reply(thread, key, at), api_call, False
        thread.waiting = None
        return thread.reply

    def _record(self, thread: _Thread, key: str, at: str, counts: dict[str, Any]) -> None:
        # A compaction's own event has its usage.
        if not self._is_repeated(counts) and "compaction" not in str(counts.get("interactionType")):
            reply = self._open(thread, key, at, counts.get("apiCallId"), not thread.has_record)
            self.meter.record(reply, counts)
            thread.has_record = True
            self._api_calls.add(thread.api_call)

    def _is_repeated(self, counts: dict[str, Any]) -> bool:
        identity = tuple(sorted((counts.get("accounting") or {}).items()))
        is_known = identity in self._seen
        self._seen.add(identity)
        return is_known and bool(identity)

    def _reply(self, thread: _Thread, key: str, at: str, data: dict[str, Any]) -> None:
        asked = data.get("toolRequests") or ()
        calls = tuple(tool_call(one["toolCallId"], one["name"], one.get("arguments")) for one in asked)
        part = Content(content(data.get("content")).text, str(data.get("reasoningText") or ""), calls)
        api_call = data.get("apiCallId")
        is_further = bool(data.get("chunkIndex") or api_call or (thread.reply and not thread.reply.parts))
        reply = self._open(thread, key, at, api_call, is_further)
        reply.parts.append(part)
        self._callers |= dict.fromkeys((call.id for call in calls), thread.agent.id)
        if not thread.has_record:
            reply.model = model_name(data.get("model")) or reply.model
            self.meter.output(thread.agent.id, reply, data.get("outputTokens"))

    def _message(self, thread: _Thread, key: str, at: str, kind: str, data: dict[str, Any]) -> None:
        agent, said, thread.reply = thread.agent, content(data.get("content")), None
        said.blocks += tuple(plain(data.get("attachments") or ()))
        is_injected = str(data.get("source") or "").startswith(("skill-", "system"))
        if kind != "user.message" or is_injected:
            agent.steps.append(MessageStep(key, at, "system", said))
        elif agent.parent and not thread.has_task:
            agent.steps.append(agent.task(at, said.text))
            thread.has_task = True
        else:
            agent.steps.append(MessageStep(key, at, "user", said))
            self.title = self.title or said.text

    def _result(self, thread: _Thread, key: str, at: str, data: dict[str, Any]) -> None:
        outcome, thread.reply = data.get("result") or data.get("error") or {}, None
        said = content(outcome.get("content", outcome.get("message")) if isinstance(outcome, dict) else outcome)
        failed = data.get("success") is False or bool((data.get("shellExecution") or {}).get("exitCode"))
        failed |= _FAILED_COMMAND.search(said.text[-40:]) is not None
        thread.agent.steps.append(ResultStep(key, at, label(data["toolCallId"]), said, failed))
        if (counts := data.get("toolUsage")) and not self._is_repeated(counts):
            self.meter.record(self._new_reply(thread, f"{key}/call", at), counts)

    def _turn(self, thread: _Thread, key: str, at: str, *, is_start: bool) -> None:
        reply, thread.reply = thread.reply, None
        if is_start:
            self._abandon(thread, missing.CUT_OFF)
            thread.waiting = key, self._place
        elif reply and reply.parts and thread.agent is self._root and not any(part.calls for part in reply.parts):
            thread.agent.steps.append(EndStep(key, at, "done"))

    def _abandon(self, thread: _Thread, reason: str) -> None:
        if thread.waiting:
            thread.agent.gap(thread.waiting[0], reason, f"{thread.waiting[1]}: this turn's call has no usage on record")
        thread.waiting = None

    def _learn(self, thread: _Thread, key: str, at: str, kind: str, data: dict[str, Any]) -> None:
        agent = thread.agent

        def end(status: Status, reason: object = None) -> None:
            self._abandon(thread, missing.CUT_OFF)
            agent.steps.append(EndStep(f"{key}/end", at, status, str(reason or "")))
            thread.reply = None

        if kind in ("session.start", "session.resume", "session.context_changed") and agent is self._root:
            self._move(data.get("context") or data)
            if kind != "session.context_changed":
                agent.started_at = agent.started_at or moment(data.get("startTime")) or at
                self.meter.start_run()
        elif kind == "subagent.started":
            agent.name = str(data.get("agentDisplayName") or data.get("agentName") or "")
        elif kind in ("subagent.completed", "subagent.failed"):
            thread.stated_tokens = whole(data.get("totalTokens"))
            end("cancelled" if data.get("cancelled") else "failed" if "failed" in kind else "done", data.get("error"))
        elif kind == "abort":
            end("cancelled", data.get("reason"))
        elif kind == "session.error":
            status = whole(data.get("statusCode"))
            thread.waiting = None if 400 <= status < 500 else thread.waiting  # A refused request costs nothing.
            self._abandon(thread, missing.GATEWAY if status else missing.CUT_OFF)
            end("failed", data.get("message"))
        elif kind == "session.compaction_start":
            thread.is_compacting = True
        elif kind == "session.compaction_complete":
            self._compact(thread, key, at, data)
        elif kind in ("session.shutdown", "session.usage_checkpoint") and agent is self._root:
            self._nano_units = max(self._nano_units, whole(data.get("totalNanoAiu")))
            for id, model, usage in self.meter.shut_down(data) if kind == "session.shutdown" else ():
                payer = self._threads.get(label(id), thread)
                rest = self._new_reply(payer, label(f"{key}/{id}/{model}"), at, usage)
                rest.model, rest.terms = model, {SUMMED: 1}
        chosen = data.get("model") if kind.startswith("subagent.") else None
        if chosen := data.get("newModel") or data.get("chosenModel") or data.get("selectedModel") or chosen:
            thread.model = None if chosen == "auto" else model_name(chosen)

    def _move(self, context: dict[str, Any]) -> None:
        if context.get("cwd"):
            name, host = context.get("repository"), context.get("repositoryHost") or "github.com"
            repository = f"https://{host}/{name}" if name else str(context.get("gitRoot") or "")
            self._workplace = Workplace(str(context["cwd"]), str(context.get("branch") or ""), repository)
            self.first_workplace = self.first_workplace or self._workplace

    def _compact(self, thread: _Thread, key: str, at: str, data: dict[str, Any]) -> None:
        thread.is_compacting, succeeded = False, data.get("success") is not False
        if counts := data.get("compactionTokensUsed"):
            self.meter.compaction(self._new_reply(thread, f"{key}/call", at), counts)
        elif succeeded:
            problem = f"{self._place}: the call that made this compaction has no usage on record"
            thread.agent.gap(key, missing.COMPACTION, problem)
        if succeeded:
            thread.agent.steps.append(CompactionStep(f"{key}/summary", at, str(data.get("summaryContent") or "")))

    def finish(self, stored_tokens: int) -> list[SourceAgent]:
        root, agents = self._root, [thread.agent for thread in self._threads.values()]

        def exceeds(key: str, problem: str, agent: SourceAgent = root) -> None:
            agent.gap(f"stated/{key}", missing.STATED_TOTAL, f"{self._path}: {problem} that no call accounts for")

        for thread in self._threads.values():
            self._abandon(thread, missing.IN_FLIGHT)
            own = paid_replies([thread.agent])
            thread.agent.model = next((reply.model for reply in own if reply.model), thread.model)
            if unpaid := sum(not reply.usage.complete and not reply.usage.input for reply in own if reply.usage):
                problem = (
                    f"no shutdown states the input of {unpaid:,} of its calls: it is running, was killed or rewound"
                )
                thread.agent.gap("input", missing.IN_USAGE, f"{self._path}: {problem}")
            if self._api_calls and (excess := thread.stated_tokens - spent(own).total_tokens) > 0:
                exceeds("agent", f"this sub-agent's total has {excess:,} tokens", thread.agent)
        for api_call, (key, place) in self._side_calls.items():
            if api_call not in self._api_calls:
                problem = f"{place}: this call is outside the conversation, and has no usage record"
                root.gap(key, f"{missing.UNKNOWN_LINE}:model.model_call_success", problem)
        for reason in sorted(self.meter.reasons):
            root.gap(label(f"shutdown/{reason}"), reason, f"{self._path}: a shutdown's totals are not fully understood")
        replies = paid_replies(agents)
        if self.meter.unexplained:
            exceeds("shutdown", f"its shutdowns state {self.meter.unexplained:,} tokens")
        if (excess := stored_tokens - spent(reply for reply in replies if not reply.is_forked).total_tokens) > 0:
            exceeds("store", f"session-store.db has {excess:,} tokens")
        if dollars := dollars_beyond(self._nano_units / NANO_UNITS_A_DOLLAR, replies):
            exceeds("cost", f"its AI credits come to ${dollars:.4f}")
        return agents
