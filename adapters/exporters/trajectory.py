"""A session as one ATIF trajectory, with each child embedded in its parent. Every model call is an agent step."""

from importlib.metadata import version
from typing import Any

from msgspec import Raw

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.adapters.presentation.event_words import thinking_of
from rlmlog.core import events
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import Usage
from rlmlog.projections.state import Node
from rlmlog.projections.timeline import Timeline, ToolRun
from rlmlog.projections.transcript import as_turn, text_of

_Json = dict[str, Any]
_SOURCES = {"assistant": "agent", "user": "user", "system": "system", "tool": "system"}


def export_atif(timeline: Timeline) -> bytes:
    root = _trajectory(timeline, timeline.state.tree, version("rlmlog"))
    root["notes"] = "Each final_metrics includes the subagents. Step metrics do not."
    root["extra"] |= _given(head=timeline.state.head, events=timeline.state.seq, forked_from=timeline.state.forked_from)
    return as_json(root) + b"\n"


def _trajectory(timeline: Timeline, node: Node, release: str) -> _Json:
    # Encoded one by one, so that the deepest tree stays within the recursion limit.
    children = [Raw(as_json(_trajectory(timeline, child, release))) for child in node.children]
    steps = _steps(timeline, node)
    totals = _metrics(node.total)
    return _given(
        schema_version="ATIF-v1.8",
        session_id=timeline.session,
        trajectory_id=_trajectory_id(timeline, node),
        agent=_given(name=node.name, version=f"rlmlog {release}", model_name=node.model),
        steps=steps,
        final_metrics={
            "extra": totals.pop("extra"),
            **{f"total_{name}": value for name, value in totals.items()},
            "total_steps": len(steps),
        },
        extra={"agent": node.id, "status": node.status},
        subagent_trajectories=children or None,
    )


def _trajectory_id(timeline: Timeline, node: Node) -> str:
    return f"{timeline.session}.{node.id}" if node.depth else timeline.session


def _steps(timeline: Timeline, node: Node) -> list[_Json]:
    own = timeline.by_agent[node.id]
    steps = {event.seq: step for event in own if (step := _step(timeline, event))}
    for child in node.children:
        spawn = timeline.by_agent[child.id][0]
        cell = timeline.cell_of.get(spawn.seq)
        turn = cell.turn.seq if cell else timeline.state.agents[child.id].spawned_by or 0
        if turn not in steps:
            turn, steps[spawn.seq] = spawn.seq, _framed(spawn, "system", f"spawned {child.name}")
        results = steps[turn].setdefault("observation", {"results": []})["results"]
        call_id = cell.call.id if cell else None
        result = next((result for result in results if result.get("source_call_id") == call_id), None)
        if result is None:
            results.append(result := _given(source_call_id=call_id))
        result.setdefault("subagent_trajectory_ref", []).append({"trajectory_id": _trajectory_id(timeline, child)})
    # The format demands at least one step.
    ordered = [steps[seq] for seq in sorted(steps)] or [_framed(own[0], "system", "")]
    return [{"step_id": number, **step} for number, step in enumerate(ordered, 1)]


def _step(timeline: Timeline, event: events.Event) -> _Json | None:
    text = text_of(event)
    match event:
        case events.Message():
            step = _framed(event, _SOURCES[event.role], text) | _tools(timeline.cells.get(event.seq, []))
        case events.CallEnded():
            step = _framed(event, "agent", text, purpose=event.purpose, outcome=event.outcome)
        case events.MessageDelivered():
            mail = timeline.event(event.sent)
            return _framed(event, "user", _mail_text(timeline, mail), **_erasure(timeline.source(mail)))
        case events.MessageSent() if event.seq not in timeline.delivered:
            erasure = _erasure(timeline.source(event))
            return _framed(event, "system", _mail_text(timeline, event), delivered=False, **erasure)
        case events.Compacted():
            return _framed(event, "system", text, context_management={"type": "compaction", "boundary": "replace"})
        case events.Gap() if event.seq in timeline.state.agents[event.agent].gaps:
            return _framed(event, "system", text)
        case events.StatusChanged() if text:
            return _framed(event, "system", text, status=event.status)
        case events.PromptSet() | events.SkillsCompiled():
            return _framed(event, "system", text)
        case events.Custom():
            return _framed(event, "system", text, kind=event.kind, data=event.body.data)
        case events.StepEnded():
            return _framed(event, "system", text, step=event.step, outcome=event.outcome, data=event.body.data)
        case _:
            return None
    if step["source"] == "agent":
        usage, thinking = timeline.usage(event), thinking_of(event) or None
        step |= _given(model_name=event.model, llm_call_count=int(usage is not None))
        if usage is None:
            step["extra"] |= _given(thinking=thinking)  # The format allows reasoning only on a call.
        else:
            step |= _given(reasoning_content=thinking, metrics=_metrics(usage))
        step["extra"] |= _given(inherited=timeline.inherited(event) or None)
    return step


def _framed(event: events.Event, source: str, message: str, **extra: object) -> _Json:
    known = _given(seq=event.seq, event=event.type, **(_erasure(event) | extra))
    return {"timestamp": event.at, "source": source, "message": message, "extra": known}


def _erasure(holder: events.Event) -> _Json:
    return {"erased": True, "covered_by_hash": False} if holder.erased else {}


def _mail_text(timeline: Timeline, mail: events.Event) -> str:
    quotes = mail.quotes if isinstance(mail, events.MessageSent) else None
    return as_turn(mail, timeline.event(quotes) if quotes else None, whole=True).text


def _tools(cells: list[ToolRun]) -> _Json:
    calls = []
    for cell in cells:
        arguments = parse_arguments(cell.call.arguments)
        readable = {"raw": cell.call.arguments} if arguments is None else arguments
        calls.append({"tool_call_id": cell.call.id, "function_name": cell.call.name, "arguments": readable})
    results = [
        {
            "source_call_id": cell.call.id,
            "content": text_of(cell.result),
            "extra": {"outcome": cell.result.outcome, **_erasure(cell.result)},
        }
        for cell in cells
        if cell.result
    ]
    return _given(tool_calls=calls or None, observation={"results": results} if results else None)


def _metrics(usage: Usage) -> _Json:
    """What is unknown is left out. ATIF's prompt tokens include the cache."""
    known = _given(complete=usage.complete, missing=[one.reason for one in usage.reasons] or None)
    if not usage.complete and not usage.total_tokens:
        return _given(cost_usd=usage.cost_usd, extra=known)
    return _given(
        prompt_tokens=usage.total_tokens - usage.output,
        completion_tokens=usage.output,
        cached_tokens=usage.cache_read,
        cost_usd=usage.cost_usd,
        extra={"cache_creation_input_tokens": usage.cache_write, **known},
    )


def _given(**fields: object) -> _Json:
    return {name: value for name, value in fields.items() if value is not None}
