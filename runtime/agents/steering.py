"""Getting the operator's commands on a session's log, exactly once, whoever holds the session.

The sender posts its command on the store's channel, with an idempotency key. The host commits it under that key, and
then drops the post. The sender returns only once its post has gone and the log has the key. Until then it posts again,
or takes the lock and commits the command itself if nobody holds the session. So a host may die at any point.

To read the key is not enough: a commit whose fsync failed can be read, but is not on the disk. Only a writer knows.

No answer travels back. The sender runs the same rule on the same log, and so meets the host's refusal by itself.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable, Collection
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from rlmlog.core.errors import InvalidInput, Refused, SessionLocked, StoreError
from rlmlog.core.events import ApprovalDecided, Event, MessageSent
from rlmlog.core.masking import MASK, Secrets
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import recovery
from rlmlog.core.rules.commands import Command, DecideCommand, SendCommand
from rlmlog.core.text import check_label, check_wait, key_reused
from rlmlog.projections.state import State
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.clock import SYSTEM_CLOCK, Clock
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.replay import fold_checked, replay

WAIT_SECONDS = 60.0
_FIRST_PAUSE, _LONGEST_PAUSE, _POLL_SECONDS, _AFTER_ERROR_SECONDS = 0.001, 0.1, 0.2, 2


class Receipt(NamedTuple):
    """A command is durable."""

    seq: int | None
    """Its first event. None if there was nothing to do."""
    live: bool
    """Whether a process held the session. If not, any work that follows waits for a resume."""


class _Post(msgspec.Struct):
    key: str
    command: Command


def require_run(session: str, state: State) -> None:
    if not state.seq:
        raise InvalidInput(f"session {session} was stopped before its task was recorded: run the task again")
    if state.mode != "run":
        raise InvalidInput(f"session {session} is an {state.mode} record: only its own agent can carry it on")


async def serve(journal: Journal, on_staged: Callable[[Command, list[Event]], None]) -> None:
    """Commit what is posted for the session, until cancelled."""
    channel, session = journal.store.operator_channel, journal.session
    is_new = True
    while not journal.failure:
        try:
            posts = await channel.posts(session)
            # A sender that was killed long ago must not cancel today's work. One that still waits posts again.
            for data in () if is_new else posts.values():
                with contextlib.suppress(Refused, ValueError, msgspec.ValidationError):
                    post = msgspec.convert(json.loads(data), _Post)
                    if post.key not in journal.state.keys:
                        on_staged(post.command, journal.stage(post.command.rule(journal.state), key=post.key))
            await journal.sync()
            for name in posts:
                await channel.drop(session, name)
            is_new = False
            if not posts and not await channel.wait(session):
                await asyncio.sleep(_POLL_SECONDS)
        except StoreError:
            await asyncio.sleep(_AFTER_ERROR_SECONDS)


async def deliver(
    store: Store,
    session: str,
    command: Command,
    *,
    key: str | None = None,
    wait: float = WAIT_SECONDS,
    secrets: Collection[str] = (),
    clock: Clock = SYSTEM_CLOCK,
) -> Receipt:
    """Returns once the command is durable. `secrets` are the sender's, which a host would not know to mask."""
    check_wait(wait)
    name, channel, now = clock.random_hex(16), store.operator_channel, asyncio.get_running_loop().time
    key = name if key is None else check_label(key, "key")
    require_run(session, state := await replay(store, session))
    if isinstance(command, SendCommand) and isinstance(command.text, str):
        command = SendCommand(Secrets(secrets, state.settings.cwd or "").masked(command.text), command.to)
    deadline, pause, has_posted, is_waiting = now() + wait, _FIRST_PAUSE, False, False
    is_held = False  # Though the store does not show it as live.
    try:
        while True:
            is_live = is_held or session in await store.live([session])
            looks_done = _is_done(state, command, key)
            if looks_done and has_posted and not is_waiting:
                return Receipt(await _recorded(store, session, state, command, key), is_live)
            if not is_live or is_held:
                with contextlib.suppress(SessionLocked):
                    return Receipt(await _commit_here(store, session, command, key, secrets, clock), False)
                is_held = True
            if has_posted and now() > deadline:
                raise _no_answer(session, key, wait)
            if not is_waiting:
                has_posted = True
                await channel.post(session, name, json.dumps(msgspec.to_builtins(_Post(key, command))).encode())
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            # In this order: a post is dropped only after its commit is durable.
            if is_waiting := await channel.has(session, name):
                continue
            if looks_done:  # That may have rested on a commit that has since been taken back.
                state = await replay(store, session)
            else:
                await catch_up(store, session, state)
    finally:
        if has_posted:
            with contextlib.suppress(StoreError):
                await channel.drop(session, name)


async def catch_up(store: Store, session: str, state: State) -> None:
    """Fold what has been written since."""
    async with aclosing(reading.batches(store, session, after=state.seq)) as scanned:
        async for events, _ in scanned:
            await fold_checked(store, session, state, events)


async def _commit_here(
    store: Store, session: str, command: Command, key: str, secrets: Collection[str], clock: Clock
) -> int | None:
    async with await Journal.open(store, session, clock=clock) as journal:
        require_run(session, state := journal.state)
        if _is_done(state, command, key):
            return await _recorded(store, session, state, command, key)
        journal.secrets = Secrets({*secrets, *store.secrets}, state.settings.cwd or "")
        await journal.commit(recovery.recover(state))
        events = await journal.commit(command.rule(state), key=key)
        return events[0].seq if events else None


def _is_done(state: State, command: Command, key: str) -> bool:
    return key in state.keys or next(command.rule(state), None) is None


async def _recorded(store: Store, session: str, state: State, command: Command, key: str) -> int | None:
    if key not in state.keys:
        return None
    event = (await reading.fetch(store, session, [state.keys[key]]))[state.keys[key]]
    if not _is_from(command, event, state):
        raise key_reused(key)
    return event.seq


def _is_from(command: Command, first: Event, state: State) -> bool:
    if isinstance(command, SendCommand):
        if not isinstance(first, MessageSent) or not isinstance(command.text, str):
            return False
        # The host may have masked secrets that the sender does not know.
        pieces = first.text.split(MASK)
        is_same = all(piece in command.text for piece in pieces) if pieces[1:] else first.text == command.text
        return first.erased or (is_same and command.to in (first.agent, state.agents[first.agent].name))
    is_decision = isinstance(first, ApprovalDecided) and first.outcome != "withdrawn"
    if isinstance(command, DecideCommand):
        wanted = command.request, "allowed" if command.allow else "denied"
        return isinstance(first, ApprovalDecided) and (first.request, first.outcome) == wanted
    return not is_decision and not isinstance(first, MessageSent)


def _no_answer(session: str, key: str, wait: float) -> SessionLocked:
    error = SessionLocked(session)
    error.args = (
        f"session {session} is held by a process that has not taken the command in {wait:g} s. It may be stopped, or "
        f"its store may have no channel between processes. To try again without doing it twice, give the key {key}",
    )
    return error
