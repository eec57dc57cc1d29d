"""Deciding a spawn. The child exists once its events are durable."""

from collections.abc import Callable, Mapping

from rlmlog.core.errors import DepthLimit, InvalidInput, NameTaken
from rlmlog.core.events import ROOT, Rule
from rlmlog.core.rules import budgets, capabilities, lifecycle, recording
from rlmlog.core.settings import MAX_NESTED_AGENTS
from rlmlog.core.state import Agent, RuleState
from rlmlog.core.text import check_label, check_text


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
    budgets.require_room_to_spawn(state, 1 if parent.working else 2)  # A resting parent goes back to work.
    id = recording.new_id(state, parent, random_hex)
    grant = recording.Grant(
        max_depth,
        capabilities.narrowed(parent.capabilities, state.settings.child_capabilities),
        capabilities.narrowed(parent.models, state.settings.child_models),
    )
    if not parent.working:
        yield from lifecycle.take_turn(state, parent)
    yield recording.spawn(parent, id, name or id, model, caused_by, tool_call, grant)
    yield recording.task(parent, id, prompt, brief=state.mode == "run")


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise InvalidInput(f"name must be a str, not {type(name).__name__}")
    if name.strip() == ROOT:
        raise NameTaken(f"{ROOT!r} is the name of the root agent: pick another")
    return check_label(name.strip(), "name", recording.MAX_NAME)
