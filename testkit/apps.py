"""Crashing a user's own program before and after each of its commits, and running it again."""

import asyncio
import contextlib
import copy
import itertools
import re
import secrets
import traceback
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.events import CallEnded, Event, Message, ModelCalled, StepEnded, StepStarted
from rlmlog.core.format.lines import split
from rlmlog.core.ports.kernels import OutcomeUnknown
from rlmlog.core.ports.store import Store, Writer
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log import reading
from rlmlog.stores.memory import MemoryStore, MemoryWriter

App = Callable[[Store, str], Awaitable[Any]]
_LEAST_PATIENCE_SECONDS = 30
_SHOWN = 200


class CrashPoint(NamedTuple):
    when: Literal["before", "after"]
    commit: int

    def __str__(self) -> str:
        return f"{self.when}:{self.commit}"

    @classmethod
    def from_text(cls, text: str) -> Self:
        if not (found := re.fullmatch(r"(before|after):([1-9]\d{0,8})", text)):
            raise InvalidInput(f"a crash point is such as before:3 or after:3, not {text!r:.40}")
        return cls("before" if found[1] == "before" else "after", int(found[2]))


class AppFailure(Struct, frozen=True):
    point: CrashPoint
    commit: str
    """The types of that commit's events."""
    problem: str

    def __str__(self) -> str:
        return f"crash {self.point.when} commit {self.point.commit} ({self.commit}): {self.problem}"


class AppReport(Struct):
    crashes: int = 0
    failures: list[AppFailure] = []
    stopped: list[str] = []
    """The steps at which a second run raised `OutcomeUnknown`, as it should when the crash has cut one off."""
    unsteady: list[str] = []
    """What differs between two clean runs, and so could not be compared."""


class _CrashingStore(MemoryStore):
    def __init__(self, point: CrashPoint | None) -> None:
        super().__init__()
        self.point, self.commits = point, 0
        self.crashed_at: str | None = None
        self.on_crash: Callable[[], object] = lambda: None

    def new_writer(self, session: str) -> Writer:
        return _CrashingWriter(self, session)

    def restarted(self) -> MemoryStore:
        store = MemoryStore()
        store.logs = {session: list(lines) for session, lines in self.logs.items()}
        return store


class _CrashingWriter(MemoryWriter):
    _store: _CrashingStore

    async def append(self, first: int, lines: Sequence[bytes]) -> None:
        """Commits that share an fsync are written one by one, as a crash can come between any two."""
        store, start = self._store, 0
        for end in (place for place, line in enumerate(lines, 1) if b',"more":true' not in split(line)[0]):
            store.commits += 1
            commit, point = lines[start:end], store.point
            if store.crashed_at is None and point != ("before", store.commits):
                await super().append(first + start, commit)
            if point and point.commit == store.commits:
                store.crashed_at = ", ".join(dict.fromkeys(line.split(b'"', 4)[3].decode() for line in commit))
                store.on_crash()
            if store.crashed_at is not None:
                raise StoreError("rlmlog fuzz has crashed this run")
            start = end


class _Outcome(NamedTuple):
    result: Any
    turns: dict[str, list[tuple[str, str]]]
    """By agent, each entry of its context as its role and its words."""
    unread: dict[str, list[str]]
    statuses: dict[str, str]
    counts: Counter[str]
    has_parallel_calls: bool


async def fuzz_app(
    app: App, *, crash: str | None = None, progress: Callable[[int, int], None] | None = None
) -> AppReport:
    """Run `app(store, session_id)` twice cleanly, and then once for each crash point, or only for `crash`.

    Each run has a new store in memory and a new id. After its crash it runs again with the same two.
    """
    only, clock = None if crash is None else CrashPoint.from_text(crash), asyncio.get_running_loop().time
    began, store = clock(), _CrashingStore(None)
    clean, twin = await _clean_run(app, store), await _clean_run(app, MemoryStore())
    if not store.commits:
        raise InvalidInput("the app wrote nothing to the store that it was given: open its session on that store")
    if only and only.commit > store.commits:
        raise InvalidInput(f"there is no commit {only.commit}: a clean run has {store.commits}")
    patience = max(_LEAST_PATIENCE_SECONDS, 10 * (clock() - began))
    report = AppReport(unsteady=_unsteady(clean, twin))
    every = (CrashPoint(when, n) for n in range(1, store.commits + 1) for when in ("before", "after"))
    for done, point in enumerate(points := [only] if only else list(every), 1):
        store, session = _CrashingStore(point), _new_id()
        await _until_the_crash(app, store, session, patience)
        if store.crashed_at is None:
            report.unsteady += {"the number of commits"}.difference(report.unsteady)
        else:
            report.crashes += 1
            if problem := await _second_run(app, store.restarted(), session, patience, (clean, twin), report):
                report.failures.append(AppFailure(point, store.crashed_at, problem))
        if progress:
            progress(done, len(points))
    if not report.crashes:
        raise InvalidInput("later runs ended before their crash: key what the app keeps between runs by the session id")
    return report


async def assert_recovers(app: App, *, crash: str | None = None) -> AppReport:
    """For pytest: `fuzz_app`, failing with each crash point that the app does not survive."""
    report = await fuzz_app(app, crash=crash)
    if failures := [f'{one}\n  reproduce with crash="{one.point}"' for one in report.failures]:
        raise AssertionError("\n".join([f"{len(failures)} of {report.crashes} crashes were not survived", *failures]))
    return report


def _new_id() -> str:
    return f"fuzz-{secrets.token_hex(6)}"


class _Quit(Exception):
    """Stands for its cause, which would have ended the fuzzer along with the app."""


async def _run(app: App, store: MemoryStore, session: str) -> Any:
    try:
        return await app(store, session)
    except (SystemExit, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _Quit from error


def _described(error: BaseException) -> str:
    """With the last line of the app's own file that it came through."""
    error = error.__cause__ if isinstance(error, _Quit) and error.__cause__ else error
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    places = [f" at {frame.filename}:{frame.lineno}" for frame in frames if frame.filename == frames[0].filename]
    return f"{error!r:.500}{places[-1] if places else ': it must be async def NAME(store, session_id)'}"


def _broken(error: BaseException) -> InvalidInput:
    return InvalidInput(f"the app fails without any crash, with {_described(error)}")


async def _clean_run(app: App, store: MemoryStore) -> _Outcome:
    session = _new_id()
    try:
        result = await _run(app, store, session)
    except Exception as error:
        raise _broken(error) from error
    return await _outcome(store, session, result)


async def _until_the_crash(app: App, store: _CrashingStore, session: str, patience: float) -> None:
    """All tasks of the run are cancelled before any of them can learn that its write failed."""
    loop, others = asyncio.get_running_loop(), asyncio.all_tasks()

    def cancel() -> None:
        for task in asyncio.all_tasks(loop) - others:
            task.cancel()

    store.on_crash = lambda: cancel() if asyncio.get_running_loop() is loop else loop.call_soon_threadsafe(cancel)
    run = asyncio.ensure_future(_run(app, store, session))
    try:
        await asyncio.wait([run], timeout=patience)
    finally:
        if not run.done():
            cancel()
        run.add_done_callback(lambda _: run.cancelled() or run.exception())
    if store.crashed_at is None:
        if not run.done():
            raise InvalidInput(f"the app hangs without any crash: a run took over {patience:.0f} s")
        if not run.cancelled() and (error := run.exception()):
            raise _broken(error) from error


async def _second_run(
    app: App, store: MemoryStore, session: str, patience: float, cleans: tuple[_Outcome, _Outcome], report: AppReport
) -> str | None:
    latest = {event.step: event async for event in _events(store) if isinstance(event, StepStarted | StepEnded)}
    cut_off = [name for name, event in latest.items() if isinstance(event, StepStarted)]
    try:
        async with asyncio.timeout(patience) as deadline:
            result = await _run(app, store, session)
    except Exception as error:
        if cut_off and _is_unknown_outcome(error):
            report.stopped += [
                name for name in (one.replace(session, "SESSION") for one in cut_off) if name not in report.stopped
            ]
            return None
        if deadline.expired():
            return f"the next run took over {patience:.0f} s"
        return f"the next run raised {_described(error)}"
    got = await _outcome(store, session, result)
    # An app that deals with a step's unknown outcome itself never finishes that step, or the calls in it.
    return _difference(got, *cleans) or _unfinished(got, *cleans, counted=not cut_off)


def _is_unknown_outcome(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_unknown_outcome, error.exceptions))
    return isinstance(error, OutcomeUnknown)


async def _events(store: MemoryStore) -> AsyncGenerator[Event, None]:
    for session in list(store.logs):
        async for event in reading.events(store, session):
            yield event


async def _outcome(store: MemoryStore, session: str, result: Any) -> _Outcome:
    """Without the random ids of the session, its agents and their tool calls."""
    names, counts, flying, is_parallel = {session: "SESSION"}, Counter[str](), 0, False
    turns: dict[str, list[tuple[str, str]]] = {}
    unread: dict[str, list[str]] = {}
    statuses: dict[str, str] = {}

    def steady(text: str) -> str:
        return re.sub(f"{session}|sub-[0-9a-f]{{8}}", lambda found: names.get(found[0], found[0]), text)

    for number, name in enumerate(list(store.logs), 1):
        agents = (await verify(store, name)).state.agents.values()
        names |= {agent.id: f"child-{place}" for place, agent in enumerate(agents) if agent.parent}
        for agent in agents:
            said = await reading.turns(store, name, agent.context)
            words = [
                " ".join([turn.text, *(f"{call.name}({call.arguments})" for call in turn.tool_calls)]) for turn in said
            ]
            title = f"{steady(agent.name)} in session {number}" if len(store.logs) > 1 else steady(agent.name)
            turns.setdefault(title, []).extend(
                (turn.role, steady(text)) for turn, text in zip(said, words, strict=True)
            )
            unread[title] = sorted(steady(mail.text) for mail in await reading.turns(store, name, list(agent.inbox)))
            statuses[title] = agent.status
    async for event in _events(store):
        flying += isinstance(event, ModelCalled) - (isinstance(event, Message | CallEnded) and event.call is not None)
        is_parallel |= flying > 1
        if isinstance(event, StepEnded) and event.outcome == "ok":
            counts["steps"] += 1
        elif isinstance(event, Message | CallEnded) and event.usage and getattr(event, "outcome", "ok") == "ok":
            counts["paid calls"] += 1
    return _Outcome(_without(result, steady), turns, unread, statuses, counts, is_parallel)


def _without(value: Any, steady: Callable[[str], str]) -> Any:
    """A value that holds one of the run's ids is compared as it prints. Others are copied, as later runs go on."""
    printed = repr(value)
    if steady(printed) != printed:
        return steady(printed)
    with contextlib.suppress(Exception):
        if _is_equal(kept := copy.deepcopy(value), value):
            return kept
    return value


def _unsteady(clean: _Outcome, twin: _Outcome) -> list[str]:
    return ["the result"] * (not _is_equal(clean.result, twin.result)) + [
        f"some words of {agent}"
        for agent in clean.turns
        if _ordered(clean, agent, clean) != _ordered(twin, agent, clean)
        or clean.unread[agent] != twin.unread.get(agent)
    ]


def _is_equal(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(one == other)
    return repr(one) == repr(other)


def _ordered(outcome: _Outcome, agent: str, clean: _Outcome) -> list[tuple[str, str]]:
    """Calls that are made at once may end in any order."""
    turns = outcome.turns.get(agent, [])
    return sorted(turns) if clean.has_parallel_calls else turns


def _difference(got: _Outcome, clean: _Outcome, twin: _Outcome) -> str | None:
    for what, count in got.counts.items():
        if count > (usual := max(clean.counts[what], twin.counts[what])):
            return f"it repeats work: {count} {what}, where a clean run has {usual}"
    if _is_equal(clean.result, twin.result) and not _is_equal(got.result, clean.result):
        return f"its result is {got.result!r:.{_SHOWN}}, where a clean run gives {clean.result!r:.{_SHOWN}}"
    for agent in {**clean.turns, **got.turns}:
        rows = itertools.zip_longest(*(_ordered(one, agent, clean) for one in (got, clean, twin)), fillvalue=("", ""))
        for place, (has, should, also) in enumerate(rows, 1):
            if has != should == also or has[0] != should[0] == also[0]:
                found, wanted = (f"{one[0]} {one[1]!r:.{_SHOWN}}" if one[0] else "nothing" for one in (has, should))
                return f"entry {place} of {agent} is {found}, where a clean run has {wanted}"
    return None


def _unfinished(got: _Outcome, clean: _Outcome, twin: _Outcome, *, counted: bool) -> str | None:
    """What no transcript shows: work that was skipped, an agent that was not ended, and mail that nobody has read."""
    for what, usual in (clean.counts & twin.counts).items():
        if counted and got.counts[what] < usual:
            return f"it skips work: {got.counts[what]} {what}, where a clean run has {usual}"
    for agent, status in clean.statuses.items():
        if (found := got.statuses.get(agent, "missing")) != status == twin.statuses.get(agent):
            return f"{agent} ends as {found}, where a clean run leaves it {status}"
        has, should, also = (one.unread.get(agent, []) for one in (got, clean, twin))
        if has != should == also or len(has) != len(should) == len(also):
            return f"the unread mail of {agent} is {has!r:.{_SHOWN}}, where a clean run leaves {should!r:.{_SHOWN}}"
    return None
