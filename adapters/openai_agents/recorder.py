"""Records a run: its model calls with their usage, and each agent that it uses as a tool as a child."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from agents import Agent, ModelResponse, RunContextWrapper
from agents.models import get_default_model
from agents.usage import RequestUsage
from agents.usage import Usage as RunUsage

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.pool import Pool
from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.openai_agents.items import Conversation, call_of, text_of
from rlmlog.core import missing, state
from rlmlog.core.events import Body, Gap, ModelCalled, PromptSet, Rule, ToolResult
from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.rules import endings
from rlmlog.core.rules.recovery import interrupt_call
from rlmlog.core.usage import CUT_OFF, UNKNOWN, Charge
from rlmlog.runtime.log.journal import Journal

_PAID_TOOLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
"""Tools that OpenAI runs, and bills apart from the usage."""
Context = RunContextWrapper[Any]
Flights = dict[str, dict[int, "weakref.ref[Context]"]]
"""By conversation, the model calls that this process has started and not seen end, and the run of each."""


def model_name(selected: object) -> str | None:
    name = (
        get_default_model()
        if selected is None
        else selected
        if isinstance(selected, str)
        else getattr(selected, "model", None)
    )
    if not isinstance(name, str):
        return None
    name = name.removeprefix("litellm/").removeprefix("any-llm/")
    return as_label(name if "/" in name else f"openai/{name}")


def _charge(counts: RunUsage | RequestUsage) -> Charge:
    if not (counts.input_tokens or counts.output_tokens):  # The SDK's way to say that the server reported none.
        return Charge(UNKNOWN)
    return inclusive_usage(
        {
            "prompt_tokens": counts.input_tokens,
            "completion_tokens": counts.output_tokens,
            "total_tokens": counts.total_tokens,
            "input_tokens_details": counts.input_tokens_details.model_dump(warnings=False),
            "output_tokens_details": counts.output_tokens_details.model_dump(warnings=False),
        }
    )


def _reply_charge(response: ModelResponse, items: list[dict[str, Any]], tier: object) -> Charge:
    """The SDK drops the tier that a call was served at, and keeps the provider's own usage only if asked to."""
    raw = getattr(response, "raw_usage", None)
    usage, terms, *_ = inclusive_usage(raw) if raw else _charge(response.usage)
    terms = terms or {}
    if tier not in (None, "auto", "default") and usage.cost_usd is None:
        # It may be served at the usual tier instead, so the cheaper of the two stands.
        terms |= {"service_tier": "flex"} if tier == "flex" else {}
        usage = usage.lacking(f"{missing.UNKNOWN_FIELD}:service_tier={fact(tier)}")
    for item in items if usage.cost_usd is None else ():
        if item.get("type") in _PAID_TOOLS:
            usage = usage.lacking(f"{missing.UNKNOWN_FIELD}:{item['type']}")
    return Charge(usage, terms or None)


def abandon(journal: Journal, seqs: list[int]) -> Rule:
    """End these model calls with unknown usage. The SDK calls no hook when a call fails."""
    for seq in seqs:
        if seq in journal.state.calls:
            yield from interrupt_call(journal.state, seq, CUT_OFF)


class Recorder:
    """Records the runs of one agent of the tree. Handoffs stay within that agent."""

    def __init__(self, pool: Pool[Conversation], name: str, flights: Flights, agent: str, model: object) -> None:
        self._pool, self._name, self._flights, self._agent, self._model = pool, name, flights, agent, model

    async def _write(self, rule: Callable[[Conversation, Journal], Rule]) -> None:
        await self._pool.write(self._name, rule)

    async def call_started(self, context: Context, agent: Agent[Any], system_prompt: str | None) -> None:
        model = model_name(self._model or agent.model) or "unknown"

        def rule(conversation: Conversation, journal: Journal) -> Rule:
            flying = self._flights.setdefault(self._name, {})
            over = [seq for seq in journal.state.calls if seq not in flying or flying[seq]() in (None, context)]
            yield from abandon(journal, over)
            for seq in over:
                flying.pop(seq, None)
            yield from transcript.work(journal, journal.state.agents[self._agent])
            if (prompt := str.__str__(system_prompt or "")) != conversation.prompts.get(self._agent, ""):
                yield PromptSet(agent=self._agent, body=Body(prompt))
            yield (called := ModelCalled(agent=self._agent, model=model, purpose="turn"))
            flying[called.seq] = weakref.ref(context)

        await self._write(rule)

    async def call_ended(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        items = [item.model_dump(mode="json", exclude_unset=True, warnings=False) for item in response.output]
        texts = [text_of(item.get("content")) for item in items if item.get("type") == "message"] or [""]
        calls = [call for item in items if (call := call_of(item))]
        served = next((data["model"] for item in items if "model" in (data := item.get("provider_data") or {})), None)
        model, name = model_name(served or self._model or agent.model), as_label(agent.name)
        asked = agent.model_settings
        extras = {**(asked.extra_args or {}), **(asked.extra_body if isinstance(asked.extra_body, dict) else {})}
        charge = _reply_charge(response, items, getattr(asked, "service_tier", None) or extras.get("service_tier"))

        def rule(_: Conversation, journal: Journal) -> Rule:
            state, flying = journal.state, self._flights.get(self._name, {})
            speaker = state.agents[self._agent]
            seq = next((seq for seq, run in flying.items() if run() is context), 0)
            flying.pop(seq, None)
            if not flying:
                self._flights.pop(self._name, None)
            for text in texts[:-1]:
                yield from transcript.say(journal, speaker, "assistant", text, name=name)
            call = seq if seq in state.calls else None
            yield from transcript.say(journal, speaker, "assistant", texts[-1], calls, charge, model, name, call)
            if not calls and speaker.parent is None:
                yield from transcript.finish(journal, speaker)

        await self._write(rule)

    async def child_started(self, call: str, name: str, task: str, model: object, override: object) -> "Recorder":
        """`override` is the model that a run config puts in place of each agent's own."""
        call, children = as_label(call), []

        def rule(_: Conversation, journal: Journal) -> Rule:
            parent = _caller(journal, call)
            child = _child(journal, parent, call)
            if child is None:  # Otherwise it is carrying on after an approval.
                cause, chosen = call if call in parent.open_tools else None, model_name(override or model)
                child = yield from transcript.spawn(journal, parent, name, task=task, model=chosen, tool_call=cause)
            children.append(child.id)

        await self._write(rule)
        return Recorder(self._pool, self._name, self._flights, children[0], override)

    async def tool_ended(self, context: Context, call: str, result: object, *, heard: bool, one_model: bool) -> None:
        """Record a tool's result, and end its nested run if it had one.

        `heard` says that hooks recorded that run. `one_model` says that it has no handoffs or agents as tools.
        """
        call, text = as_label(call), str.__str__(str(result))

        def rule(conversation: Conversation, journal: Journal) -> Rule:
            state = journal.state
            caller = _caller(journal, call)
            child = _child(journal, caller, call)
            # The tool reports a nested run's exception as its result, and that run's last call has no answer.
            lost = [seq for seq, flying in state.calls.items() if child and flying.agent == child.id]
            yield from abandon(journal, lost)
            if child and not heard:
                for open_call in list(child.open_tools):
                    yield ToolResult(agent=child.id, tool_call=open_call, outcome="unknown")
                yield from transcript.say(journal, child, "assistant", text)
                yield Gap(agent=child.id, reason=missing.NO_USAGE)
            if child and child.working:
                yield from endings.fail(state, child, text) if lost else transcript.finish(journal, child)
            if call in caller.open_tools:
                yield transcript.answer(caller, call, text, error=bool(lost))
            if child and not state.calls:
                yield from _bill_unheard(conversation, journal, context, caller, one_model and not heard)

        await self._write(rule)

    async def run_ended(self) -> None:
        await self._write(lambda _, journal: transcript.finish(journal, journal.state.root))


def _bill_unheard(
    conversation: Conversation, journal: Journal, context: Context, parent: state.Agent, one_model: bool
) -> Rule:
    """Bill the model calls that no hook reported, as happens when the SDK restores a nested run after an approval.

    They are the entries of the run's usage list that the log lacks. They go to the restored child or, if there are
    several, to the parent without a price.
    """
    state = journal.state
    children = [state.agents[child] for child in parent.children]
    unheard = [child for child in children if child.gaps and child.gaps[-1] > state.root.run]
    if not unheard or parent.children_at_work:
        return
    spender = unheard[0] if len(unheard) == 1 else parent
    model = spender.model if one_model and spender is not parent else None
    recorded = Counter(size for seq, size in conversation.billed.items() if seq > state.root.run)
    for entry in context.usage.request_usage_entries:
        recorded[size := _charge(entry).usage.total_tokens] -= 1
        if recorded[size] < 0:
            yield from transcript.bill(journal, spender, _charge(entry), model)
    for child in unheard:
        yield Gap(agent=child.id, closes=child.gaps[-1])


def _caller(journal: Journal, call: str) -> state.Agent:
    """A tool's context does not say which run made the call, but the log does."""
    agents = reversed(journal.state.agents.values())
    return next((agent for agent in agents if call in agent.open_tools), journal.state.root)


def _child(journal: Journal, parent: state.Agent, call: str) -> state.Agent | None:
    tool = parent.open_tools.get(call)
    return journal.state.agents[tool.spawned[-1]] if tool and tool.spawned else None
