"""A thread's checkpoints and writes, folded from its session."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol

from rlmlog.adapters.frameworks.data_shapes import LANGGRAPH
from rlmlog.adapters.frameworks.view import View
from rlmlog.adapters.langgraph.values import Table
from rlmlog.core.events import ROOT

CheckpointKey = tuple[str, str]
"""A namespace and a checkpoint's id."""


class Saved(NamedTuple):
    """A stored checkpoint, as ids of nodes in the thread's `Table`.

    `values` has a node for each channel, and `header` one for the rest of the checkpoint and its metadata.
    """

    parent: str | None
    header: int
    values: dict[str, int]


class Write(NamedTuple):
    path: str
    channel: str
    value: int


def config_of(thread: str, namespace: str, checkpoint: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}}


class Thread(View):
    FRAMEWORK = LANGGRAPH

    def __init__(self) -> None:
        super().__init__()
        self.table = Table()
        self.checkpoints: dict[CheckpointKey, Saved] = {}
        self.dropped: dict[CheckpointKey, Saved] = {}
        """Pruned or deleted checkpoints, kept because a later one may rebuild a delta channel from their writes."""
        self.latest: dict[str, str] = {}
        self.writes: dict[CheckpointKey, dict[tuple[str, int], Write]] = {}
        self.agents: dict[str, str] = {"": ROOT}
        self.recorded: dict[str, int] = {}
        """The ids of the messages in the transcript, with the tokens that were billed for each."""
        self.nameless: dict[str, str] = {}
        """The role, by text, of each message in the transcript that the graph has not yet given an id."""

    def fold(self, kind: str, data: Any) -> None:
        if kind == "dropped":
            self._drop(data)
            return
        self.size += self.table.extend(data["first"], data["nodes"], self.texts)
        self.agents.update(data.get("agents", ()))
        for id, tokens, role, seq in data.get("messages", ()):
            if id is None:
                self.nameless[self.texts[seq]] = role
            else:
                self.recorded[id] = tokens
                self.nameless.pop(self.texts[seq], None)
        namespace, id = place = data["ns"], data["id"]
        if kind == "checkpoint":
            self.checkpoints[place] = Saved(data["parent"], data["header"], data["values"])
            self.latest[namespace] = max(id, self.latest.get(namespace, id))
        else:
            writes = self.writes.setdefault(place, {})
            for index, channel, value in data["writes"]:
                writes[data["task"], index] = Write(data["path"], channel, value)

    def _drop(self, places: list[list[str]]) -> None:
        for namespace, id in places:
            if saved := self.checkpoints.pop((namespace, id), None):
                self.dropped[namespace, id] = saved
        self.latest = dict(sorted(self.checkpoints))

    def metadata(self, place: CheckpointKey, serde: SerializerProtocol) -> dict[str, Any]:
        metadata: dict[str, Any] = self.table.load(self.checkpoints[place].header, serde)[1]
        return metadata

    def load(self, thread: str, namespace: str, id: str | None, serde: SerializerProtocol) -> CheckpointTuple | None:
        place = namespace, id or self.latest.get(namespace, "")
        if (saved := self.checkpoints.get(place)) is None:
            return None
        load = self.table.load
        checkpoint, metadata = load(saved.header, serde)
        checkpoint["id"] = place[1]
        checkpoint["channel_values"] = {channel: load(value, serde) for channel, value in saved.values.items()}
        parent = config_of(thread, namespace, saved.parent) if saved.parent else None
        writes = [(task, write.channel, load(write.value, serde)) for task, write in self._writes(place)]
        return CheckpointTuple(config_of(thread, *place), checkpoint, metadata, parent, writes)

    def history(self, namespace: str, id: str | None, channel: str, serde: SerializerProtocol) -> DeltaChannelHistory:
        """The channel's last stored value among the checkpoint's ancestors, and the writes since."""
        history: DeltaChannelHistory = {"writes": []}
        saved = self.checkpoints.get((namespace, id or self.latest.get(namespace, "")))
        visited: set[CheckpointKey] = set()
        while saved and saved.parent and (place := (namespace, saved.parent)) not in visited:
            visited.add(place)
            if (saved := self.checkpoints.get(place) or self.dropped.get(place)) is None:
                break
            for task, write in reversed(self._writes(place)):
                if write.channel == channel:
                    history["writes"].append((task, channel, self.table.load(write.value, serde)))
            if channel in saved.values:
                history["seed"] = self.table.load(saved.values[channel], serde)
                break
        history["writes"].reverse()
        return history

    def _writes(self, place: CheckpointKey) -> Sequence[tuple[str, Write]]:
        writes = self.writes.get(place, {})
        return [
            (key[0], writes[key]) for key in sorted(writes, key=lambda key: writes_sort_key(writes[key].path, *key))
        ]
