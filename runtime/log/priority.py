"""Who goes first when one event loop reads several logs at once.

Tasks take turns a batch at a time, so a short read beside a long one would wait for a batch at each of its steps. Work
that was given no priority neither waits nor holds up any other.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum

_POLL_SECONDS = 0.005


class Priority(IntEnum):
    """Work must never await a task of a lower priority."""

    SPARE = 1
    """Nobody waits for it."""
    LONG = 2
    BRIEF = 3


_own: ContextVar[Priority | None] = ContextVar("priority", default=None)
_under_way: dict[object, tuple[asyncio.AbstractEventLoop, Priority]] = {}


@contextmanager
def at_priority(priority: Priority) -> Iterator[None]:
    token, key = _own.set(priority), object()
    _under_way[key] = asyncio.get_running_loop(), priority
    try:
        yield
    finally:
        del _under_way[key]
        _own.reset(token)


async def give_way() -> None:
    """Wait while work of a higher priority is under way."""
    if own := _own.get():
        here = asyncio.get_running_loop()
        while any(loop is here and priority > own for loop, priority in [*_under_way.values()]):
            await asyncio.sleep(_POLL_SECONDS)
