"""Durable steps: a function runs once, and its recorded result stands for it ever after."""

import asyncio
import contextvars
import dataclasses
import functools
import inspect
import os
import typing
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.events import Body, Event, StepEnded, StepStarted
from rlmlog.core.masking import MASK
from rlmlog.core.ports.kernels import OutcomeUnknown
from rlmlog.core.text import error_text, plain
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import Scan
from rlmlog.runtime.session import arguments
from rlmlog.stores.threads import until_done

Loader = Callable[[Any], Any]
Ending = Callable[[BaseException | None], Iterable[Event]]
_MOST_THREADS = 256
enclosing: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("rlmlog steps", default=())
"""The steps that this code runs inside."""


class Steps:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state
        self._running: dict[str, asyncio.Event] = {}
        self._read_ahead: dict[int, Event] = {}

    async def run(
        self,
        agent: str,
        name: str,
        work: Callable[[], Awaitable[Any]],
        load: Loader,
        retry: bool,
        also: Ending = lambda _: (),
    ) -> Any:
        """The result as the log has it, also the first time, so that every run of a program sees the same value.

        `also` gives further events for the commit that ends the work.
        """
        while running := self._running.get(name):
            if running in enclosing.get():
                raise InvalidInput(f"step {name!r} would wait for itself: give the step inside it another name")
            await running.wait()
        running = self._running[name] = asyncio.Event()
        returned: list[Any] = []

        async def noting() -> Any:
            returned.append(await work())
            return returned[0]

        outside = enclosing.set((*enclosing.get(), running))
        try:
            last = await self._fetch(self._state.steps[name]) if name in self._state.steps else None
            if not (isinstance(last, StepEnded) and last.outcome == "ok"):
                if last and not retry:
                    raise _unknown(name, last)
                last = await self._attempt(self._state.agent(agent).id, name, noting, retry, also)
        finally:
            enclosing.reset(outside)
            self._running.pop(name).set()
        if last.erased and last.body.data is None:
            raise InvalidInput(f"step {name!r} has run, but its result was erased")
        try:
            result = load(arguments.copied(last.body.data))
            if returned and load is not as_recorded and (change := _change(returned[0], result)):
                raise ValueError(change)
            return result
        except (ValueError, msgspec.ValidationError) as error:
            raise InvalidInput(
                f"the result of step {name!r} is recorded, but does not fit its annotation: {error}\n"
                "Mend the annotation, or give returns=. The step will not run again"
            ) from None

    async def _attempt(
        self, agent: str, name: str, work: Callable[[], Awaitable[Any]], retry: bool, also: Ending
    ) -> StepEnded:
        journal = self._journal
        # Work that may be repeated needs no record of its start, and so only one fsync.
        await journal.commit(() if retry else [StepStarted(agent=agent, step=name)])
        try:
            body = _result(name, await work())
        except _Finished as late:
            journal.stage([StepEnded(agent=agent, step=name, outcome="ok", body=_result(name, late.result))])
            raise late.cancellation from None
        except Exception as error:
            await journal.commit(
                also(error), [StepEnded(agent=agent, step=name, outcome="error", body=Body(error_text(error)))]
            )
            raise
        except BaseException as error:
            with suppress(StoreError):
                journal.stage(also(error))
            raise
        await journal.commit(also(None), [ended := StepEnded(agent=agent, step=name, outcome="ok", body=body)])
        return ended

    async def _fetch(self, seq: int) -> Event:
        """A program that runs again asks for its steps in about the order of the log."""
        if seq not in self._read_ahead:
            await self._journal.sync()
            async with aclosing(Scan(self._journal.store, self._journal.session, seq - 1).batches()) as scanned:
                async for events, _ in scanned:
                    self._read_ahead = {event.seq: event for event in events}
                    break
        return self._read_ahead[seq]


def _result(name: str, value: Any) -> Body:
    try:
        return arguments.body("", value)
    except InvalidInput as error:
        raise InvalidInput(f"step {name!r} ran and returned {value!r:.2000}, which cannot be kept: {error}") from None


def as_recorded(data: Any) -> Any:
    return data


def _change(given: Any, loaded: Any) -> str | None:
    """What a type has lost of a value, as through a hidden field or a validator. A part of no type may become JSON."""
    if type(given) is type(loaded) and (fields := _fields(given)) is not None:
        pairs = [(value, getattr(loaded, name, None)) for name, value in fields.items()]
    elif isinstance(given, dict) and isinstance(loaded, dict) and len(given) == len(loaded):
        pairs = list(zip(given.values(), loaded.values(), strict=True))
    elif isinstance(given, list | tuple) and isinstance(loaded, list | tuple) and len(given) == len(loaded):
        pairs = list(zip(given, loaded, strict=True))
    elif (
        given == loaded
        or MASK in repr(loaded)
        or _is_its_json(given, loaded)
        or (_fields(loaded) is not None and (isinstance(given, dict | type(loaded))))
    ):
        return None
    else:
        return f"{given!r:.80} comes back as {loaded!r:.80}"
    return next(filter(None, (_change(*pair) for pair in pairs)), None)


def _is_its_json(given: Any, loaded: Any) -> bool:
    with suppress(InvalidInput):
        return bool(arguments.copied(plain(given, keep_bytes=True)) == loaded)
    return False


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(type(value), "model_dump") else None


def _unknown(name: str, last: Event) -> OutcomeUnknown:
    ending = f"raised {last.text}" if isinstance(last, StepEnded) else "was cut off"
    return OutcomeUnknown(
        f"step {name!r} began and {ending}, so it may have had effects. "
        "Find out, and call it with retry=True and a function that is safe to run now"
    )


class _Finished(BaseException):
    """The caller was cancelled, but a thread cannot be, and it has come to this result."""

    def __init__(self, result: Any, cancellation: asyncio.CancelledError) -> None:
        self.result = result
        self.cancellation = cancellation  # An anyio scope catches only its own.


@functools.cache
def _threads(_process: int) -> ThreadPoolExecutor:
    """Not the loop's own few, which steps could fill while they wait for a request that needs one."""
    return ThreadPoolExecutor(_MOST_THREADS, "rlmlog step")


async def called(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A function that is not async runs in a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    work = functools.partial(contextvars.copy_context().run, called_here, function, args, kwargs)
    running = asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work)
    result = await _outlasting_cancellation(running)
    return await result if inspect.isawaitable(result) else result


def called_here(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A future cannot hold a `StopIteration`, and would never end. A coroutine turns it into the same error."""
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        raise RuntimeError("the step's function raised StopIteration") from error


async def _outlasting_cancellation(running: asyncio.Future[Any]) -> Any:
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError as cancellation:
        try:
            await until_done(running)
        finally:
            if not running.cancelled() and not running.exception() and not inspect.isawaitable(running.result()):
                raise _Finished(running.result(), cancellation) from None
        raise


def loader_for(function: Callable[..., Any], returns: Any) -> Loader:
    """Turns recorded data into the function's return type. It refuses a type now, before the function has effects."""
    if not callable(function):
        raise InvalidInput(f"a step needs a function and its arguments, as in step(name, f, x), not {function!r:.60}")
    annotation = _return_type(function) if returns is None else returns
    return _loader(annotation) if isinstance(annotation, typing.Hashable) else _loader.__wrapped__(annotation)


def _return_type(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        return function
    function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    annotation = getattr(function, "__annotations__", {}).get("return", Any)
    if isinstance(annotation, type):
        return annotation
    try:
        return _resolved(annotation, getattr(function, "__func__", function))
    except (NameError, SyntaxError, TypeError) as error:
        raise InvalidInput(f"cannot find the return type of {function.__name__} ({error}): give returns=") from None


@functools.lru_cache(maxsize=1024)
def _resolved(annotation: Any, function: Any) -> Any:
    """Only the return type: a parameter's may be imported for type checkers alone."""
    only_return = type("Returns", (), {"__annotations__": {"return": annotation}})
    kind = typing.get_type_hints(only_return, getattr(function, "__globals__", {}), include_extras=True)["return"]
    is_promise = typing.get_origin(kind) in (Awaitable, typing.get_origin(typing.Coroutine[Any, Any, Any]))
    return typing.get_args(kind)[-1] if is_promise else kind


@functools.lru_cache(maxsize=1024)
def _loader(kind: Any) -> Loader:
    if kind is Any:
        return as_recorded
    from pydantic import PydanticUserError, TypeAdapter  # A tenth of a second, so only where it is needed.

    try:
        return functools.partial(TypeAdapter(kind).validate_python, strict=False, by_name=True, by_alias=False)
    except PydanticUserError:
        if "CustomType" in repr(msgspec.inspect.type_info(kind)):
            raise InvalidInput(
                f"a step cannot return {kind!r:.80}, as nothing is pickled: "
                "return JSON-like data, a dataclass, a pydantic model or a msgspec struct"
            ) from None
    return functools.partial(msgspec.convert, type=kind, str_keys=True)
