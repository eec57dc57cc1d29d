"""The library for code that is not async. Each call runs on one shared event loop in a daemon thread."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from rlmlog import stores
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports import store as port
from rlmlog.runtime.audit import verification
from rlmlog.runtime.log import reading, summaries
from rlmlog.runtime.log import replay as replaying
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
                threading.Thread(target=loop.run_forever, name="rlmlog", daemon=True).start()
                _loops[process] = loop
    return _loops[process]


def wait(call: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop) -> T:
    """The call's result, from another thread's loop. Ctrl-C cancels it."""

    async def run() -> T:
        return await call()

    running = asyncio.run_coroutine_threadsafe(run(), loop)
    try:
        return running.result()
    finally:
        running.cancel()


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


def _unwrap(facade: _Facade[C]) -> C:
    if not isinstance(facade, _Facade):
        raise InvalidInput(f"a blocking call needs a store from rlmlog.blocking.open_store, not {facade!r:.60}")
    return facade.wrapped


def _blocking(function: Callable[Concatenate[C, P], Awaitable[T]]) -> Callable[Concatenate[_Facade[C], P], T]:
    @functools.wraps(function)
    def call(facade: _Facade[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait(lambda: function(_unwrap(facade), *args, **kwargs), background_loop())

    return call


def _iterating(
    function: Callable[Concatenate[C, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[_Facade[C], P], Iterator[T]]:
    @functools.wraps(function)
    def call(facade: _Facade[C], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return iterate(function(_unwrap(facade), *args, **kwargs), background_loop())

    return call


class Store(_Facade[port.Store]):
    """A store that belongs to the background loop. Any thread may use it."""


def open_store(location: str | os.PathLike[str]) -> Store:
    return Store(stores.open_store(location))


replay = _blocking(replaying.replay)
verify = _blocking(verification.verify)
sessions = _blocking(summaries.sessions)
events = _iterating(reading.events)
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
    record = _blocking(_Session.record)
    tool_result = _blocking(_Session.tool_result)
    spend = _blocking(_Session.spend)
    correct = _blocking(_Session.correct)
    spawn = _blocking(_Session.spawn)
    send = _blocking(_Session.send)
    receive = _blocking(_Session.receive)
    finish = _blocking(_Session.finish)
    fail = _blocking(_Session.fail)
    cancel = _blocking(_Session.cancel)
    delete = _blocking(_Session.delete)
    compact = _blocking(_Session.compact)
    passivate = _blocking(_Session.passivate)
    hydrate = _blocking(_Session.hydrate)
    set_max_depth = _blocking(_Session.set_max_depth)
    emit = _blocking(_Session.emit)
    publish = _blocking(_Session.publish)
    tree = _blocking(_Session.tree)
    registry = _blocking(_Session.registry)
    message = _blocking(_Session.message)
    inbox = _blocking(_Session.inbox)
    context = _blocking(_Session.context)
    events = _iterating(_Session.events)
