"""The settings that a session records. Endpoints and keys are not among them.

`Settings` is their one model. Flags, variables, the file and keywords all take their types and their help from it.
"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from enum import Enum, auto
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from rlmlog.core.errors import BadSettings
from rlmlog.core.events import Capability
from rlmlog.core.text import check_label
from rlmlog.core.validation import Number, StrictKeys, validate

MAX_NESTED_AGENTS = 256
CALLERS_PROVIDER = "provider="
"""Stands in `addresses` for a model whose requests went to an object that the caller passed."""


class Spelling(Enum):
    """In `Annotated`: how a setting is written, where its type does not say."""

    PROSE = auto()
    """Taken as it is, even if it is empty or has spaces at its ends."""
    PATH = auto()
    """Relative to the file in which it is written."""
    NAMES = auto()
    """A table that may also be given as a list of its keys."""


# ACP's contract and an MCP server's table use these three too, through msgspec, which takes no text as a number.
_COUNT, _POSITIVE, _SECONDS = Meta(ge=0, le=10**15), Meta(ge=1, le=10**15), Meta(gt=0, le=10**9)
Count = Annotated[int, _COUNT, Number(ge=_COUNT.ge, le=_COUNT.le)]
Positive = Annotated[int, _POSITIVE, Number(ge=_POSITIVE.ge, le=_POSITIVE.le)]
Seconds = Annotated[float, _SECONDS, Number(gt=_SECONDS.gt, le=_SECONDS.le)]
Dollars = Annotated[Decimal, Number(ge=0, lt=10**9)]
Prose = Annotated[str, Spelling.PROSE]
PathText = Annotated[str, Spelling.PATH]


def setting(default: Any, description: str) -> Any:
    """A field that users can set. Its description is the help of its flag."""
    metadata = {"description": description}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


Api = Literal["chat", "responses"]


@dataclass(frozen=True)
class ModelSpec(StrictKeys):
    """What the price table does not know of a model, or has wrong. Prices are in dollars a million tokens."""

    context_window: Positive | None = None
    max_output_tokens: Positive | None = None
    input_price: Dollars | None = None
    output_price: Dollars | None = None
    cache_read_price: Dollars | None = None
    cache_write_price: Dollars | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)
    api: Api | None = None
    vision: bool | None = None


Prices = dict[str, dict[str, Any]]
"""By model, the prices of its `ModelSpec`."""


@dataclass(frozen=True, kw_only=True)
class Settings(StrictKeys):
    """A limit of None is no limit. `RUN_DEFAULTS` has the limits of sessions that rlmlog runs."""

    model: str | None = setting(None, "provider/id: openai/... for OpenAI or any compatible server, or anthropic/...")
    models: Annotated[dict[str, ModelSpec], Spelling.NAMES] = setting({}, "Further models that children may ask for.")
    max_depth: Annotated[int, Number(ge=0, le=MAX_NESTED_AGENTS)] | None = setting(None, "Levels of children.")
    append_to_system_prompt: Prose | None = setting(None, "For the root, and for other tiers without their own.")
    subagent_append_to_system_prompt: Prose | None = setting(None, "For children.")
    leaf_append_to_system_prompt: Prose | None = setting(None, "For children at the depth limit.")
    skills: tuple[PathText, ...] = setting((), "NAME/SKILL.md folders, in every request.")
    disabled_skills: tuple[str, ...] = setting((), "Skills to leave out, by name.")
    skill_mode: Literal["on", "off"] = setting("on", "on or off.")
    child_capabilities: tuple[Capability, ...] | None = setting(
        None, "What children keep of spawn, message, model_call, llm_query. [all]"
    )
    child_models: tuple[str, ...] | None = setting(None, "The models that children may use. [all]")
    max_agents: Positive | None = setting(None, "Unfinished agents at once.")
    max_spawns: Count | None = setting(None, "Spawns in all.")
    max_concurrent_calls: Positive | None = setting(
        None, "Model calls in flight. [as many as the server keeps up with]"
    )
    max_total_tokens: Count | None = setting(None, "For the whole tree. Cache reads count at their share of the price.")
    max_cost_usd: Dollars | None = setting(None, "Dollars for the whole tree.")
    compact_at_tokens: Positive | None = setting(None, "Context size that starts a compaction. [from the window]")
    idle_seconds: Annotated[float, Number(ge=0, le=10**9)] = setting(600, "Idle time before a child is passivated.")
    max_live_kernels: Positive = setting(16, "Kernels before idle children are passivated.")
    max_retries: Count = setting(5, "Retries of a model call before the session pauses.")
    stall_seconds: Seconds = setting(300, "Longest wait for content from a model.")
    cell_timeout_seconds: Seconds = setting(300, "Longest run of a cell.")
    cwd: PathText | None = setting(None, "Where cells run. [here]")
    sandbox: Literal["on", "off"] = setting("on", "on, or off to run cells with your own rights.")
    writable: tuple[PathText, ...] = setting((), "Further paths that cells may change.")
    readable: tuple[PathText, ...] = setting((), "Hidden paths that cells may read, such as ~/.ssh.")
    network: bool = setting(True, "Whether cells can reach the network: true or false.")
    api: Api | None = setting(None, "For openai/ models: chat or responses. [by model and address]")
    agents_md: bool = setting(True, "Whether the project's AGENTS.md is in each agent's prompt: true or false.")
    approve: bool = setting(False, "Each cell and tool call waits for a yes or no.")
    allow_git: bool = setting(True, "true, or false to hold cells' git to the current branch's history.")
    labels: dict[str, str] = field(default_factory=dict)
    """The caller's own words for the session, by which to list it and add up its spend."""
    project_notes: str = ""
    """The text of the AGENTS.md files when the session began."""
    git_branch: str = ""
    """The branch that was checked out. Noted only to compare on resume, as the label may be the caller's own."""
    addresses: dict[str, str] = field(default_factory=dict)
    """Where each model's requests went. Noted only to compare on resume."""

    def __post_init__(self) -> None:
        for model in self.all_models:
            check_label(model, "a model")

    @property
    def all_models(self) -> list[str]:
        return list(dict.fromkeys([*([self.model] if self.model is not None else []), *self.models]))


S = TypeVar("S", bound=Settings)
RECORDED_KEYS = tuple(one.name for one in fields(Settings))
RUN_DEFAULTS: dict[str, Any] = {"max_depth": 1, "max_agents": 100, "max_spawns": 1000, "max_total_tokens": 2_000_000}


def refuse_unknown(given: Mapping[str, Any], known: Collection[str], source: str = "") -> None:
    for key in given.keys() - set(known):
        close = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1)
        hint = f"did you mean {close[0]}?" if close else "docs/settings.md lists them"
        raise BadSettings(f"unknown setting {key!r}{source}: {hint}")


def model_table(models: Any) -> Any:
    """`models` as a table by name. It may also be given as a list of names, or of tables that have a `model`."""
    if not isinstance(models, list | tuple):
        return models
    table = {}
    for entry in models:
        spec = dict(entry) if isinstance(entry, Mapping) else {"model": entry}
        name = spec.pop("model", None)
        if not isinstance(name, str):
            raise BadSettings('each of `models` is a name, or a table with model = "provider/id"')
        table[name] = spec
    return table


def as_data(settings: Settings) -> dict[str, Any]:
    """As the log records them. A model's table has only the keys that were given."""
    data: dict[str, Any] = msgspec.to_builtins(settings)
    for model, spec in data["models"].items():
        data["models"][model] = {key: value for key, value in spec.items() if value not in (None, {})}
    return data


PROSE_KEYS = frozenset(key for key in RECORDED_KEYS if key.endswith(("system_prompt", "project_notes")))


def at_start(settings: Settings) -> dict[str, Any]:
    """No text can be erased that is part of a key here, so the keys with everyday words are left out if unset."""
    usual = {"labels": {}, "project_notes": "", "approve": False, "allow_git": True, "git_branch": ""}
    return {key: value for key, value in as_data(settings).items() if key not in usual or value != usual[key]}


def checked(model: type[S], values: Mapping[str, Any]) -> S:
    try:
        return validate(model, msgspec.to_builtins(values), quotable=RECORDED_KEYS)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadSettings(f"bad setting {error}") from None


def changed(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """The settings with a user's values laid over them."""
    if not given:
        return settings
    refuse_unknown(given, RECORDED_KEYS)
    values = {**as_data(settings), **given}
    return checked(Settings, {**values, "models": model_table(values["models"])})


def with_recorded(settings: Settings, recorded: Mapping[str, Any]) -> Settings:
    """The same for values from the log, which were checked when they were given. A later release's keys are ignored."""
    return msgspec.convert({**as_data(settings), **recorded}, Settings) if recorded else settings


def difference(old: Settings, new: Settings) -> dict[str, Any]:
    data = as_data(new)
    return {key: data[key] for key in RECORDED_KEYS if getattr(old, key) != getattr(new, key)}
