"""`rlmlog.blocking.Session`."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rlmlog.adapters.recording.session import Session as AsyncSession
from rlmlog.runtime.session import steps
from rlmlog.runtime.session.arguments import label
from rlmlog.runtime.session.blocking import (
    Facade,
    Store,
    background_loop,
    blocking_call,
    blocking_iterator,
    require_another_thread,
    unwrap,
    wait,
)
from rlmlog.runtime.session.model_calls import CallBlock

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")


class Session(Facade[AsyncSession]):
    """`rlmlog.Session` without `await`. Calls from several threads share an fsync."""

    @classmethod
    def open(
        cls,
        store: Store,
        session: str,
        *,
        labels: Mapping[str, str] | None = None,
        wait: float = 0,
        create: bool = True,
        recover: bool = True,
        **settings: Any,
    ) -> Self:
        options = {"labels": labels, "wait": wait, "create": create, "recover": recover, **settings}
        return cls(_wait(lambda: AsyncSession.open(unwrap(store), session, **options)))

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:  # type: ignore[override]
        _wait(lambda: self.wrapped.close(after_error=kind is not None))

    @property
    def id(self) -> str:
        return self.wrapped.id

    @property
    def labels(self) -> dict[str, str]:
        return self.wrapped.labels

    def http_client(
        self,
        agent: str = "root",
        *,
        replay: bool = False,
        offline: bool = False,
        via: "httpx2.AsyncClient | None" = None,
    ) -> "httpx2.Client":
        async def client() -> "httpx2.Client":
            return self.wrapped.http_client(agent, replay=replay, offline=offline, via=via, blocking=True)

        return _wait(client)

    def step(
        self,
        name: str,
        function: Callable[..., T],
        /,
        *args: Any,
        retry: bool = False,
        returns: Any = None,
        agent: str = "root",
        **kwargs: Any,
    ) -> T:
        """The function runs in the calling thread."""
        load, name = steps.loader_for(function, returns), label(name, "a step's name")
        is_due, outcome = concurrent.futures.Future[Any](), concurrent.futures.Future[Any]()

        async def work() -> Any:
            is_due.set_result(steps.enclosing.get())
            return await asyncio.wrap_future(outcome)

        running = asyncio.run_coroutine_threadsafe(
            self.wrapped.steps.run(agent, name, work, load, retry), require_another_thread(background_loop())
        )
        try:
            concurrent.futures.wait([is_due, running], return_when=concurrent.futures.FIRST_COMPLETED)
            if is_due.done():
                outside = steps.enclosing.set(is_due.result())
                try:
                    result = steps.called_here(function, args, kwargs)
                    outcome.set_result(asyncio.run(result) if asyncio.iscoroutine(result) else result)
                except Exception as error:
                    outcome.set_exception(error)
                finally:
                    steps.enclosing.reset(outside)
            value: T = running.result()
            return value
        finally:
            if not outcome.done():
                running.cancel()

    @contextmanager
    def call(self, agent: str = "root", *, model: str | None = None, purpose: str = "turn") -> Iterator[CallBlock]:
        call, failure = self.wrapped.call(agent, model=model, purpose=purpose), None
        _wait(call.start)
        try:
            with call.current():
                yield call
        except BaseException as error:
            failure = error
            raise
        finally:
            _wait(lambda: self.wrapped.journal.commit(call.ending(failure)))

    # Named one by one only so that type checkers and editors see each signature.
    record = blocking_call(AsyncSession.record)
    tool_result = blocking_call(AsyncSession.tool_result)
    spend = blocking_call(AsyncSession.spend)
    correct = blocking_call(AsyncSession.correct)
    spawn = blocking_call(AsyncSession.spawn)
    send = blocking_call(AsyncSession.send)
    receive = blocking_call(AsyncSession.receive)
    finish = blocking_call(AsyncSession.finish)
    fail = blocking_call(AsyncSession.fail)
    cancel = blocking_call(AsyncSession.cancel)
    delete = blocking_call(AsyncSession.delete)
    compact = blocking_call(AsyncSession.compact)
    passivate = blocking_call(AsyncSession.passivate)
    hydrate = blocking_call(AsyncSession.hydrate)
    set_max_depth = blocking_call(AsyncSession.set_max_depth)
    emit = blocking_call(AsyncSession.emit)
    publish = blocking_call(AsyncSession.publish)
    tree = blocking_call(AsyncSession.tree)
    registry = blocking_call(AsyncSession.registry)
    message = blocking_call(AsyncSession.message)
    inbox = blocking_call(AsyncSession.inbox)
    context = blocking_call(AsyncSession.context)
    events = blocking_iterator(AsyncSession.events)


def _wait(call: Callable[[], Awaitable[T]]) -> T:
    return wait(call, background_loop())
