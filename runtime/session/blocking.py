"""Calls for code that is not async. Each call runs on one shared event loop in a daemon thread."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports import store as port

T = TypeVar("T")
C = TypeVar("C", bound=port.Closing)
P = ParamSpec("P")

_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def background_loop() -> asyncio.AbstractEventLoop:
    """One for each process, as a thread does not survive a fork."""
    if (process := os.getpid()) not in _loops:
        with _starting:
            if process not in _loops:
                loop = asyncio.new_event_loop()
                # Not `run_forever`: older anyio keeps its threads only for as long as the loop's first task lasts.
                threading.Thread(target=loop.run_until_complete, args=(_forever(),), name="rlmlog", daemon=True).start()
                _loops[process] = loop
    return _loops[process]


async def _forever() -> None:
    while True:
        await asyncio.sleep(86400)


def runs_here(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the calling thread is the one that runs this loop, and so cannot wait for it."""
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def require_another_thread(loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    if runs_here(loop):
        raise InvalidInput(
            "a blocking call from rlmlog's own callback or event loop would wait for itself: make it afterwards, "
            "or in a thread"
        )
    return loop


def wait(call: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop) -> T:
    """The call's result, from another thread's loop. Ctrl-C cancels it, and waits until it has let go of its locks."""
    require_another_thread(loop)
    at_work = threading.Lock()

    async def run() -> T:
        with at_work:
            return await call()

    running = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return running.result()
    finally:
        if running.cancel():
            at_work.acquire()
            at_work.release()


def iterate(items: AsyncGenerator[T, None], loop: asyncio.AbstractEventLoop) -> Iterator[T]:
    # The loop closes an abandoned generator by itself. Waiting for that here could hang the interpreter's exit.
    try:
        while True:
            yield wait(items.__anext__, loop)
    except StopAsyncIteration:
        return


class Facade(Generic[C]):
    def __init__(self, wrapped: C) -> None:
        self.wrapped = wrapped

    def close(self) -> None:
        wait(self.wrapped.close, background_loop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def unwrap(facade: Facade[C] | port.Store) -> C:
    if not isinstance(facade, Facade):
        raise InvalidInput(f"a blocking call needs a store from rlmlog.blocking.open_store, not {facade!r:.60}")
    return facade.wrapped


def with_async_stores(function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], T]:
    """The call with each store that it is given, such as the target of a copy, as the async object behind it."""

    def unwrapped(value: Any) -> Any:
        return unwrap(value) if isinstance(value, Facade | port.Store) else value

    return functools.partial(
        function, *map(unwrapped, args), **{name: unwrapped(value) for name, value in kwargs.items()}
    )


def blocking_call(function: Callable[Concatenate[C, P], Awaitable[T]]) -> Callable[Concatenate[Facade[C], P], T]:
    """For a method, or a function whose first argument is its only store. Type checkers see its other parameters."""

    @functools.wraps(function)
    def call(facade: Facade[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait(lambda: function(unwrap(facade), *args, **kwargs), background_loop())

    return call


def blocking_function(function: Callable[..., Awaitable[T]]) -> Callable[..., T]:
    """For a function that takes a store anywhere else."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        return wait(with_async_stores(function, args, kwargs), background_loop())

    return call


def blocking_iterator(
    function: Callable[Concatenate[C, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Facade[C], P], Iterator[T]]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Iterator[T]:
        return iterate(with_async_stores(function, args, kwargs)(), background_loop())

    return call


class Store(Facade[port.Store]):
    """A store that belongs to the background loop. Any thread may use it."""
