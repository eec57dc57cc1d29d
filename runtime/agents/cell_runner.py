"""Answering an agent's tool calls in its kernel, with what the host has to add."""

import itertools

import msgspec

from rlmlog.core import prompts
from rlmlog.core.events import Body, CellStarted, Rule, ToolCall, ToolResult
from rlmlog.core.ports.kernels import CellResult, KernelError
from rlmlog.core.rules import approvals, budgets, endings
from rlmlog.core.state import Agent
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.runtime.agents.answer_check import AnswerCheck
from rlmlog.runtime.agents.approvals import cell_may_run
from rlmlog.runtime.agents.cell_calls import CellCalls
from rlmlog.runtime.agents.live_agents import LiveAgent, LiveAgents
from rlmlog.runtime.agents.model_calls import RunEnded
from rlmlog.runtime.log.journal import Journal

_BUDGET_MARKS = (0.5, 0.75, 0.9)


def not_run(agent: Agent, tool_call: str, why: str) -> ToolResult:
    return ToolResult(agent=agent.id, tool_call=tool_call, outcome="error", body=Body(why))


class CellRunner:
    """Lasts while the agent needs turns in one run."""

    def __init__(
        self,
        journal: Journal,
        calls: CellCalls,
        live_agents: LiveAgents,
        agent: Agent,
        live: LiveAgent,
        check: AnswerCheck | None,
    ) -> None:
        self.check = check
        self._journal, self._state, self._calls, self._live_agents = journal, journal.state, calls, live_agents
        self._agent, self._live, self._run = agent, live, agent.run
        self._last, self._nudges = ("", ""), itertools.cycle(prompts.REPEATED)
        self._budget_told = 0.0

    def require_current(self) -> None:
        if self._agent.run != self._run or not self._agent.working:
            raise RunEnded

    def unfinished_work(self) -> str | None:
        """What to tell an agent that is about to end with work in the background. It is told of each once."""
        live = self._live
        news = [one for one in live.unfinished if one not in live.told_of] if live.kernel else []
        live.told_of.update(news)
        return prompts.UNFINISHED.format("; ".join(news)) if news else None

    async def answer(self, tool_call: str) -> None:
        agent, live = self._agent, self._live
        (turn,) = await self._journal.turns([agent.open_tools[tool_call].turn])
        code = code_of(next(call for call in turn.tool_calls if call.id == tool_call))
        self.require_current()
        if tool_call not in agent.open_tools:  # It was denied meanwhile.
            return
        if code is None:  # Also code that was erased while it waited for approval.
            self._journal.stage(approvals.withdraw(self._state, [agent.open_tools[tool_call].approval]))
        elif not await cell_may_run(self._journal, agent, tool_call):
            return
        result: CellResult | None = None
        problem = 'Not run. The only tool is ipython, and its arguments are a JSON object like {"code": "print(1)"}.'
        if code is not None:
            async with live.kernel_in_use:
                try:
                    result = await self._execute(tool_call, code)
                except KernelError as error:
                    problem = f"Not run: {error}"
                finally:
                    if live.kernel and not live.kernel.alive:
                        await self._live_agents.close_kernel(live)
        self.require_current()
        await self._journal.commit(self._ending(tool_call, result) if result else [not_run(agent, tool_call, problem)])

    async def _execute(self, tool_call: str, code: str) -> CellResult:
        agent, live = self._agent, self._live
        kernel, news = await self._live_agents.kernel(agent, live)
        await self._calls.cell_starts(agent)
        self.require_current()
        await self._journal.commit(
            [CellStarted(agent=agent.id, tool_call=tool_call, sandbox=self._live_agents.sandbox)]
        )
        self.require_current()
        live.final_answer = None
        self._live_agents.save_later(agent, live)
        result = await kernel.execute(code, self._state.settings.cell_timeout_seconds)
        is_repeat = result.outcome == "ok" and result.text.strip() and (code, result.text) == self._last
        self._last, live.unfinished = (code, result.text), result.unfinished
        if result.kernel_lost:
            await self._live_agents.close_kernel(live)
            text = f"{result.text}\n[host] The kernel's variables were lost. The next cell gets a new one."
        else:
            text = f"{result.text.rstrip()}\n{next(self._nudges)}" if is_repeat else result.text or "[no output]"
        return msgspec.structs.replace(result, text=news + text)

    def _ending(self, tool_call: str, result: CellResult) -> Rule:
        agent, answer = self._agent, self._live.final_answer
        paused, kept = self._calls.cell_ends(agent, result.outcome == "ok")
        objection = answer and self._objection(result, paused)
        problem = None
        if answer and not objection and self.check:
            problem = self.check.problem_with(agent, self._journal.secrets.masked(answer[0]))
            objection = problem and f"[host] Your final answer does not fit: {problem}\nGive a corrected one."
        notes = [prompts.replies_kept(kept) if kept else None, objection, self._budget_note()]
        text = "\n".join([result.text.rstrip(), *filter(None, notes)]) if any(notes) else result.text
        body = Body(text, data={"images": msgspec.to_builtins(list(result.images))} if result.images else None)
        yield ToolResult(
            agent=agent.id, tool_call=tool_call, outcome=result.outcome, denied=result.denied, paused=paused, body=body
        )
        if answer and not objection:
            for later in list(agent.open_tools):
                yield not_run(agent, later, "Not run: an earlier cell gave your final answer.")
            yield from endings.answer_from_code(self._state, agent, *answer)
        elif problem and self.check and self.check.is_spent:
            yield from self.check.give_up(self._state, agent, problem)

    def _objection(self, result: CellResult, paused: bool) -> str | None:
        """Why a final answer does not end the run after all."""
        agent = self._agent
        if result.outcome != "ok" or paused:
            why = "some of the cell's work was not done"
        elif agent.children_at_work:
            why = "children of yours are at work"
        elif any(mail.kind == "message" and mail.relation != "child" for mail in agent.inbox.values()):
            why = "you have a new message"
        else:
            return self.unfinished_work()
        return f"[host] Your final answer was not taken, as {why}. Give it again when you are done."

    def _budget_note(self) -> str | None:
        """It stands here, and not in the prompt, which would lose its place in the provider's cache."""
        used = budgets.share_used(self._state)
        if used >= 1 or not any(self._budget_told < mark <= used for mark in _BUDGET_MARKS):
            return None
        self._budget_told = used
        return prompts.BUDGET_USED.format(used)


def code_of(call: ToolCall) -> str | None:
    code = (parse_arguments(call.arguments) or {}).get("code")
    return code if call.name == prompts.TOOL.name and isinstance(code, str) else None
