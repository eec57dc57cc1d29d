"""How long work says how far it has got."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Is told how much is done, and how much is due in all."""


def no_progress(done: int, due: int) -> None:
    return
