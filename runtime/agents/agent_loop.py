"""One agent's turns. Each step is chosen from the folded state alone, so after a crash the loop simply goes on."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from rlmlog.core import prompts
from rlmlog.core.errors import FailureCause
from rlmlog.core.events import (
    Body,
    CallEnded,
    Message,
    PromptSet,
    Rule,
)
from rlmlog.core.ports.provider import ProviderError, Reply
from rlmlog.core.rules import budgets, capabilities, endings, lifecycle, messaging
from rlmlog.core.rules.accounting import charge
from rlmlog.core.rules.compaction import text_tokens
from rlmlog.core.state import Agent
from rlmlog.core.usage import Usage
from rlmlog.runtime.agents import compactor
from rlmlog.runtime.agents.cell_runner import CellRunner, not_run
from rlmlog.runtime.agents.live_agents import LiveAgent, LiveAgents
from rlmlog.runtime.agents.model_calls import ModelCalls
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import price
from rlmlog.runtime.pricing.table import context_window

_MOST_OVERFLOWS = 5
_MOST_CUT_OFFS = _MOST_EMPTY_REPLIES = 3
# How long a parent waits for one more result while other children are at work, and how long in all.
GATHERING_SECONDS, LONGEST_GATHERING_SECONDS = 1.5, 15
_TOOL_DATA = msgspec.to_builtins(prompts.TOOL)


class AgentLoop:
    """Lasts while the agent needs turns in one run."""

    def __init__(
        self,
        journal: Journal,
        calls: ModelCalls,
        live_agents: LiveAgents,
        cells: CellRunner,
        agent: Agent,
        live: LiveAgent,
        tools: Sequence[str],
    ) -> None:
        self._journal, self._state, self._calls, self._live_agents = journal, journal.state, calls, live_agents
        self._cells, self._agent, self._live, self._run, self._tools = cells, agent, live, agent.run, tools
        self._overhead = self._overflows = self._cut_offs = self._empty_replies = 0
        self._is_resting = agent.status == "waiting"
        self._last_words: int | None = None

    async def run(self) -> None:
        agent, gate = self._agent, self._calls.gate
        await self._set_prompt()
        while agent.run == self._run and lifecycle.needs_turn(agent) and not gate.paused:
            if not agent.open_tools:
                await self._take_turn()
            elif reason := budgets.exhausted(self._state):
                # With the budget spent, the cell would be refused its children and calls, so it waits for the resume.
                raise gate.pause("budget", reason)
            else:
                await self._cells.answer(next(iter(agent.open_tools)))

    async def _gather_results(self) -> None:
        """Children that end together cost their parent one turn. A message does not wait."""
        agent, has_mail = self._agent, self._live.has_mail
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_GATHERING_SECONDS):
                while agent.children_at_work and all(mail.kind != "message" for mail in agent.inbox.values()):
                    has_mail.clear()
                    async with asyncio.timeout(GATHERING_SECONDS):
                        await has_mail.wait()

    async def _set_prompt(self) -> None:
        agent, journal = self._agent, self._journal
        given = None if agent.parent else await self._live_agents.input_of(agent)
        usable = capabilities.usable_models(self._state, agent, for_child=False)
        prompt = prompts.system_prompt(
            self._state,
            agent,
            directory=str(self._live_agents.directory(agent)),
            cwd=self._live_agents.cwd,
            context=given.text if given else None,
            models=[self._facts(model) for model in dict.fromkeys([agent.model or "", *usable])],
            tools=self._tools,
            answer=self._cells.check.instruction if self._cells.check else "",
        )
        recorded = (await journal.fetch(agent.prompt)).body if agent.prompt else None
        if recorded is None or (recorded.text, recorded.data) != (journal.secrets.masked(prompt), _TOOL_DATA):
            journal.stage([PromptSet(agent=agent.id, body=Body(prompt, data=_TOOL_DATA))])
        self._overhead = text_tokens(prompt) + await self._calls.skills_tokens()

    def _facts(self, model: str) -> prompts.ModelFacts:
        """Prices are as of the session's start, so that the prompt stays the same."""
        settings = self._state.settings
        rates = price(Usage(1), model, self._state.started_at, settings)[1]
        return prompts.ModelFacts(model, context_window(model, settings), rates)

    async def _take_turn(self) -> None:
        agent, state, live = self._agent, self._state, self._live
        if self._is_resting:
            await self._gather_results()
            self._cells.require_current()
        self._journal.stage(lifecycle.take_turn(state, agent), messaging.deliver(state, agent))
        turns = await self._live_agents.context(agent, live)
        self._cells.require_current()
        said = (turn.seq for turn in reversed(turns) if turn.role == "assistant" and turn.text.strip())
        self._last_words = seq if (seq := next(said, 0)) > agent.run else None
        size = compactor.context_size(agent, turns, self._overhead)
        limit = compactor.threshold(state, agent)
        focus, live.compaction_asked = live.compaction_asked, None
        if focus is not None or (limit is not None and size >= max(limit, live.compact_again_at)):
            compacted = await compactor.compact(state, self._calls, agent, turns, self._overhead, focus or "")
            # A summariser that fails is not asked again at every turn.
            live.compact_again_at = 0 if compacted or not agent.last_turn else size + size // 4
            turns = await self._live_agents.context(agent, live)
            self._cells.require_current()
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
            self._cells.require_current()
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
        self._is_resting = not (reply.tool_calls or reply.cut_off)
        is_empty = self._is_resting and not (reply.text.strip() or agent.children_at_work or agent.inbox)
        self._empty_replies = self._empty_replies + 1 if is_empty else 0
        if reply.cut_off:
            for call in reply.tool_calls:
                yield not_run(agent, call.id, "Not run: your reply was cut off.")
            if self._cut_offs < _MOST_CUT_OFFS:
                yield Message(agent=agent.id, role="user", body=Body(prompts.CUT_OFF))
            else:
                error = f"{_MOST_CUT_OFFS} replies in a row were cut off: raise the model's max_output_tokens"
                yield from endings.fail(self._state, agent, error, "cut_off")
        elif self._is_resting:
            yield from self._rest(message)

    def _rest(self, message: Message) -> Rule:
        """The agent has called no tool. Unless it waits for children or has mail, this is its answer."""
        agent, state = self._agent, self._state
        if agent.children_at_work or agent.inbox:
            yield from endings.settle(state, agent, message.seq)
        elif message.text.strip() or agent.replied:
            if note := self._cells.unfinished_work():
                yield Message(agent=agent.id, role="user", body=Body(note))
            elif (check := self._cells.check) and (problem := check.problem_with(agent, message.text)):
                if check.is_spent:
                    yield from check.give_up(state, agent, problem)
                else:
                    yield Message(agent=agent.id, role="user", body=Body(f"[host] {prompts.repair(problem)}"))
            else:
                yield from endings.settle(
                    state, agent, message.seq if message.text.strip() else self._last_words or message.seq
                )
        elif self._empty_replies < _MOST_EMPTY_REPLIES:
            yield Message(agent=agent.id, role="user", body=Body(prompts.EMPTY_REPLY))
        elif agent.parent and self._last_words:
            yield from endings.settle(state, agent, self._last_words)
        else:
            yield from endings.fail(state, agent, f"{_MOST_EMPTY_REPLIES} replies in a row were empty", "empty")
