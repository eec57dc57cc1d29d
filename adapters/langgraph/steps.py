"""LangChain's tree of runs, followed through its callbacks, to tell which thread and subgraph a model call is in.

Callbacks are not told a graph's checkpointer. But a graph's first act after it reports its start is to read its
checkpoint, in the same context, and the checkpointer then claims it.
"""

import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.messages import AIMessage
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config

from rlmlog.adapters.langgraph import charges
from rlmlog.adapters.langgraph.calls import CallRecorder
from rlmlog.adapters.langgraph.helper_threads import HelperThreads
from rlmlog.adapters.langgraph.messages_recorder import input_messages, split_namespace
from rlmlog.adapters.langgraph.runs import GraphRun, Subgraph

_UNNAMED_GRAPH = "LangGraph"
_DEEPEST_INPUT = 3


class Place(NamedTuple):
    calls: CallRecorder
    thread: str
    run: GraphRun
    namespace: str


@dataclass(slots=True)
class RunnableStep:
    """A run of a graph, a node, a tool or any other runnable."""

    id: UUID
    parent: "RunnableStep | None"
    name: str
    place: Place | None
    node: str = ""
    tool: tuple[str, str | None] | None = None
    """The name and the call's id of the tool that it is in, within its node."""
    inputs: Any = None
    """Kept only while it may yet turn out to be a graph."""
    may_be_graph: bool = False
    is_claimed: bool = False
    since: int = field(default_factory=time.monotonic_ns)


helpers: HelperThreads[RunnableStep] = HelperThreads()
_running: dict[UUID, RunnableStep] = {}
_latest: ContextVar[RunnableStep | None] = ContextVar("rlmlog_latest_step", default=None)


def enclosing(parent_id: UUID | None) -> RunnableStep | None:
    """A call that is given callbacks of its own has no parent, but its context or its thread shows where it is."""
    if parent_id is not None and (step := _running.get(parent_id)):
        return step
    config = var_child_runnable_config.get() or {}
    if (around := getattr(config.get("callbacks"), "parent_run_id", None)) is not None:
        step = _running.get(around) or _latest.get()  # A task that outlives its node keeps that node in its context.
        while step is not None and step.id != around:
            step = step.parent
        if step := step or _untraced(around, config):
            return step
    # A thread that a node starts may live on, and serve others.
    starter = helpers.of_thread()
    return helpers.of_job() or (starter if starter and starter.place and starter.place.run.graphs else None)


def in_a_graph() -> RunnableStep | None:
    step = enclosing(None)
    return step if step and step.place else None


def _untraced(id: UUID, config: RunnableConfig) -> RunnableStep | None:
    """LangGraph adds no handlers to a ready-made callback manager. Then only the node's config tells of it."""
    given = config.get("configurable", {})
    calls = getattr(given.get("__pregel_checkpointer"), "_calls", None)
    if not isinstance(calls, CallRecorder) or "thread_id" not in given:
        return None
    thread, (namespace, _, task) = str(given["thread_id"]), given.get("checkpoint_ns", "").rpartition("|")
    return RunnableStep(
        id, None, "", Place(calls, thread, calls.runs.get(thread) or GraphRun(), namespace), task.partition(":")[0]
    )


def begin(id: UUID, parent_id: UUID | None, name: str) -> RunnableStep:
    parent = enclosing(parent_id)
    step = _running[id] = RunnableStep(id, parent, name, None)
    if parent is not None:
        step.place, step.node, step.tool = parent.place, parent.node, parent.tool
    _latest.set(step)
    return step


def begin_chain(
    id: UUID, parent_id: UUID | None, name: str, inputs: Any, tags: Sequence[str], metadata: Mapping[str, Any]
) -> None:
    step = begin(id, parent_id, name)
    task, graph = str(metadata.get("langgraph_checkpoint_ns", "")), step.parent
    is_node = any(str(tag).startswith("graph:step:") for tag in tags)
    if is_node and graph is not None:
        if graph.may_be_graph and graph.place is not None:
            _adopt(graph, graph.place, task.rpartition("|")[0])
        graph.may_be_graph, graph.inputs = False, None
        step.place, step.tool = graph.place, None
    else:
        step.may_be_graph, step.inputs = True, inputs
    if step.place is not None and task:
        step.node = str(metadata.get("langgraph_node", ""))
        step.place.run.ran(task)


def end(id: UUID) -> None:
    if step := _running.pop(id, None):
        step.may_be_graph, step.inputs = False, None
        if step.is_claimed and step.place is not None:
            step.place.calls.runs.leave(step.place.thread, step.place.run)


def claim(calls: CallRecorder, thread: str, namespace: str) -> None:
    """If a graph has just started in this context, it runs on this thread."""
    graph = _latest.get()
    if graph is None or not graph.may_be_graph:
        return
    run = calls.runs.enter(thread)
    graph.place, graph.is_claimed, graph.may_be_graph = Place(calls, thread, run, namespace), True, False
    if namespace:
        run.subgraphs[namespace] = _subgraph(graph)
        return
    # The input may also be a `Command`, or an instance of the state's class.
    held = [getattr(graph.inputs, name, None) for name in ("update", "__dict__")]
    for message in _replies_in([*held, graph.inputs, input_messages(graph.inputs)]):
        run.given.add(message.id or (message.text.strip(), charges.of_reply(message)[0].usage.total_tokens))


def _adopt(graph: RunnableStep, outer: Place, namespace: str) -> None:
    """A graph with another kind of checkpointer, or with none, is a subgraph of the one that runs it."""
    level = namespace[len(split_namespace(namespace)[0]) :].lstrip("|") or f"{graph.node}:{graph.id}"
    graph.place = outer._replace(namespace=f"{outer.namespace}|{level}".lstrip("|"))
    outer.run.subgraphs[graph.place.namespace] = _subgraph(graph)


def _subgraph(graph: RunnableStep) -> Subgraph:
    tool, call = graph.tool or ("", None)
    given = input_messages(graph.inputs)
    return Subgraph(tool if graph.name == _UNNAMED_GRAPH else graph.name, str(given[-1].text) if given else "", call)


def _replies_in(value: Any, depth: int = 0) -> list[AIMessage]:
    if isinstance(value, AIMessage):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [reply for item in items for reply in _replies_in(item, depth + 1)] if depth <= _DEEPEST_INPUT else []
