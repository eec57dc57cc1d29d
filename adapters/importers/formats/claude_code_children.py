"""Links Claude Code's children to the tool calls that started them, and finds those whose transcripts are missing."""

import re
from collections import defaultdict
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.formats.claude_code_calls import ApiCall, ApiCalls, ToolOutcome
from rlmlog.adapters.importers.steps import EndStep, ResultStep, SourceAgent
from rlmlog.adapters.importers.values import label
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Status, ToolCall

_SPAWNING_TOOLS = ("Task", "Agent")
# Each asks a model through a request of its own, which gets no line.
_UNRECORDED_TOOLS = ("WebSearch", "WebFetch")
_NOTIFICATION = re.compile(r"<(?:task|agent)-id>([^<]*)</\w+-id>.{0,2000}?<status>([^<]*)</status>", re.DOTALL)
_AGENT_COUNT = re.compile(r"<agent_count>(\d{1,9})</agent_count>")
_OUTCOMES: dict[str, Status] = {"completed": "done", "failed": "failed", "killed": "cancelled", "stopped": "cancelled"}


class _Spawn(Struct):
    """A call of the spawning tool, and what its result said of the child."""

    number: int
    caller: SourceAgent
    at: str
    place: str
    prompt: str = ""
    name: str = ""
    child: str | None = None
    failed: bool = False
    last_usage: dict[str, Any] | None = None
    ending: EndStep | None = None
    linked: str | None = None
    reported_for: ApiCall | None = None


class Children:
    def __init__(self, calls: ApiCalls) -> None:
        self.agents = {ROOT: SourceAgent()}
        self.prompts: dict[str, str] = {}
        self.in_workflows: set[str] = set()
        """The children that have a file in a workflow's folder."""
        self.started_by: dict[str, str] = {}
        """By child, the tool call that its own metadata names."""
        self.changed: set[str] = set()
        """The children that have got lines since `finish`."""
        self._calls = calls
        self._spawns: dict[str, _Spawn] = {}
        self._unnamed: dict[str, _Spawn] = {}
        """The spawns whose child no result names. They are matched anew each time."""
        self._to_link: set[str] = set()
        self._by_child: defaultdict[str, list[str]] = defaultdict(list)
        self._tools: dict[str, str] = {}
        self._workflows: dict[str, tuple[str, str]] = {}
        self._workflow_sizes: dict[str, int] = {}

    def get(self, id: str) -> SourceAgent:
        if id not in self.agents:
            self.agents[id] = SourceAgent(id, ROOT)
        return self.agents[id]

    def called(self, agent: SourceAgent, call: ToolCall, at: str, place: str) -> None:
        if call.name in _SPAWNING_TOOLS:
            given = source_files.decode(call.arguments.encode(), source_files.OBJECT)
            prompt, name = str(given.get("prompt") or ""), str(given.get("name") or given.get("description") or "")
            self._add(call.id, _Spawn(len(self._spawns), agent, at, place, prompt, name))
        elif call.name in (*_UNRECORDED_TOOLS, "Workflow"):
            self._tools[call.id] = call.name

    def _add(self, call: str, spawn: _Spawn) -> None:
        self._spawns[call] = self._unnamed[call] = spawn

    def started(self, call: str, child: str) -> None:
        if spawn := self._unnamed.pop(call, None):
            spawn.child = child
            self._by_child[child].append(call)
            self._to_link.add(call)

    def returned(self, agent: SourceAgent, result: ResultStep, outcome: object, path: str, number: int) -> None:
        call, outcome = result.tool_call, outcome if isinstance(outcome, ToolOutcome) else None
        if call in self._tools and not result.failed:
            if self._tools[call] == "Workflow":
                task = str((outcome and outcome.task_id) or call)
                self._workflows[task] = (str((outcome and outcome.run_id) or task), f"{path}:{number}")
            elif self._tools[call] not in agent.gaps:
                problem = f"{self._tools[call]} asks a model, here and perhaps later too, and records no usage"
                agent.gap(self._tools[call], missing.NO_USAGE, f"{path}:{number}: {problem}")
        if call not in self._spawns:
            if outcome is None or not (isinstance(outcome.usage, dict) and outcome.usage):
                return
            # Some other tool that ran a model.
            self._add(call, _Spawn(len(self._spawns), agent, result.at, f"{path}:{number}"))
        spawn = self._spawns[call]
        spawn.failed = result.failed
        self._to_link.add(call)
        if outcome is not None:
            if isinstance(outcome.agent_id, str):
                self.started(call, label(outcome.agent_id))
            spawn.last_usage = outcome.usage if isinstance(outcome.usage, dict) and outcome.usage else None
            if outcome.status in (None, "completed"):
                spawn.ending = EndStep(f"{result.key}/end", result.at, "failed" if result.failed else "done")

    def notified(self, key: str, at: str, text: str) -> None:
        """Background shell commands notify too, so only the id of a known child counts."""
        for notification in re.split("<(?:task|agent)-notification>", text)[1:]:
            for task, status in _NOTIFICATION.findall(notification)[:1]:
                for call in self._by_child.get(task, ()) if status in _OUTCOMES else ():
                    self._spawns[call].ending = EndStep(f"{key}/{task}/end", at, _OUTCOMES[status])
                    self._to_link.add(call)
                if sizes := _AGENT_COUNT.findall(notification):
                    self._workflow_sizes[task] = int(sizes[-1])

    def finish(self) -> None:
        """It may be called again after more lines, and then links only the spawns that those bear on."""
        self._match()
        due = self._to_link.union(self._unnamed, *(self._by_child.get(child, ()) for child in self.changed))
        self._to_link, self.changed = set(), set()
        in_order = sorted(due, key=lambda call: self._spawns[call].number)
        for call in in_order:
            self._unlink(call, self._spawns[call])
        for call in in_order:
            self._link(call, self._spawns[call])
        self._count_workflows()

    def _match(self) -> None:
        """Pair each child that no tool result names with its spawning call, by the call's id or else by the prompt.

        Among children with equal prompts, pick the one whose last model call has the usage that the parent reports.
        """
        if not self._unnamed:
            return
        for spawn in self._unnamed.values():
            spawn.child = None
        waiting = defaultdict(list)
        for id, child in self.agents.items():
            if id not in self._by_child and self.started_by.get(id) in self._unnamed:
                self._unnamed[self.started_by[id]].child = id
            elif id not in self._by_child and id in self.prompts:
                waiting[self.prompts[id]].append(child)
        for spawn in sorted(self._unnamed.values(), key=lambda spawn: (spawn.last_usage is None, spawn.failed)):
            if spawn.child is None and (candidates := waiting.get(spawn.prompt)):
                last = ((one, self._calls.last(one.id)) for one in candidates if spawn.last_usage)
                child = next(
                    (one for one, call in last if call and call.has_prompt_of(spawn.last_usage or {})), candidates[0]
                )
                spawn.child = child.id
                waiting[spawn.prompt] = [one for one in candidates if one is not child]

    def _unlink(self, call: str, spawn: _Spawn) -> None:
        """Take back what was concluded from fewer lines."""
        spawn.caller.gaps.pop(call, None)
        if spawn.linked:
            for key in (f"last/{call}", "empty"):
                self.agents[spawn.linked].gaps.pop(key, None)
        if spawn.reported_for:
            del spawn.reported_for.reported[call]
            self._calls.mark_changed(spawn.reported_for)
        spawn.linked = spawn.reported_for = None

    def _link(self, call: str, spawn: _Spawn) -> None:
        lost = f"{spawn.place}: the transcript of the child that this call started was not found"
        if spawn.child is None:
            if not spawn.failed:
                spawn.caller.gap(call, missing.AGENT, lost)
            return
        if spawn.child not in self.agents:
            child = self.get(spawn.child)
            child.missing = lost
            child.steps.append(child.task(spawn.at, spawn.prompt))
        child, calls, spawn.linked = self.agents[spawn.child], self._calls.by_agent[spawn.child], spawn.child
        # Only the first call that names a child spawned it. Later ones resume it.
        if not child.name and child is not spawn.caller:
            child.parent, child.tool_call, child.name = spawn.caller.id, call, spawn.name
        if spawn.last_usage:
            if last := next((one for one in reversed(calls) if one.has_prompt_of(spawn.last_usage)), None):
                last.reported[call], spawn.reported_for = spawn.last_usage, last
                self._calls.mark_changed(last)
            elif not child.missing:
                problem = "the result of this call states a last call of the child that its transcript lacks"
                child.gap(f"last/{call}", missing.STATED_TOTAL, f"{spawn.place}: {problem}")
        elif spawn.ending and spawn.ending.status == "done" and not (calls or child.missing):
            child.gap("empty", missing.NO_USAGE, f"{spawn.place}: the child answered, and its transcript has no call")
        if spawn.ending and not (child.steps and isinstance(child.steps[-1], EndStep)):
            child.steps.append(spawn.ending)

    def _count_workflows(self) -> None:
        """A workflow that is run again counts the agents of its earlier run too. One that has not reported has some."""
        self.agents[ROOT].gaps.pop("workflows", None)
        sizes: dict[str, int] = {}
        for task in self._workflows.keys() | self._workflow_sizes.keys():
            run = self._workflows.get(task, (task,))[0]
            sizes[run] = max(sizes.get(run, 0), self._workflow_sizes.get(task, 0 if self._workflow_sizes else 1))
        if (due := sum(sizes.values())) > (found := len(self.in_workflows)):
            place = next((place for _, place in self._workflows.values()), "a notification")
            problem = f"its workflows ran at least {due:,} agents, and {found:,} transcripts were found"
            self.agents[ROOT].gap("workflows", missing.AGENT, f"{place}: {problem}")
