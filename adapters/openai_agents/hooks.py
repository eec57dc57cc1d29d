"""The SDK's hooks. They name a run's conversation, and report its prompts and its tools' results."""

from typing import Any

from agents import Agent, RunContextWrapper, RunHooks, Tool

from rlmlog.adapters.openai_agents import runs
from rlmlog.adapters.openai_agents.recorder import Destination, Recorder

_HOOKS = [name for name in dir(RunHooks[Any]()) if name.startswith("on_")]


class Hooks(RunHooks[Any]):
    """Calling one of these twice does no harm. `theirs` are the caller's own hooks, which still run."""

    def __init__(self, destination: Destination, theirs: RunHooks[Any] | None = None) -> None:
        self.destination, self._theirs = destination, theirs
        for name in _HOOKS if theirs is not None else ():
            if name not in vars(Hooks):
                setattr(self, name, getattr(theirs, name))

    async def on_llm_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], system_prompt: str | None, input_items: Any
    ) -> None:
        if (scope := runs.current()) and scope.call is None:
            run = scope.run
            if run.recorder is None:  # The caller's own hooks pass their calls on to these.
                run.recorder = Recorder(self.destination, None, private=run.private)
                run.recorder.missed_calls = run.has_called
            run.agent = agent
            run.recorder.compare_with(context.usage)
            run.recorder.turn_prepared(agent.name, system_prompt, input_items)
        if self._theirs is not None:
            await self._theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_tool_end(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: Any) -> None:
        scope, call = runs.current(), getattr(context, "tool_call_id", None)
        # Some tools are given the run's context, which in a nested run has the id of its parent's call.
        is_own = getattr(context, "tool_name", None) == getattr(tool, "name", None)
        if scope and scope.call is None and scope.run.recorder and call and is_own:
            await scope.run.recorder.tool_ended(call, result)
        if self._theirs is not None:
            await self._theirs.on_tool_end(context, agent, tool, result)
