"""Where rlmlog wraps the SDK. Its hooks miss nested runs, retries and compaction, and its tracing may be off.

Each wrapper notes in `runs` what is under way, or records a call. Outside a recorded run they change nothing.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any

import agents.run
from agents import OpenAIResponsesCompactionSession, RunState, SQLiteSession
from agents.lifecycle import RunHooksBase
from agents.run_internal import run_loop, tool_execution

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.openai_agents import runs
from rlmlog.adapters.openai_agents.calls import PaidCall, model_name, uses_the_openai_client
from rlmlog.adapters.openai_agents.hooks import Hooks
from rlmlog.adapters.openai_agents.items import text_of
from rlmlog.adapters.openai_agents.recorder import Destination, Recorder, Spawn
from rlmlog.adapters.openai_agents.runs import Scope, SdkRun
from rlmlog.adapters.openai_agents.sessions import RunnerSession
from rlmlog.adapters.recording import tap
from rlmlog.core.errors import RlmlogError

Original = Callable[..., Any]
_MOST_WRAPPERS = 16


def install() -> None:
    _wrap(agents.run.AgentRunner, "run", _run)  # `run_sync` calls it too.
    _wrap(agents.run, "start_streaming", _run_streamed)
    _wrap(tool_execution, "_invoke_function_tool_with_metadata", _invoke_tool)
    _wrap(OpenAIResponsesCompactionSession, "_run_compaction", _compact)
    _wrap(run_loop, "get_response_with_retry", _get_response)
    _wrap(run_loop, "stream_response_with_retry", _stream_response)
    tap.install(lambda: (found := _recorded()) and _Request(*found))


def _wrap(owner: object, name: str, wrapper: Original) -> None:
    original = getattr(owner, name)

    def plain(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    setattr(owner, name, wraps(original)(awaiting if iscoroutinefunction(wrapper) else plain))


async def _run(original: Original, runner: object, starting_agent: Any, input: Any, **options: Any) -> Any:
    proceed = partial(original, runner, starting_agent, input)
    return await _within_run(proceed, options, starting_agent, input, isinstance(input, RunState))


async def _run_streamed(original: Original, **options: Any) -> Any:
    agent, given = options["starting_agent"], options["starting_input"]
    return await _within_run(original, options, agent, given, options["is_resumed_state"])


async def _within_run(proceed: Original, options: dict[str, Any], agent: Any, given: Any, is_resumed: bool) -> Any:
    outer, hooks, session = runs.current(), options.get("hooks"), options.get("session")
    if outer and outer.call:  # A model that is itself a run. Its requests are those of that call.
        return await proceed(**options)
    run = SdkRun(outer.run if outer else None, options.get("run_config"))
    parent = outer.run.recorder if outer else None
    # A streamed run that was given no hooks has the base class's.
    has_hooks = hooks is not None and type(hooks) is not RunHooksBase
    destination = hooks.destination if isinstance(hooks, Hooks) else _destination(session) if has_hooks else None
    run.private = private = _changes_items(session) or (parent is not None and parent.private)
    if outer and parent and destination in (None, parent.destination):
        model = model_name(getattr(run.config, "model", None) or agent.model)
        spawn = Spawn(parent, agent.name, _task(given), model, outer.tool_call, is_resumed)
        run.recorder = Recorder(parent.destination, spawn, private=private)
    elif destination:
        run.recorder = Recorder(destination, None, private=private)
    if run.recorder and not isinstance(hooks, Hooks) and isinstance(hooks, RunHooksBase | None):
        options["hooks"] = Hooks(run.recorder.destination, hooks)
    try:
        with runs.entered(Scope(run)):
            result = await proceed(**options)
    except BaseException as error:
        await _end(run, error)
        raise
    outcome = options.get("streamed_result", result)
    await _end(run, None, paused=bool(outcome.interruptions or getattr(outcome, "checkpoint_reason", None)))
    return result


async def _end(run: SdkRun, error: BaseException | None, *, paused: bool = False) -> None:
    run.has_ended = True
    if run.parent is not None and run.recorder is None:
        run.parent.has_called |= run.has_called
    if run.recorder is None or isinstance(error, GeneratorExit):
        return
    if error is None:
        await run.recorder.end(paused=paused)
    else:
        await asyncio.shield(_quietly(run.recorder.end(error, paused=paused)))


async def _quietly(write: Awaitable[None]) -> None:
    """The run's own error matters more. A call that could not be ended stays in flight, so the total says so."""
    with suppress(RlmlogError):
        await write


def _destination(session: Any) -> Destination | None:
    for _ in range(_MOST_WRAPPERS):
        if isinstance(session, RunnerSession):
            return session.hooks.destination
        session = getattr(session, "underlying_session", None)
    return None


def _changes_items(session: Any) -> bool:
    """Any session is taken to, unless it is known not to."""
    while type(session) is OpenAIResponsesCompactionSession:
        session = session.underlying_session
    return session is not None and (type(session) not in (RunnerSession, SQLiteSession) or "add_items" in vars(session))


def _task(given: Any) -> str:
    """Of a list, only the last request: a guardrail may be handed the whole conversation on every turn."""
    if isinstance(given, list):
        asked = (item for item in reversed(given) if isinstance(item, dict) and item.get("role") == "user")
        content = next(asked, {}).get("content")
        given = text_of(content) if isinstance(content, list) else content
    return str.__str__(given) if isinstance(given, str) else ""


async def _invoke_tool(original: Original, **options: Any) -> Any:
    if (scope := runs.current()) is None or scope.call:
        return await original(**options)
    with runs.entered(Scope(scope.run, as_label(options["context"].tool_call_id))):
        return await original(**options)


async def _compact(original: Original, session: Any, *args: Any, **options: Any) -> Any:
    """It is billed to the conversation that it compacts, also when it is asked for between runs."""
    scope, destination = runs.current(), _destination(session)
    if destination is None:
        return await original(session, *args, **options)
    if scope and scope.run.recorder and scope.run.recorder.destination == destination:
        with runs.entered(Scope(scope.run, compacting=True)):
            return await original(session, *args, **options)
    run = SdkRun(None)
    run.recorder = Recorder(destination, None, private=True)
    try:
        with runs.entered(Scope(run, compacting=True)):
            result = await original(session, *args, **options)
    except BaseException as error:
        await _end(run, error, paused=True)
        raise
    await _end(run, None, paused=True)
    return result


def _recorded() -> tuple[Scope, Recorder] | None:
    """Where a call that is about to be made belongs."""
    if (scope := runs.current()) is None:
        return None
    scope.run.has_called = True
    return (scope, scope.run.recorder) if scope.run.recorder else None


def _new_turn(run: SdkRun, recorder: Recorder, model: object) -> PaidCall:
    selected = (
        model,
        recorder.destination.model,
        getattr(run.config, "model", None),
        getattr(run.agent, "model", None),
    )
    tier = None
    for settings in filter(None, (getattr(one, "model_settings", None) for one in (run.agent, run.config))):
        extras = {**(settings.extra_args or {}), **(settings.extra_body if type(settings.extra_body) is dict else {})}
        tier = getattr(settings, "service_tier", None) or extras.get("service_tier") or tier
    return PaidCall("turn", next(filter(None, map(model_name, selected)), None), tier)


async def _get_response(original: Original, *, get_response: Original, **options: Any) -> Any:
    if (found := _recorded()) is None or found[0].call:
        return await original(get_response=get_response, **options)
    (scope, recorder), model = found, getattr(options["get_retry_advice"], "__self__", None)

    async def attempt() -> Any:
        call = _new_turn(scope.run, recorder, model)
        try:
            await recorder.start(call)
            with runs.entered(Scope(scope.run, call=call)):
                pending, call.may_be_unseen = get_response(), not uses_the_openai_client(model)
                call.replied(response := await pending)
        except BaseException as error:
            call.failed(error)
            raise
        return response

    response = await original(get_response=attempt, **options)
    await recorder.settle()  # Outside the attempt, so that a failed write is not retried as a failed call.
    return response


def _stream_response(original: Original, *, get_stream: Original, **options: Any) -> Any:
    if (found := _recorded()) is None or found[0].call:
        return original(get_stream=get_stream, **options)
    (scope, recorder), model = found, getattr(options["get_retry_advice"], "__self__", None)

    async def attempt(stream: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        call = _new_turn(scope.run, recorder, model)
        calling = Scope(scope.run, call=call)
        try:
            await recorder.start(call)
            call.may_be_unseen = not uses_the_openai_client(model)
            while True:
                with runs.entered(calling):
                    event = await anext(stream, None)
                if event is None:
                    break
                call.streamed(event)
                if call.outcome:
                    await recorder.settle()
                yield event
        except BaseException as error:
            call.failed(error)
            raise
        finally:
            call.outcome = call.outcome or "failed"
            if close := getattr(stream, "aclose", None):
                await close()

    return original(get_stream=lambda: attempt(get_stream()), **options)


class _Request:
    """A request in a run. Unless it is part of a turn, it is a call of its own."""

    def __init__(self, scope: Scope, recorder: Recorder) -> None:
        self._turn, self._recorder, self.since = scope.call, recorder, scope.run.since

    async def begin(self, exchange: tap.Exchange) -> None:
        call = self._call_for(exchange)
        if self._turn is None:
            await self._recorder.start(call)
        call.exchanges.append(exchange)

    def begin_blocking(self, exchange: tap.Exchange) -> None:
        """This may be on the loop that does the writing, so the call is left for the run's next write."""
        (call := self._call_for(exchange)).exchanges.append(exchange)
        if self._turn is None:
            self._recorder.calls.append(call)

    async def answered(self) -> None:
        if self._turn is None:
            await self._recorder.settle()

    def _call_for(self, exchange: tap.Exchange) -> PaidCall:
        purpose = "compaction" if exchange.call.path.endswith("/compact") else "model_call"
        return self._turn or PaidCall(purpose, exchange.call.model)
