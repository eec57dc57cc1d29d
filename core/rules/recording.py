"""Writing a spawn down. Nothing here refuses: the spawn was admitted, or another program has already made it."""

from collections.abc import Callable
from typing import NamedTuple

from rlmlog.core.events import ROOT, Body, Capability, MessageSent, Spawned
from rlmlog.core.state import Agent, RuleState

MAX_NAME = 64
_ROOM_FOR_A_NUMBER = 8


class Grant(NamedTuple):
    """The limits that a child is spawned with. None is no limit."""

    max_depth: int | None = None
    capabilities: tuple[Capability, ...] | None = None
    models: tuple[str, ...] | None = None


_UNLIMITED = Grant()


def new_id(state: RuleState, parent: Agent, random_hex: Callable[[int], str]) -> str:
    """An id that no agent has. It also serves as the name of a child that is given none."""
    while (id := f"sub-{random_hex(4)}") in state.agents or id in parent.names:
        pass
    return id


def free_name(parent: Agent, wanted: str) -> str:
    """Another program's name for a child, made short and printable, and numbered if a sibling has it."""
    name = base = "".join(filter(str.isprintable, " ".join(wanted.split())))[: MAX_NAME - _ROOM_FOR_A_NUMBER].strip()
    number = len(parent.children)
    while name in parent.names or name == ROOT:
        number += 1
        name = f"{base}-{number}"
    return name


def spawn(
    parent: Agent,
    id: str,
    name: str,
    model: str | None,
    caused_by: int | None,
    tool_call: str | None,
    grant: Grant = _UNLIMITED,
) -> Spawned:
    """The child is billed to the parent's message `caused_by`, or else to its latest."""
    return Spawned(
        agent=id,
        parent=parent.id,
        model=model,
        caused_by=caused_by or parent.last_turn,
        tool_call=tool_call,
        max_depth=grant.max_depth,
        capabilities=grant.capabilities,
        models=grant.models,
        body=Body(name=name),
    )


def task(parent: Agent, child: str, prompt: str, quotes: int | None = None, *, brief: bool = False) -> MessageSent:
    """The child's first mail. With `quotes`, its text is that event's."""
    return MessageSent(
        agent=child,
        id=f"spawn:{child}",
        kind="task",
        relation="parent",
        sender=parent.id,
        quotes=quotes,
        brief=brief,
        body=Body(prompt, parent.name),
    )
