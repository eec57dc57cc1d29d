"""Running a task, and carrying a session on."""

import contextlib
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Self

from rlmlog.adapters.config.locations import default_store
from rlmlog.adapters.config.sources import Config, configure
from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.adapters.operations.run_setup import RunSetup, supervising
from rlmlog.core.errors import InvalidInput, NoSandbox
from rlmlog.core.events import ROOT, Rule
from rlmlog.core.ports.kernels import Kernels
from rlmlog.core.ports.provider import Provider
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import lifecycle, messaging, recovery
from rlmlog.core.text import check_text
from rlmlog.projections.state import State
from rlmlog.runtime.agents.supervisor import outcome
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import require_session
from rlmlog.stores import open_store

StoreLike = Store | str | os.PathLike[str] | None
ConfigLike = Config | str | os.PathLike[str] | None
Watch = Callable[[Journal], contextlib.AbstractContextManager[object]]
"""Entered for as long as agents work. The doors show progress with it."""


class FinalAnswer(str):
    """The root's final answer, with the id and the state of its session."""

    session: str
    state: State

    @classmethod
    def of(cls, text: str, journal: Journal) -> Self:
        answer = cls(text)
        answer.session, answer.state = journal.session, journal.state
        return answer


async def run(
    task: str,
    *,
    store: StoreLike = None,
    session: str | None = None,
    context: str | None = None,
    config: ConfigLike = None,
    provider: Provider | None = None,
    kernels: Kernels | None = None,
    watch: Watch = contextlib.nullcontext,
    **settings: Any,
) -> FinalAnswer:
    """Run a task to its end. Raises `RunFailed` or `RunPaused`.

    `context` is text for the root's kernel. `provider` and `kernels` replace rlmlog's own.
    """
    setup = RunSetup(resolved(config, settings), None, provider, kernels)
    setup.connect()
    check_task(task)
    session = new_session_id() if session is None else session
    async with opened(store) as opened_store, await Journal.open(opened_store, session) as journal:
        setup.check_new(journal)
        with watch(journal):
            await journal.commit(setup.record(journal, context), mail(journal, ROOT, task))
            try:
                async with supervising(journal, setup) as supervisor:
                    return FinalAnswer.of(await supervisor.run(), journal)
            except NoSandbox:  # Nothing has happened yet, so the same command can be given again.
                await remove_files(opened_store, session)
                await journal.remove()
                raise


async def resume(
    session: str,
    message: str | None = None,
    *,
    store: StoreLike = None,
    to: str = ROOT,
    config: ConfigLike = None,
    provider: Provider | None = None,
    kernels: Kernels | None = None,
    watch: Watch = contextlib.nullcontext,
    **settings: Any,
) -> FinalAnswer:
    """Carry on a session's unfinished work, after sending it the message if there is one."""
    configured = resolved(config, settings)
    if message is not None:
        check_task(message)
    async with opened(store) as opened_store, await open_run(opened_store, session) as journal:
        state = journal.state
        if message is None and not any(map(lifecycle.needs_turn, state.agents.values())) and not state.paused:
            await journal.commit(recovery.recover(state))
            return FinalAnswer.of(await outcome(journal), journal)
        setup = RunSetup(configured, state, provider, kernels)
        setup.connect()
        receiver = state.agent(to).id
        with watch(journal):
            await journal.commit(setup.record(journal))
            async with supervising(journal, setup) as supervisor:
                if message is not None:
                    await journal.commit(mail(journal, receiver, message))
                return FinalAnswer.of(await supervisor.run(), journal)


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
    journal = await Journal.open(store, session)
    if journal.state.mode != "run":
        await journal.close()
        if not journal.state.seq:
            raise InvalidInput(f"session {session} was stopped before its task was recorded: run the task again")
        raise InvalidInput(f"session {session} is an {journal.state.mode} record: only its own agent can carry it on")
    return journal


def check_task(task: str) -> None:
    if not check_text(task, "the task").strip():
        raise InvalidInput("the task is empty: say what the agent should do")


def mail(journal: Journal, receiver: str, text: str) -> Rule:
    """A message from the operator."""
    yield from messaging.send(journal.state, None, journal.state.agents[receiver], text)
