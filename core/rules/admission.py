"""Deciding a spawn. The child exists once its events are durable."""

from collections.abc import Callable, Mapping

from rlmlog.core.errors import DepthLimit, InvalidInput, NameTaken
from rlmlog.core.events import ROOT, Body, MessageSent, Rule, Spawned
from rlmlog.core.rules import budgets, capabilities, lifecycle
from rlmlog.core.settings import MAX_NESTED_AGENTS
from rlmlog.core.state import Agent, RuleState
from rlmlog.core.text import check_label, check_text

MAX_NAME = 64


def admit(
    state: RuleState,
    parent: Agent,
    prompt: str,
    options: Mapping[str, object],
    random_hex: Callable[[int], str],
    *,
    caused_by: int | None = None,
    tool_call: str | None = None,
) -> Rule:
    if unknown := sorted(options.keys() - {"name", "model"}):
        raise InvalidInput(f"rlm() takes only name and model, not {', '.join(unknown):.200}")
    check_text(prompt, "the prompt")
    name = _checked_name(options.get("name"))
    capabilities.require(state, parent, "spawn")
    max_depth = state.max_depth(parent)
    if parent.depth >= (limit := MAX_NESTED_AGENTS if max_depth is None else max_depth):
        raise DepthLimit(f"depth limit {limit} reached: do this task yourself")
    if name in parent.names:
        raise NameTaken(f"you already have a child named {name!r}: message it, or pick another name")
    model = capabilities.choose_model(state, parent, options.get("model"), for_child=True)
    if model is not None:
        check_label(model, "model")
    budgets.require_room_to_spawn(state)
    while (child := f"sub-{random_hex(4)}") in state.agents or child in parent.names:
        pass

    if not parent.working:
        yield from lifecycle.take_turn(state, parent)
    yield Spawned(
        agent=child,
        parent=parent.id,
        model=model,
        caused_by=caused_by or parent.last_turn,
        tool_call=tool_call,
        max_depth=max_depth,
        capabilities=capabilities.narrowed(parent.capabilities, state.settings.child_capabilities),
        models=capabilities.narrowed(parent.models, state.settings.child_models),
        body=Body(name=name or child),
    )
    yield task(parent, child, prompt)


def task(parent: Agent, child: str, prompt: str) -> MessageSent:
    return MessageSent(
        agent=child,
        id=f"spawn:{child}",
        kind="task",
        relation="parent",
        sender=parent.id,
        body=Body(prompt, parent.name),
    )


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise InvalidInput(f"name must be a str, not {type(name).__name__}")
    if name.strip() == ROOT:
        raise NameTaken(f"{ROOT!r} is the name of the root agent: pick another")
    return check_label(name.strip(), "name", MAX_NAME)
