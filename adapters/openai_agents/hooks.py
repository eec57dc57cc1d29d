"""The SDK's hooks. Each one works out whether the top-level run or a nested `as_tool` run called it."""

import weakref
from dataclasses import dataclass
from typing import Any

from agents import Agent, AgentHooks, ModelResponse, RunHooks, Tool
from agents.tool_context import ToolContext

from rlmlog.adapters.openai_agents.recorder import Context, Recorder
from rlmlog.core.tool_arguments import parse_arguments


@dataclass
class _NestedRun:
    recorder: Recorder
    call: str
    task: str
    agents: set[int]
    context: "weakref.ref[Context] | None" = None


# The nested runs in progress, by the id of their usage object: the one thing that they share with the top-level run.
_under_way: dict[int, list[_NestedRun]] = {}


def _runs(context: Context) -> list[_NestedRun]:
    return _under_way.get(id(context.usage), [])


def _nested(context: Context, agent: Agent[Any]) -> _NestedRun | None:
    """The nested run that has this context."""
    runs, call = _runs(context), getattr(context, "tool_call_id", None)
    for run in runs:
        if run.call == call or (run.context and run.context() is context):
            run.context = weakref.ref(context)
            return run
    # A run that was restored after an approval no longer carries the id of its tool call.
    asked = [dict(item).get("content") for item in context.turn_input[:1]]
    for run in sorted(runs, key=lambda run: run.task not in asked):
        if run.context is None and id(agent) in run.agents:
            run.context = weakref.ref(context)
            return run
    return None


async def _tool_started(recorder: Recorder, context: Context, tool: Tool) -> None:
    if (inner := _agent_of(tool)) is None or not isinstance(context, ToolContext):
        return
    resolve = tool._resolve_agent_tool_run_config  # type: ignore[union-attr]
    call, task = context.tool_call_id, _task(context.tool_arguments)
    override = getattr(resolve(context.run_config) if resolve else context.run_config, "model", None)
    child = await recorder.child_started(call, inner.name, task, inner.model, override)
    if (usage := id(context.usage)) not in _under_way:
        weakref.finalize(context.usage, _under_way.pop, usage)
    others = [run for run in _runs(context) if run.call != call]
    _under_way[usage] = [*others, _NestedRun(child, call, task, _relay_from(inner))]


async def _tool_ended(recorder: Recorder, context: Context, tool: Tool, result: object) -> None:
    if isinstance(context, ToolContext):
        runs, call, inner = _runs(context), context.tool_call_id, _agent_of(tool)
        heard = any(run.call == call for run in runs)
        runs[:] = [run for run in runs if run.call != call]
        one_model = inner is not None and not inner.handoffs and not any(map(_agent_of, inner.tools))
        await recorder.tool_ended(context, call, result, heard=heard, one_model=one_model)


def _agent_of(tool: Tool) -> Agent[Any] | None:
    return agent if isinstance(agent := getattr(tool, "_agent_instance", None), Agent) else None


def _task(arguments: str) -> str:
    match parse_arguments(arguments):
        case {"input": str(text), **rest} if not rest:
            return text
    return arguments


class Hooks(RunHooks[Any]):
    """Records the top-level run. The model calls of nested runs are left to `_Relay`, so that each counts once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: Any
    ) -> None:
        if not _nested(context, agent):
            await self._recorder.call_started(context, agent, system_prompt)

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        if not _nested(context, agent):
            await self._recorder.call_ended(context, agent, response)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        await _tool_started(self._recorder, context, tool)

    async def on_tool_end(self, context: Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        await _tool_ended(self._recorder, context, tool, result)

    async def on_agent_end(self, context: Context, agent: Agent[Any], output: Any) -> None:
        if not _runs(context):
            await self._recorder.run_ended()


def _relay_from(first: Agent[Any]) -> set[int]:
    """Wrap the hooks of this agent, and of all that it can hand off to, in `_Relay`. Gives those agents' ids."""
    reached: set[int] = set()
    waiting: list[object] = [first]
    while waiting:
        if isinstance(agent := waiting.pop(), Agent) and id(agent) not in reached:
            reached.add(id(agent))
            if not isinstance(agent.hooks, _Relay):
                agent.hooks = _Relay(agent.hooks or AgentHooks())
            waiting += [ref() if (ref := getattr(to, "_agent_ref", None)) else to for to in agent.handoffs]
    return reached


class _Relay(AgentHooks[Any]):
    """The SDK gives a nested run none of its parent's hooks, so the agent's own are wrapped in this.

    It always calls the agent's own hooks, and records only in runs that a recorded tool call started.
    """

    def __init__(self, own: AgentHooks[Any]) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_own"), name)

    async def on_start(self, context: Any, agent: Agent[Any]) -> None:
        await self._own.on_start(context, agent)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._own.on_end(context, agent, output)

    async def on_handoff(self, context: Context, agent: Agent[Any], source: Agent[Any]) -> None:
        if _nested(context, source):
            _relay_from(agent)
        await self._own.on_handoff(context, agent=agent, source=source)

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: Any
    ) -> None:
        if run := _nested(context, agent):
            await run.recorder.call_started(context, agent, system_prompt)
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        if run := _nested(context, agent):
            await run.recorder.call_ended(context, agent, response)
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        for run in _runs(context)[:1]:
            await _tool_started(run.recorder, context, tool)
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        for run in _runs(context)[:1]:
            await _tool_ended(run.recorder, context, tool, result)
        await self._own.on_tool_end(context, agent, tool, result)
