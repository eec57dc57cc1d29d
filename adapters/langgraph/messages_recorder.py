"""What a graph's checkpoints and writes tell of its agents: their messages, their usage and how their runs end."""

import json
import re
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.messages.utils import convert_to_messages
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import TASKS

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.langgraph.thread import Thread
from rlmlog.core.events import Event, Role, Rule, ToolCall
from rlmlog.core.metering import disjoint_usage, fact, inclusive_usage
from rlmlog.core.missing import UNKNOWN_FIELD
from rlmlog.core.state import Agent
from rlmlog.core.usage import Charge, Usage
from rlmlog.runtime.log.journal import Journal

START = "__start__"
_SERVER_TOOLS = ("server_tool_use", "server_tool_call", "web_search_call", "file_search_call", "code_interpreter_call")
# If one task calls several subgraphs, LangGraph tells their namespaces apart by a number at the end.
_LAST_LEVEL = re.compile(r"(?:(.*?)\|)??([^|]*)(?:\|\d+)?", re.DOTALL)


class GraphMessage(NamedTuple):
    id: str | None
    role: Role
    text: str
    calls: tuple[ToolCall, ...] = ()
    charges: tuple[Charge, ...] = ()
    model: str | None = None
    answers: str | None = None
    error: bool = False


def input_messages(checkpoint: Checkpoint) -> list[BaseMessage] | None:
    """A run's input, which may still be strings, pairs or dicts."""
    start = checkpoint["channel_values"].get(START)
    if isinstance(start, dict) and (given := start.get("messages")):
        with suppress(ValueError, TypeError, LookupError, NotImplementedError):
            return list(map(_as_message, given if isinstance(given, list) else [given]))
    return None


def _as_message(given: Any) -> BaseMessage:
    (message,) = convert_to_messages([given])
    if not isinstance(given, BaseMessage) and not (isinstance(given, dict) and given.get("id")):
        message.id = None  # The graph will give it a new id, so the one that it has here means nothing.
    return message


def is_final(checkpoint: Checkpoint) -> bool:
    """Whether no node is due to run next."""
    values = checkpoint["channel_values"]
    if START in values or values.get(TASKS):
        return False
    updated = checkpoint.get("updated_channels") or ()
    return not any(name.startswith(("branch:to:", "join:")) and name in values for name in updated)


def unrecorded(thread: Thread, messages: Iterable[BaseMessage], *, with_text: bool) -> list[GraphMessage]:
    """A message passes through many states and subgraphs, and belongs to the first in which it is seen."""
    found: dict[object, GraphMessage] = {}
    for message in messages:
        id = None if message.id is None else str(message.id)
        charges = _charges(message) if isinstance(message, AIMessage) else ()
        tokens = charges[0].usage.total_tokens if charges else 0
        # An edited message keeps its id and its usage. One with other usage comes from another call.
        if (id in thread.recorded and tokens in (0, thread.recorded[id or ""])) or isinstance(message, RemoveMessage):
            continue
        said = (
            _said(message, id, charges)
            if with_text
            else GraphMessage(id, "assistant", "", (), charges, _model(message))
        )
        if (with_text or charges) and (id is not None or thread.nameless.get(said.text) != said.role):
            found.setdefault(id or (said.role, said.text), said)
    return list(found.values())


def _said(message: BaseMessage, id: str | None, charges: tuple[Charge, ...]) -> GraphMessage:
    text = str.__str__(message.text)
    if isinstance(message, AIMessage):
        calls = tuple(
            ToolCall(as_label(call["id"]), as_label(call["name"]), _arguments(call["args"]))
            for call in message.tool_calls
        )
        return GraphMessage(id, "assistant", text, calls, charges, _model(message))
    if isinstance(message, ToolMessage):
        return GraphMessage(id, "tool", text, answers=as_label(message.tool_call_id), error=message.status == "error")
    return GraphMessage(id, "system" if isinstance(message, SystemMessage) else "user", text)


def _arguments(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, skipkeys=True, default=str)


def _charges(message: AIMessage) -> tuple[Charge, ...]:
    """LangChain's counts leave out fees and stated costs, so the provider's own are read if they are of this call."""
    metadata = message.response_metadata
    settings = {name: metadata.get(name) for name in ("service_tier", "speed", "inference_geo")}
    counted = inclusive_usage(message.usage_metadata, **settings)
    if raw := metadata.get("token_usage") or metadata.get("usage"):
        for charges in ((inclusive_usage(raw, **settings),), tuple(disjoint_usage(raw, **settings))):
            if _counts(charges[0].usage) == _counts(counted.usage):
                return charges
    # A streamed reply has no usage of the provider's, but its content shows the tools that have a fee.
    blocks = (
        (block for block in message.content if isinstance(block, dict)) if isinstance(message.content, list) else ()
    )
    tools = {fact(block.get("name") or block["type"]) for block in blocks if block.get("type") in _SERVER_TOOLS}
    return (counted._replace(usage=counted.usage.lacking(*(f"{UNKNOWN_FIELD}:{tool}" for tool in sorted(tools)))),)


def _counts(usage: Usage) -> tuple[int, ...]:
    return usage.input, usage.output, usage.cache_read, usage.cache_write


def _model(message: BaseMessage) -> str | None:
    metadata = message.response_metadata
    name, provider = metadata.get("model_name") or metadata.get("model"), metadata.get("model_provider")
    return as_label(f"{provider}/{name}" if provider else name) if name else None


class MessageRecorder:
    """Yields the transcript's events for one commit, and notes for the `Thread` what they stand for."""

    def __init__(self, thread: Thread, journal: Journal) -> None:
        self._thread, self._journal = thread, journal
        self.notes: dict[str, Any] = {}
        self.texts: dict[str, int] = {}

    def agent(self, namespace: str, task: str = "") -> Generator[Event, None, Agent]:
        """Returns the namespace's agent. `task` is the last message that a new subgraph was given."""
        if namespace in self._thread.agents:
            return self._journal.state.agents[self._thread.agents[namespace]]
        above, level = found.groups("") if (found := _LAST_LEVEL.fullmatch(namespace)) else ("", namespace)
        parent = yield from self.agent(above)
        # If the parent has exactly one open tool call, that call must be what runs the subgraph.
        call = next(iter(parent.open_tools)) if len(parent.open_tools) == 1 else None
        quotes = self._thread.seqs.get(task) if task else None
        child = yield from transcript.spawn(
            self._journal, parent, level.partition(":")[0], quotes=quotes, tool_call=call
        )
        self.notes.setdefault("agents", []).append([namespace, child.id])
        return child

    def tell(self, agent: Agent, messages: list[GraphMessage], *, billed: bool = True) -> Rule:
        thread, journal = self._thread, self._journal
        for said in messages:
            if thread.nameless.get(said.text) == said.role and said.text not in self.texts:
                seq = thread.seqs[said.text]
            elif said.answers and (caller := self._caller(agent, said.answers)):
                yield (result := transcript.answer(caller, said.answers, said.text, error=said.error))
                seq = result.seq
            else:
                own, *others = said.charges if billed and said.charges else (None,)
                seq = yield from transcript.say(journal, agent, said.role, said.text, said.calls, own, said.model)
                for other in filter(None, others):
                    yield from transcript.bill(journal, agent, other, other.model or said.model)
            self.texts[said.text] = seq
            tokens = said.charges[0].usage.total_tokens if said.charges else 0
            self.notes.setdefault("messages", []).append([said.id, tokens, said.role, seq])

    def _caller(self, agent: Agent, call: str) -> Agent | None:
        """A subgraph may answer its parent's call, and a parent the call with which a subgraph handed over."""
        state = self._journal.state
        if call in agent.open_tools:
            return agent
        return next((other for other in reversed(state.agents.values()) if call in other.open_tools), None)
