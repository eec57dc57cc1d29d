"""An event loop whose clock jumps to the next timer, and a `Clock` that follows a seed."""

import asyncio
import contextlib
import selectors
from collections.abc import Coroutine
from datetime import UTC, datetime, timedelta
from random import Random

from rlmlog.runtime.log.clock import Clock, timestamp
from rlmlog.testkit.violations import Violation

_MOST_STEPS_AT_ONE_TIME = 100_000
_MOST_CANCELS = 100
# Just before midnight, so that spend falls on two days.
_START = datetime(2030, 1, 1, 23, 59, tzinfo=UTC)


class _Clock(selectors.SelectSelector):
    now = 0.0
    _steps = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise Violation("ends", "every task waits for something that cannot happen")
        self._steps = 0 if timeout else self._steps + 1
        if self._steps > _MOST_STEPS_AT_ONE_TIME:
            raise Violation("ends", "tasks keep waking each other, and no time passes")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop that skips ahead instead of sleeping. Only for code that uses no thread, socket or process."""

    def __init__(self, now: float = 0) -> None:
        self._clock = _Clock()
        self._clock.now = now
        super().__init__(self._clock)
        # A killed process's tasks all fail, which is expected and not worth logging.
        self.set_exception_handler(lambda loop, context: None)

    def time(self) -> float:
        return self._clock.now

    def bury(self) -> None:
        """Unwind the tasks of a dead process."""
        for _ in range(_MOST_CANCELS):
            if not (tasks := asyncio.all_tasks(self)):
                return
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks, timeout=1))
        raise Violation("ends", "a task ignores its cancellation")


def run_apart(work: Coroutine[object, object, None], now: float) -> float:
    """Run `work` in a new loop that starts at time `now`, and return the time at which it ended.

    Leftover tasks are cancelled in no fixed order. A shared loop would carry their timers, and the time that they take,
    into the next run and make it vary.
    """
    with contextlib.closing(VirtualLoop(now)) as loop:
        try:
            loop.run_until_complete(work)
            return loop.time()
        finally:
            loop.bury()


class SeededClock(Clock):
    """A `Clock` driven by a seed. Each has its own random skew, so time can go backward between processes."""

    def __init__(self, dice: Random) -> None:
        self._dice, self._skew = dice, dice.uniform(-60, 60)

    def now(self) -> str:
        return timestamp(_START + timedelta(seconds=asyncio.get_running_loop().time() + self._skew))

    def random_hex(self, size: int) -> str:
        return self._dice.randbytes(size).hex()

    def jitter(self) -> float:
        return self._dice.random()
