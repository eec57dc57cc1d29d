"""What this process knows of the graphs that are running, so that a reply in their state is not billed again.

The callbacks bill each LangChain call. A message in the state is billed only if it comes from a call that they could
not see, such as one made with a provider's own client.
"""

import re
import threading
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from langchain_core.messages import AIMessage

from rlmlog.adapters.langgraph.charges import Charges, is_cache_hit
from rlmlog.core.usage import UNKNOWN, Charge

_GENERATION = 50_000
# LangChain names a reply after its run, whose id is a UUIDv7 and so starts with the time in milliseconds.
_TIMED_ID = re.compile(r"lc_run--([0-9a-f]{8})-([0-9a-f]{4})-7")


class Replies:
    """The latest replies to be accounted for, each by its id, tokens and text."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()

    def add(self, id: str | None, tokens: int, text: str) -> None:
        if len(self._new) >= _GENERATION:
            self._old, self._new = self._new, set()
        if id is not None:
            self._new.add(hash((id, tokens, text)))

    def has(self, id: str | None, tokens: int, text: str) -> bool:
        return (key := hash((id, tokens, text))) in self._new or key in self._old


BILLED = Replies()
"""By the callbacks, on any thread of any checkpointer."""


def providers_id(message: AIMessage) -> str | None:
    """It stays in the metadata of a message that is made from a reply."""
    given = message.response_metadata.get("id")
    return given if isinstance(given, str) else None


@dataclass(slots=True)
class SeenReply:
    text: str
    tokens: int
    in_state: bool = False


class Subgraph(NamedTuple):
    name: str = ""
    task: str = ""
    """The last message that it was given."""
    tool_call: str | None = None


class GraphRun:
    """From the start of a graph on a thread until its end, or that of the last of several that overlap."""

    def __init__(self) -> None:
        self.started = time.time_ns() // 10**6
        self.graphs = 0
        self.subgraphs: dict[str, Subgraph] = {}
        self._tasks: set[str] = set()
        self.given: set[object] = set()
        """The replies in the input: their ids, or else their texts and tokens."""
        self.replies: dict[object, SeenReply] = {}

    def ran(self, task: str) -> None:
        # For a delta channel's writes at exit, LangGraph replaces all but the end of a task's id.
        self._tasks.add(task.rpartition("-")[2])

    def skipped(self, task: str) -> bool:
        """Then its writes come from the node cache, or from the caller."""
        return bool(self._tasks) and task.rpartition("-")[2] not in self._tasks

    def owed(self, message: AIMessage, charges: Charges, seen_counts: Container[int]) -> Charges:
        """`seen_counts` has the tokens of each call of the thread that was billed when it ended."""
        text, tokens = message.text.strip(), charges[0].usage.total_tokens
        if reply := self.replies.get(message.id):
            reply.in_state = True
            return ()
        made = _TIMED_ID.match(message.id or "")
        if message.id in self.given or (text, tokens) in self.given:
            return ()
        if made:
            return () if int(made[1] + made[2], 16) < self.started else charges
        # A node may have built a new message from a reply.
        replies = list(self.replies.values())
        for reply in sorted((one for one in replies if tokens in (0, one.tokens)), key=lambda one: one.in_state):
            if reply.text == text or (tokens and reply.text and reply.text in text):
                reply.in_state = True
                return ()
        # With the counts of a call that is on the bill, or of the last few together, it may or may not be a new one.
        sums = accumulate(reply.tokens for reply in reversed(replies))
        return (
            (Charge(UNKNOWN),)
            if tokens and (tokens in seen_counts or tokens in sums or any(one.tokens == tokens for one in replies))
            else charges
        )


class GraphRuns:
    """Those of one checkpointer, by thread."""

    def __init__(self) -> None:
        self._active: dict[str, GraphRun] = {}
        self._lock = threading.RLock()  # The garbage collector can end an abandoned stream at any point.
        self._recorded = Replies()

    def get(self, thread: str) -> GraphRun | None:
        return self._active.get(thread)

    def enter(self, thread: str) -> GraphRun:
        with self._lock:
            run = self._active.get(thread) or GraphRun()
            run.graphs += 1
            self._active[thread] = run
            return run

    def leave(self, thread: str, run: GraphRun) -> None:
        with self._lock:
            run.graphs -= 1
            if not run.graphs:
                self._active.pop(thread, None)

    def remember(self, replies: Iterable[tuple[str | None, int, str]]) -> None:
        """Note replies that a thread has recorded, since a node may copy them to another."""
        for reply in replies:
            self._recorded.add(*reply)

    def owed(self, thread: str, seen_counts: Container[int], message: AIMessage, charges: Charges) -> Charges:
        """What is still to be billed for a message that is new to the thread."""
        tokens, text = charges[0].usage.total_tokens, str.__str__(message.text)
        if run := self.get(thread):
            charges = run.owed(message, charges, seen_counts)
        # An encrypted thread records its replies without text.
        is_copy = any(self._recorded.has(message.id, tokens, recorded) for recorded in (text, ""))
        was_billed = BILLED.has(message.id, tokens, text) or BILLED.has(providers_id(message), tokens, "")
        is_stated_free = message.usage_metadata is not None and not tokens and not message.response_metadata
        return () if is_copy or was_billed or is_stated_free or is_cache_hit(message) else charges
