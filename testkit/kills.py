"""Kills real writer processes with SIGKILL, on any store, and checks that no acknowledged write is lost."""

import asyncio
import contextlib
import multiprocessing
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.connection import Connection
from random import Random
from typing import TypeVar

from rlmlog.core.errors import InvalidInput, SessionLocked
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.session.opening import when_unlocked
from rlmlog.runtime.session.session import BaseSession
from rlmlog.testkit.acknowledgements import Claim, frequent_snapshots, read_back, recover_twice, watch
from rlmlog.testkit.invariants import History, Invariant, Outcome, audit, check_all
from rlmlog.testkit.plans import MOST_CRASHES
from rlmlog.testkit.violations import Violation
from rlmlog.testkit.workloads import make_calls

T = TypeVar("T")
Opener = Callable[[], Store]
"""Opens a new object on the same store. It is sent to other processes, so it must pickle."""

_PATIENCE_SECONDS = 60
# A database server needs a moment to notice that a client is dead.
_LOCK_SECONDS = 10


def check_usable(opener: Opener) -> None:
    """Raise if the store cannot be written at all, so that a faulty setup is not reported as a violation."""

    async def probe() -> None:
        try:
            store = opener()
        except TypeError as error:
            raise InvalidInput(f"the factory cannot be called ({error}): --store is its one argument") from None
        if not isinstance(store, Store):
            raise InvalidInput(f"the factory must return an rlmlog.Store, not {type(store).__name__}")
        if store.in_memory:
            raise InvalidInput("a memory store dies with its process: name a store that lasts, or none to simulate")
        await store.close()
        await _remove(opener, _new_session())

    asyncio.run(probe())


def kill_writers(opener: Opener, seed: int, invariants: Sequence[Invariant] = ()) -> Outcome:
    """Kill one to ten writers of a new session, one after another. The session is removed unless it shows a fault.

    The seed decides the calls and about when each kill comes, but real timing is never exactly the same.
    """
    dice, session = Random(f"kills {seed}"), _new_session()
    claims: set[Claim] = set()
    history: History | None = None
    kills, planned, keep = 0, dice.randint(1, MOST_CRASHES), False
    try:
        while kills < planned:
            _kill_one(opener, session, dice, claims)
            kills += 1
            # Often leave recovery to the next writer, so that some kills land in the middle of it.
            recover = kills == planned or dice.random() < 0.3
            history = asyncio.run(_examine(opener, session, claims, recover=recover))
            if history.events:
                check_all(history, invariants)
        audit(history.events if history else [])
    except Exception as error:
        found, keep = Violation.of(error), True
        return Outcome(kills, Violation(found.invariant, f"{found.detail} (kept as session {session})"), history)
    finally:
        if not keep:
            asyncio.run(_remove(opener, session))
    return Outcome(kills, None, history)


def _new_session() -> str:
    return f"fuzz-{SYSTEM_CLOCK.random_hex(8)}"


def _kill_one(opener: Opener, session: str, dice: Random, claims: set[Claim]) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([name for name in sys.modules if name.startswith("rlmlog.")])
    receiver, sender = context.Pipe(duplex=False)
    writer = context.Process(target=_write_until_killed, args=(opener, session, dice.getrandbits(64), sender))

    def hear() -> None:
        if not receiver.poll(_PATIENCE_SECONDS):
            raise Violation("ends", f"a writer was silent for {_PATIENCE_SECONDS} s")
        if isinstance(heard := receiver.recv(), Violation):
            raise heard
        claims.update(heard)

    with receiver:
        with sender:
            writer.start()
        try:
            # The writer's first message comes before it opens the store, so waiting for only one kills it while it
            # opens.
            for _ in range(dice.choice((1, dice.randint(2, 10), dice.randint(2, 60)))):
                hear()
            time.sleep(dice.random() * dice.choice((0.001, 0.005, 0.02)))
        finally:
            writer.kill()
            writer.join()
        with contextlib.suppress(EOFError, OSError):  # The last message may be cut short.
            while True:
                hear()


def _write_until_killed(opener: Opener, session: str, seed: int, sender: Connection) -> None:
    dice = Random(seed)

    async def write() -> None:
        sender.send([])
        while True:
            async with opener() as store, await _unlocked(lambda: BaseSession.open(store, session)) as opened:
                watch(opened.journal, lambda claims: sender.send(list(claims)))
                for _ in range(dice.randint(1, 20)):
                    await make_calls(opened, dice, lambda claims: sender.send(list(claims)))

    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt), frequent_snapshots():
        try:
            asyncio.run(write())
        except Exception as error:
            sender.send(Violation.of(error))


async def _unlocked(attempt: Callable[[], Awaitable[T]]) -> T:
    with contextlib.suppress(SessionLocked):
        return await when_unlocked(attempt, _LOCK_SECONDS)
    raise Violation("locks", f"the session is still locked {_LOCK_SECONDS} s after its writer died")


async def _examine(opener: Opener, session: str, claims: set[Claim], *, recover: bool) -> History:
    async with opener() as store:
        history = await read_back(store, session, claims)
        if recover:
            # On a server, a dead writer's last commit can land until its lock is free.
            await (await _unlocked(lambda: store.writer(session))).close()
            history = await read_back(store, session, claims)
            await _unlocked(lambda: recover_twice(store, session, history.state))
        return history


async def _remove(opener: Opener, session: str) -> None:
    async with opener() as store, await _unlocked(lambda: store.writer(session)) as writer:
        await writer.remove()
