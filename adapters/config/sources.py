"""Gathering settings: flags or keywords beat the file, which beats the environment."""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping
from typing import Any

import msgspec

from rlmlog.adapters.config.text_files import read_text
from rlmlog.core import settings
from rlmlog.core.errors import BadSettings
from rlmlog.core.settings import Settings

_MAX_FILE = 2**20
RECORDED_KEYS = tuple(key for key in Settings.__struct_fields__ if key != "addresses")
KEYS = (*RECORDED_KEYS, "base_url", "pass_env", "mcp_servers")
LIST_KEYS = ("models", "skills", "disabled_skills", "child_capabilities", "child_models", "pass_env")


class Route(msgspec.Struct, frozen=True):
    """A model's own address, and the variable that holds the key for it."""

    base_url: str | None = None
    api_key_env: str | None = None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """`given` are the stated settings that the log records. The rest never goes to a log or comes from one."""

    given: dict[str, Any] = {}
    base_url: str | None = None
    api_key: str | None = None
    headers: dict[str, str] = {}
    routes: dict[str, Route] = {}
    pass_env: tuple[str, ...] = ()
    kernel_env: dict[str, str] = {}
    mcp_servers: dict[str, dict[str, Any]] = {}
    environ: dict[str, str] = {}
    overridden: tuple[str, ...] = ()
    """The stated keys that the file or the environment has too."""

    def __repr__(self) -> str:
        return f"Config({self.given!r})"


def configure(
    stated: Mapping[str, Any], file: str | os.PathLike[str] | None = None, environ: Mapping[str, str] | None = None
) -> Config:
    """A value of None in `stated` lifts a limit."""
    environ = dict(os.environ if environ is None else environ)
    settings.refuse_unknown(stated, KEYS)
    values = _normal(_from_environment(environ), os.curdir)
    if file is not None:
        values = laid_over(values, _normal(_from_file(file), os.path.dirname(file)))
    overridden = [key for key in stated if key in values]
    values = laid_over(values, _normal(stated, os.curdir))
    routes = {
        model: {key: spec.pop(key) for key in Route.__struct_fields__ if key in spec}
        for model, spec in values.get("models", {}).items()
    }
    private = {key: values.pop(key) for key in KEYS if key not in RECORDED_KEYS and key in values}
    settings.changed(Settings(), values)
    try:
        found = {"given": values, "routes": routes, "environ": environ, "overridden": overridden}
        return msgspec.convert(found | private, Config)
    except msgspec.ValidationError as error:
        raise BadSettings(f"bad setting: {error}") from None


def laid_over(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """A stronger `models` says which models there are, and keeps the address and prices of each that stays."""
    values = {**weaker, **stronger}
    if "models" in stronger and (known := weaker.get("models")):
        main = {model: spec for model, spec in known.items() if model == values.get("model")}
        values["models"] = main | {model: known.get(model, {}) | spec for model, spec in stronger["models"].items()}
    return values


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    names = {f"RLMLOG_{key.upper()}": key for key in KEYS}
    for name in environ.keys() - names.keys():
        # Other programs' variables may share the prefix, so only a near miss is refused.
        if name.startswith("RLMLOG_") and (close := difflib.get_close_matches(name, names, 1, 0.9)):
            raise BadSettings(f"unknown setting {name} in the environment: did you mean {close[0]}?")
    return {
        key: environ[name] for name, key in names.items() if environ.get(name) or (name in environ and "append" in key)
    }


def _from_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path, "the settings file", _MAX_FILE))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadSettings(f'{path} is not valid TOML: {error}. Write each setting as key = "value"') from None
    if "api_key" in values:
        raise BadSettings(f"{path} holds api_key: keys are not settings, so put it in RLMLOG_API_KEY")
    settings.refuse_unknown(values, KEYS, f" in {path}")
    return values


def _normal(values: Mapping[str, Any], base: str) -> dict[str, Any]:
    """Lists as lists, models as a table, and paths absolute, taken from where they were written."""

    def absolute(path: Any) -> Any:
        given = isinstance(path, str | os.PathLike)
        return os.path.abspath(os.path.join(base, os.path.expanduser(path))) if given else path

    normal = {key: _from_text(key, value) if isinstance(value, str) else value for key, value in values.items()}
    if isinstance(normal.get("skills"), list | tuple):
        normal["skills"] = [absolute(path) for path in normal["skills"]]
    if "cwd" in normal:
        normal["cwd"] = absolute(normal["cwd"])
    if "models" in normal:
        table = settings.model_table(normal["models"])
        if not isinstance(table, Mapping) or not all(isinstance(spec, Mapping) for spec in table.values()):
            raise BadSettings('models is a list of names, or a table for each, as in [models."openai/local"]')
        normal["models"] = {model: dict(spec) for model, spec in table.items()}
    return normal


def _from_text(key: str, text: str) -> Any:
    if key.endswith("append_to_system_prompt"):
        return text
    text = text.strip()
    if key in (*LIST_KEYS, "mcp_servers") and text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise BadSettings(f"{key} starts like JSON but is not valid: separate its items with commas") from None
    if key in LIST_KEYS:
        return [item.strip() for item in text.split(",") if item.strip()]
    if key.startswith("max_") and text.lower() == "none":
        return None
    return text.replace("_", "") if key != "cwd" and text.replace("_", "").isdecimal() else text
