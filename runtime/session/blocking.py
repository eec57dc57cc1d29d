"""Stores and sessions for code that is not async. Each call runs on one shared event loop in a daemon thread."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports import store as port
from rlmlog.runtime.session import session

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


def wait(call: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop) -> T:
    """The call's result, from another thread's loop. Ctrl-C cancels it, and waits until it has let go of its locks."""
    if runs_here(loop):
        raise InvalidInput("a blocking call from rlmlog's own callback would wait for itself: make it afterwards")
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


class _Facade(Generic[C]):
    def __init__(self, wrapped: C) -> None:
        self.wrapped = wrapped

    def close(self) -> None:
        wait(self.wrapped.close, background_loop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unwrap(facade: _Facade[C] | port.Store) -> C:
    if not isinstance(facade, _Facade):
        raise InvalidInput(f"a blocking call needs a store from rlmlog.blocking.open_store, not {facade!r:.60}")
    return facade.wrapped


def _unwrapped(function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], T]:
    """The call with each store that it is given, such as the target of a copy, as the async object behind it."""

    def unwrap(value: Any) -> Any:
        return _unwrap(value) if isinstance(value, _Facade | port.Store) else value

    return functools.partial(function, *map(unwrap, args), **{name: unwrap(value) for name, value in kwargs.items()})


def blocking_call(function: Callable[Concatenate[C, P], Awaitable[T]]) -> Callable[Concatenate[_Facade[C], P], T]:
    """For a method, or a function whose first argument is its only store. Type checkers see its other parameters."""

    @functools.wraps(function)
    def call(facade: _Facade[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait(lambda: function(_unwrap(facade), *args, **kwargs), background_loop())

    return call


def blocking_function(function: Callable[..., Awaitable[T]]) -> Callable[..., T]:
    """For a function that takes a store anywhere else."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        return wait(_unwrapped(function, args, kwargs), background_loop())

    return call


def blocking_iterator(
    function: Callable[Concatenate[C, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[_Facade[C], P], Iterator[T]]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Iterator[T]:
        return iterate(_unwrapped(function, args, kwargs)(), background_loop())

    return call


class Store(_Facade[port.Store]):
    """A store that belongs to the background loop. Any thread may use it."""


_Session = session.Session


class Session(_Facade[_Session]):
    """`rlmlog.Session` without `await`. Calls from several threads share an fsync."""

    @classmethod
    def open(cls, store: Store, session: str, *, recover: bool = True, **settings: Any) -> Self:
        return cls(wait(lambda: _Session.open(_unwrap(store), session, recover=recover, **settings), background_loop()))

    @property
    def id(self) -> str:
        return self.wrapped.id

    # Named one by one only so that type checkers and editors see each signature.
    record = blocking_call(_Session.record)
    tool_result = blocking_call(_Session.tool_result)
    spend = blocking_call(_Session.spend)
    correct = blocking_call(_Session.correct)
    spawn = blocking_call(_Session.spawn)
    send = blocking_call(_Session.send)
    receive = blocking_call(_Session.receive)
    finish = blocking_call(_Session.finish)
    fail = blocking_call(_Session.fail)
    cancel = blocking_call(_Session.cancel)
    delete = blocking_call(_Session.delete)
    compact = blocking_call(_Session.compact)
    passivate = blocking_call(_Session.passivate)
    hydrate = blocking_call(_Session.hydrate)
    set_max_depth = blocking_call(_Session.set_max_depth)
    emit = blocking_call(_Session.emit)
    publish = blocking_call(_Session.publish)
    tree = blocking_call(_Session.tree)
    registry = blocking_call(_Session.registry)
    message = blocking_call(_Session.message)
    inbox = blocking_call(_Session.inbox)
    context = blocking_call(_Session.context)
    events = blocking_iterator(_Session.events)
