"""A session as one OTLP/JSON trace of GenAI spans. Only chat spans carry usage, so they sum to the bill."""

from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from typing import Any

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.core import events
from rlmlog.core.usage import UNKNOWN, Usage
from rlmlog.projections.state import Node
from rlmlog.projections.timeline import Timeline, ToolRun, microseconds
from rlmlog.projections.transcript import text_of

_Json = dict[str, Any]
_INTERNAL, _CLIENT, _STATUS_ERROR = 1, 3, 2
_NOTED = (
    *(events.MessageSent, events.Compacted, events.Passivated, events.Hydrated, events.Tombstone),
    *(events.Paused, events.Resumed, events.Recovered, events.Redacted, events.Forked, events.Gap),
)


def export_otlp(timeline: Timeline, *, with_text: bool = False) -> bytes:
    scope = {"name": "rlmlog", "version": version("rlmlog")}
    resource = {"service.name": "rlmlog", "rlmlog.session": timeline.session, "rlmlog.head": timeline.state.head}
    spans = {"scope": scope, "spans": list(_Trace(timeline, with_text).spans())}
    return (
        as_json({"resourceSpans": [{"resource": {"attributes": _attributes(resource)}, "scopeSpans": [spans]}]}) + b"\n"
    )


class _Trace:
    def __init__(self, timeline: Timeline, with_text: bool) -> None:
        self._timeline, self._with_text = timeline, with_text
        # Ids follow from the log, so that exporting twice gives the same trace.
        self._id = sha256(f"{timeline.session} {timeline.events[0].hash}".encode()).hexdigest()[:32]

    def spans(self) -> Iterator[_Json]:
        timeline = self._timeline
        pending = [timeline.state.tree]
        while pending:
            node = pending.pop()
            pending += reversed(node.children)
            yield (agent := self._agent(node))
            for event in timeline.by_agent[node.id]:
                usage = UNKNOWN if event.seq in timeline.state.calls else timeline.usage(event)
                if usage is not None and isinstance(event, events.Metered | events.ModelCalled):
                    yield self._chat(event, usage) | {"parentSpanId": agent["spanId"]}
                for cell in timeline.cells.get(event.seq, ()):
                    yield self._tool(cell) | {"parentSpanId": agent["spanId"]}

    def _agent(self, node: Node) -> _Json:
        own = self._timeline.by_agent[node.id]
        attributes = {
            "gen_ai.agent.name": node.name,
            "gen_ai.request.model": node.model,
            "rlmlog.agent.status": node.status,
            "rlmlog.total.cost_usd": node.total.as_json()["cost_usd"],
            "rlmlog.total.complete": node.total.complete,
        }
        times = sorted(own if node.depth else self._timeline.events, key=lambda event: event.at)
        error = node.status if node.status in ("failed", "cancelled") else None
        span = self._span(node.id, "invoke_agent", node.name, times[0], times[-1], attributes, error)
        span["events"] = [
            {"timeUnixNano": _nanoseconds(event), "name": f"rlmlog.{event.type}"}
            for event in own
            if isinstance(event, _NOTED)
        ]
        if isinstance(spawn := own[0], events.Spawned):
            cell = self._timeline.cell_of.get(spawn.seq)
            span["parentSpanId"] = self._span_id(_cell_key(cell) if cell else spawn.parent)
        return span

    def _chat(self, event: events.Metered | events.ModelCalled, usage: Usage) -> _Json:
        began = self._timeline.event(event.call) if isinstance(event, events.Metered) and event.call else event
        provider, slash, model = (event.model or "").partition("/")
        provider, model = (provider, model) if slash else ("unknown", provider)
        attributes: dict[str, object] = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model or None,
            "rlmlog.seq": event.seq,
            "rlmlog.purpose": getattr(event, "purpose", None),
            "rlmlog.cost_usd": usage.as_json()["cost_usd"],
            "rlmlog.complete": usage.complete,
            "rlmlog.missing": "; ".join(map(str, usage.reasons)) or None,
            "rlmlog.inherited": self._timeline.inherited(event) or None,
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
            reason = "tool_call" if event.seq in self._timeline.cells else "stop"
            reply = {"role": "assistant", "parts": [{"type": "text", "content": text}], "finish_reason": reason}
            attributes["gen_ai.output.messages"] = as_json([reply]).decode()
        error = None if outcome == "ok" else outcome
        return self._span(f"{began.seq}", "chat", model, began, event, attributes, error) | {"kind": _CLIENT}

    def _tool(self, cell: ToolRun) -> _Json:
        call, result = cell.call, cell.result
        attributes: dict[str, object] = {
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        if self._with_text:
            attributes["gen_ai.tool.call.arguments"] = call.arguments
            attributes["gen_ai.tool.call.result"] = text_of(result) if result else None
        began = cell.started or cell.turn
        error = result.outcome if result and result.outcome != "ok" else None
        return self._span(_cell_key(cell), "execute_tool", call.name, began, result or began, attributes, error)

    def _span(
        self,
        key: str,
        operation: str,
        subject: str,
        first: events.Event,
        last: events.Event,
        attributes: _Json,
        error: str | None,
    ) -> _Json:
        cell = self._timeline.cell_of.get(first.seq) if operation == "execute_tool" else None
        is_erased = operation != "invoke_agent" and (last.erased or (cell.turn if cell else first).erased)
        shared = {
            "gen_ai.operation.name": operation,
            "gen_ai.conversation.id": self._timeline.session,
            "rlmlog.agent.id": first.agent if operation != "invoke_agent" else key,
            "rlmlog.covered_by_hash": False if is_erased else None,
            "error.type": error,
        }
        return {
            "traceId": self._id,
            "spanId": self._span_id(key),
            "name": f"{operation} {subject}".rstrip(),
            "kind": _INTERNAL,
            "startTimeUnixNano": _nanoseconds(first),
            "endTimeUnixNano": _nanoseconds(last if last.at > first.at else first),
            "attributes": _attributes(shared | attributes),
            "status": {"code": _STATUS_ERROR} if error else {},
        }

    def _span_id(self, key: str) -> str:
        return sha256(f"{self._id} {key}".encode()).hexdigest()[:16]


def _cell_key(cell: ToolRun) -> str:
    return f"{cell.turn.seq} {cell.call.id}"


def _nanoseconds(event: events.Event) -> str:
    return str(max(microseconds(event), 0) * 1000)


def _attributes(values: _Json) -> list[_Json]:
    def typed(value: object) -> _Json:
        if isinstance(value, bool):
            return {"boolValue": value}
        return {"intValue" if isinstance(value, int) else "stringValue": str(value)}

    return [{"key": key, "value": typed(value)} for key, value in values.items() if value is not None]
