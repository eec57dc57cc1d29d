"""nano-rlm's runtime contract: the metadata with which its clients configure a session, and what they read back."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from rlmlog.adapters.config.options import Route
from rlmlog.adapters.config.secrets import check_variables
from rlmlog.adapters.config.sources import Config, check_headers
from rlmlog.adapters.providers.spec import PROVIDERS
from rlmlog.core import settings
from rlmlog.core.errors import BadSettings
from rlmlog.core.settings import Count, Positive, Seconds, Settings
from rlmlog.projections.state import State

CONTRACT = "ai.prime.rlm/contract-v1"
RUNTIME = "ai.prime.rlm/runtime-v1"
SNAPSHOT = "ai.prime.rlm/session-v1"

# Fields that ask for what rlmlog lacks, and the values besides null that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "system_prompt_path": (),
    "skills": ([],),
    "builtin_tools": (["ipython"],),
    "search_api_key": (),
    "network_block": ([],),
    "execution_command": (),
    "execution_cwd": (),
    "execution_tcp": (),
    "policy.max_total_turns": (),
    "policy.max_tokens": (),
    "policy.max_tool_output_bytes": (),
    "policy.compaction": (True,),
    "policy.summary_budget_tokens": (24576,),
    "policy.max_compactions": (),
    "policy.max_compaction_attempts": (5,),
    "policy.population": (),
}
_POLICY_SETTINGS = {
    "max_depth": "max_depth",
    "max_total_tokens": "max_total_tokens",
    "max_concurrent_subagents": "max_concurrent_calls",
    "max_subagent_calls": "max_spawns",
    "exec_timeout": "cell_timeout_seconds",
    "summarize_at_tokens": "compact_at_tokens",
}
_NULL_IS_A_CHOICE = ("max_total_tokens", "max_subagent_calls", "summarize_at_tokens")
_POLICY_DEFAULTS = {"max_total_tokens": 1_000_000, "max_concurrent_calls": 4}
_APPENDS = ("append_to_system_prompt", "subagent_append_to_system_prompt", "leaf_append_to_system_prompt")


class _Provider(Struct, frozen=True, forbid_unknown_fields=True):
    base_url: str | None = None
    api_key: str | None = None
    headers: dict[str, str] | None = None
    max_retries: Count | None = None


class _Policy(Struct, frozen=True, forbid_unknown_fields=True):
    max_depth: Count | UnsetType | None = UNSET
    max_total_tokens: Count | UnsetType | None = UNSET
    max_concurrent_subagents: Positive | UnsetType | None = UNSET
    max_subagent_calls: Count | UnsetType | None = UNSET
    exec_timeout: Seconds | UnsetType | None = UNSET
    summarize_at_tokens: Positive | UnsetType | None = UNSET
    # rlmlog always teaches delegation: true is honoured, and false is the contract's default.
    delegation_prompt: bool | None = None
    allow_git: bool | None = None


class Runtime(Struct, frozen=True, forbid_unknown_fields=True):
    session_id: str | None = None
    model: str | None = None
    provider: _Provider | None = None
    policy: _Policy | None = None
    append_to_system_prompt: str | UnsetType | None = UNSET
    subagent_append_to_system_prompt: str | UnsetType | None = UNSET
    leaf_append_to_system_prompt: str | UnsetType | None = UNSET
    kernel_env: dict[str, str] | None = None

    def __repr__(self) -> str:
        return f"Runtime({self.session_id!r})"


def read_runtime(meta: Mapping[str, Any]) -> Runtime:
    """The runtime object in a request's `_meta`, or an empty one."""
    for key in meta:
        if key.startswith(RUNTIME.rstrip("1")) and key != RUNTIME:
            raise BadSettings(f"rlmlog cannot honour {key:.80}: send {RUNTIME}")
    given = meta.get(RUNTIME)
    refused: list[str] = []

    def without_lacking(values: Any, prefix: str) -> Any:
        if not isinstance(values, dict):
            return values
        kept = {}
        for name, value in values.items():
            if prefix + name not in _LACKING:
                kept[name] = without_lacking(value, "policy.") if prefix + name == "policy" else value
            elif value is not None and value not in _LACKING[prefix + name]:
                refused.append(prefix + name)
        return kept

    honoured = without_lacking({} if given is None else given, "")
    if refused:
        raise BadSettings(f"rlmlog cannot honour {', '.join(refused)} of {RUNTIME}: send null, or leave it out")
    try:
        return msgspec.convert(honoured, Runtime)
    except msgspec.ValidationError as error:
        raise BadSettings(f"bad {RUNTIME}: {error!s:.300}. docs/acp.md lists its fields") from None


def configured(config: Config, runtime: Runtime) -> Config:
    """The server's configuration with the client's laid over it."""
    provider = runtime.provider or _Provider()
    given = dict(config.given)
    if runtime.policy is not None:
        given = _POLICY_DEFAULTS | given | _policy_settings(runtime.policy)
    given |= {name: value for name in _APPENDS if (value := getattr(runtime, name)) is not UNSET}
    if runtime.model is not None:
        # A gateway's own names look like rlmlog's, as in openai/gpt-6.2-sol, and must reach it whole.
        selector = provider.base_url is None and any(runtime.model.startswith(f"{name}/") for name in PROVIDERS.names())
        given["model"] = runtime.model if selector else f"openai/{runtime.model}"
    if runtime.policy is not None and runtime.policy.allow_git is False:
        given["allow_git"] = False
    if provider.max_retries is not None:
        given["max_retries"] = provider.max_retries
    settings.changed(Settings(), given)
    check_variables(kernel_env := config.kernel_env | (runtime.kernel_env or {}))
    check_headers(headers := provider.headers or {})
    headers = {name: value.strip() for name, value in headers.items()}
    config = msgspec.structs.replace(config, given=given, kernel_env=kernel_env)
    if provider.base_url is not None or provider.api_key is not None:
        config = _redirected(config, provider)
    return msgspec.structs.replace(config, headers=config.headers | headers)


def _policy_settings(policy: _Policy) -> dict[str, Any]:
    stated = {name: getattr(policy, name) for name in _POLICY_SETTINGS}
    return {
        _POLICY_SETTINGS[name]: value
        for name, value in stated.items()
        if value is not UNSET and (value is not None or name in _NULL_IS_A_CHOICE)
    }


def _redirected(config: Config, provider: _Provider) -> Config:
    """The server's own keys never go to the client's address. Under other names they stay masked and hidden."""
    environ = {f"{name}_1" if name == "RLMLOG_API_KEY" else name: value for name, value in config.environ.items()}
    routes = {
        model if route.base_url and model != config.given.get("model") else f"unused {model}": route
        for model, route in config.routes.items()
    }
    if provider.base_url != config.base_url:  # Its headers were meant for another address, and may hold a key.
        routes["unused headers"] = Route(headers=config.headers)  # No model has that name. They stay masked.
        config = msgspec.structs.replace(config, headers={})
    return msgspec.structs.replace(
        config, base_url=provider.base_url, api_key=provider.api_key, environ=environ, routes=routes
    )


def snapshot(session: str, state: State, last_stop_reason: str | None) -> dict[str, Any]:
    spent = state.spent
    return {
        "session_id": session,
        "last_stop_reason": last_stop_reason,
        "model": (state.settings.model or "").partition("/")[2],
        "metrics": {
            "subagents": len(state.agents) - 1,
            "prompt_tokens": spent.input + spent.cache_read + spent.cache_write,
            "completion_tokens": spent.output,
        },
        "limits": {name: getattr(state.settings, setting) for name, setting in _POLICY_SETTINGS.items()},
    }
