"""What `explain` finds in a session."""

from decimal import Decimal
from typing import Any

from msgspec import Struct

from rlmlog.core.usage import EXACT, FREE, Usage
from rlmlog.projections.call_costs import CacheMiss, CallCost, ContextGrowth, CostSplit
from rlmlog.projections.tool_activity import RepeatedCall, ResultSize, ToolAction


class AgentActivity(Struct, frozen=True):
    id: str
    name: str
    parent: str | None
    usage: Usage
    """Its own, without its children's."""
    calls: int
    compactions: list[int]
    commands: list[ToolAction]
    reads: list[ToolAction]
    writes: list[ToolAction]


class Explanation(Struct, frozen=True):
    """`calls` and `agents` are in the log's order, and the other lists have the largest first."""

    session: str
    total: Usage
    """The sum of `calls`. It is also a lower bound where a call may be missing from them."""
    split: CostSplit
    calls: list[CallCost]
    cache_misses: list[CacheMiss]
    growth: list[ContextGrowth]
    repeats: list[RepeatedCall]
    results: list[ResultSize]
    agents: list[AgentActivity]
    forked_from: str | None
    damage: str | None
    """If set, only the events before that are explained."""
    notes: list[str]
    """What else was left out, or erased."""

    @property
    def dearest_calls(self) -> list[CallCost]:
        return sorted(self.calls, key=lambda call: (call.usage.cost_usd or FREE, call.usage.total_tokens), reverse=True)

    def as_json(self) -> Any:
        return as_plain(self)


def as_plain(value: Any) -> Any:
    """Any part of an explanation, in the types of JSON."""
    if isinstance(value, Usage):
        return value.as_json()
    if isinstance(value, Struct):
        return {name: as_plain(getattr(value, name)) for name in value.__struct_fields__}
    if isinstance(value, Decimal):
        return format(EXACT.normalize(value), "f")
    return [*map(as_plain, value)] if isinstance(value, list) else value
