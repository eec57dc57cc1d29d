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
_NOTIFICATION = re.compile(r"<task-id>([^<]*)</task-id>.{0,2000}?<status>([^<]*)</status>", re.DOTALL)
_AGENT_COUNT = re.compile(r"<agent_count>(\d{1,9})</agent_count>")
_OUTCOMES: dict[str, Status] = {"completed": "done", "failed": "failed", "killed": "cancelled", "stopped": "cancelled"}


class _Spawn(Struct):
    """A call of the spawning tool, and what its result said of the child."""

    caller: SourceAgent
    at: str
    place: str
    prompt: str = ""
    name: str = ""
    child: str | None = None
    failed: bool = False
    last_usage: dict[str, Any] | None = None
    ending: EndStep | None = None


class Children:
    def __init__(self, calls: ApiCalls) -> None:
        self.agents = {ROOT: SourceAgent()}
        self.prompts: dict[str, str] = {}
        self.in_workflows = 0
        """How many children have a file in a workflow's folder."""
        self._calls = calls
        self._spawns: dict[str, _Spawn] = {}
        self._by_child: defaultdict[str, list[_Spawn]] = defaultdict(list)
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
            self._spawns[call.id] = _Spawn(agent, at, place, prompt, name)
        elif call.name in (*_UNRECORDED_TOOLS, "Workflow"):
            self._tools[call.id] = call.name

    def started(self, call: str, child: str) -> None:
        if (spawn := self._spawns.get(call)) and spawn.child is None:
            spawn.child = child
            self._by_child[child].append(spawn)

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
            self._spawns[call] = _Spawn(agent, result.at, f"{path}:{number}")
        spawn = self._spawns[call]
        spawn.failed = result.failed
        if outcome is not None:
            if isinstance(outcome.agent_id, str):
                self.started(call, label(outcome.agent_id))
            spawn.last_usage = outcome.usage if isinstance(outcome.usage, dict) and outcome.usage else None
            if outcome.status in (None, "completed"):
                spawn.ending = EndStep(f"{result.key}/end", result.at, "failed" if result.failed else "done")

    def notified(self, key: str, at: str, text: str) -> None:
        """Background shell commands notify too, so only the id of a known child counts."""
        for notification in text.split("<task-notification>")[1:]:
            for task, status in _NOTIFICATION.findall(notification)[:1]:
                for spawn in self._by_child.get(task, ()) if status in _OUTCOMES else ():
                    spawn.ending = EndStep(f"{key}/{task}/end", at, _OUTCOMES[status])
                if sizes := _AGENT_COUNT.findall(notification):
                    self._workflow_sizes[task] = int(sizes[-1])

    def finish(self) -> None:
        self._match()
        calls = defaultdict(list)
        for call in self._calls.all():
            calls[call.agent.id].append(call)
        for id, spawn in self._spawns.items():
            self._link(id, spawn, calls[spawn.child or ""])
        self._count_workflows()

    def _match(self) -> None:
        """Pair each child that no tool result names with its spawning call, by the call's id or else by the prompt.

        Among children with equal prompts, pick the one whose last model call has the usage that the parent reports.
        """
        waiting = defaultdict(list)
        for id, child in self.agents.items():
            if id not in self._by_child and child.tool_call in self._spawns:
                self._spawns[child.tool_call].child = id
            elif id not in self._by_child and id in self.prompts:
                waiting[self.prompts[id]].append(child)
        for spawn in sorted(self._spawns.values(), key=lambda spawn: (spawn.last_usage is None, spawn.failed)):
            if spawn.child is None and (candidates := waiting.get(spawn.prompt)):
                last = ((one, self._calls.last.get(one.id)) for one in candidates if spawn.last_usage)
                child = next(
                    (one for one, call in last if call and call.has_prompt_of(spawn.last_usage or {})), candidates[0]
                )
                spawn.child = child.id
                waiting[spawn.prompt] = [one for one in candidates if one is not child]

    def _link(self, call: str, spawn: _Spawn, calls: list[ApiCall]) -> None:
        lost = f"{spawn.place}: the transcript of the child that this call started was not found"
        if spawn.child is None:
            if not spawn.failed:
                spawn.caller.gap(call, missing.AGENT, lost)
            return
        if spawn.child not in self.agents:
            child = self.get(spawn.child)
            child.missing = lost
            child.steps.append(child.task(spawn.at, spawn.prompt))
        child = self.agents[spawn.child]
        # Only the first call that names a child spawned it. Later ones resume it.
        if not child.name and child is not spawn.caller:
            child.parent, child.tool_call, child.name = spawn.caller.id, call, spawn.name
        if spawn.last_usage:
            if last := next((one for one in reversed(calls) if one.has_prompt_of(spawn.last_usage)), None):
                last.update(spawn.last_usage, "end_turn")
            elif not child.missing:
                problem = "the result of this call states a last call of the child that its transcript lacks"
                child.gap(f"last/{call}", missing.STATED_TOTAL, f"{spawn.place}: {problem}")
        elif spawn.ending and spawn.ending.status == "done" and not (calls or child.missing):
            child.gap("empty", missing.NO_USAGE, f"{spawn.place}: the child answered, and its transcript has no call")
        if spawn.ending and not (child.steps and isinstance(child.steps[-1], EndStep)):
            child.steps.append(spawn.ending)

    def _count_workflows(self) -> None:
        """A workflow that is run again counts the agents of its earlier run too. One that has not reported has some."""
        sizes: dict[str, int] = {}
        for task in self._workflows.keys() | self._workflow_sizes.keys():
            run = self._workflows.get(task, (task,))[0]
            sizes[run] = max(sizes.get(run, 0), self._workflow_sizes.get(task, 0 if self._workflow_sizes else 1))
        if (due := sum(sizes.values())) > self.in_workflows:
            place = next((place for _, place in self._workflows.values()), "a notification")
            problem = f"its workflows ran at least {due:,} agents, and {self.in_workflows:,} transcripts were found"
            self.agents[ROOT].gap("workflows", missing.AGENT, f"{place}: {problem}")
