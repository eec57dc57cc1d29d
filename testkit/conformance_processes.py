"""The part of the conformance suite that needs a second process: a fork of the test's, which opens the store anew."""

import asyncio
import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import pytest

from rlmlog.core.errors import SessionLocked
from rlmlog.core.ports.store import Store, Writer
from rlmlog.testkit.sample_lines import read_lines, sample_lines, write_lines

Opener = Callable[[], Store]
Change = Callable[[Writer], Awaitable[None]]

_LOCK_SECONDS = 30
_FIRST_KILLS = 24
_FIRST_DELAY_SECONDS, _DELAY_GROWTH = 0.0001, 1.15
# The built-in functions through which a store reaches a file, a database or a server, or waits for one.
_EFFECTS = frozenset(
    """write pwrite writev flush close __exit__ fsync fdatasync truncate ftruncate replace rename link unlink execute
    executemany executescript commit send sendall poll select control""".split()  # noqa: SIM905
)


def _in_a_fork(new_store: Opener, session: str, change: Change) -> int:
    """Returns the process's id. Its exit status is 0 if it finished, and 1 if it raised."""

    async def main() -> None:
        await change(await new_store().writer(session))
        os._exit(0)

    if process := os.fork():
        return process
    try:
        asyncio.run(main())
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _killed_at(effect: int, change: Change) -> Change:
    """The change, in a process that dies right after its nth call that may have had an effect, in any thread."""
    count, is_armed = itertools.count(), threading.Event()

    def watch(_: object, event: str, function: Any) -> None:
        if event == "c_return" and is_armed.is_set() and function.__name__ in _EFFECTS and next(count) == effect:
            os.kill(os.getpid(), signal.SIGKILL)

    async def watched(writer: Writer) -> None:
        sys.setprofile(watch)
        is_armed.set()
        await change(writer)

    # Now, as the store may start its threads while it opens. They begin in the fork only.
    threading.setprofile(watch)
    return watched


def _killed_after(step: int, change: Change) -> Change:
    """The change, in a process that dies after a time, and so also in the middle of a call into a database."""

    async def timed(writer: Writer) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, _FIRST_DELAY_SECONDS * _DELAY_GROWTH**step)
        await change(writer)

    return timed


async def _once_free(new_store: Opener, session: str) -> list[bytes]:
    """The session's lines, as the next writer finds them."""
    deadline = time.monotonic() + _LOCK_SECONDS
    async with new_store() as store:
        while time.monotonic() < deadline:
            with contextlib.suppress(SessionLocked):
                async with await store.writer(session):
                    return await read_lines(store, session)
            await asyncio.sleep(0.02)
    pytest.fail("the lock of a process that was killed is never given up")


async def _prepare(new_store: Opener, session: str, lines: list[bytes]) -> Store:
    async with new_store() as store:
        if store.in_memory:
            pytest.skip("no other process can open a store that is in memory")
        await write_lines(store, lines, session)
    return store


def _after_each_kill(new_store: Opener, before: list[bytes], change: Change) -> list[list[bytes]]:
    """What the session holds after a kill at each early point of the change, and ever fewer later ones."""
    effects = itertools.accumulate(itertools.count(), lambda at, _: at + 1 + at // _FIRST_KILLS * at // 4)
    found: list[list[bytes]] = []
    for killed, points in ((_killed_at, effects), (_killed_after, itertools.count())):
        for point in points:
            asyncio.run(_prepare(new_store, session := f"s{len(found)}", before))
            try:
                process = _in_a_fork(new_store, session, killed(point, change))
            finally:
                threading.setprofile(None)
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
            assert status in (0, -signal.SIGKILL, -signal.SIGALRM), "the change failed in another process"
            found.append(asyncio.run(_once_free(new_store, session)))
            if status == 0:
                break
    return found


class ProcessConformance:
    def test_the_lock_binds_another_process_and_ends_with_it(self, new_store: Opener) -> None:
        asyncio.run(_prepare(new_store, "s", sample_lines(1, 1)))
        has_lock, tell = os.pipe()

        async def hold(writer: Writer) -> None:
            await writer.append(2, sample_lines(2, 1))
            os.write(tell, b"!")
            await asyncio.sleep(10 * _LOCK_SECONDS)

        async def rival() -> None:
            async with new_store() as store:
                with pytest.raises(SessionLocked):
                    await store.writer("s")

        holder = _in_a_fork(new_store, "s", hold)
        try:
            os.close(tell)
            assert os.read(has_lock, 1), "another process cannot write the session"
            asyncio.run(rival())
        finally:
            os.close(has_lock)
            os.kill(holder, signal.SIGKILL)
            os.waitpid(holder, 0)
        assert asyncio.run(_once_free(new_store, "s")) == sample_lines(1, 1) + sample_lines(2, 1)

    def test_an_append_that_is_killed_at_any_step_is_whole_or_absent(self, new_store: Opener) -> None:
        before, added = sample_lines(1, 1), sample_lines(2, 1200)
        tears = asyncio.run(_prepare(new_store, "other", before)).tears
        *killed, finished = _after_each_kill(new_store, before, lambda writer: writer.append(2, added))
        assert finished == before + added
        for kept in killed:
            is_a_start = len(kept) >= len(before) and b"".join(finished).startswith(b"".join(kept))
            assert kept in (before, finished) or (tears and is_a_start)

    def test_an_erasure_that_is_killed_at_any_step_is_whole_or_absent(self, new_store: Opener) -> None:
        before, [record] = sample_lines(1, 3, "secret"), sample_lines(4, 1)
        replacements = {seq: sample_lines(seq, 1, "")[0] for seq in (1, 3)}
        *killed, finished = _after_each_kill(new_store, before, lambda writer: writer.erase(replacements, 4, record))
        assert finished == [replacements[1], before[1], replacements[3], record]
        assert [kept for kept in killed if kept not in (before, finished)] == []
