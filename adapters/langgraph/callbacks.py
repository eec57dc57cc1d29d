"""The callback handler that LangChain adds to every run in the process. It passes over those outside our graphs."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.langgraph import charges, steps
from rlmlog.adapters.langgraph.calls import CallRecorder, ModelCall, PendingWrite
from rlmlog.adapters.langgraph.messages_recorder import LONGEST_ERROR
from rlmlog.adapters.langgraph.requests import OwnRequest, as_sent
from rlmlog.adapters.langgraph.runs import BILLED, SeenReply, providers_id
from rlmlog.adapters.recording import tap
from rlmlog.core.errors import RlmlogError
from rlmlog.core.events import Body, CallOutcome
from rlmlog.core.metering import inclusive_usage
from rlmlog.core.usage import NOTHING, Charge

_FREE = (Charge(NOTHING),)
_log = logging.getLogger("rlmlog")


@dataclass
class _Open:
    calls: CallRecorder
    call: ModelCall
    provider: object
    asked: dict[str, str]
    outer: "_Open | None"
    """The call that was under way in the same context. It may be a model that wraps this one."""
    step: steps.RunnableStep
    inner_replies: set[str | None] = field(default_factory=set)
    exchanges: list[tap.Exchange] = field(default_factory=list)
    is_alone: bool = True
    """No other call began in its context while it was open, as the rest of a batch does."""
    is_detached: bool = False
    has_ended: bool = False
    since: int = field(default_factory=time.monotonic_ns)


class _Begun(NamedTuple):
    calls: CallRecorder
    write: PendingWrite
    starts: UUID | None = None


_open: dict[UUID, _Open] = {}
_calling: ContextVar[_Open | None] = ContextVar("rlmlog_model_call", default=None)


def _under_way() -> _Open | None:
    opened = _calling.get()
    while opened is not None and opened.has_ended:
        opened = opened.outer
    return opened


def _watch() -> tap.Watch | None:
    if (step := steps.in_a_graph()) is None or step.place is None or step.place.calls.is_closed:
        return None
    if (opened := _under_way()) is None:
        # A blocking call in a coroutine reports its start from another context.
        detached = [one for one in list(_open.values()) if one.step is step and one.is_detached]
        if detached:
            opened = detached[0]
            opened.is_alone &= len(detached) == 1
    return OwnRequest(step, step.place) if opened is None else tap.PartOfACall(opened.exchanges, opened.since)


def _started(
    serialized: dict[str, Any] | None, _: object, *, run_id: UUID, parent_run_id: UUID | None = None, **details: Any
) -> _Begun | None:
    step = steps.enclosing(parent_run_id)
    if step is None or step.place is None or step.place.calls.is_closed:
        return None
    calls, thread, run, namespace = step.place
    metadata, parameters = details.get("metadata") or {}, details.get("invocation_params") or {}
    provider = metadata.get("ls_provider")
    model = charges.model_name(provider, metadata.get("ls_model_name"))
    call = ModelCall(thread, namespace, run, model, as_label(step.tool[0] if step.tool else step.node))
    asked, outer = charges.settings_asked(serialized or {}, parameters), _under_way()
    opened = _open[run_id] = _Open(calls, call, provider, asked, outer, step, is_alone=outer is None)
    if outer is not None:
        outer.is_alone = False
    _calling.set(opened)
    return _Begun(calls, calls.start(call), run_id)


def _ended(response: LLMResult, *, run_id: UUID, **_: Any) -> _Begun | None:
    if (opened := _open.pop(run_id, None)) is None:
        return None
    replies, output = _replies(response), response.llm_output or {}
    if not replies:  # A model of plain text.
        return _end(opened, "ok", (inclusive_usage(output.get("token_usage") or output.get("usage")),), [])
    first = replies[0]  # Each of several choices has the usage of all.
    # A hit marks the very object that was cached, which its own call may not yet have reported.
    is_hit = charges.is_cache_hit(first) and not output and str(run_id) not in (first.id or "")
    is_free = is_hit or first.id in opened.inner_replies
    return _end(opened, "ok", _FREE if is_free else charges.of_reply(first, opened.asked), replies)


def _failed(error: BaseException, *, run_id: UUID, response: LLMResult | None = None, **_: Any) -> _Begun | None:
    if (opened := _open.pop(run_id, None)) is None:
        return None
    # Any other message there only holds the HTTP error.
    replies = [reply for reply in _replies(response) if isinstance(reply, AIMessageChunk)][:1]
    spent = charges.of_failure(error, replies[0] if replies else None, opened.asked)
    text = repr(error)[:LONGEST_ERROR] if opened.calls.with_text else ""
    return _end(opened, "failed" if isinstance(error, Exception) else "cancelled", spent, replies, text)


def _replies(response: LLMResult | None) -> list[AIMessage]:
    messages = (
        (getattr(one, "message", None) for choices in response.generations for one in choices) if response else ()
    )
    return [message for message in messages if isinstance(message, AIMessage)]


def _end(
    opened: _Open, outcome: CallOutcome, spent: charges.Charges, replies: Sequence[AIMessage], error: str = ""
) -> _Begun | None:
    call, ids, opened.has_ended = opened.call, [], True
    for reply in replies:
        text, tokens = str.__str__(reply.text), charges.of_reply(reply)[0].usage.total_tokens
        BILLED.add(reply.id, tokens, text)
        BILLED.add(providers_id(reply), tokens, "")
        call.run.replies[reply.id or object()] = SeenReply(text.strip(), tokens)
        if reply.id is not None:
            ids.append([str(reply.id), tokens])
            if opened.outer is not None:
                opened.outer.inner_replies.add(reply.id)
    if opened.calls.is_closed:
        return None
    model = (replies and charges.model_of(replies[0], opened.provider)) or call.model
    spent = as_sent(spent, opened.exchanges, call.model, is_alone=opened.is_alone)
    model = spent[0].model or model
    return _Begun(opened.calls, opened.calls.end(call, outcome, spent, model or None, Body(error, data=ids or None)))


def _give_up(begun: _Begun, error: BaseException) -> None:
    """A call whose start cannot be recorded is not made. A reply that was paid for is never withheld."""
    if begun.starts is not None and (opened := _open.pop(begun.starts, None)):
        _end(opened, "cancelled", _FREE, [])
    if begun.starts is not None or not isinstance(error, RlmlogError):
        raise error
    _log.warning("the end of a model call could not be recorded, so its thread's total is a lower bound: %s", error)


_Callback = Callable[..., _Begun | None]


def _block(callback: _Callback, /, *args: Any, **kwargs: Any) -> None:
    if begun := callback(*args, **kwargs):
        try:
            begun.calls.wait(begun.write)
        except BaseException as error:
            _give_up(begun, error)


async def _await(callback: _Callback, callers_loop: asyncio.AbstractEventLoop, /, *args: Any, **kwargs: Any) -> None:
    if begun := callback(*args, **kwargs):
        if begun.starts in _open:
            _open[begun.starts].is_detached = asyncio.get_running_loop() is not callers_loop
        try:
            if asyncio.get_running_loop() is callers_loop:
                await asyncio.shield(asyncio.wrap_future(begun.write))
            # A blocking call in a coroutine: LangChain runs this on another loop, while the caller's stands still.
            elif begun.calls.loop is not callers_loop:
                begun.calls.wait(begun.write)
        except BaseException as error:
            _give_up(begun, error)


def _durably(callback: _Callback) -> Any:
    """A coroutine function on an event loop, and a blocking one elsewhere.

    Given just one kind, LangChain would start a thread or a loop for each event of the other kind of call.
    """

    def choose(_: object) -> Callable[..., object]:
        try:
            return partial(_await, callback, asyncio.get_running_loop())
        except RuntimeError:
            return partial(_block, callback)

    return property(choose)


class _Handler(BaseCallbackHandler):
    run_inline = raise_error = True

    on_chat_model_start = on_llm_start = _durably(_started)
    on_llm_end = _durably(_ended)
    on_llm_error = _durably(_failed)

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **details: Any) -> None:
        name, tags, metadata = details.get("name") or "", details.get("tags") or (), details.get("metadata") or {}
        steps.begin_chain(run_id, details.get("parent_run_id"), name, inputs, tags, metadata)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **details: Any) -> None:
        name, call = (serialized or {}).get("name") or details.get("name") or "", details.get("tool_call_id")
        steps.begin(run_id, details.get("parent_run_id"), name).tool = name, call and as_label(call)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **details: Any) -> None:
        steps.begin(run_id, details.get("parent_run_id"), "")

    def _end_step(self, *_: Any, run_id: UUID, **__: Any) -> None:
        steps.end(run_id)

    on_chain_end = on_chain_error = on_tool_end = on_tool_error = on_retriever_end = on_retriever_error = _end_step


@cache
def install() -> None:
    """Once for the process. The variable's default holds in every thread and task."""
    handler: BaseCallbackHandler | None = _Handler()
    register_configure_hook(ContextVar("rlmlog_callbacks", default=handler), inheritable=True)
    tap.install(_watch)
    steps.helpers.install(steps.in_a_graph)
