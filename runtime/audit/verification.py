"""Checking a whole log: its chain, its rules and its accounts. No cache is trusted."""

import re
from collections.abc import Callable
from contextlib import aclosing

from msgspec import Struct

from rlmlog.core.errors import DamagedLog, ErasedSince, HeadMissing, InvalidInput
from rlmlog.core.events import (
    Event,
    MessageSent,
    Metered,
    ModelCalled,
    Redacted,
    Spawned,
    StatusChanged,
    UsageAttributed,
    UsageCorrected,
)
from rlmlog.core.format.lines import split
from rlmlog.core.ports.store import Store
from rlmlog.core.state import WORKING
from rlmlog.core.usage import NOTHING, Tally, Usage, total
from rlmlog.projections.fold import BrokenRule, fold
from rlmlog.projections.state import State
from rlmlog.runtime.log import tails
from rlmlog.runtime.log.reading import Scan, not_found


class Verified(Struct, frozen=True):
    state: State
    erased: int
    """How many events have had text erased on record. Their hashes do not cover what is left of it."""
    noted_at: int | None
    """The event that has the noted head."""
    remains: dict[int, str] = {}
    """By the seq of each erased event, the SHA-256 of what stands in place of its body."""


async def verify(store: Store, session: str, *, head: str | None = None) -> Verified:
    """Raises `DamagedLog` at the first event that is wrong.

    With `head`, raises `HeadMissing` if no event's hash starts with it, and `ErasedSince` if text that it covers has
    been erased or replaced afterwards.
    """
    if head is not None and not re.fullmatch("[0-9a-fA-F]{32,64}", head := str(head).strip()):
        raise InvalidInput("a head is a hash as verify prints it: 64 hex digits, or at least its first 32")
    verifier = Verifier(store, session, noted=(head or "").lower().encode())
    await verifier.advance()
    state, audit, noted_at = verifier.state, verifier.audit, verifier.noted_at
    if head and noted_at is None:
        raise HeadMissing(
            f"no event of session {session} has the hash {head}: the log was rewritten or shortened since that was "
            f"noted. It now ends at event {state.seq} with {state.head}"
        )
    if noted_at and (since := sorted(seq for seq, at in audit.erased_at.items() if seq <= noted_at < at)):
        raise ErasedSince(session, noted_at, since)
    return Verified(state, len(audit.remains), noted_at, audit.remains)


class Verifier:
    """Checks a log, and later what has been added to it. After an erasure, start a new one."""

    def __init__(self, store: Store, session: str, *, noted: bytes = b"") -> None:
        self._store, self._session, self._noted = store, session, noted
        self.state, self.audit = State(), _Audit()
        self.noted_at: int | None = None

    async def advance(self, each: Callable[[Event], None] | None = None, *, until: int | None = None) -> None:
        """`each` gets every event that holds, just after it is folded. With `until`, the rest is left unread.

        The checks whose cost follows the whole session's size are made only at the end of the first pass.
        """
        store, session, state = self._store, self._session, self.state
        scan, is_first_pass = Scan(store, session, state.seq, bodies=False), not state.seq
        snapshot = await store.snapshot(session) if is_first_pass else None
        async with aclosing(scan.batches()) as scanned:
            async for events, lines in scanned:
                if until is not None:
                    events = events[: until - state.seq]
                if problem := self._take(events, lines, each):
                    raise DamagedLog(session, state.seq + 1, problem, await store.locate(session, state.seq + 1))
                if state.seq == until:
                    return
        state.tail = tail = await tails.judge(store, session, state.seq, scan.tail, snapshot)
        if tail and not tail.harmless:
            hint = "" if tail.is_loss else ". If a crash cut it, the next writer records that and goes on"
            raise DamagedLog(session, tail.after + 1, f"{tail}{hint}", await store.locate(session, tail.after + 1))
        if not state.seq:
            raise not_found(session)
        if is_first_pass and (problem := self.audit.reconcile(state)):
            raise DamagedLog(session, state.seq, problem)

    def _take(self, events: list[Event], lines: list[bytes], each: Callable[[Event], None] | None) -> str | None:
        """What is wrong with the first event that does not hold."""
        state, check, before, problem = self.state, self.audit.check, self.state.seq, None
        try:
            for event in events:
                if problem := check(state, event):
                    break
                fold(state, (event,))
                if each:
                    each(event)
        except BrokenRule as broken:
            problem = str(broken)
        if taken := lines[: state.seq - before]:
            state.head = split(taken[-1])[1].decode()
        if self._noted and self.noted_at is None:
            noted = (seq for seq, line in enumerate(taken, before + 1) if split(line)[1].startswith(self._noted))
            self.noted_at = next(noted, None)
        return problem


class _Audit:
    """The rules that the folds do not enforce, and a second set of books kept from the attributions alone."""

    def __init__(self) -> None:
        self.remains: dict[int, str] = {}
        self.erased_at: dict[int, int] = {}
        """By the seq of each erased event, that of the latest `redacted` event that lists it."""
        self._erased: set[int] = set()
        self._attributed: dict[str, Tally] = {}
        self._unattributed: Metered | None = None
        self._owed_notice: str | None = None

    def check(self, state: State, event: Event) -> str | None:
        if event.erased:
            self._erased.add(event.seq)
        if state.seq == 0:
            return None
        if event.agent not in state.agents and not isinstance(event, Spawned):
            return f"its agent {event.agent} was never spawned"
        return self._check_accounts(state, event) or self._check_notices(state, event) or self._check_rest(state, event)

    def _check_accounts(self, state: State, event: Event) -> str | None:
        call, self._unattributed = self._unattributed, None
        if isinstance(event, UsageAttributed):
            parent = state.agents[call.agent].parent if call else None
            if not call or (event.of, event.child, event.agent, event.usage) != (
                call.seq,
                call.agent,
                parent,
                call.usage,
            ):
                return "it does not match the child's call before it"
            self._attributed.setdefault(event.child, Tally()).add(event.usage)
        elif call:
            return f"the call at event {call.seq} is not attributed to the parent"
        elif isinstance(event, Metered) and event.usage is not None:
            if _negative(event.usage):
                return "its usage is negative"
            if state.agents[event.agent].parent is not None:
                self._unattributed = event
                return None if event.more else "a child's call ends a commit without its attribution"
        elif isinstance(event, UsageCorrected):
            turn = state.turns.get(event.of)
            if _negative(event.usage) or event.was != state.corrections.get(
                event.of, turn.usage if turn else event.was
            ):
                return "it does not match the usage that it corrects"
            self._attributed.setdefault(event.agent, Tally()).swap(event.was, event.usage)
        return None

    def _check_notices(self, state: State, event: Event) -> str | None:
        if state.mode == "imported":
            return None
        owed, self._owed_notice = self._owed_notice, None
        is_notice = isinstance(event, MessageSent) and event.kind not in ("task", "message", "undeliverable")
        sender = event.sender if isinstance(event, MessageSent) and is_notice else None
        if sender != owed:
            return f"the run of {owed} ended without a notice" if owed else "it is a notice, but no run has just ended"
        if isinstance(event, StatusChanged) and event.status not in WORKING and state.agents[event.agent].parent:
            self._owed_notice = event.agent
            return None if event.more else "a run's end is committed without its notice"
        return None

    def _check_rest(self, state: State, event: Event) -> str | None:
        if isinstance(event, ModelCalled):
            agent = state.agents[event.agent]
            if not agent.working or agent.gone:
                return f"{agent.id} calls a model while it is {agent.status}"
        elif isinstance(event, Spawned) and event.max_depth is not None and event.parent in state.agents:
            if state.agents[event.parent].depth >= event.max_depth:
                return "it is past the depth limit"
        elif isinstance(event, Redacted):
            if put_back := event.remains.keys() - self._erased:
                return f"it erased event {min(put_back)}, whose text has been put back"
            self.remains |= event.remains
            self.erased_at |= dict.fromkeys(event.remains, event.seq)
        return None

    def reconcile(self, state: State) -> str | None:
        for agent in state.agents.values():
            attributed = self._attributed[agent.id].usage() if agent.id in self._attributed else NOTHING
            if agent.parent is not None and total(spend.usage() for spend in agent.spend) != attributed:
                return f"what {agent.id} spent differs from what is attributed to it"
        return None


def _negative(usage: Usage) -> bool:
    cost = usage.cost_usd
    return min(usage.input, usage.output, usage.cache_read, usage.cache_write) < 0 or bool(cost and cost.is_signed())
