"""What a graph's checkpoints and writes tell of its agents: their messages, their usage and how their runs end."""

import json
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.messages.utils import convert_to_messages
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import TASKS

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.langgraph.charges import Charges, model_of, of_reply
from rlmlog.adapters.langgraph.runs import GraphRun, Subgraph
from rlmlog.adapters.langgraph.thread import START, TRIGGERS, Thread
from rlmlog.core.events import Event, Role, Rule, ToolCall
from rlmlog.core.state import Agent
from rlmlog.runtime.log.journal import Journal

LONGEST_ERROR = 10_000
# If one task calls several subgraphs, LangGraph tells their namespaces apart by a number at the end.
_LAST_LEVEL = re.compile(r"(?:(.*?)\|)??([^|]*)(?:\|\d+)?", re.DOTALL)


class GraphMessage(NamedTuple):
    id: str | None
    role: Role
    text: str
    calls: tuple[ToolCall, ...] = ()
    tokens: int = 0
    charges: Charges = ()
    """Empty if its call is billed elsewhere."""
    model: str | None = None
    answers: str | None = None
    error: bool = False


def split_namespace(namespace: str) -> tuple[str, str]:
    """The parent graph's namespace, and the task that runs this one."""
    found = _LAST_LEVEL.fullmatch(namespace)
    return (found[1] or "", found[2]) if found else ("", namespace)


def input_messages(start: object) -> list[BaseMessage] | None:
    """Those of a run's input, which may still be strings, pairs or dicts."""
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
    return not any(name.startswith(TRIGGERS) and name in values for name in updated)


def unrecorded(
    thread: Thread, messages: Iterable[BaseMessage], owed: Callable[[AIMessage, Charges], Charges], *, with_text: bool
) -> list[GraphMessage]:
    """A message passes through many states and subgraphs, and belongs to the first in which it is seen."""
    found: dict[object, GraphMessage] = {}
    for message in messages:
        id = None if message.id is None else str(message.id)
        reply = message if isinstance(message, AIMessage) else None
        charges = of_reply(reply) if reply else ()
        tokens = charges[0].usage.total_tokens if charges else 0
        # An edited message keeps its id and its usage. One with other usage comes from another call.
        if (id in thread.recorded and tokens in (0, thread.recorded[id or ""])) or isinstance(message, RemoveMessage):
            continue
        if not (with_text or reply):
            continue
        said = _said(message, id) if with_text else GraphMessage(id, "assistant", "")
        key = id or (said.role, message.text, tokens)
        if key in found or (id is None and with_text and (said.text, said.role, tokens) in thread.nameless):
            continue
        if reply:
            charges = owed(reply, charges)
            is_billed = id in thread.billed and tokens in (0, thread.billed[id or ""])
            said = said._replace(tokens=tokens, charges=() if is_billed else charges, model=model_of(reply))
        found[key] = said
    return list(found.values())


def _said(message: BaseMessage, id: str | None) -> GraphMessage:
    text = str.__str__(message.text)
    if isinstance(message, AIMessage):
        calls = tuple(
            ToolCall(as_label(call["id"]), as_label(call["name"]), _arguments(call["args"]))
            for call in message.tool_calls
        )
        return GraphMessage(id, "assistant", text, calls)
    if isinstance(message, ToolMessage):
        return GraphMessage(id, "tool", text, answers=as_label(message.tool_call_id), error=message.status == "error")
    return GraphMessage(id, "system" if isinstance(message, SystemMessage) else "user", text)


def _arguments(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False, skipkeys=True, default=str)


class MessageRecorder:
    """Yields the transcript's events for one commit, and notes for the `Thread` what they stand for."""

    def __init__(self, thread: Thread, journal: Journal, run: GraphRun | None) -> None:
        self._thread, self._journal = thread, journal
        self._subgraphs = run.subgraphs if run else {}
        self.notes: dict[str, Any] = {}
        self.texts: dict[str, int] = {}

    def agent(self, namespace: str, task: str = "") -> Generator[Event, None, Agent]:
        """Returns the namespace's agent. `task` is the last message that a new subgraph was given."""
        if namespace in self._thread.agents:
            return self._journal.state.agents[self._thread.agents[namespace]]
        above, level = split_namespace(namespace)
        parent = yield from self.agent(above)
        name, given, call = self._subgraphs.get(namespace) or Subgraph()
        # If the parent has exactly one open tool call, that call must be what runs the subgraph.
        if call is None and len(parent.open_tools) == 1:
            call = next(iter(parent.open_tools))
        child = yield from transcript.spawn(
            self._journal,
            parent,
            name or level.partition(":")[0],
            quotes=self._thread.seqs.get(task or given) if task or given else None,
            tool_call=call if call in parent.open_tools else None,
        )
        self.notes.setdefault("agents", []).append([namespace, child.id])
        return child

    def noted(self) -> Rule:
        """For a commit with no checkpoint or writes to carry the notes."""
        if self.notes:
            yield self._thread.event("notes", self.notes)

    def tell(self, agent: Agent, messages: list[GraphMessage]) -> Rule:
        thread, journal = self._thread, self._journal
        for said in messages:
            if said.id and (said.text, said.role, said.tokens) in thread.nameless and said.text not in self.texts:
                seq = thread.seqs[said.text]
            elif said.answers and (caller := self._caller(agent, said.answers)):
                yield (result := transcript.answer(caller, said.answers, said.text, error=said.error))
                seq = result.seq
            else:
                own, *others = said.charges or (None,)
                context = 0 if own else said.tokens
                seq = yield from transcript.say(
                    journal, agent, said.role, said.text, said.calls, own, said.model, context_tokens=context
                )
                for other in filter(None, others):
                    yield from transcript.bill(journal, agent, other, other.model or said.model)
            self.texts[said.text] = seq
            self.notes.setdefault("messages", []).append([said.id, said.tokens, said.role, seq])

    def _caller(self, agent: Agent, call: str) -> Agent | None:
        """A subgraph may answer its parent's call, and a parent the call with which a subgraph handed over."""
        state = self._journal.state
        if call in agent.open_tools:
            return agent
        return next((other for other in reversed(state.agents.values()) if call in other.open_tools), None)
