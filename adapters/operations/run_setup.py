"""What a session is about to run with: its settings, its skills, and real providers and kernels or the caller's."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from rlmlog.adapters.config import secrets
from rlmlog.adapters.config.context_files import project_notes
from rlmlog.adapters.config.kernel_environment import kernel_environment
from rlmlog.adapters.config.locations import agents_directory
from rlmlog.adapters.config.run_labels import labelled
from rlmlog.adapters.config.skill_files import load_skills
from rlmlog.adapters.config.sources import Config, laid_over
from rlmlog.adapters.kernel.tool_lines import prompt_lines
from rlmlog.adapters.operations.answers import answer_check
from rlmlog.adapters.operations.approving import Approver
from rlmlog.adapters.operations.checked_ports import CheckedKernels, CheckedProvider
from rlmlog.adapters.operations.functions import FunctionToolbox, Tools
from rlmlog.adapters.operations.workspaces import places_of, workspace_for
from rlmlog.adapters.providers.endpoints import Endpoint, endpoints_for
from rlmlog.adapters.providers.spec import split_model
from rlmlog.adapters.sandbox import caches, credentials, git_guard, planning
from rlmlog.core import settings
from rlmlog.core.errors import BadSettings, InvalidInput, MissingExtra
from rlmlog.core.events import ROOT, Body, ContextAttached, Event, Rule, SkillsCompiled
from rlmlog.core.masking import Secrets
from rlmlog.core.model_traits import api_of
from rlmlog.core.ports.kernels import Kernels
from rlmlog.core.ports.provider import Provider
from rlmlog.core.settings import CALLERS_PROVIDER, RUN_DEFAULTS, Settings
from rlmlog.core.skills import compile_skills
from rlmlog.core.text import check_labels, check_text
from rlmlog.core.usage import Usage
from rlmlog.projections.state import State
from rlmlog.runtime.agents.live_agents import Workspace
from rlmlog.runtime.agents.supervisor import Supervisor
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import price

if TYPE_CHECKING:
    from rlmlog.adapters.kernel.pool import KernelPool

CALLERS_KERNELS = "kernels="
_SKILL_KEYS = ("skills", "disabled_skills", "skill_mode")


class Extras(NamedTuple):
    """What a caller gives besides the settings."""

    provider: Provider | None = None
    kernels: Kernels | None = None
    tools: Tools = ()
    returns: Any = None
    approve: Approver | bool | None = None
    labels: Mapping[str, str] | None = None


_NO_EXTRAS = Extras()


class RunSetup:
    """The settings, skills and endpoints that a session is about to run with, checked before anything is written."""

    def __init__(self, config: Config, state: State | None, extras: Extras = _NO_EXTRAS) -> None:
        """`state` is None for a new session."""
        provider, kernels, tools, returns, approve, labels = extras
        if not (approve is None or isinstance(approve, bool) or callable(approve)):
            raise InvalidInput(f"approve must be a function, True or False, not {approve!r:.60}")
        self.config, self.approver = config, approve if callable(approve) else None
        self.toolbox, self.check = FunctionToolbox(() if tools is None else tools), answer_check(returns)
        self.kernels = None if kernels is None else CheckedKernels(kernels)
        self.provider = None if provider is None else CheckedProvider(provider)
        self.endpoints: dict[str, Endpoint] = {}
        old = state.settings if state else Settings()
        self._given = laid_over(settings.as_data(old) if state else _defaults(config), config.given)
        if approve is not None:
            self._given["approve"] = approve is not False
        self.settings = new = settings.changed(old, self._given)
        if new.model is None and provider is not None:
            raise BadSettings("no model is set: give model= the name that the provider should be asked for")
        if new.model is None:
            raise BadSettings(
                "no model is set: give --model provider/id, such as openai/gpt-6.2-sol, or set RLMLOG_MODEL"
            )
        in_use = [agent.model for agent in state.agents.values() if agent.parent and not agent.gone] if state else []
        self._models = list(dict.fromkeys([*new.all_models, *filter(None, in_use)]))
        for model in self._models:
            if provider is None:
                if old.addresses.get(model) == CALLERS_PROVIDER and config.base_url is None:
                    raise BadSettings(
                        f"{model} was served by the provider= of a Python program: pass it to rlmlog.resume again"
                    )
                split_model(model)
        if "cwd" in config.given and not os.path.isdir(new.cwd or os.curdir):
            raise BadSettings(f"cwd is {new.cwd}, which is not a directory")
        if not new.network and (new.sandbox == "off" or kernels is not None):
            raise BadSettings("network = false needs rlmlog's own sandbox: turn that on, or set it to true")
        if not new.allow_git and (kernels is not None or not os.access(f"{git_guard.BIN}/git", os.X_OK)):
            raise BadSettings(f"allow_git = false needs rlmlog's own kernels, and the right to run {git_guard.BIN}/git")
        self._given |= labelled(old, new.cwd, check_labels(labels))
        if missing := [path for path in config.given.get("writable", ()) if not os.path.exists(path)]:
            raise BadSettings(f"writable names {missing[0]}, which does not exist: make it first")
        if state is None or old.agents_md != new.agents_md:
            self._given["project_notes"] = project_notes(new.cwd or os.curdir) if new.agents_md else ""
        # Skills are read once. A resume keeps the recorded block, whatever has happened to the files.
        self._skills = None
        if state is None or any(getattr(old, key) != getattr(new, key) for key in _SKILL_KEYS):
            self._skills = compile_skills(new, load_skills(new.skills) if new.skill_mode == "on" else {})

    def connect(self) -> None:
        """Find where each model's requests go."""
        noted = self.settings.addresses
        addresses = dict.fromkeys(self._models, CALLERS_PROVIDER)
        if self.provider is None:
            self.endpoints = endpoints_for(self._models, self.config, noted)
            addresses = {model: endpoint.address for model, endpoint in self.endpoints.items()}
        self._given["addresses"] = noted | addresses
        placed = dataclasses.replace(self.settings, addresses=noted | addresses)
        self.endpoints = {model: replace(one, api=api_of(model, placed)) for model, one in self.endpoints.items()}
        for model in self._models if placed.max_cost_usd is not None else ():
            if not price(Usage(1), model, SYSTEM_CLOCK.now(), placed)[0].complete:
                raise BadSettings(
                    f"max_cost_usd is set, but {model} has no known price at its address: "
                    f'give input_price and output_price under [models."{model}"] in the settings file'
                )

    def _secrets(self, journal: Journal) -> set[str]:
        of_endpoints = (secret for endpoint in self.endpoints.values() for secret in endpoint.secrets)
        return {*secrets.secrets_of(self.config), *of_endpoints, *journal.store.secrets}

    def check_new(self, journal: Journal) -> None:
        if journal.state.seq:
            raise InvalidInput(f"session {journal.session} exists: carry it on with rlmlog resume, or pick another id")

    def record(self, journal: Journal, context: str | None = None) -> list[Event]:
        """The events that start the session, or that change its settings."""
        directory = agents_directory(journal.store, journal.session)
        public = "\n".join([self.settings.cwd or "", str(directory), *self._models])
        journal.secrets = Secrets(self._secrets(journal), public)
        events = list(journal.begin("run", self._given))
        if self._skills is not None:
            events.append(SkillsCompiled(agent=ROOT, body=Body(self._skills)))
        if context is not None:
            events.append(ContextAttached(agent=ROOT, body=Body(check_text(context, "the context"))))
        return events


def mask_secrets(journal: Journal, config: Config) -> None:
    """For a writer that runs no agent, and so has no `RunSetup`."""
    journal.secrets = Secrets({*secrets.secrets_of(config), *journal.store.secrets}, journal.state.settings.cwd or "")


def relabel(journal: Journal, config: Config, labels: Mapping[str, str] | None) -> Rule:
    """For a session that is not going to run, and so stays on its branch."""
    old, given = journal.state.settings, check_labels(labels)
    mask_secrets(journal, config)
    return journal.begin("run", {"labels": old.labels | given} if given else {})


def _defaults(config: Config) -> dict[str, Any]:
    defaults = {**RUN_DEFAULTS, "cwd": os.getcwd()}
    if (depth := config.environ.get("RLM_MAX_DEPTH", "").strip()) and "max_depth" not in config.given:
        if not depth.isdecimal():
            raise BadSettings(f"RLM_MAX_DEPTH is {depth!r:.40}: set it to a whole number, or unset it")
        defaults["max_depth"] = int(depth)
    return defaults


@contextlib.asynccontextmanager
async def supervising(journal: Journal, setup: RunSetup) -> AsyncIterator[Supervisor]:
    """A supervisor for a setup that is connected and recorded. What the caller passed stays the caller's to close.

    Raises `NoSandbox` before any model is called.
    """
    environment = kernel_environment(setup.config, journal.secrets.values)
    async with contextlib.AsyncExitStack() as stack:
        workspace = stack.enter_context(workspace_for(journal))
        kernels: Kernels
        if setup.kernels is None:
            now = journal.state.settings
            for_cells = environment if now.allow_git else git_guard.guarded(environment, now.git_branch)
            pool = await _pool_for(journal, workspace, setup.config, for_cells)
            kernels = await stack.enter_async_context(pool)
        else:
            kernels = setup.kernels
        provider: Provider | None = setup.provider
        if provider is None:
            from rlmlog.adapters.providers.router import Router  # Loads while the fork server warms up.

            provider = await stack.enter_async_context(Router(setup.endpoints))
        workspace = replace(workspace, sandbox=await pool.confined() if setup.kernels is None else CALLERS_KERNELS)
        toolbox = setup.toolbox
        if setup.config.mcp_servers:
            try:
                from rlmlog.adapters.mcp.toolbox import open_toolbox
            except ImportError:
                raise MissingExtra("acp") from None
            servers = open_toolbox(setup.config.mcp_servers, environment, workspace.cwd)
            toolbox.add(await stack.enter_async_context(servers))
        supervisor = Supervisor(
            journal, provider, kernels, workspace, toolbox, prompt_lines(toolbox.tools), setup.check
        )
        yield await stack.enter_async_context(supervisor)


async def _pool_for(
    journal: Journal, workspace: Workspace, config: Config, environment: dict[str, str]
) -> "KernelPool":
    from rlmlog.adapters.kernel.pool import KernelPool

    if journal.state.settings.sandbox == "off":
        return KernelPool(environment, None, journal.secrets)
    now, since = journal.state.settings, datetime.fromisoformat(journal.state.started_at).timestamp()
    for setting, paths in {"cwd": [now.cwd or "/"], "writable": now.writable, "readable": now.readable}.items():
        for path in () if setting in config.given else paths:
            planning.refuse_new_links(setting, path, since)
    places = await places_of(journal, workspace, config)
    if places.caches:
        environment = caches.redirected(environment, places.caches, [*config.pass_env, *config.kernel_env])
    environment = credentials.npm_registries(config.environ) | environment
    policy = planning.plan(now, places, config.environ)._replace(withheld=[*config.environ.keys() - environment.keys()])
    return KernelPool(environment, policy, journal.secrets)
