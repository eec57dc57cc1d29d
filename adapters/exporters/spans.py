"""A session as one OTLP/JSON trace of GenAI spans. Only chat spans carry usage, so they sum to the bill."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from importlib.metadata import version
from itertools import chain
from typing import Any

from rlmlog.adapters.exporters.json_text import as_json, elements, members
from rlmlog.core import events
from rlmlog.core.usage import UNKNOWN, Usage
from rlmlog.projections.links import ToolRun
from rlmlog.projections.state import Node
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.audit.indexed_log import IndexedLog

_Json = dict[str, Any]
_INTERNAL, _CLIENT, _STATUS_ERROR = 1, 3, 2
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_NOTED = (
    *(events.MessageSent, events.Compacted, events.Passivated, events.Hydrated, events.Tombstone),
    *(events.Paused, events.Resumed, events.Recovered, events.Redacted, events.Forked, events.Gap),
)


def export_otlp(log: IndexedLog, *, with_text: bool = False) -> Iterator[bytes]:
    scope = {"name": "rlmlog", "version": version("rlmlog")}
    resource = {"service.name": "rlmlog", "rlmlog.session": log.session, "rlmlog.head": log.state.head}
    yield b'{"resourceSpans":[{%b,' % members(resource={"attributes": _attributes(resource)})
    yield b'"scopeSpans":[{%b,"spans":[' % members(scope=scope)
    yield from _Trace(log, with_text).spans()
    yield b"]}]}]}\n"


class _Trace:
    def __init__(self, log: IndexedLog, with_text: bool) -> None:
        self._log, self._with_text = log, with_text
        # Ids follow from the log, so that exporting twice gives the same trace.
        self._id = sha256(f"{log.session} {log.event(1).hash}".encode()).hexdigest()[:32]

    def spans(self) -> Iterator[bytes]:
        log = self._log
        pending = [log.state.tree]
        while pending:
            node = pending.pop()
            pending += reversed(node.children)
            yield from self._agent(node)
            parent = {"parentSpanId": self._span_id(node.id)}
            for event in log.events_of(node.id, (events.Metered, events.ModelCalled)):
                usage = UNKNOWN if event.seq in log.state.calls else log.state.usage_of(event)
                runs = log.tool_runs(event)
                if usage is not None:
                    yield b"," + as_json(self._chat(event, usage, has_tools=bool(runs)) | parent)
                for call, run in runs:
                    yield b"," + as_json(self._tool(event, call, run) | parent)

    def _agent(self, node: Node) -> Iterator[bytes]:
        log = self._log
        attributes = {
            "gen_ai.agent.name": node.name,
            "gen_ai.request.model": node.model,
            "rlmlog.agent.status": node.status,
            "rlmlog.total.cost_usd": node.total.as_json()["cost_usd"],
            "rlmlog.total.complete": node.total.complete,
        }
        times = log.times[node.id] if node.depth else [*chain.from_iterable(log.times.values())]
        error = node.status if node.status in ("failed", "cancelled") else None
        span = self._span(node.id, "invoke_agent", node.name, node.id, (min(times), max(times)), attributes, error)
        yield b'%b{%b,"events":[' % (b"," if node.depth else b"", members(**span))
        noted = log.events_of(node.id, _NOTED)
        yield from elements({"timeUnixNano": _nanoseconds(one.at), "name": f"rlmlog.{one.type}"} for one in noted)
        spawner = log.spawners.get(node.id)
        parent = _tool_key(spawner.turn, spawner.id) if spawner else log.state.agents[node.id].parent
        yield b"],%b}" % members(parentSpanId=self._span_id(parent)) if parent else b"]}"

    def _chat(self, event: events.Event, usage: Usage, *, has_tools: bool) -> _Json:
        began = self._log.event(event.call) if isinstance(event, events.Metered) and event.call else event
        provider, slash, model = (getattr(event, "model", None) or "").partition("/")
        provider, model = (provider, model) if slash else ("unknown", provider)
        attributes: dict[str, object] = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model or None,
            "rlmlog.seq": event.seq,
            "rlmlog.purpose": getattr(event, "purpose", None),
            "rlmlog.cost_usd": usage.as_json()["cost_usd"],
            "rlmlog.complete": usage.complete,
            "rlmlog.missing": "; ".join(map(str, usage.reasons)) or None,
            "rlmlog.inherited": self._log.inherited(event) or None,
        }
        if usage.complete or usage.total_tokens:
            attributes |= {
                "gen_ai.usage.input_tokens": usage.total_tokens - usage.output,
                "gen_ai.usage.output_tokens": usage.output,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
            }
        outcome = getattr(event, "outcome", "ok")
        if self._with_text and outcome == "ok" and (text := text_of(event)):
            reason = "tool_call" if has_tools else "stop"
            reply = {"role": "assistant", "parts": [{"type": "text", "content": text}], "finish_reason": reason}
            attributes["gen_ai.output.messages"] = as_json([reply]).decode()
        error = None if outcome == "ok" else outcome
        times, is_erased = (began.at, event.at), began.erased or event.erased
        span = self._span(f"{began.seq}", "chat", model, began.agent, times, attributes, error, is_erased)
        return span | {"kind": _CLIENT}

    def _tool(self, turn: events.Event, call: events.ToolCall, run: ToolRun) -> _Json:
        result = self._log.event(run.result) if run.result else None
        attributes: dict[str, object] = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        if self._with_text:
            attributes["gen_ai.tool.call.arguments"] = call.arguments
            attributes["gen_ai.tool.call.result"] = text_of(result) if result else None
        began = self._log.event(run.started) if run.started else turn
        ended, outcome = result or began, getattr(result, "outcome", "ok")
        key, error = _tool_key(turn.seq, call.id), None if outcome == "ok" else outcome
        times, is_erased = (began.at, ended.at), turn.erased or ended.erased
        return self._span(key, "execute_tool", call.name, turn.agent, times, attributes, error, is_erased)

    def _span(
        self,
        key: str,
        operation: str,
        subject: str,
        agent: str,
        times: tuple[str, str],
        attributes: _Json,
        error: str | None,
        is_erased: bool = False,
    ) -> _Json:
        shared = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": self._log.session,
            "rlmlog.agent.id": agent,
            "rlmlog.covered_by_hash": False if is_erased else None,
            "error.type": error,
        }
        return {
            "traceId": self._id,
            "spanId": self._span_id(key),
            "name": f"{operation} {subject}".rstrip(),
            "kind": _INTERNAL,
            "startTimeUnixNano": _nanoseconds(times[0]),
            "endTimeUnixNano": _nanoseconds(max(times)),
            "attributes": _attributes(shared | attributes),
            "status": {"code": _STATUS_ERROR} if error else {},
        }

    def _span_id(self, key: str) -> str:
        return sha256(f"{self._id} {key}".encode()).hexdigest()[:16]


def _tool_key(turn: int, call: str) -> str:
    return f"{turn} {call}"


def _nanoseconds(at: str) -> str:
    return str(max((datetime.fromisoformat(at) - _EPOCH) // _MICROSECOND, 0) * 1000)


def _attributes(values: _Json) -> list[_Json]:
    def typed(value: object) -> _Json:
        if isinstance(value, bool):
            return {"boolValue": value}
        return {"intValue" if isinstance(value, int) else "stringValue": str(value)}

    return [{"key": key, "value": typed(value)} for key, value in values.items() if value is not None]
