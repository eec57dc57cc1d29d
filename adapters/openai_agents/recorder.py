"""Records one run: its model calls with their usage, and its tools' results. A run inside another is a child."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from agents import Usage
from msgspec.structs import replace

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.pool import Pool
from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.openai_agents.calls import PaidCall
from rlmlog.adapters.openai_agents.items import TOOL_FAILURES, Conversation, call_of, text_of
from rlmlog.core import missing
from rlmlog.core.events import Body, CallEnded, Event, Gap, ModelCalled, PromptSet, Rule, UsageCorrected
from rlmlog.core.rules import accounting, endings
from rlmlog.core.state import Agent
from rlmlog.core.usage import CUT_OFF, NOTHING, Charge
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter

_Step = Callable[[Conversation, Journal, Agent], Rule]


@dataclass
class Destination:
    """The conversation that a run is recorded in."""

    pool: Pool[Conversation]
    name: str
    model: str | None = field(compare=False)
    """For a model that does not give its name."""
    unfinished: set["Recorder"] = field(compare=False)
    """The runs that the adapter must end when it closes."""


@dataclass
class Spawn:
    """How a nested run began."""

    parent: "Recorder"
    name: str
    task: str
    model: str | None
    tool_call: str | None
    is_resumed: bool


class Recorder:
    """Handoffs stay within one agent of the tree.

    A call waits in `calls` until it is over, and every write bills those that are. So a write that is cancelled loses
    nothing. Only its own recorder ends a call: one that another process left open may still be in flight.
    """

    def __init__(self, destination: Destination, spawn: Spawn | None, *, private: bool) -> None:
        self.destination, self._spawn = destination, spawn
        self.private = private
        """The session changes items before it stores them, as by encrypting, so no text may be written."""
        self.calls: list[PaidCall] = []
        self.missed_calls = False
        """The run made calls before it was known to be this conversation's."""
        self._was_resting = False
        """The agent was put to work only for a compaction."""
        self._has_finished = False
        self._agent = self._speaker = self._prompt = ""
        self._results: list[dict[str, Any]] = []
        self._top: Recorder = spawn.parent._top if spawn else self
        self._sdk_usage: Usage | None = None
        self._accounted = 0
        """The tokens of `_sdk_usage` that are from before the run, or that this tree has billed."""
        destination.unfinished.add(self)

    def compare_with(self, usage: Usage) -> None:
        """The SDK's own sum for the run. A tool can add to it what it has spent in some way that cannot be seen."""
        if self._top is self and self._sdk_usage is None:
            self._sdk_usage = usage
            self._accounted += usage.input_tokens + usage.output_tokens

    def turn_prepared(self, speaker: str, prompt: str | None, given: Sequence[Any]) -> None:
        """The input ends with the last turn's results, including those that no hook reports, such as a handoff's."""
        self._speaker, self._prompt, self._results = as_label(speaker), str.__str__(prompt or ""), []
        for item in reversed(given):
            if not (isinstance(item, dict) and "output" in item):
                break
            self._results.insert(0, item)

    async def start(self, call: PaidCall) -> None:
        def step(conversation: Conversation, journal: Journal, agent: Agent) -> Rule:
            self._was_resting |= call.purpose == "compaction" and not agent.working
            yield from transcript.work(journal, agent)
            if call.purpose == "turn":
                for item in self._results:
                    yield from self._answer(journal, agent, item.get("call_id"), text_of(item["output"]))
                if not self.private and self._prompt != conversation.prompts.get(agent.id, ""):
                    yield PromptSet(agent=agent.id, body=Body(self._prompt))
            yield (called := ModelCalled(agent=agent.id, model=call.model or "unknown", purpose=call.purpose))
            call.seq, call.started_at = called.seq, journal.state.started_at
            self.calls.append(call)

        if self._spawn is not None and call.purpose == "turn":
            self._spawn.model = call.model
        await self._write(step)

    async def settle(self) -> None:
        if any(call.is_over for call in self.calls):
            await self._write(None)

    async def tool_ended(self, call: str, result: object) -> None:
        text = "" if self.private else str.__str__(str(result))
        await self._write(lambda _, journal, agent: self._answer(journal, agent, call, text))

    async def end(self, error: BaseException | None = None, *, paused: bool = False) -> None:
        """With `paused`, the agent is left as it is: it waits for an approval, say."""

        def step(_: Conversation, journal: Journal, agent: Agent) -> Rule:
            if self._is_short():
                self._sdk_usage = None
                yield Gap(agent=agent.id, reason=missing.STATED_TOTAL)
            if error is None or paused:
                if self._was_resting or not paused:
                    yield from transcript.finish(journal, agent)
            # A root's children may be those of another run.
            elif agent.parent is not None or not agent.children_at_work:
                yield from transcript.work(journal, agent)
                stop = endings.fail if isinstance(error, Exception) else endings.cancel
                # Not its message, which may quote the conversation or a key.
                yield from stop(journal.state, agent, type(error).__name__) if agent.working else ()
            spawn = self._spawn
            while spawn and spawn.parent._has_finished:  # This run outlived them, and its notice has woken them.
                yield from transcript.finish(journal, (yield from spawn.parent._own_agent(journal)))
                spawn = spawn.parent._spawn

        if self not in self.destination.unfinished:
            return
        self._has_finished = not paused
        for call in self.calls:
            call.outcome = call.outcome or (None if call.is_over else "interrupted")
        try:
            if self.calls or not paused or self._was_resting or self._is_short():
                await self._write(step)
        finally:
            self.destination.unfinished.discard(self)

    def _is_short(self) -> bool:
        usage = self._sdk_usage
        return usage is not None and usage.input_tokens + usage.output_tokens > self._accounted

    async def _write(self, step: _Step | None) -> None:
        def rule(conversation: Conversation, journal: Journal) -> Rule:
            self.private |= conversation.is_encrypted
            agent = yield from self._own_agent(journal)
            if self.missed_calls:
                self.missed_calls = False
                yield Gap(agent=agent.id, reason=missing.NO_USAGE)
            for call in [call for call in self.calls if call.is_over]:
                self.calls.remove(call)
                yield from self._bill(conversation, journal, agent, call)
            if step is not None:
                yield from step(conversation, journal, agent)

        await self.destination.pool.write(self.destination.name, rule)

    def _own_agent(self, journal: Journal) -> Generator[Event, None, Agent]:
        """A child is spawned with its first write."""
        state, spawn = journal.state, self._spawn
        if spawn is None:
            return state.root
        if self._agent not in state.agents:
            parent = yield from spawn.parent._own_agent(journal)
            tool = parent.open_tools.get(spawn.tool_call or "")
            if tool and tool.spawned and spawn.is_resumed and state.agents[tool.spawned[-1]].working:
                self._agent = tool.spawned[-1]
            else:
                task, cause = "" if self.private else spawn.task, spawn.tool_call if tool else None
                child = yield from transcript.spawn(
                    journal, parent, spawn.name, task=task, model=spawn.model, tool_call=cause
                )
                self._agent = child.id
        return state.agents[self._agent]

    def _answer(self, journal: Journal, agent: Agent, call: object, text: str) -> Rule:
        if (tool := agent.open_tools.get(id := as_label(call))) is not None:
            # An agent used as a tool reports its exception as the result.
            failed = any(journal.state.agents[child].status == "failed" for child in tool.spawned[-1:])
            yield transcript.answer(
                agent, id, "" if self.private else text, error=failed or text.startswith(TOOL_FAILURES)
            )

    def _bill(self, conversation: Conversation, journal: Journal, agent: Agent, call: PaidCall) -> Rule:
        state = journal.state
        seq = call.seq if call.started_at == state.started_at else None
        if seq is not None and seq not in state.calls:
            yield from _take_back(conversation, seq)
            seq = None

        def ended(charge: Charge, *, is_own: bool) -> Rule:
            outcome = call.outcome if is_own else None
            outcome = outcome or ("ok" if charge.usage.total_tokens else "failed")
            event = CallEnded(
                agent=agent.id, call=seq if is_own else None, model=charge.model, purpose=call.purpose, outcome=outcome
            )
            meter(event, charge, journal.now, state.settings)
            return accounting.charge(agent, event)

        *earlier, own = call.charges(state.settings)
        self._top._accounted += sum(charge.usage.total_tokens for charge in (*earlier, own))
        self._top._accounted += call.tokens_billed_elsewhere() or 0
        for charge in earlier:
            yield from ended(charge, is_own=False)
        if call.items is None:
            yield from ended(own, is_own=True)
            return
        texts = [text_of(item.get("content")) for item in call.items if item.get("type") == "message"] or [""]
        tools = [tool for item in call.items if (tool := call_of(item))]
        if self.private:
            texts, tools = [""], [replace(tool, arguments="{}") for tool in tools]
        for text in texts[:-1]:
            yield from transcript.say(journal, agent, "assistant", text, name=self._speaker)
        yield from transcript.say(journal, agent, "assistant", texts[-1], tools, own, own.model, self._speaker, seq)


def _take_back(conversation: Conversation, seq: int) -> Rule:
    """Another writer, such as `Session.open`, took the call for a dead process's and marked it as cut off."""
    if (ended := conversation.cut_off.get(seq)) is not None:
        yield UsageCorrected(
            agent=ended.agent,
            of=ended.seq,
            day=ended.at[:10],
            model=ended.model,
            target=conversation.targets.get(ended.seq),
            was=CUT_OFF,
            usage=NOTHING,
        )
