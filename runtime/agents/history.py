"""Serves the kernel's `history()`: an agent's whole transcript, including compacted parts, a page at a time."""

from contextlib import aclosing
from typing import Any

from rlmlog.core.events import Compacted, Message, MessageDelivered, ToolResult
from rlmlog.core.state import Agent
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan

_PAGE_ENTRIES = 100


async def history_page(journal: Journal, agent: Agent, start: int) -> dict[str, Any]:
    """The entries that entered the context at event `start` or later, and where the next page starts."""
    await journal.sync()
    start = max(start, agent.spawned_by or 0)
    entries: list[tuple[int, int]] = []
    async with aclosing(Scan(journal.store, journal.session, max(start - 1, 0), bodies=False).batches()) as scanned:
        async for events, _ in scanned:
            entries += [
                (event.seq, event.sent if isinstance(event, MessageDelivered) else event.seq)
                for event in events
                if event.agent == agent.id and isinstance(event, Message | MessageDelivered | ToolResult | Compacted)
            ]
            if len(entries) > _PAGE_ENTRIES:
                break
    in_context = set(agent.context)
    return {
        "entries": [
            {
                "seq": turn.seq,
                "role": turn.role,
                "text": turn.text,
                "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in turn.tool_calls],
                "compacted": turn.seq not in in_context,
            }
            for turn in await journal.turns([seq for _, seq in entries[:_PAGE_ENTRIES]], whole=True)
        ],
        "next": entries[_PAGE_ENTRIES][0] if len(entries) > _PAGE_ENTRIES else None,
    }
