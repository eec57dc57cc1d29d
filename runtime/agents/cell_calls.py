"""The model calls that cells make. None is paid for twice.

A reply is on the log before its cell gets it. If that cell does not succeed, the reply is kept, and the agent's next
identical call gets it. A call that is still under way at that point goes on, and an identical call waits for it.
"""

import asyncio
import itertools
import json
from collections import defaultdict, deque
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from rlmlog.core.errors import RlmlogError, RunPaused
from rlmlog.core.events import CallEnded, Event, ModelCalled, ReplyReused, Rule
from rlmlog.core.ports.provider import Reply
from rlmlog.core.rules.accounting import charge
from rlmlog.core.state import Agent
from rlmlog.runtime.agents import requests
from rlmlog.runtime.agents.model_calls import Caller, ModelCalls
from rlmlog.runtime.agents.requests import Recipe
from rlmlog.runtime.agents.slices import SliceFinder
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal

_ATTEMPTS_AT_AN_EMPTY_REPLY = 2


class Heard(NamedTuple):
    text: str
    cut_off: bool
    reused: bool


class _Kept(NamedTuple):
    key: bytes
    text: str
    cut_off: bool


class _Question(Struct, eq=False):
    """It `is_orphan` once its cell has failed or has stopped waiting."""

    number: int
    model: str
    purpose: str
    recipe: Recipe
    caller: Caller
    is_orphan: bool = False
    task: "asyncio.Task[Heard] | None" = None


class _Books(Struct):
    """One agent's. `kept` and `orphans` are by the key of a question."""

    open: dict[_Question, None] = {}
    replies: dict[int, _Kept] = {}
    kept: defaultdict[bytes, deque[int]] = field(default_factory=lambda: defaultdict(deque))
    orphans: defaultdict[bytes, deque[_Question]] = field(default_factory=lambda: defaultdict(deque))
    met_a_pause: bool = False


class CellCalls:
    def __init__(self, journal: Journal, calls: ModelCalls) -> None:
        self._journal, self._calls = journal, calls
        self._books: defaultdict[str, _Books] = defaultdict(_Books)
        self._numbers = itertools.count()
        self.is_stopping = False

    async def ask(self, agent: Agent, purpose: str, model: str, recipe: Recipe, context: SliceFinder | None) -> Heard:
        books, question = (
            self._books[agent.id],
            _Question(next(self._numbers), model, purpose, recipe, Caller(context=context)),
        )
        task = question.task = asyncio.create_task(self._answer(agent, books, question))
        books.open[question] = None
        task.add_done_callback(lambda _: (books.open.pop(question), task.cancelled() or task.exception()))
        try:
            return await asyncio.shield(task)
        except RunPaused:
            books.met_a_pause |= not question.is_orphan
            raise
        except asyncio.CancelledError:
            question.caller.is_waiting = False
            if question.caller.in_flight and agent.working and not self.is_stopping:
                self._orphan(books, question)
            elif task.cancel():
                await asyncio.wait([task])
            raise

    async def cell_starts(self, agent: Agent) -> None:
        """Read what is kept for the agent, which an earlier process may have paid for."""
        if not agent.replies and agent.id not in self._books:
            return
        books = self._books[agent.id]
        books.replies |= await self._read(
            [seq for seq, kept in agent.replies.items() if kept and seq not in books.replies]
        )
        books.replies = {seq: reply for seq, reply in books.replies.items() if seq in agent.replies}
        books.kept.clear()
        books.orphans.clear()
        for question in books.open:
            if question.is_orphan:
                books.orphans[self._key(question.model, question.purpose, question.recipe)].append(question)
        for seq in sorted(books.replies):
            if agent.replies[seq]:
                books.kept[books.replies[seq].key].append(seq)

    def cell_ends(self, agent: Agent, succeeded: bool) -> tuple[bool, int]:
        """Whether a pause refused one of its calls, and how many replies it leaves. Stage its result at once."""
        books = self._books[agent.id]
        met_a_pause, books.met_a_pause, left = books.met_a_pause, False, 0
        if met_a_pause or not succeeded:
            for question in books.open:
                self._orphan(books, question)
            in_flight = sum(question.caller.in_flight for question in books.open)
            left = len(agent.replies) + in_flight if in_flight or not all(agent.replies.values()) else 0
        if not (books.open or left or any(agent.replies.values())):
            del self._books[agent.id]
        return met_a_pause, left

    async def stop(self) -> None:
        """Cut off the calls that no cell is waiting for."""
        questions = (question for books in self._books.values() for question in books.open)
        if tasks := [one.task for one in questions if one.task and not one.caller.is_waiting and one.task.cancel()]:
            await asyncio.wait(tasks)

    def _orphan(self, books: _Books, question: _Question) -> None:
        if not question.is_orphan:
            question.is_orphan = True
            books.orphans[self._key(question.model, question.purpose, question.recipe)].append(question)

    async def _answer(self, agent: Agent, books: _Books, question: _Question) -> Heard:
        if (books.kept or books.orphans) and (heard := await self._reused(agent, books, question)):
            return heard

        def close(reply: Reply, record: CallEnded) -> Rule:
            if reply.text.strip() or reply.cut_off:
                record.reply, record.kept = "cut_off" if reply.cut_off else "whole", question.is_orphan
            else:
                record.outcome = "failed"
            yield from charge(agent, record)
            if record.kept:
                key = self._key(question.model, question.purpose, question.recipe)
                books.replies[record.seq] = _Kept(key, reply.text, reply.cut_off)
                books.kept[key].append(record.seq)

        for _ in range(_ATTEMPTS_AT_AN_EMPTY_REPLY):
            model, purpose, recipe = question.model, question.purpose, question.recipe
            reply = await self._calls.call(agent, model, purpose, recipe, close, caller=question.caller)
            if reply.text.strip() or reply.cut_off:
                return Heard(reply.text, reply.cut_off, False)
        raise RlmlogError("the model's reply was empty, twice: reword the prompt, and ask for a word such as NONE")

    async def _reused(self, agent: Agent, books: _Books, question: _Question) -> Heard | None:
        key = self._key(question.model, question.purpose, question.recipe)
        while not books.kept.get(key):
            earlier = books.orphans.get(key)
            if not earlier or earlier[0].number >= question.number:
                return None
            awaited = earlier.popleft()
            try:
                await asyncio.wait([awaited.task] if awaited.task else [])
            except asyncio.CancelledError:
                earlier.appendleft(awaited)
                raise
        seq = books.kept[key][0] if question.is_orphan else books.kept[key].popleft()
        self._journal.stage([ReplyReused(agent=agent.id, of=seq, kept=question.is_orphan)])
        return Heard(books.replies[seq].text, books.replies[seq].cut_off, True)

    def _key(self, model: str, purpose: str, recipe: Recipe) -> bytes:
        turns = [self._journal.secrets.masked(text) for _, text in recipe.turns]
        return sha256(json.dumps([model, purpose, turns]).encode()).digest()

    async def _read(self, seqs: list[int]) -> dict[int, _Kept]:
        journal = self._journal
        await journal.sync()
        events = await reading.fetch(journal.store, journal.session, seqs)
        ends = [event for event in events.values() if isinstance(event, CallEnded) and event.call]
        events |= await reading.fetch(journal.store, journal.session, [end.call or 0 for end in ends])

        async def fetch(seq: int) -> Event:
            return events.get(seq) or events.setdefault(seq, await journal.fetch(seq))

        found = {}
        for end in ends:
            called = events[end.call or 0]
            if end.erased or called.erased or not isinstance(called, ModelCalled):
                found[end.seq] = _Kept(b"", "", False)  # Nothing matches it.
                continue
            recipe = await requests.with_whole_turns(msgspec.convert(called.body.data, Recipe), fetch)
            found[end.seq] = _Kept(self._key(called.model, called.purpose, recipe), end.text, end.reply == "cut_off")
        return found
