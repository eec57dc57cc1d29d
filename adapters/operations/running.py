"""Starting a session, running a task, and carrying a session on."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rlmlog.adapters.config.locations import default_store
from rlmlog.adapters.config.sources import Config, configure
from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.adapters.operations.answers import FinalAnswer as FinalAnswer
from rlmlog.adapters.operations.answers import answer_check
from rlmlog.adapters.operations.approving import Approver
from rlmlog.adapters.operations.functions import Tools
from rlmlog.adapters.operations.handle import RunHandle, has_work, hosting
from rlmlog.adapters.operations.run_setup import Extras, RunSetup, relabel
from rlmlog.core.errors import InvalidInput, NoSandbox, StoreError
from rlmlog.core.events import ROOT
from rlmlog.core.ports.kernels import Kernels
from rlmlog.core.ports.provider import Provider
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import recovery
from rlmlog.core.rules.commands import SendCommand
from rlmlog.core.text import check_text
from rlmlog.runtime.agents.steering import require_run
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import require_session
from rlmlog.runtime.session.opening import when_unlocked
from rlmlog.stores import open_store

StoreLike = Store | str | os.PathLike[str] | None
ConfigLike = Config | str | os.PathLike[str] | None


class Frontend(NamedTuple):
    """How a door stays in touch with its user."""

    showing: Callable[[Journal], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """Entered before the handle's first commit."""
    approver: Approver | None = None
    """Asked if the session's settings need approvals. Unlike `approve`, it does not turn them on."""


_NO_FRONTEND = Frontend()
_A_SENDERS_SECONDS = 0.5
"""`send` holds the lock for a moment if no host does."""


@contextlib.asynccontextmanager
async def start(
    task: str | None = None,
    *,
    store: StoreLike = None,
    session: str | None = None,
    resume: bool = False,
    autostart: bool = True,
    context: str | None = None,
    config: ConfigLike = None,
    provider: Provider | None = None,
    kernels: Kernels | None = None,
    tools: Tools = (),
    returns: Any = None,
    approve: Approver | bool | None = None,
    labels: Mapping[str, str] | None = None,
    **settings: Any,
) -> AsyncIterator[RunHandle]:
    """Open a new session, or with `resume` an earlier one, and give its handle. Use it in `async with`.

    The task, and any unfinished work, starts at once. With `autostart=False`, it waits for `send` or `result`.
    """
    configured, extras = resolved(config, settings), Extras(provider, kernels, tools, returns, approve, labels)
    mail = None if task is None else SendCommand(check_task(task))
    if not resume:
        opening = _new(store, session, mail, context, configured, extras, _NO_FRONTEND, once=False)
    elif session is None or context is not None:
        raise InvalidInput("resume=True takes a session's id, and no context: the session keeps its own")
    else:
        opening = _reopened(store, session, mail, configured, extras)
    async with opening as handle:
        if autostart and (has_work(handle.state) or handle.state.paused):
            handle.carry_on()
        yield handle


async def run(
    task: str,
    *,
    store: StoreLike = None,
    session: str | None = None,
    context: str | None = None,
    config: ConfigLike = None,
    provider: Provider | None = None,
    kernels: Kernels | None = None,
    tools: Tools = (),
    returns: Any = None,
    approve: Approver | bool | None = None,
    labels: Mapping[str, str] | None = None,
    frontend: Frontend = _NO_FRONTEND,
    **settings: Any,
) -> FinalAnswer:
    """Run a task to its end. Raises `RunFailed` or `RunPaused`.

    `context` is text for the root's kernel. `provider` and `kernels` replace rlmlog's own. `tools` are functions that
    cells may call, `returns` is the type of the answer's `value`, and `approve` decides on each cell and tool call.
    """
    configured, extras = resolved(config, settings), Extras(provider, kernels, tools, returns, approve, labels)
    mail = SendCommand(check_task(task))
    async with _new(store, session, mail, context, configured, extras, frontend, once=True) as handle:
        return await handle.result()


async def resume(
    session: str,
    message: str | None = None,
    *,
    store: StoreLike = None,
    to: str = ROOT,
    config: ConfigLike = None,
    provider: Provider | None = None,
    kernels: Kernels | None = None,
    tools: Tools = (),
    returns: Any = None,
    approve: Approver | bool | None = None,
    labels: Mapping[str, str] | None = None,
    frontend: Frontend = _NO_FRONTEND,
    **settings: Any,
) -> FinalAnswer:
    """Carry on a session's unfinished work, after sending it the message if there is one."""
    configured, extras = resolved(config, settings), Extras(provider, kernels, tools, returns, approve, labels)
    mail = None if message is None else SendCommand(check_task(message), to)
    async with opened(store) as opened_store, await open_run(opened_store, session) as journal:
        state = journal.state
        if mail is None and not has_work(state) and not state.paused:  # That needs no key and no kernel.
            check = answer_check(returns)
            await journal.commit(relabel(journal, configured, labels), recovery.recover(state))
            return await FinalAnswer.of(journal, check)
        async with _carried_on(journal, mail, configured, extras, frontend, once=True) as handle:
            return await handle.result()


@contextlib.asynccontextmanager
async def _new(
    store: StoreLike,
    session: str | None,
    mail: SendCommand | None,
    context: str | None,
    config: Config,
    extras: Extras,
    frontend: Frontend,
    *,
    once: bool,
) -> AsyncIterator[RunHandle]:
    setup = RunSetup(config, None, extras)
    setup.connect()
    session = new_session_id() if session is None else session
    async with opened(store) as opened_store, await Journal.open(opened_store, session) as journal:
        setup.check_new(journal)
        with frontend.showing(journal):
            handle = None
            try:
                await journal.commit(setup.record(journal, context), mail.rule(journal.state) if mail else ())
                async with hosting(journal, setup, 0, once=once) as handle:
                    handle.approver = frontend.approver if handle.approver is None else handle.approver
                    yield handle
            except BaseException as error:
                # Nothing has happened yet, so the same command can be given again. A task is otherwise kept.
                if handle is None and journal.state.seq and (mail is None or isinstance(error, NoSandbox)):
                    with contextlib.suppress(StoreError):
                        await remove_files(opened_store, session)
                        await journal.remove()
                raise


@contextlib.asynccontextmanager
async def _reopened(
    store: StoreLike, session: str, mail: SendCommand | None, config: Config, extras: Extras
) -> AsyncIterator[RunHandle]:
    async with (
        opened(store) as opened_store,
        await open_run(opened_store, session) as journal,
        _carried_on(journal, mail, config, extras, _NO_FRONTEND, once=False) as handle,
    ):
        yield handle


@contextlib.asynccontextmanager
async def _carried_on(
    journal: Journal, mail: SendCommand | None, config: Config, extras: Extras, frontend: Frontend, *, once: bool
) -> AsyncIterator[RunHandle]:
    setup, since = RunSetup(config, journal.state, extras), journal.state.seq
    setup.connect()
    if mail:
        journal.state.agent(mail.to)
    with frontend.showing(journal):
        await journal.commit(setup.record(journal))
        async with hosting(journal, setup, since, once=once) as handle:
            handle.approver = frontend.approver if handle.approver is None else handle.approver
            await journal.commit(mail.rule(journal.state) if mail else ())
            yield handle


def opened(store: StoreLike) -> contextlib.AbstractAsyncContextManager[Store]:
    return contextlib.nullcontext(store) if isinstance(store, Store) else open_store(store or default_store())


def resolved(config: ConfigLike, settings: dict[str, Any]) -> Config:
    """A door that has gathered the settings itself passes them as a `Config`."""
    return config if isinstance(config, Config) else configure(settings, config)


def new_session_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d}-{SYSTEM_CLOCK.random_hex(4)}"


async def open_run(store: Store, session: str) -> Journal:
    """The journal of an existing session that rlmlog itself runs."""
    await require_session(store, session)
    journal = await when_unlocked(lambda: Journal.open(store, session), _A_SENDERS_SECONDS)
    if journal.state.mode != "run":
        await journal.close()
        require_run(session, journal.state)
    return journal


def check_task(task: str) -> str:
    if not check_text(task, "the task").strip():
        raise InvalidInput("the task is empty: say what the agent should do")
    return task
