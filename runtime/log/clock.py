"""The clock and the dice. The simulator replaces them, so that a seed replays a run."""

import functools
import os
import random
import time
from datetime import UTC, datetime


def timestamp(moment: datetime) -> str:
    """The form of every `at`: UTC to the microsecond, so that text order is time order. Naive times are local."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")[:-6] + "Z"


@functools.lru_cache(maxsize=1)
def _up_to_the_second(second: int) -> str:
    return timestamp(datetime.fromtimestamp(second, UTC))[:-7]


class Clock:
    """Sleeps and timeouts use the event loop's clock."""

    def now(self) -> str:
        second, micros = divmod(time.time_ns() // 1000, 10**6)
        return f"{_up_to_the_second(second)}{micros:06}Z"

    def random_hex(self, size: int) -> str:
        return os.urandom(size).hex()

    def jitter(self) -> float:
        """A number from 0 to 1."""
        return random.random()

    def salt(self) -> str:
        return self.random_hex(16)


SYSTEM_CLOCK = Clock()
