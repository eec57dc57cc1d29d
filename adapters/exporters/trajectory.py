"""A session as one ATIF trajectory, with each child embedded in its parent. Every model call is an agent step."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import merge
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from rlmlog.adapters.exporters.json_text import elements, members
from rlmlog.adapters.presentation.event_words import thinking_of
from rlmlog.core import events
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import Usage
from rlmlog.projections.state import Node
from rlmlog.projections.transcript import as_turn, text_of
from rlmlog.runtime.audit.indexed_log import IndexedLog

_Json = dict[str, Any]
_SOURCES = {"assistant": "agent", "user": "user", "system": "system", "tool": "system"}
# These are common and have no step, so they are not even read.
_WITHOUT_STEPS = (events.ToolResult, events.UsageAttributed, events.ModelCalled, events.CellStarted)


def export_atif(log: IndexedLog) -> Iterator[bytes]:
    release, state = version("rlmlog"), log.state
    # A stack, so that the deepest tree stays within the recursion limit. It has the text between the agents too.
    pending: list[Node | bytes] = [state.tree]
    while pending:
        node = pending.pop()
        if isinstance(node, bytes):
            yield node
            continue
        yield from _trajectory(log, node, release)
        if node.children:
            yield b',"subagent_trajectories":['
            pending.append(b"]")
            for child in reversed(node.children):
                pending += b"}" if child is node.children[-1] else b"},", child
    yield b",%b}\n" % members(notes="Each final_metrics includes the subagents. Step metrics do not.")


def _trajectory(log: IndexedLog, node: Node, release: str) -> Iterator[bytes]:
    """It is left open, for its children."""
    yield b'{%b,"steps":[' % members(
        schema_version="ATIF-v1.8",
        session_id=log.session,
        trajectory_id=_trajectory_id(log, node),
        agent=_given(name=node.name, version=f"rlmlog {release}", model_name=node.model),
    )
    count = 0
    for step in elements({"step_id": number, **step} for number, step in enumerate(_steps(log, node), 1)):
        count += 1
        yield step
    totals, state = _metrics(node.total), log.state
    whole = {} if node.depth else _given(head=state.head, events=state.seq, forked_from=state.forked_from)
    yield b"]," + members(
        final_metrics={
            "extra": totals.pop("extra"),
            **{f"total_{name}": value for name, value in totals.items()},
            "total_steps": count,
        },
        extra={"agent": node.id, "status": node.status, **whole},
    )


def _trajectory_id(log: IndexedLog, node: Node) -> str:
    return f"{log.session}.{node.id}" if node.depth else log.session


def _steps(log: IndexedLog, node: Node) -> Iterator[_Json]:
    spawned: defaultdict[int, list[Node]] = defaultdict(list)
    uncaused: dict[int, Node] = {}
    for child in node.children:
        spawner = log.spawners.get(child.id)
        turn = spawner.turn if spawner else log.state.agents[child.id].spawned_by or 0
        if turn not in spawned and not _has_step(log, node, turn):
            uncaused[turn := log.by_agent[child.id][0]] = child
        spawned[turn].append(child)
    own, is_empty = log.events_of(node.id, without=_WITHOUT_STEPS), True
    for event in merge(own, map(log.event, uncaused), key=attrgetter("seq")):
        if event.seq in uncaused:
            step: _Json | None = _framed(event, "system", f"spawned {uncaused[event.seq].name}")
        else:
            step = _step(log, event)
        if step:
            for child in spawned.get(event.seq, ()):
                _refer_to(log, child, step)
            is_empty = False
            yield step
    if is_empty:  # The format demands at least one step.
        yield _framed(log.event(log.by_agent[node.id][0]), "system", "")


def _has_step(log: IndexedLog, node: Node, seq: int) -> bool:
    return 0 < seq <= log.state.seq and (event := log.event(seq)).agent == node.id and bool(_step(log, event))


def _refer_to(log: IndexedLog, child: Node, step: _Json) -> None:
    results = step.setdefault("observation", {"results": []})["results"]
    call_id = log.spawners[child.id].id if child.id in log.spawners else None
    result = next((result for result in results if result.get("source_call_id") == call_id), None)
    if result is None:
        results.append(result := _given(source_call_id=call_id))
    result.setdefault("subagent_trajectory_ref", []).append({"trajectory_id": _trajectory_id(log, child)})


def _step(log: IndexedLog, event: events.Event) -> _Json | None:
    text = text_of(event)
    match event:
        case events.Message():
            step = _framed(event, _SOURCES[event.role], text) | _tools(log, event)
        case events.CallEnded():
            step = _framed(event, "agent", text, purpose=event.purpose, outcome=event.outcome)
        case events.MessageDelivered():
            mail = log.event(event.sent)
            return _framed(event, "user", _mail_text(log, mail), **_erasure(log.source(mail)))
        case events.MessageSent() if not log.was_delivered(event):
            erasure = _erasure(log.source(event))
            return _framed(event, "system", _mail_text(log, event), delivered=False, **erasure)
        case events.Compacted():
            return _framed(event, "system", text, context_management={"type": "compaction", "boundary": "replace"})
        case events.Gap() if event.seq in log.state.agents[event.agent].gaps:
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
        usage, thinking = log.state.usage_of(event), thinking_of(event) or None
        step |= _given(model_name=event.model, llm_call_count=int(usage is not None))
        if usage is None:
            step["extra"] |= _given(thinking=thinking)  # The format allows reasoning only on a call.
        else:
            step |= _given(reasoning_content=thinking, metrics=_metrics(usage))
        step["extra"] |= _given(inherited=log.inherited(event) or None)
    return step


def _framed(event: events.Event, source: str, message: str, **extra: object) -> _Json:
    known = _given(seq=event.seq, event=event.type, **(_erasure(event) | extra))
    return {"timestamp": event.at, "source": source, "message": message, "extra": known}


def _erasure(holder: events.Event) -> _Json:
    return {"erased": True, "covered_by_hash": False} if holder.erased else {}


def _mail_text(log: IndexedLog, mail: events.Event) -> str:
    quotes = mail.quotes if isinstance(mail, events.MessageSent) else None
    return as_turn(mail, log.event(quotes) if quotes else None, whole=True).text


def _tools(log: IndexedLog, turn: events.Event) -> _Json:
    calls, results = [], []
    for call, run in log.tool_runs(turn):
        arguments = parse_arguments(call.arguments)
        readable = {"raw": call.arguments} if arguments is None else arguments
        calls.append({"tool_call_id": call.id, "function_name": call.name, "arguments": readable})
        if run.result and isinstance(result := log.event(run.result), events.ToolResult):
            extra = {"outcome": result.outcome, **_erasure(result)}
            results.append({"source_call_id": call.id, "content": text_of(result), "extra": extra})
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
