"""A session as the page shows it, a piece at a time.

One pass verifies the log and outlines it. Text is read from the store whenever it is asked for, so none is kept that
could go stale. Until the pass over a long log is through, the tree comes from the writer's snapshot, and a transcript
from an outline of only the events nearby.
"""

import asyncio
import re
import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from contextlib import aclosing, suppress

from msgspec import Raw

from rlmlog.adapters.exporters.viewer.entries import Entry, Wording, needs
from rlmlog.adapters.exporters.viewer.heading import heading
from rlmlog.adapters.exporters.viewer.lanes import lanes
from rlmlog.adapters.frameworks.data_shapes import is_minor
from rlmlog.adapters.operations.searching import LONGEST_QUERY
from rlmlog.core.errors import DamagedLog, InvalidInput, StoreError, UnknownAgent
from rlmlog.core.events import Custom, Event, MessageSent, Spawned
from rlmlog.core.format.lines import seq_of
from rlmlog.core.ports.store import Store
from rlmlog.core.required_words import DISGUISES
from rlmlog.core.spellings import STORED_ESCAPE
from rlmlog.projections.outline import Outline
from rlmlog.projections.state import State
from rlmlog.projections.transcript import text_of
from rlmlog.projections.tree_history import TreeHistory, figures
from rlmlog.runtime.audit.verification import Verifier
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.priority import Priority, at_priority
from rlmlog.runtime.log.replay import replay
from rlmlog.stores.word_search import holds, lines_holding

_NEARBY_EVENTS = 1000
_FIRST_CHARACTERS = 4000
_SEARCH_SECONDS, _MOST_MATCHES = 0.03, 60
_WAIT_SECONDS = 0.02
# Data is shown with other punctuation than it is stored with, but words and the spaces between them stay as they are.
_AS_STORED = re.compile(r"[^\W_]+(?: +[^\W_]+)*")
# A line with one of these may show any word: it is escaped, or colour codes part its letters.
_DISGUISES = [*DISGUISES, STORED_ESCAPE]


class SessionView:
    """Call `advance` to read the log, and again for what has been added. After an erasure, make a new one."""

    def __init__(self, store: Store, session: str) -> None:
        self.store, self.session = store, session
        self.damage: DamagedLog | None = None
        self._start()
        self._ahead: State | None = None
        self.is_read = False
        self.is_abandoned = False
        """No more of the log will be read, so nothing may wait for that."""

    def _start(self) -> None:
        self._verifier = Verifier(self.store, self.session)
        self.outline, self.history = Outline(self._is_minor), TreeHistory(self._verifier.state)

    def _is_minor(self, event: Event) -> bool:
        return isinstance(event, Custom) and is_minor(event, self.state.mode)

    @property
    def state(self) -> State:
        """The latest that is known."""
        checked = self._verifier.state
        return self._ahead if self._ahead and self._ahead.seq > checked.seq else checked

    async def advance(self) -> None:
        """Damage that the first pass meets ends the view there. Later, it is raised: an erasure looks the same."""
        try:
            await self._check(None)
        except DamagedLog as damage:
            if self.is_read:
                raise
            self.damage, self._ahead = damage, None
            if damage.seq <= self.outline.last or len(self._verifier.state.agents) != len(self.history.agents):
                self._start()
                await self._check(damage.seq - 1)
        self.is_read, self._ahead = True, None

    async def _check(self, until: int | None) -> None:
        state, outline, history = self._verifier.state, self.outline, self.history

        def take(event: Event) -> None:
            state.goes_on = True  # What only the end of a log shows is not yet so at this event.
            outline.take(event)
            history.take(event)
            state.goes_on = False

        await self._verifier.advance(take, until=until)

    async def look_ahead(self) -> None:
        with at_priority(Priority.BRIEF), suppress(DamagedLog):  # The pass will get there.
            if await self.store.snapshot(self.session):
                state = await replay(self.store, self.session)
                self._ahead = None if self.is_read or self.damage else state

    async def is_outdated(self) -> bool:
        """Whether the log has been removed, rewritten or erased in since it was read."""
        seq, head = (state := self.state).seq, state.head
        if seq and await reading.head_at(self.store, self.session, seq) != head:
            return True
        if (self.is_read or self._ahead) and not self.damage:
            async with aclosing(self.store.read(self.session, seq + 1)) as batches:
                async for lines in batches:
                    if any(line.startswith(b'{"type":"redacted"') for line in lines):
                        return True
        return False

    async def _reach(self, seq: int) -> None:
        while self.outline.last < seq and not self.is_read:
            if self.is_abandoned:
                raise StoreError(f"session {self.session} changed while it was being read: ask again")
            await asyncio.sleep(_WAIT_SECONDS)

    async def heading(self) -> dict[str, object]:
        first = self.state.first_prompt
        with at_priority(Priority.BRIEF):
            title = text_of((await reading.fetch(self.store, self.session, [first]))[first]) if first else ""
        return heading(self.store.location, self.session, self.state, self.outline, self.history, title, self.damage)

    async def tree(self, at: int) -> dict[str, object]:
        """Each agent's `figures` at that event, in the order of their spawns."""
        if (state := self.state) is self._ahead and at >= state.seq:
            return {"rows": [Raw(figures(state, agent)) for agent in state.agents.values()], "time": state.updated_at}
        await self._reach(at)
        at = self._checked(at)
        rows = [Raw(row) for agent in self.history.agents.values() if (row := agent.at(at))]
        return {"rows": rows, "time": self.outline.time_of(at)}

    def lanes(self, agents: Iterable[str], span: tuple[float, float, bool] | None = None) -> dict[str, object]:
        return lanes(self.outline, self.history, agents, span)

    async def entries(
        self, agent: str | None, seq: int, before: int, after: int, *, minor: bool, keep: int = 0, whole: bool = False
    ) -> dict[str, object]:
        """So many entries before event `seq`, and so many from it on. Without an `agent`, of that event's.

        `keep` is an event that is given even if it is minor. `starts` and `ends` say that there are none further out.
        """
        if self._ahead is None:
            await self._reach(seq)
        with at_priority(Priority.BRIEF):
            outline = self.outline if seq <= self.outline.last or self._ahead is None else await self._nearby(seq)
        agent = agent or outline.agent_of(self._checked(seq))
        if agent not in self.state.agents:
            raise UnknownAgent(f"session {self.session} has no agent {agent!r:.80}")
        every = outline.rows[agent]
        rows = every if minor else outline.main_rows[agent]
        place = bisect_left(rows, seq)
        start, end = max(place - before, 0), min(place + after, len(rows))
        seqs = {*rows[start:end]}
        low = (rows[start - 1] if start else 0) if before else seq - 1
        high = (rows[end] if end < len(rows) else outline.last + 1) if after else seq
        if low < keep < high and keep in every[(at := bisect_left(every, keep)) : at + 1]:
            seqs.add(keep)
        starts = start == 0 and outline.first == 1
        ends = end == len(rows) and outline.last >= self.state.seq and (self.is_read or self._ahead is not None)
        with at_priority(Priority.BRIEF):
            entries = await self.worded([(agent, one) for one in sorted(seqs)], outline)
        return {"agent": agent, "entries": entries if whole else [*map(_cut, entries)], "starts": starts, "ends": ends}

    def _checked(self, seq: int) -> int:
        if not 1 <= seq <= self.state.seq:
            raise InvalidInput(f"there is no event {seq}: the last that can be shown is {self.state.seq}")
        return seq

    async def _nearby(self, seq: int) -> Outline:
        outline = Outline(self._is_minor, max(min(seq, self.state.seq) - _NEARBY_EVENTS, 1))
        last = min(seq + _NEARBY_EVENTS, self.state.seq)
        async with aclosing(reading.Scan(self.store, self.session, outline.first - 1, bodies=False).batches()) as scan:
            async for events, _ in scan:
                for event in events[: last - outline.last]:
                    outline.take(event)
                if outline.last == last:
                    break
        return outline

    async def worded(self, rows: Collection[tuple[str, int]], outline: Outline | None = None) -> list[Entry]:
        """Each row is an agent, and an event in its transcript."""
        outline = outline or self.outline
        events: dict[int, Event] = {}
        wanted = {seq for _, seq in rows}
        while wanted:
            events |= (found := await reading.fetch(self.store, self.session, wanted))
            wanted = {seq for event in found.values() for seq in needs(outline, event)} - events.keys()
        wording = Wording(self.state, outline, self.history, events)
        return [wording.entry(agent, seq) for agent, seq in rows]

    async def matches(self, text: str, after: int) -> dict[str, object]:
        """Some of the entries that hold the text, in any case, from the events past `after`, each with its agent.

        Ask again with the answer's `after`, until it is `done`.
        """
        if not 0 < len(text) <= LONGEST_QUERY:
            raise InvalidInput(f"give a text of 1 to {LONGEST_QUERY:,} characters to search for")
        await self._reach(after + 1)
        words = sorted(_AS_STORED.findall(text), key=len, reverse=True)
        last, seqs, deadline = self.outline.last, list[int](), time.monotonic() + _SEARCH_SECONDS
        async with aclosing(self.store.read(self.session, after + 1)) as batches:
            async for lines in batches:
                lines = lines[: max(last - after, 0)]
                after += len(lines)
                for line in lines_holding(b"\n".join(lines), [words[0], *_DISGUISES]) if words else lines:
                    if all(holds(line, word) for word in words) or any(holds(line, sign) for sign in _DISGUISES):
                        seqs.append(seq_of(line) or 0)
                if len(seqs) >= _MOST_MATCHES:
                    seqs, after = seqs[:_MOST_MATCHES], seqs[_MOST_MATCHES - 1]
                if len(seqs) == _MOST_MATCHES or after >= last or time.monotonic() > deadline:
                    break
            else:
                after = last
        found = await reading.fetch(self.store, self.session, filter(None, seqs))
        rows = [*dict.fromkeys(row for event in found.values() for row in self._showing(event))]
        pattern = re.compile(re.escape(text), re.IGNORECASE)
        entries = zip(rows, await self.worded(rows), strict=True)
        return {
            "found": [(agent, entry) for (agent, _), entry in entries if any(map(pattern.search, entry.searched()))],
            "after": after,
            "done": self.is_read and after >= self.outline.last,
        }

    def _showing(self, event: Event) -> Iterator[tuple[str, int]]:
        """The entries that may show this event's text."""
        if isinstance(event, Spawned):
            yield event.parent, event.seq
        elif isinstance(event, MessageSent) and event.kind == "message" and event.sender:
            yield event.sender, event.seq
        for seq in (event.seq, *self.outline.quoted_by.get(event.seq, ())):
            for shown in filter(None, (seq, self.outline.end_of(seq))):
                yield self.outline.agent_of(shown), shown


def _cut(entry: Entry) -> Entry:
    for part in entry.parts:
        kept = 0 if part.style == "image" else _FIRST_CHARACTERS
        part.text, part.more = part.text[:kept], max(len(part.text) - kept, 0)
    return entry
