"""What a session already holds of its source.

It is read from the events' keys, which are facts: it is right after a killed import, and erasure cannot touch it.
A key is a step's key. For a reply it goes on with the number of parts so far, and the call's id if it has its own.
A last word says if the source marks the reply as forked.
"""

from contextlib import aclosing

from msgspec import Struct

from rlmlog.adapters.importers.steps import repeated_key
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Compacted, Event, Gap, Message, Metered, ToolResult, UsageCorrected
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import Usage
from rlmlog.runtime.log.reading import Scan
from rlmlog.runtime.session.corrections import Bill

MISSING = "missing"
COPY = "copy"
"""The key of the correction that takes a call off this bill, as it is on another session's."""
FROM_COPY = "from-copy"
"""The key of the correction that gives a call the fuller usage that a copy in another session has."""


class ImportedReply(Struct, gc=False):
    """`own` is what this session's source says of the call, and `usage` is what the session pays for it."""

    key: str
    agent: str
    seq: int
    at: str
    call: str
    own: Bill
    usage: Usage | None
    parts: int = 0
    copy: bool = False
    is_forked: bool = False


class ImportIndex(Struct):
    replies: dict[str, ImportedReply] = {}
    by_seq: dict[int, ImportedReply] = {}
    repeats: dict[str, int] = {}
    tool_calls: dict[tuple[str, str], int] = {}
    gaps: dict[str, Gap] = {}
    """Those that are still open."""
    filled: set[str] = set()
    heard_from: set[str] = set()
    started_at: str = ""


def gap_key(agent: str, key: str) -> str:
    return f"gap/{agent}/{key}"


UNSETTLED = gap_key(ROOT, missing.UNSETTLED)


def reply_key(key: str, parts: int, call: str, is_forked: bool = False) -> str:
    return f"{key} {parts} {call}{' forked' * is_forked}" if call else f"{key} {parts}"


async def read_index(store: Store, session: str) -> ImportIndex:
    index = ImportIndex()
    async with aclosing(Scan(store, session, bodies=False).batches()) as scanned:
        async for events, _ in scanned:
            for event in events:
                add_to_index(index, event)
    return index


def add_to_index(index: ImportIndex, event: Event) -> None:
    by_seq = index.by_seq
    key, *rest = (event.key or "").split(" ")
    if isinstance(event, Gap):
        if event.closes is None:
            index.gaps[key] = event
        else:
            index.gaps.pop(key, None)
            index.filled.add(key)
    elif isinstance(event, UsageCorrected) and event.of in by_seq:
        reply = by_seq[event.of]
        reply.usage, reply.copy, reply.call = event.usage, key == COPY, rest[1] if rest[1:] else reply.call
        if key not in (COPY, FROM_COPY):
            reply.own = Bill(event.usage, event.terms, event.rates)
    elif isinstance(event, Metered) and rest:
        if isinstance(event, Message) and key in index.replies and index.replies[key].parts == int(rest[0]):
            # Release 0.1.0 gave one key to all ATIF steps that share a number.
            index.repeats[key] = index.repeats.get(key, 0) + 1
            key = repeated_key(key, index.repeats[key])
        own = Bill(event.usage, event.terms, event.rates)
        first = ImportedReply(key, event.agent, event.seq, event.at, rest[1] if rest[1:] else key, own, event.usage)
        first.is_forked = len(rest) > 2
        reply = by_seq[event.seq] = index.replies.setdefault(key, first)
        reply.parts = int(rest[0])
    index.started_at = index.started_at or event.at
    if isinstance(event, Metered | ToolResult | Compacted):
        index.heard_from.add(event.agent)
    if isinstance(event, Message):
        index.tool_calls.update(((event.agent, call), event.seq) for call in event.tool_calls)
