"""Making a model call: the one retry layer, and a record of every attempt."""

import asyncio
import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rlmlog.core import model_traits
from rlmlog.core.errors import NotAllowed, StoreError
from rlmlog.core.events import Body, CallEnded, CallOutcome, Event, ModelCalled
from rlmlog.core.images import images_in
from rlmlog.core.ports.kernels import MODEL_METHODS
from rlmlog.core.ports.provider import Provider, ProviderError, Reply, Request, Turn
from rlmlog.core.rules import budgets
from rlmlog.core.rules.accounting import charge
from rlmlog.core.rules.compaction import estimate_tokens, text_tokens
from rlmlog.core.state import Agent
from rlmlog.core.usage import CUT_OFF, FREE, NOTHING, Charge
from rlmlog.runtime.agents import requests
from rlmlog.runtime.agents.call_bills import CallBills, stated_limits
from rlmlog.runtime.agents.call_gate import CallGate
from rlmlog.runtime.agents.concurrency import Start
from rlmlog.runtime.agents.requests import Omission, Recipe
from rlmlog.runtime.agents.slices import SliceFinder
from rlmlog.runtime.log.journal import Journal

LONGEST_BACKOFF_SECONDS = 30
LONGEST_RETRY_AFTER_SECONDS = 60
# A cap is this many times the longest reply so far, once there have been enough to go by.
_CAP_MARGIN, _REPLIES_BEFORE_A_CAP, _LOWEST_CAP = 8, 4, 8192
_CANNOT_SEE = re.compile("image|vision|multi.?modal", re.IGNORECASE)

# Turns a reply into the events that end its call. It is given a `call_ended` with the usage, to commit or to replace.
Closer = Callable[[Reply, CallEnded], Iterable[Event]]


class RunEnded(NotAllowed):
    """The agent was stopped while this work was on its way."""

    def __init__(self) -> None:
        super().__init__("your run has ended, so no call was made")


class Caller(Struct):
    """Lets a cell's call outlast the cell, but only while it is `in_flight`."""

    is_waiting: bool = True
    in_flight: bool = False
    context: SliceFinder | None = None


class _Habits(Struct):
    """What this process has learnt of a model."""

    omit: tuple[Omission, ...] = ()
    replies: int = 0
    longest_reply: int = 0
    takes_caps: bool = True


class _Attempt(Struct):
    called: ModelCalled
    body: bytes
    start: Start
    is_capped: bool


class ModelCalls:
    def __init__(self, journal: Journal, provider: Provider) -> None:
        self._journal, self._state, self._provider = journal, journal.state, provider
        self.on_text: Callable[[str, int, str], None] | None = None
        """Gets an agent's id, its call's seq and each piece of a turn's text as it streams, before it is durable."""
        self._bills = CallBills(journal)
        self.gate = CallGate(journal, self._bills)
        self._skills: Event | None = None
        self._habits: defaultdict[str, _Habits] = defaultdict(_Habits)

    async def call(
        self,
        agent: Agent,
        model: str,
        purpose: str,
        recipe: Recipe,
        close: Closer,
        context: Sequence[Turn] = (),
        size: int = 0,
        caller: Caller | None = None,
    ) -> Reply:
        """Returns once the reply is durable. Raises `ProviderError` if refused for good, `RunPaused` or `RunEnded`.

        `size` is the request's tokens, where the caller knows them better than an estimate does.
        """
        run, habits, caller = agent.run, self._habits[model], caller or Caller()
        recipe, first, failures, may_cap = self._planned(recipe, model), None, 0, purpose in MODEL_METHODS

        def start() -> _Attempt:
            if agent.run != run or not agent.working or not caller.is_waiting:
                raise RunEnded
            self.gate.require_open()
            cap = self._cap(request, habits) if may_cap else None
            sent = replace(request, max_output_tokens=cap) if cap else request
            body = self._provider.render(sent)
            stored = replace(recipe, sha256=sha256(body).hexdigest(), max_output_tokens=cap or recipe.max_output_tokens)
            stored = (
                replace(stored, turns=(), turns_in=first) if first and recipe.turns else _sliced(stored, caller.context)
            )
            estimate = size or text_tokens(sent.system or "") + estimate_tokens(sent.turns)
            # A token has at least one byte.
            tokens, dollars = self._bills.worst_case(sent, max(len(body), estimate))
            called = ModelCalled(agent=agent.id, model=model, purpose=purpose, estimate=estimate, estimate_usd=dollars)
            called.reserve, called.body = tokens, Body(data=msgspec.to_builtins(stored))
            attempt = _Attempt(called, body, self.gate.concurrency.begin(len(self._state.calls)), cap is not None)
            self._journal.stage([called])
            return attempt

        while True:
            request = await requests.build(self._state, agent, model, recipe, self._fetch, context)
            attempt = await self.gate.enter(agent, start)
            first, caller.in_flight = first or attempt.called.seq, True
            try:
                reply = await self._send(agent, run, attempt, close)
            except ProviderError as error:
                caller.in_flight = False
                if attempt.is_capped and error.failure in ("refused", "overflow"):
                    may_cap = False
                    habits.takes_caps = not re.search("max_\\w*tokens", str(error))
                elif omission := _to_omit(error, request):
                    recipe = replace(recipe, omit=(*recipe.omit, omission))
                else:
                    await self._before_retry(error, failures)
                    failures += not self.gate.concurrency.was_bold(attempt.start)
                continue
            caller.in_flight = False
            if purpose == "turn":
                habits.omit = recipe.omit
            elif purpose in MODEL_METHODS:
                habits.replies, habits.longest_reply = habits.replies + 1, max(habits.longest_reply, reply.usage.output)
            if not (attempt.is_capped and reply.cut_off):
                return reply
            may_cap = False

    async def skills_tokens(self) -> int:
        return text_tokens((await self._fetch(self._state.skills)).text) if self._state.skills else 0

    async def _fetch(self, seq: int) -> Event:
        if seq != self._state.skills:
            return await self._journal.fetch(seq)
        if self._skills is None or self._skills.seq != seq:
            self._skills = await self._journal.fetch(seq)
        return self._skills

    def _planned(self, recipe: Recipe, model: str) -> Recipe:
        """With all that is decided now, and that a later release might decide otherwise."""
        settings = self._state.settings
        spec, api = settings.models.get(model), model_traits.api_of(model, settings)
        omit = {*recipe.omit, *self._habits[model].omit} if recipe.context is not None else set()
        return replace(
            recipe,
            turns=tuple((role, self._journal.secrets.masked(text)) for role, text in recipe.turns),
            omit=tuple(sorted(omit | {"images"} if spec and spec.vision is False else omit)),
            api=None if api == "chat" else api,
            max_output_tokens=model_traits.output_limit(model),
            rendering=requests.RENDERING,
        )

    def _cap(self, request: Request, habits: _Habits) -> int | None:
        """An output limit for a call of a wide fan-out, if a budget cannot hold back a model's whole limit for each.

        A reply that reaches it is asked for again without.
        """
        spec = self._state.settings.models.get(request.model)
        is_the_users = (spec and spec.max_output_tokens) or len(stated_limits(request)) > bool(
            request.max_output_tokens
        )
        if is_the_users or not habits.takes_caps or habits.replies < _REPLIES_BEFORE_A_CAP or not habits.longest_reply:
            return None
        tokens, dollars = self._bills.worst_case(request, 0)
        wanted = min(self.gate.concurrency.places, len(self._state.calls) + self.gate.waiting + 1)
        cap = max(_LOWEST_CAP, _CAP_MARGIN * habits.longest_reply)
        is_needed = wanted > 1 and not budgets.has_room_for(self._state, wanted * tokens, wanted * (dollars or FREE))
        return cap if is_needed and 2 * cap <= tokens else None

    async def _send(self, agent: Agent, run: int, attempt: _Attempt, close: Closer) -> Reply:
        called, streamed, clock = attempt.called, 0, asyncio.get_running_loop().time

        def ended(outcome: CallOutcome, work: Charge, text: str = "") -> CallEnded:
            return self._bills.ended(called, outcome, work, Body(text), streamed)

        def stopped() -> bool:
            return agent.run != run or agent.status in ("failed", "cancelled", "deleted")

        def on_text(text: str) -> None:
            nonlocal streamed
            streamed += text_tokens(text)
            if self.on_text and called.purpose == "turn":
                self.on_text(agent.id, called.seq, text)

        spent = NOTHING
        try:
            await self._journal.sync()
            if stopped():
                raise RunEnded
            spent, began, stall = CUT_OFF, clock(), self._state.settings.stall_seconds
            reply = await self._provider.send(called.model, attempt.body, stall_seconds=stall, on_text=on_text)
        except ProviderError as error:
            if error.failure == "transient":
                self.gate.concurrency.failed(attempt.start, error.is_overload)
            self._end(charge(agent, ended("failed", Charge(error.usage, error.terms), str(error))))
            if error.failure == "quota" or error.failure == "key":
                self.gate.pause(error.failure, str(error))  # At once, before the next in line tries too.
            await self._journal.sync()
            if stopped():
                raise RunEnded from None
            raise
        except BaseException:
            with contextlib.suppress(StoreError):
                self._end(charge(agent, ended("cancelled" if stopped() else "interrupted", Charge(spent))))
            raise
        self.gate.concurrency.answered(attempt.start, clock() - began, self.gate.waiting > 0)
        late, is_spoilt = stopped(), attempt.is_capped and reply.cut_off
        *others, record = self._bills.replied(called, "cancelled" if late else "failed" if is_spoilt else "ok", reply)
        own = charge(agent, record) if late or is_spoilt else close(reply, record)
        self._end(itertools.chain(*(charge(agent, other) for other in others), own))
        await self._journal.sync()
        if late:
            raise RunEnded
        return reply

    def _end(self, events: Iterable[Event]) -> None:
        self._journal.stage(events)
        self.gate.next_in_line()

    async def _before_retry(self, error: ProviderError, failures: int) -> None:
        if error.failure in ("refused", "withheld", "overflow"):
            raise error
        if self.gate.paused or failures >= self._state.settings.max_retries:
            raise self.gate.pause("outage", f"{error} ({failures + 1} attempts)") from None
        backoff = min(2 ** min(failures, 10), LONGEST_BACKOFF_SECONDS)
        jitter = self._journal.clock.jitter()
        wait = backoff * (1 + jitter) / 2
        if error.retry_after is not None:
            wait = min(error.retry_after * (1 + jitter / 4), LONGEST_RETRY_AFTER_SECONDS)
        await self.gate.rest(wait)


def _sliced(recipe: Recipe, context: SliceFinder | None) -> Recipe:
    if context is None or not recipe.turns:
        return recipe
    (role, prompt), *rest = recipe.turns
    left, slices = context.cut(prompt, 0)
    return replace(recipe, turns=((role, left), *rest), slices=tuple(slices))


def _to_omit(error: ProviderError, request: Request) -> Omission | None:
    """What a request can do without, if that may be why it failed. No table says which models can see."""
    if error.failure == "refused" and "encrypted" in str(error):
        return "reasoning" if any(turn.data for turn in request.turns if turn.role == "assistant") else None
    is_suspect = error.failure == "refused" or (error.failure == "transient" and _CANNOT_SEE.search(str(error)))
    return (
        "images" if is_suspect and any(images_in(turn.data) for turn in request.turns if turn.role == "tool") else None
    )
