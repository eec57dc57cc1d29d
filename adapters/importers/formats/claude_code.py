"""Imports Claude Code's sessions."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.claude_code_calls import LAST_WORDS, ApiCall, ApiCalls, ApiMessage, Line
from rlmlog.adapters.importers.formats.claude_code_children import Children
from rlmlog.adapters.importers.formats.claude_code_outputs import whole_output
from rlmlog.adapters.importers.formats.claude_code_prompts import PromptQueue
from rlmlog.adapters.importers.spooled_text import TextSpool
from rlmlog.adapters.importers.stated_totals import RunningTotal
from rlmlog.adapters.importers.steps import (
    CompactionStep,
    EndStep,
    MessageStep,
    NoteStep,
    ResultStep,
    Source,
    SourceAgent,
    SourceFile,
    Transcript,
    Workplace,
)
from rlmlog.adapters.importers.values import Count, Dollars, content, label, moment, token_count, workplace
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Status


class _ProgressData(Struct, rename="camel", gc=False):
    agent_id: str | None = None
    message: Line | str | None = None
    hook_event: Any = None


class _Progress(Struct, gc=False):
    data: _ProgressData | None = None
    call: str | None = field(default=None, name="parentToolUseID")


class _ModelTotal(Struct, rename="camel"):
    input_tokens: Count = 0
    output_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0


class _CostState(Struct, rename="camel"):
    total_usd: Dollars = field(default=None, name="totalCostUSD")
    model_usage: dict[str, _ModelTotal] = {}

    @property
    def tokens(self) -> int:
        return sum(count or 0 for counts in self.model_usage.values() for count in astuple(counts))


_LINE = source_files.decoder(Line)
_PROGRESS = source_files.decoder(_Progress)
_COST_STATE = source_files.decoder(_CostState)
# What the user does without asking the model anything.
_LOCAL = ("<local-command-", "<command-name>", "<bash-", "Caveat: The messages below were generated")
_TURN_ENDS = ("turn_duration", "stop_hook_summary")


def read(source: Source) -> Transcript:
    reader = Reader(source.beside, source.size)
    if source.files[0].parent:
        reader.root.missing = f"{source.files[0].path}: the transcript of its session was not found"
    for file in source.files:
        reader.read(file)
    return reader.finish()


class Reader:
    """Reads the session's own file, and then its children's. It can also take more lines of any after `finish`."""

    def __init__(self, side_files: Iterable[str] = (), size: int = 0) -> None:
        self._spool = TextSpool(size)
        self._side_files = {os.path.basename(path): path for path in side_files}
        self._queue = PromptQueue()
        self._titles: dict[str, str] = {}
        self._summaries: list[dict[str, Any]] = []
        self._first_place: Workplace | None = None
        self._last_place: tuple[object, Workplace | None] = None, None
        self._sizes: dict[str, int] = {}
        """By agent, the size that its context has after the compaction that is under way."""
        self._has_answered = False
        """Whether the root's last line is a reply that does not say if it ends the turn."""
        self._calls = ApiCalls()
        self._children = Children(self._calls)
        self.root = self._holder = self._inline = self._children.agents[ROOT]
        self._path = ""
        self._owners: dict[str, SourceAgent] = {}
        self._compactions: list[tuple[SourceAgent, str, str]] = []
        self._progress: list[tuple[Callable[[], _Progress], str, int]] = []
        self._stated: list[tuple[_CostState, str]] = []
        self._paid = RunningTotal()
        self._from_progress: set[str] = set()
        self.changed_calls: list[ApiCall] = []
        """Those that the last `finish` billed."""
        self.is_out_of_order = False
        """Whether a line came that would have been read otherwise, had the files been read whole and in order."""

    def read(self, file: SourceFile) -> None:
        self._turn_to(file)
        if file.parent:
            # The .meta.json file is optional: most versions write none, and the parent's lines give the same link.
            with suppress(ValueError):
                beside = source_files.unpacked_name(file.path).removesuffix(".jsonl") + ".meta.json"
                self._describe(source_files.read_document(beside, source_files.OBJECT))
        source_files.read_lines(file.path, _LINE, self._holder, self._take)

    def add(self, file: SourceFile, lines: Iterable[bytes], after: int, metadata: dict[str, Any]) -> SourceAgent:
        """Take the lines that follow line `after` of a file that is not on disk. Returns the file's agent."""
        self._turn_to(file)
        self._holder.missing = ""
        self.is_out_of_order |= self._holder.id in self._from_progress
        self._describe(metadata)
        source_files.take_lines(lines, file.path, _LINE, self._holder, self._take, after)
        return self._holder

    def _turn_to(self, file: SourceFile) -> None:
        self._path, self._holder = file.path, self._children.get(file.id) if file.parent else self.root
        if file.parent:
            self._children.changed.add(file.id)
            if "workflows" in Path(file.path).parts[-4:-1]:
                self._children.in_workflows.add(file.id)

    def _describe(self, metadata: dict[str, Any]) -> None:
        if isinstance(call := metadata.get("toolUseId"), str):
            self._children.started_by[self._holder.id] = label(call)
            self._holder.tool_call = self._holder.tool_call or label(call)

    def _take(self, line: Line, number: int, raw: bytes) -> None:
        kind, agent = line.type, self._holder
        if owner := self._owners.get(line.uuid or ""):
            self.is_out_of_order |= owner is not agent and owner is not self.root
            return
        if kind == "progress":
            # Most are copies of what a tool writes elsewhere. A child's are all there is, if its file is missing.
            if b'"agent_progress"' in raw or b'"usage"' in raw:
                self._progress.append((self._spool.line(raw, _PROGRESS), self._path, number))
                self.is_out_of_order = True
            elif self._has_answered and b'"Stop"' in raw and line.uuid:
                data = source_files.decode(raw, _PROGRESS).data
                if data and data.hook_event == "Stop":
                    self._end_turn(label(line.uuid), moment(line.timestamp))
            return
        if self._first_place is None and line.cwd:
            self._first_place = workplace(line.cwd, line.git_branch)
        if line.is_sidechain and agent is self.root:
            agent = self._inline = self._sidechain(line)
            agent.missing = ""
            self._children.changed.add(agent.id)
            self.is_out_of_order |= agent.id in self._from_progress
        if line.uuid:
            self._owners[line.uuid] = agent
        if not self._said(agent, line, number):
            key, at = self._key(agent, line), moment(line.timestamp)
            place = f"{self._path}:{number}"
            source_files.keep(agent, key, at, line.subtype or kind, raw, place, is_known=kind == "cost-state")
            if isinstance(note := agent.steps[-1], NoteStep):
                agent.steps[-1] = self._spool.note(note)
                self._learn(agent, note)
            if kind == "cost-state":
                self._stated.append((source_files.decode(raw, _COST_STATE), place))
            # A notification that was only queued, and perhaps never shown to the model, still says that a child ended.
            elif b"-notification>" in raw:
                self._children.notified(key, at, raw.decode(errors="replace"))

    def _learn(self, agent: SourceAgent, note: NoteStep) -> None:
        key, at, kind, line = note.key, note.at, note.kind, note.data
        if kind == "attachment" and isinstance(attachment := line.get(kind), dict):
            if attachment.get("type") == "queued_command":
                agent.steps.append(self._queue.attached(key, at, attachment))
        elif kind == "compact_boundary" and isinstance(metadata := line.get("compactMetadata"), dict):
            self._sizes[agent.id] = token_count(metadata.get("postTokens"))
        elif agent is not self.root:
            return
        elif kind == "queue-operation":
            self._queue.operate(key, at, line)
        elif kind in ("custom-title", "ai-title"):
            self._titles[kind] = str(line.get("customTitle") or line.get("aiTitle") or "")
        elif kind == "summary":
            self._summaries.append(line)
        elif kind in _TURN_ENDS and self._has_answered:
            self._end_turn(key, at)

    def _end_turn(self, key: str, at: str) -> None:
        """Older versions write no stop reason, but they run hooks and note the time taken once a turn is over."""
        self.root.steps.append(EndStep(f"{key}/end", at, "done"))
        self._has_answered = False

    def _title(self) -> str:
        """A file also has summaries of other sessions, so one counts only if the line that it sums up to is here."""
        own = (line.get("summary") for line in reversed(self._summaries) if str(line.get("leafUuid")) in self._owners)
        return self._titles.get("custom-title") or self._titles.get("ai-title") or str(next(own, None) or "")

    @staticmethod
    def _key(agent: SourceAgent, line: Line) -> str:
        return label(line.uuid) if line.uuid else agent.key(label(line.type))

    def _said(self, agent: SourceAgent, line: Line, number: int) -> bool:
        """Reads the line if it is a message."""
        message = line.message
        if type(message) is not ApiMessage or line.type not in ("assistant", "user"):
            return False
        if line.type == "assistant":
            self._assistant(agent, line, message, number)
        else:
            self._user(agent, self._key(agent, line), moment(line.timestamp), line, message, number)
        return True

    def _sidechain(self, line: Line) -> SourceAgent:
        if line.agent_id:
            return self._children.get(label(line.agent_id))
        if line.parent_uuid is None and line.type == "user":
            return self._children.get(label(f"sidechain:{line.uuid}"))
        return self._owners.get(line.parent_uuid or "", self._inline)

    def _assistant(self, agent: SourceAgent, line: Line, message: ApiMessage, number: int) -> None:
        part, at = content(message.content), moment(line.timestamp)
        if agent is self.root:
            agent.steps += self._queue.delivered()
            self._has_answered = not (part.calls or message.stop_reason in LAST_WORDS or line.is_api_error_message)
        call = self._calls.of(agent, line, message, at, self._path, number)
        if call.agent is not agent:
            self.is_out_of_order |= call.agent is not self.root
            return
        if not call.reply.parts:
            if (stated := (line.cwd, line.git_branch)) != self._last_place[0]:
                self._last_place = stated, workplace(*stated)
            call.reply.workplace = self._last_place[1]
        call.reply.parts.append(self._spool.content(part))
        for tool_call in part.calls:
            self._children.called(agent, tool_call, call.reply.at, f"{self._path}:{number}")
        if message.stop_reason in LAST_WORDS or line.is_api_error_message:
            status: Status = "failed" if line.is_api_error_message else "done"
            if not (isinstance(last := agent.steps[-1], EndStep) and last.key == call.end_key):
                agent.steps.append(EndStep(call.end_key, at, status))

    def _user(self, agent: SourceAgent, key: str, at: str, line: Line, message: ApiMessage, number: int) -> None:
        self._calls.turns[agent.id] += 1
        self._has_answered = self._has_answered and agent is not self.root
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
                if self._side_files:
                    result.whole_output = whole_output(result.content.text, self._side_files)
                result.content = self._spool.content(result.content)
                agent.steps.append(result)
                self._children.returned(agent, result, line.tool_use_result, self._path, number)
            if not rest:
                return
        said, prompts = content(rest), self._children.prompts
        if line.is_compact_summary:
            agent.steps.append(CompactionStep(key, at, said.text, None, self._sizes.pop(agent.id, 0)))
            self._compactions.append((agent, key, f"{self._path}:{number}"))
        elif agent.parent and agent.id not in prompts and not said.blocks:
            prompts[agent.id] = said.text
            agent.steps.append(agent.task(at, said.text))
        else:
            self._queue.told(said.text)
            is_local = said.text.startswith(_LOCAL)
            kept = self._spool.content(said)
            agent.steps.append(MessageStep(key, at, "user", kept, bool(line.is_meta), starts_run=not is_local))
            if said.text.startswith("[Request interrupted by user"):
                agent.steps.append(EndStep(f"{key}/end", at, "cancelled", "interrupted by the user"))
            elif "-notification>" in said.text:
                self._children.notified(key, at, said.text)

    def finish(self) -> Transcript:
        self._read_progress()
        self._children.finish()
        self.changed_calls = self._calls.finish()
        self._paid.update(reply for call in self.changed_calls for reply in (call.reply, *call.others))
        agents = self._children.agents
        recorded = sum(id.startswith("acompact-") for id in agents) if self._compactions else 0
        for number, (agent, key, place) in enumerate(self._compactions):
            if number < recorded:
                agent.gaps.pop(key, None)
            else:
                agent.gap(key, missing.COMPACTION, f"{place}: the call that wrote this summary has no usage on record")
        if self._stated:
            self._compare()
        self.is_out_of_order = False
        return Transcript(list(agents.values()), title=self._title(), workplace=self._first_place)

    def _read_progress(self) -> None:
        """They repeat a child's tool calls and their results, but not its other replies."""
        unread, self._progress = self._progress, []
        with_lines = set(self._children.agents if unread else ())
        for read_back, path, number in unread:
            progress = read_back()
            self._path, data = path, progress.data
            line = data and data.message
            if data is None or not isinstance(line, Line) or not isinstance(line.message, ApiMessage):
                continue
            id = label(data.agent_id or f"progress:{progress.call}")
            is_new_call = line.type == "assistant" and not self._calls.has(line.message.id)
            if not is_new_call and (id in with_lines or not (data.agent_id or id in self._children.agents)):
                continue
            child = self._children.get(id)
            self._from_progress.add(id)
            self._children.started(label(progress.call or ""), id)
            child.missing = f"{path}:{number}: this child's transcript was not found, only copies of some lines"
            if line.uuid not in self._owners:
                self._owners[line.uuid or child.key("progress")] = child
                with suppress(*source_files.UNREADABLE):  # The child is marked as missing in any case.
                    self._said(child, line, number)

    def _compare(self) -> None:
        """Claude Code's own total has calls that get no line. It starts again when a session is resumed."""
        self.root.gaps.pop("stated", None)
        self._stated = [
            max(self._stated, key=lambda one: (one[0].tokens, one[1])),
            max(self._stated, key=lambda one: (one[0].total_usd or 0, one[1])),
        ]
        stated, place = self._stated[0]
        if stated.tokens > (known := self._paid.tokens()):
            excess = f"{stated.tokens - known:,} tokens"
        else:
            stated, place = self._stated[1]
            if (beyond := self._paid.dollars_beyond(stated.total_usd)) is None:
                return
            excess = f"${beyond:,.4f}"
        problem = f"{place}: Claude Code's own total is higher by {excess}, which no line accounts for"
        self.root.gap("stated", missing.STATED_TOTAL, problem)
