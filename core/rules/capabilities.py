"""What an agent may do. It needs both its grant from the spawn and the present settings, so rights only shrink."""

from typing import TypeVar

from rlmlog.core.errors import NotAllowed
from rlmlog.core.events import Capability
from rlmlog.core.state import Agent, RuleState

T = TypeVar("T")


def narrowed(held: tuple[T, ...] | None, allowed: tuple[T, ...] | None) -> tuple[T, ...] | None:
    """What is in both. None stands for everything."""
    if held is None or allowed is None:
        return allowed if held is None else held
    return tuple(item for item in held if item in allowed)


def may(state: RuleState, agent: Agent, capability: Capability) -> bool:
    held = narrowed(agent.capabilities, state.settings.child_capabilities) if agent.parent else None
    return held is None or capability in held


def require(state: RuleState, agent: Agent, capability: Capability) -> None:
    if not may(state, agent, capability):
        raise NotAllowed(f"the operator has not allowed {capability} for you: do without it")
    require_live(state, agent)


def require_live(state: RuleState, agent: Agent) -> None:
    """A task that a cell left running must not act for an agent whose run has ended."""
    if agent.gone or agent.status == "cancelled" or (state.mode == "run" and not agent.working):
        raise NotAllowed(f"the run of {agent.name} has ended ({agent.status}), so it can start nothing")


def usable_models(state: RuleState, agent: Agent, *, for_child: bool) -> list[str]:
    """The models that the agent may name for a child, or for a call of its own."""
    models = tuple(state.settings.all_models)
    if agent.parent or for_child:
        models = narrowed(models, narrowed(agent.models, state.settings.child_models)) or ()
    return list(models)


def choose_model(state: RuleState, agent: Agent, asked: object, *, for_child: bool) -> str | None:
    """The agent's own model, or exactly one of those that it may use. There is no fallback."""
    settings = state.settings
    if asked is not None and not isinstance(asked, str):
        raise NotAllowed(f"model must be a str, not {type(asked).__name__}")
    wanted = agent.model if asked is None else asked
    unrestricted = settings.child_models is None and agent.models is None
    if wanted == agent.model and (unrestricted or not for_child):
        return wanted
    if state.mode != "run" and unrestricted and not settings.models:
        return wanted
    usable = usable_models(state, agent, for_child=for_child)
    for model in usable:
        if wanted is not None and model.lower() == wanted.lower():
            return model
    raise NotAllowed(f"model {wanted!r:.80} is not available: pass model= one of {usable}")
