"""Putting each request for approval to the caller's function, and recording what that says."""

import asyncio
import contextlib
import getpass
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from rlmlog.adapters.operations.functions import call_either, is_async
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ApprovalRequested, Event
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import approvals
from rlmlog.projections.state import State
from rlmlog.projections.transcript import REDACTED, as_turn
from rlmlog.runtime.agents.cell_runner import code_of
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.threads import until_done


class ApprovalRequest(Struct, frozen=True):
    """A cell, which has `code`, or a call of a `tool` with `arguments`."""

    session: str
    seq: int
    agent: str
    agent_name: str
    code: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None


class Decision(NamedTuple):
    """An answer with more to it than True or False. The model is told the `reason` for a no."""

    allow: bool
    reason: str = ""
    by: str | None = None
    """Who decided. The default is the user that this process runs as."""

    def __bool__(self) -> bool:
        return self.allow


Approver = Callable[[ApprovalRequest], bool | Decision | Awaitable[bool | Decision]]


def this_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "operator"


async def read_requests(store: Store, session: str, state: State, seqs: Iterable[int]) -> list[ApprovalRequest]:
    """Those that still wait. `seqs` must be durable."""
    return [request for seq in seqs if (request := await _read_request(store, session, state, seq))]


async def _read_request(store: Store, session: str, state: State, seq: int) -> ApprovalRequest | None:
    if (asked := state.approvals.get(seq)) is None:
        return None
    agent = state.agents[asked.agent]
    source = seq if asked.tool_call is None else agent.open_tools[asked.tool_call].turn
    event = (await reading.fetch(store, session, [source]))[source]
    if asked.tool_call is None:
        return ApprovalRequest(session, seq, agent.id, agent.name, None, event.body.name, event.body.data or {})
    code = code_of(next(call for call in as_turn(event).tool_calls if call.id == asked.tool_call))
    return ApprovalRequest(session, seq, agent.id, agent.name, REDACTED if code is None else code)


async def ask_about_each(journal: Journal, approver: Approver) -> None:
    """Until cancelled. It raises what the approver raises, and that request goes on waiting.

    A question that is decided elsewhere, or withdrawn, is cancelled.
    """
    state, changed = journal.state, asyncio.Event()
    questions: dict[int, asyncio.Task[None]] = {}
    # A function that blocks is probably reading a terminal.
    turn = contextlib.nullcontext() if is_async(approver) else asyncio.Lock()

    async def ask(seq: int) -> None:
        async with turn:
            await journal.sync()
            if (request := await _read_request(journal.store, journal.session, state, seq)) is None:
                return
            said = await call_either(approver, request)
        if not isinstance(said, bool | Decision):  # Or "no" would count as a yes.
            raise InvalidInput(f"approve must return True, False or an rlmlog.Decision, not {said!r:.60}")
        allow, reason, by = said if isinstance(said, Decision) else Decision(said)
        if seq in state.approvals:
            journal.stage(approvals.decide(state, seq, allow, this_user() if by is None else by, reason))

    def listener(events: list[Event]) -> None:
        if questions or any(isinstance(event, ApprovalRequested) for event in events):
            changed.set()

    journal.listeners.append(listener)
    try:
        while True:
            changed.clear()
            for seq, question in list(questions.items()):
                if question.done():
                    del questions[seq]
                    if not question.cancelled():
                        question.result()
                    elif seq in state.approvals:
                        raise InvalidInput("approve raised CancelledError, though it was not cancelled")
                elif seq not in state.approvals and not question.cancelling():
                    question.cancel()
            for seq in state.approvals:
                if seq not in questions:
                    questions[seq] = asyncio.create_task(ask(seq))
                    questions[seq].add_done_callback(lambda _: changed.set())
            await changed.wait()
    finally:
        journal.listeners.remove(listener)
        for question in questions.values():
            question.cancel()
        await until_done(asyncio.gather(*questions.values(), return_exceptions=True))
