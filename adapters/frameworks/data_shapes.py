"""How the framework adapters lay out their events. Redaction must know that even where no framework is installed."""

from typing import Any

from rlmlog.core.events import Custom, Event
from rlmlog.core.ports.data_shapes import DataShape


class FrameworkData(DataShape):
    """An adapter writes `custom` events whose kinds start with its `name` and a dot. Their data is read by key."""

    def __init__(self, name: str) -> None:
        self.name = name

    def structure(self, event: Event, data: Any) -> object:
        return self._labels(data) if self.owns(event) and isinstance(data, dict) else None

    def owns(self, event: Event) -> bool:
        return isinstance(event, Custom) and event.kind.startswith(f"{self.name}.")

    def _labels(self, data: dict[str, Any]) -> object:
        return [*data]


class _GraphData(FrameworkData):
    def _labels(self, data: dict[str, Any]) -> object:
        """A node starts with its kind, and a message's goes on with its class. See `langgraph/values.py`."""
        return [*data], [node[: 2 if node[0] == "message" else 1] for node in data.get("nodes", ()) if node]


LANGGRAPH = _GraphData("langgraph")
OPENAI_AGENTS = FrameworkData("openai-agents")
CLAUDE_AGENT_SDK = FrameworkData("claude-agent-sdk")
ALL = (LANGGRAPH, OPENAI_AGENTS, CLAUDE_AGENT_SDK)


def is_bookkeeping(event: Event) -> bool:
    """An adapter's own events hold its framework's state, which repeats the conversation."""
    return isinstance(event, Custom) and any(shape.owns(event) for shape in ALL)


def is_minor(event: Event, mode: str | None) -> bool:
    """Also the `custom` events of an import, which are all that its source notes for itself."""
    return is_bookkeeping(event) or (mode == "imported" and isinstance(event, Custom))
