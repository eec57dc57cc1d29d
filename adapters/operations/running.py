"""Wires a session to real providers and kernels: `run` and `resume` as coroutines."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any, Self

from rlmlog.adapters.config import secrets
from rlmlog.adapters.config.locations import agents_directory, default_store
from rlmlog.adapters.config.skill_files import load_skills
from rlmlog.adapters.config.sources import Config, configure, laid_over
from rlmlog.adapters.operations.agent_files import place_for
from rlmlog.adapters.providers.endpoints import Endpoint, split_model
from rlmlog.core import settings
from rlmlog.core.errors import BadSettings, InvalidInput, MissingExtra
from rlmlog.core.events import ROOT, Body, ContextAttached, Event, Rule, SkillsCompiled
from rlmlog.core.ports.kernels import Toolbox
from rlmlog.core.ports.store import Store
from rlmlog.core.rules import lifecycle, messaging, recovery
from rlmlog.core.settings import RUN_DEFAULTS, Settings
from rlmlog.core.skills import compile_skills
from rlmlog.core.text import check_text
from rlmlog.core.usage import Usage
from rlmlog.projections.state import State
from rlmlog.runtime.agents.supervisor import Supervisor, outcome
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import head_at, not_found
from rlmlog.runtime.pricing import price
from rlmlog.stores import open_store

StoreLike = Store | str | os.PathLike[str] | None
Watch = Callable[[Journal], contextlib.AbstractContextManager[object]]
_SKILL_KEYS = ("skills", "disabled_skills", "skill_mode")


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
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> FinalAnswer:
    """Run a task to its end. `context` is text for the root's kernel. Raises `RunFailed` or `RunPaused`."""
    async with _opened(store) as opened:
        return await run_configured(opened, session or new_session_id(), task, configure(settings, config), context)


async def resume(
    session: str,
    message: str | None = None,
    *,
    store: StoreLike = None,
    to: str = ROOT,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> FinalAnswer:
    """Carry on a session's unfinished work, after sending it the message if there is one."""
    async with _opened(store) as opened:
        return await resume_configured(opened, session, configure(settings, config), message, to)


def _opened(store: StoreLike) -> contextlib.AbstractAsyncContextManager[Store]:
    return contextlib.nullcontext(store) if isinstance(store, Store) else open_store(store or default_store())


def new_session_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d}-{SYSTEM_CLOCK.random_hex(4)}"


async def run_configured(
    store: Store, session: str, task: str, config: Config, context: str | None, watch: Watch = contextlib.nullcontext
) -> FinalAnswer:
    planned = RunSetup(config, None)
    planned.connect()
    check_task(task)
    async with await Journal.open(store, session) as journal:
        planned.check_new(journal)
        with watch(journal):
            await journal.commit(planned.record(journal, context), mail(journal, ROOT, task))
            async with supervising(journal, planned) as supervisor:
                return FinalAnswer.of(await supervisor.run(), journal)


async def start(store: Store, session: str, task: str, config: Config, context: str | None = None) -> None:
    """Record a new session and its task for a later `resume`. It needs no endpoint or key."""
    planned = RunSetup(config, None)
    check_task(task)
    async with await Journal.open(store, session) as journal:
        planned.check_new(journal)
        await journal.commit(planned.record(journal, context), mail(journal, ROOT, task))


async def resume_configured(
    store: Store,
    session: str,
    config: Config,
    message: str | None = None,
    to: str = ROOT,
    watch: Watch = contextlib.nullcontext,
) -> FinalAnswer:
    if message is not None:
        check_task(message)
    async with await open_run(store, session) as journal:
        state = journal.state
        if message is None and not any(map(lifecycle.needs_turn, state.agents.values())) and not state.paused:
            await journal.commit(recovery.recover(state))
            return FinalAnswer.of(await outcome(journal), journal)
        planned = RunSetup(config, state)
        planned.connect()
        receiver = state.agent(to).id
        with watch(journal):
            await journal.commit(planned.record(journal))
            async with supervising(journal, planned) as supervisor:
                if message is not None:
                    await journal.commit(mail(journal, receiver, message))
                return FinalAnswer.of(await supervisor.run(), journal)


async def open_run(store: Store, session: str) -> Journal:
    """The journal of an existing session that rlmlog itself runs."""
    if not await head_at(store, session, 1) and session not in await store.sessions():
        raise not_found(session)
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


class RunSetup:
    """The settings, skills and endpoints that a session is about to run with, checked before anything is written."""

    def __init__(self, config: Config, state: State | None) -> None:
        self.config = config
        self.endpoints: dict[str, Endpoint] = {}
        old = state.settings if state else Settings()
        self._given = laid_over(settings.as_data(old) if state else _defaults(config), config.given)
        self.settings = new = settings.changed(old, self._given)
        if new.model is None:
            raise BadSettings("no model is set: give --model provider/id, such as openai/gpt-5, or set RLMLOG_MODEL")
        in_use = [agent.model for agent in state.agents.values() if agent.parent and not agent.gone] if state else []
        self._models = list(dict.fromkeys([*new.catalogue, *filter(None, in_use)]))
        for model in self._models:
            split_model(model)
            if new.max_cost_usd is not None and not price(Usage(1), model, SYSTEM_CLOCK.now(), new.models)[0].complete:
                raise BadSettings(
                    f"max_cost_usd is set, but {model} has no known price: "
                    f'give input_price and output_price under [models."{model}"] in the settings file'
                )
        if "cwd" in config.given and not os.path.isdir(new.cwd or os.curdir):
            raise BadSettings(f"cwd is {new.cwd}, which is not a directory")
        # Skills are read once. A resume keeps the recorded block, whatever has happened to the files.
        self._skills = None
        if state is None or any(getattr(old, key) != getattr(new, key) for key in _SKILL_KEYS):
            self._skills = compile_skills(new, load_skills(new.skills) if new.skill_mode == "on" else {})

    def connect(self) -> None:
        noted = self.settings.addresses
        self.endpoints = secrets.endpoints_for(self._models, self.config, noted)
        self._given["addresses"] = noted | {model: endpoint.address for model, endpoint in self.endpoints.items()}

    def secrets(self, journal: Journal) -> set[str]:
        return secrets.secrets_of(self.config, self.endpoints.values()) | set(journal.store.secrets)

    def check_new(self, journal: Journal) -> None:
        if journal.state.seq:
            raise InvalidInput(f"session {journal.session} exists: carry it on with rlmlog resume, or pick another id")

    def record(self, journal: Journal, context: str | None = None) -> list[Event]:
        """The events that start the session, or that change its settings."""
        directory = agents_directory(journal.store, journal.session)
        journal.mask(self.secrets(journal), "\n".join([self.settings.cwd or "", str(directory), *self._models]))
        events = list(journal.begin("run", self._given))
        if self._skills is not None:
            events.append(SkillsCompiled(agent=ROOT, body=Body(self._skills)))
        if context is not None:
            events.append(ContextAttached(agent=ROOT, body=Body(check_text(context, "the context"))))
        return events


def _defaults(config: Config) -> dict[str, Any]:
    defaults = {**RUN_DEFAULTS, "cwd": os.getcwd()}
    if (depth := config.environ.get("RLM_MAX_DEPTH", "").strip()) and "max_depth" not in config.given:
        if not depth.isdecimal():
            raise BadSettings(f"RLM_MAX_DEPTH is {depth!r:.40}: set it to a whole number, or unset it")
        defaults["max_depth"] = int(depth)
    return defaults


@contextlib.asynccontextmanager
async def supervising(journal: Journal, planned: RunSetup) -> AsyncIterator[Supervisor]:
    """A supervisor with real kernels and providers, for a plan that is connected and recorded."""
    from rlmlog.adapters.kernel.pool import KernelPool

    environment = secrets.kernel_environment(planned.config, planned.secrets(journal))
    async with contextlib.AsyncExitStack() as stack:
        place = stack.enter_context(place_for(journal))
        kernels = await stack.enter_async_context(KernelPool(environment))

        from rlmlog.adapters.providers.router import Router  # Loads while the fork server warms up.

        provider = await stack.enter_async_context(Router(planned.endpoints))
        toolbox: Toolbox | None = None
        lines: list[str] = []
        if planned.config.mcp_servers:
            try:
                from rlmlog.adapters.mcp.toolbox import open_toolbox, prompt_lines
            except ImportError:
                raise MissingExtra("acp") from None
            toolbox = await stack.enter_async_context(open_toolbox(planned.config.mcp_servers, environment, place.cwd))
            lines = prompt_lines(toolbox.tools)
        yield await stack.enter_async_context(Supervisor(journal, provider, kernels, place, toolbox, lines))
