"""Runs several calls at once in an anyio task group."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")


async def concurrently(*calls: Callable[[], Awaitable[T]]) -> list[T]:
    """The results, in order. The first failure cancels the other calls, and is raised as itself once they have ended.

    anyio cancels a call again at each `await`, so clean-up that waits needs `anyio.CancelScope(shield=True)`.
    """
    results: dict[int, T] = {}
    failures: list[BaseException] = []

    async def run(position: int) -> None:
        try:
            results[position] = await calls[position]()
        except BaseException as error:  # Left to the task group, it would be wrapped in an ExceptionGroup.
            failures.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for position in range(len(calls)):
            group.start_soon(run, position)
    if failures:
        raise failures[0]
    return [results[position] for position in range(len(calls))]
