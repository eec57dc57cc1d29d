"""Erasing what only dropped checkpoints need. The transcript and the spend are other events, and stay."""

from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from rlmlog.adapters.langgraph.thread import CheckpointKey, Thread
from rlmlog.core.events import NO_BODY, Body, Custom
from rlmlog.core.format import lines
from rlmlog.runtime.audit.redaction import replace_lines
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan

_WITH_NODES = (Thread.event("checkpoint").kind, Thread.event("writes").kind)
_NOTES = ("agents", "messages")


async def erase_dropped(journal: Journal, serde: SerializerProtocol) -> bool:
    """In one step, which is on the record like a redaction. Returns whether there was anything to erase."""
    thread, stored = Thread(), []
    async with aclosing(Scan(journal.store, journal.session).batches()) as scanned:
        async for events, batch in scanned:
            for event, line in zip(events, batch, strict=True):
                thread.apply(event)
                if isinstance(event, Custom) and event.kind in _WITH_NODES and event.body.data is not None:
                    stored.append((event.seq, event.body.data, line))
    needed = thread.needed(serde)
    kept = [_without_dropped(data, thread, needed) for _, data, _ in stored]
    live = thread.table.reachable(root for data in kept for root in _roots(data))
    replacements = {}
    for (seq, data, line), left in zip(stored, kept, strict=True):
        nodes = [node if id in live else None for id, node in enumerate(data["nodes"], data["first"])]
        is_last = seq == stored[-1][0]  # It keeps its length, so that no node's id is ever given to another.
        while nodes and nodes[-1] is None and not is_last:
            nodes.pop()
        if (remains := left | {"first": data["first"], "nodes": nodes}) != data:
            body = Body(data=remains) if left or nodes or is_last else NO_BODY
            replacements[seq] = lines.erase(line, body, journal.clock.salt)
    if replacements:
        await replace_lines(journal, replacements)
    return bool(replacements)


def _without_dropped(data: dict[str, Any], thread: Thread, needed: dict[CheckpointKey, set[str]]) -> dict[str, Any]:
    """An event's data, less its nodes and what no checkpoint needs any more."""
    place = data.get("ns", ""), data.get("id", "")
    if "id" in data and place not in thread.dropped:
        return {key: value for key, value in data.items() if key not in ("first", "nodes")}
    left, channels = {key: data[key] for key in _NOTES if key in data}, needed.get(place, set())
    if channels and "values" in data:
        seeds = {channel: value for channel, value in data["values"].items() if channel in channels}
        return left | {"ns": data["ns"], "id": data["id"], "parent": data["parent"], "header": None, "values": seeds}
    if rows := [row for row in data.get("writes", ()) if row[1] in channels]:
        return left | {key: data[key] for key in ("ns", "id", "task", "path")} | {"writes": rows}
    return left


def _roots(data: dict[str, Any]) -> Iterator[int]:
    if data.get("header") is not None:
        yield data["header"]
    yield from data.get("values", {}).values()
    yield from (value for _, _, value in data.get("writes", ()))
