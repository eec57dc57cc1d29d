"""A session's calls at the wire: writing each down, and finding the recorded reply to a request that comes again."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from rlmlog.adapters.recording.apis import ModelRequest
from rlmlog.adapters.recording.conversations import ToldTurns, turns_in
from rlmlog.core.errors import StoreError
from rlmlog.core.events import Body, CallOutcome, Event, HttpReplied, HttpRequested, ModelCalled, Rule
from rlmlog.core.masking import Secrets, is_guessable
from rlmlog.core.ports.provider import Reply, Turn
from rlmlog.core.state import Agent
from rlmlog.core.text import check_text
from rlmlog.core.usage import NOTHING, Charge
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session import arguments
from rlmlog.runtime.session.http_log import Piece, RequestIndex, digest_of, pieces_of
from rlmlog.runtime.session.model_calls import CallRules

if TYPE_CHECKING:
    from rlmlog.adapters.recording.live_calls import LiveCall


class Served(NamedTuple):
    """A whole reply. `body` is text, bytes, or a packed stream."""

    status: int
    content_type: str
    body: Any


class Recording:
    def __init__(self, journal: Journal, rules: CallRules) -> None:
        self._journal, self._state, self._rules = journal, journal.state, rules
        self.streams: set[LiveCall] = set()
        """Those that have not ended."""
        self._requests = RequestIndex()
        self._transcripts: defaultdict[str, ToldTurns] = defaultdict(ToldTurns)
        self._unidentified: dict[int, tuple[str, str]] = {}
        """The agents and paths of earlier runs' requests, by seq."""
        self._asked: set[bytes] = set()
        self._unused: dict[int, tuple[int, bool]] = {}
        """By the seq of an earlier run's request: that of its reply, if it is still unused, and whether it is ok."""
        self._answered: defaultdict[tuple[bytes, bool], deque[int]] = defaultdict(deque)
        """Those requests by identity and whether the reply is ok, in the order of the replies."""
        self._loading, self._is_loaded = asyncio.Lock(), False

    async def load(self) -> None:
        journal = self._journal
        async with self._loading:
            if self._is_loaded:
                return
            seq = 0
            while seq < journal.durable:
                async with aclosing(
                    reading.events(journal.store, journal.session, after=seq, limit=journal.durable - seq)
                ) as events:
                    async for event in events:
                        self._take_earlier(event)
                        seq = event.seq
            journal.listeners.append(self._take_turns)
            self._is_loaded = True

    def _take_turns(self, events: Iterable[Event]) -> None:
        for event in events:
            self._transcripts[event.agent].take(event)

    def _take_earlier(self, event: Event) -> None:
        self._take_turns([event])
        if isinstance(event, HttpRequested):
            self._requests.add(event)
            self._unidentified[event.seq] = event.agent, event.body.name
        elif isinstance(event, HttpReplied) and not event.erased:
            self._unused[event.request] = event.seq, event.status < 300

    def _identify(self, agent: str, path: str, digests: list[bytes]) -> bytes:
        """Earlier runs' requests get their identities only once one may match, which a new piece rules out."""
        identity = _identity(agent, path, digests)
        if self._unidentified and self._requests.stored_in.keys() >= {*digests}:
            earlier = {seq: _identity(*to, self._requests.digests(seq)) for seq, to in self._unidentified.items()}
            self._unidentified.clear()
            self._asked.update(earlier.values())
            for request, (_, is_ok) in self._unused.items():
                self._answered[earlier[request], is_ok].append(request)
        return identity

    def keep_out(self, keys: Iterable[str]) -> None:
        """These are masked in all that the session records from now on."""
        if new := {key for key in {*keys} - self._journal.secrets.values if not is_guessable(key)}:
            self._journal.secrets = Secrets(self._journal.secrets.values | new)

    async def earlier_reply(self, agent: str, call: ModelRequest, *, is_ok: bool = True) -> Served | None:
        """Each is given once, in the order of the log."""
        if not self._unused:
            return None
        identity = self._identify(self._state.agent(agent).id, call.path, [*map(digest_of, self._pieces(call))])
        if not (requests := self._answered.get((identity, is_ok))):
            return None
        event = await self._journal.fetch(self._unused.pop(requests.popleft())[0])
        assert isinstance(event, HttpReplied)
        return Served(event.status, event.body.name, event.body.data)

    def next_unused(self) -> int | None:
        """The first request of an earlier run whose good reply has not been given again."""
        return min((request for request, (_, is_ok) in self._unused.items() if is_ok), default=None)

    def tell(self, agent: Agent, turns: Iterable[Turn]) -> Rule:
        """Adds those of a request's turns that the transcript does not have yet. They are ordered as by `turns_in`."""
        transcript, masked = self._transcripts[agent.id], self._journal.secrets.masked
        for turn in (news := transcript.news(replace(turn, text=masked(turn.text)) for turn in turns)):
            check_text(turn.text, "a message")
        return transcript.tell(agent, news, partial(self._journal.clock.random_hex, 8))

    async def begin(self, name: str, call: ModelRequest) -> ModelCalled:
        """Returns once the call's start and its request are durable."""
        await self._rules.wait_for_room()
        agent, pieces = self._state.agent(name), self._pieces(call)
        digests = list(map(digest_of, pieces))
        is_a_repeat = (identity := self._identify(agent.id, call.path, digests)) in self._asked
        told = self.tell(agent, turns_in(call.payload) if call.is_a_turn and not (is_a_repeat or call.is_told) else [])
        base, stored = self._requests.shortened(pieces, digests)
        called = ModelCalled(agent=agent.id, model=call.model, purpose=call.purpose)
        requested = HttpRequested(agent=agent.id, base=base, body=replace(arguments.body("", stored), name=call.path))
        self._journal.stage(
            self._rules.admit(agent, call.model, call.terms),
            told,
            self._rules.started(called, len(call.body), call.limits),
            [requested],
        )
        self._requests.add(requested)
        self._asked.add(identity)
        try:
            await self._journal.sync()
        except BaseException:
            self.failed(called, "cancelled", Charge(NOTHING))
            raise
        return called

    def replied(self, called: ModelCalled, reply: Reply, served: Served, *, is_a_turn: bool) -> None:
        self._end(self._rules.replied(called, reply, in_context=is_a_turn), called, served)

    def failed(
        self,
        called: ModelCalled,
        outcome: CallOutcome,
        spent: Charge,
        error: str = "",
        served: Served | None = None,
        received: int = 0,
    ) -> None:
        """The caller has an error of its own to raise."""
        with suppress(StoreError):
            self._end(self._rules.failed(called, outcome, spent, error, received), called, served)

    def waits_for_caller(self, called: ModelCalled, is_waiting: bool) -> None:
        self._rules.waits_for_caller(called, is_waiting)

    def require_open(self) -> None:
        self._journal.stage()

    async def sync(self) -> None:
        await self._journal.sync()

    def _end(self, ending: Rule, called: ModelCalled, served: Served | None) -> None:
        if served is None:
            self._journal.stage(ending)
            return
        body = Body(name=served.content_type, data=served.body, binary=((),) * isinstance(served.body, bytes))
        replied = HttpReplied(agent=called.agent, request=called.seq + 1, status=served.status, body=body)
        self._journal.stage(ending, [replied])

    def _pieces(self, call: ModelRequest) -> list[Piece]:
        pieces, secrets = pieces_of(call.body), self._journal.secrets
        return [secrets.masked(one) if isinstance(one, str) else one for one in pieces] if secrets.values else pieces


def _identity(agent: str, path: str, digests: Iterable[bytes | None]) -> bytes:
    return digest_of(b"".join([f"{agent} {path} ".encode(), *(digest or b"erased" for digest in digests)]))
