"""A thread's checkpoints and writes, folded from its session."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import TASKS

from rlmlog.adapters.frameworks.data_shapes import LANGGRAPH
from rlmlog.adapters.frameworks.view import View
from rlmlog.adapters.langgraph.values import Draft, Table
from rlmlog.core.events import ROOT, CallEnded, Event, Redacted

START = "__start__"
TRIGGERS = ("branch:to:", "join:")
"""How the names start of the channels that make a node run."""
CheckpointKey = tuple[str, str]
"""A namespace and a checkpoint's id."""


class Saved(NamedTuple):
    """A stored checkpoint, as ids of nodes in the thread's `Table`.

    `values` has a node for each channel, and `header` one for the rest of the checkpoint and its metadata. Pruning
    leaves a dropped checkpoint no header.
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
        self.dropped: dict[CheckpointKey, Saved | None] = {}
        """Pruned or deleted checkpoints, with what is left of those that a later one rebuilds a delta channel from."""
        self.latest: dict[str, str] = {}
        self.writes: dict[CheckpointKey, dict[tuple[str, int], Write]] = {}
        self.agents: dict[str, str] = {"": ROOT}
        self.recorded: dict[str, int] = {}
        """The ids of the messages in the transcript, with the tokens that were billed for each."""
        self.nameless: set[tuple[str, str, int]] = set()
        """The text, role and tokens of each message in the transcript that the graph has not yet given an id."""
        self.billed: dict[str, int] = {}
        """The ids and tokens of the replies that were billed when their calls ended."""
        self.seen_counts: set[int] = set()
        self.has_unerased = False
        """Whether a checkpoint has been dropped whose header is still there."""
        self._new_replies: list[tuple[str, int, str]] = []
        self._was_erased = False

    def apply(self, event: Event) -> None:
        super().apply(event)
        if isinstance(event, CallEnded):
            self.billed.update(event.body.data if isinstance(event.body.data, list) else ())
            self.seen_counts.add(event.usage.total_tokens if event.usage else 0)
        elif isinstance(event, Redacted):
            self._was_erased = True

    def new_replies(self) -> list[tuple[str, int, str]]:
        """The id, tokens and text of each that was recorded since this was last asked."""
        replies, self._new_replies = self._new_replies, []
        return replies

    def draft(self, serde: SerializerProtocol) -> Draft:
        # A read that overlapped a pruning may have seen nodes that are now gone. A new value must not rest on those.
        if self._was_erased and self.dropped:
            self.table.reuse_only(self.table.reachable(self._roots(serde)))
        self._was_erased = False
        return Draft(self.table, serde)

    def needed(self, serde: SerializerProtocol) -> dict[CheckpointKey, set[str]]:
        """By checkpoint, the delta channels that a later one rebuilds from its writes or from its value."""
        needed: dict[CheckpointKey, set[str]] = {}
        for (namespace, _), saved in self.checkpoints.items():
            checkpoint, metadata = self.table.load(saved.header, serde)
            named = {*checkpoint.get("channel_versions", ()), *(metadata.get("counters_since_delta_snapshot") or ())}
            channels = {name for name in named - {START, TASKS, *saved.values} if not name.startswith(TRIGGERS)}
            parent = saved.parent
            while channels and parent and (ancestor := self.saved((namespace, parent))):
                channels = channels - needed.setdefault((namespace, parent), set())
                needed[namespace, parent] |= channels
                channels, parent = channels - ancestor.values.keys(), ancestor.parent
        return needed

    def _roots(self, serde: SerializerProtocol) -> Iterator[int]:
        for place, saved in self.checkpoints.items():
            yield from (saved.header, *saved.values.values())
            yield from (write.value for write in self.writes.get(place, {}).values())
        for place, channels in self.needed(serde).items():
            if ancestor := self.saved(place):
                yield from (value for channel, value in ancestor.values.items() if channel in channels)
            yield from (write.value for write in self.writes.get(place, {}).values() if write.channel in channels)

    def fold(self, kind: str, data: Any) -> None:
        if kind == "dropped":
            self._drop(data)
            return
        if "nodes" in data:
            self.size += self.table.extend(data["first"], data["nodes"], self.texts)
        self.agents.update(data.get("agents", ()))
        for id, tokens, role, seq in data.get("messages", ()):
            if id is None:
                self.nameless.add((self.texts[seq], role, tokens))
            else:
                self.recorded[id] = tokens
                self.nameless.discard((self.texts[seq], role, tokens))
                if role == "assistant":
                    self._new_replies.append((id, tokens, self.texts[seq]))
        if "id" not in data:  # Only notes, or what pruning has left.
            return
        namespace, id = place = data["ns"], data["id"]
        if kind == "checkpoint":
            self.checkpoints[place] = Saved(data["parent"], data["header"], data["values"])
            self.dropped.pop(place, None)
            self.latest[namespace] = max(id, self.latest.get(namespace, id))
        else:
            writes = self.writes.setdefault(place, {})
            for index, channel, value in data["writes"]:
                writes[data["task"], index] = Write(data["path"], channel, value)

    def _drop(self, places: list[list[str]]) -> None:
        for namespace, id in places:
            saved = self.dropped[namespace, id] = self.saved((namespace, id))
            self.has_unerased |= saved is not None and saved.header is not None
            self.checkpoints.pop((namespace, id), None)
        self.latest = dict(sorted(self.checkpoints))

    def saved(self, place: CheckpointKey) -> Saved | None:
        return self.checkpoints.get(place) or self.dropped.get(place)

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
            if (saved := self.saved(place)) is None:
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
