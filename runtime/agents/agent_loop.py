"""One agent's turns. Each step is chosen from the folded state alone, so after a crash the loop simply goes on."""

import itertools
from collections.abc import Sequence

import msgspec

from rlmlog.core import prompts
from rlmlog.core.errors import FailureCause
from rlmlog.core.events import (
    Body,
    CallEnded,
    CellStarted,
    Message,
    PromptSet,
    Rule,
    ToolCall,
    ToolOutcome,
    ToolResult,
)
from rlmlog.core.ports.kernels import KernelError
from rlmlog.core.ports.provider import ProviderError, Reply
from rlmlog.core.rules import budgets, endings, lifecycle, messaging
from rlmlog.core.rules.accounting import charge
from rlmlog.core.rules.compaction import text_tokens
from rlmlog.core.state import Agent
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.runtime.agents import compactor
from rlmlog.runtime.agents.live_agents import LiveAgent, LiveAgents
from rlmlog.runtime.agents.model_calls import ModelCalls, RunEnded
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.log.journal import Journal

_MOST_OVERFLOWS = 5
_MOST_CUT_OFFS = 3
_TOOL_DATA = msgspec.to_builtins(prompts.TOOL)


class AgentLoop:
    """Lasts while the agent needs turns in one run."""

    def __init__(
        self,
        journal: Journal,
        calls: ModelCalls,
        live_agents: LiveAgents,
        agent: Agent,
        live: LiveAgent,
        tools: Sequence[str],
    ) -> None:
        self._journal, self._state, self._calls, self._live_agents = journal, journal.state, calls, live_agents
        self._agent, self._live, self._run, self._tools = agent, live, agent.run, tools
        self._overhead = self._overflows = self._cut_offs = 0
        self._last_output, self._nudges = "", itertools.cycle(prompts.REPEATED)

    async def run(self) -> None:
        agent = self._agent
        await self._set_prompt()
        while agent.run == self._run and lifecycle.needs_turn(agent) and not self._calls.paused:
            if not agent.open_tools:
                await self._take_turn()
            elif reason := budgets.exhausted(self._state):
                # With the budget spent, the cell would be refused its children and calls, so it waits for the resume.
                raise self._calls.pause("budget", reason)
            else:
                await self._answer_tool_call(next(iter(agent.open_tools)))

    def _require_current(self) -> None:
        if self._agent.run != self._run or not self._agent.working:
            raise RunEnded

    async def _set_prompt(self) -> None:
        agent, journal = self._agent, self._journal
        prompt = prompts.system_prompt(self._state, agent, str(self._live_agents.directory(agent)), self._tools)
        recorded = (await journal.fetch(agent.prompt)).body if agent.prompt else None
        if recorded is None or (recorded.text, recorded.data) != (journal.secrets.masked(prompt), _TOOL_DATA):
            journal.stage([PromptSet(agent=agent.id, body=Body(prompt, data=_TOOL_DATA))])
        self._overhead = text_tokens(prompt) + await self._calls.skills_tokens()

    async def _take_turn(self) -> None:
        agent, state, live = self._agent, self._state, self._live
        self._journal.stage(lifecycle.take_turn(state, agent), messaging.deliver(state, agent))
        turns = await self._live_agents.context(agent, live)
        self._require_current()
        size = compactor.context_size(agent, turns, self._overhead)
        limit = compactor.threshold(state, agent)
        focus, live.compaction_asked = live.compaction_asked, None
        if focus is not None or (limit is not None and size >= max(limit, live.compact_again_at)):
            compacted = await compactor.compact(state, self._calls, agent, turns, self._overhead, focus or "")
            # A summariser that fails is not asked again at every turn.
            live.compact_again_at = 0 if compacted or not agent.last_turn else size + size // 4
            turns = await self._live_agents.context(agent, live)
            self._require_current()
            size = compactor.context_size(agent, turns, self._overhead)
        try:
            await self._calls.call(agent, agent.model or "", "turn", Recipe(len(turns)), self._close, turns, size)
            self._overflows = 0
        except ProviderError as error:
            self._overflows += 1
            if error.failure == "overflow" and self._overflows <= _MOST_OVERFLOWS:
                hard = self._overflows > 1
                if await compactor.compact(state, self._calls, agent, turns, self._overhead, hard=hard):
                    live.compact_again_at = 0
                    return
                if not hard:
                    return
            self._require_current()
            cause: FailureCause = error.failure if error.failure in ("withheld", "overflow") else "refused"
            await self._journal.commit(endings.fail(state, agent, str(error), cause))

    def _close(self, reply: Reply, record: CallEnded) -> Rule:
        agent = self._agent
        message = Message(
            agent=agent.id,
            call=record.call,
            model=record.model,
            usage=record.usage,
            rates=record.rates,
            terms=record.terms,
            guess=record.guess,
            role="assistant",
            tool_calls=tuple(call.id for call in reply.tool_calls),
            body=Body(reply.text, "", reply.tool_calls, reply.data, reply.raw_usage),
        )
        yield from charge(agent, message)
        self._cut_offs = self._cut_offs + 1 if reply.cut_off else 0
        if reply.cut_off:
            for call in reply.tool_calls:
                yield self._result(call.id, "error", "Not run: your reply was cut off.")
            if self._cut_offs < _MOST_CUT_OFFS:
                yield Message(agent=agent.id, role="user", body=Body(prompts.CUT_OFF))
            else:
                error = f"{_MOST_CUT_OFFS} replies in a row were cut off: raise the model's max_output_tokens"
                yield from endings.fail(self._state, agent, error, "cut_off")
        elif not reply.tool_calls:
            yield from endings.settle(self._state, agent, message.seq)

    def _result(self, tool_call: str, outcome: ToolOutcome, text: str, denied: str | None = None) -> ToolResult:
        return ToolResult(agent=self._agent.id, tool_call=tool_call, outcome=outcome, denied=denied, body=Body(text))

    async def _answer_tool_call(self, tool_call: str) -> None:
        agent, live = self._agent, self._live
        asked_in = agent.open_tools[tool_call].turn
        (turn,) = await self._journal.turns([asked_in])
        call = next(call for call in turn.tool_calls if call.id == tool_call)
        if (code := _code_of(call)) is None:
            text = 'Not run. The only tool is ipython, and its arguments are a JSON object like {"code": "print(1)"}.'
            result = self._result(tool_call, "error", text)
        else:
            async with live.kernel_in_use:
                try:
                    result = await self._execute(tool_call, code)
                except KernelError as error:
                    result = self._result(tool_call, "error", f"Not run: {error}")
                finally:
                    if live.kernel and not live.kernel.alive:
                        await self._live_agents.close_kernel(live)
        self._require_current()
        await self._journal.commit([result])

    async def _execute(self, tool_call: str, code: str) -> ToolResult:
        kernel, news = await self._live_agents.kernel(self._agent, self._live)
        self._require_current()
        started = CellStarted(agent=self._agent.id, tool_call=tool_call, sandbox=self._live_agents.sandbox)
        await self._journal.commit([started])
        self._require_current()
        result = await kernel.execute(code, self._state.settings.cell_timeout_seconds)
        repeated = result.outcome == "ok" and result.text.strip() and result.text == self._last_output
        self._last_output = result.text
        if result.kernel_lost:
            await self._live_agents.close_kernel(self._live)
            text = f"{result.text}\n[host] The kernel's variables were lost. The next cell gets a new one."
        else:
            text = f"{result.text.rstrip()}\n{next(self._nudges)}" if repeated else result.text or "[no output]"
        return self._result(tool_call, result.outcome, news + text, result.denied)


def _code_of(call: ToolCall) -> str | None:
    code = (parse_arguments(call.arguments) or {}).get("code")
    return code if call.name == prompts.TOOL.name and isinstance(code, str) else None
