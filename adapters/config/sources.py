"""Gathering settings: flags or keywords beat the file, which beats the environment."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any

import msgspec

from rlmlog.adapters.config.options import OPTIONS, AllSettings, Route
from rlmlog.adapters.config.text_files import read_text
from rlmlog.core import settings
from rlmlog.core.errors import BadSettings

_MAX_FILE = 2**20
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
_OUR_HEADERS = ("content-length", "transfer-encoding")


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
    file: str | None = None
    overridden: tuple[str, ...] = ()
    """The stated keys that the file or the environment has too."""

    def __repr__(self) -> str:
        return f"Config({self.given!r})"


def configure(
    stated: Mapping[str, Any], file: str | os.PathLike[str] | None = None, environ: Mapping[str, str] | None = None
) -> Config:
    """A value of None in `stated` lifts a limit."""
    environ = dict(os.environ if environ is None else environ)
    settings.refuse_unknown(stated, OPTIONS)
    values = _normal(_from_environment(environ), os.curdir)
    if "approve" in values and not settings.checked(AllSettings, {"approve": values["approve"]}).approve:
        del values["approve"]  # That is the default, and a stray variable must not lift a session's approvals.
    if file is not None:
        values = laid_over(values, _normal(_from_file(file), os.path.dirname(file)))
    overridden = tuple(key for key in stated if key in values)
    values = laid_over(values, _normal(stated, os.curdir))
    whole = settings.checked(AllSettings, values)
    routes = {
        model: Route(spec.pop("base_url", None), spec.pop("api_key_env", None), spec.pop("headers", {}))
        for model, spec in values.get("models", {}).items()
    }
    for headers in (whole.headers, *(route.headers for route in routes.values())):
        check_headers(headers)
    return Config(
        given={key: value for key, value in values.items() if OPTIONS[key].recorded},
        base_url=whole.base_url,
        headers=whole.headers,
        routes=routes,
        pass_env=whole.pass_env,
        mcp_servers=whole.mcp_servers,
        environ=environ,
        file=None if file is None else os.path.abspath(file),
        overridden=overridden,
    )


def laid_over(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """A stronger `models` says which models there are, and keeps the address and prices of each that stays."""
    values = {**weaker, **stronger}
    if "models" in stronger and (known := weaker.get("models")):
        main = {model: spec for model, spec in known.items() if model == values.get("model")}
        values["models"] = main | {model: known.get(model, {}) | spec for model, spec in stronger["models"].items()}
    return values


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    names = {f"RLMLOG_{key.upper()}": key for key in OPTIONS}
    for name in environ.keys() - names.keys():
        # Other programs' variables may share the prefix, so only a near miss is refused.
        if name.startswith("RLMLOG_") and (close := difflib.get_close_matches(name, names, 1, 0.9)):
            raise BadSettings(f"unknown setting {name} in the environment: did you mean {close[0]}?")
    stated = {key: environ[name] for name, key in names.items() if name in environ}
    return {key: text for key, text in stated.items() if text or OPTIONS[key].is_prose}


def _from_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path, "the settings file", _MAX_FILE))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadSettings(f'{path} is not valid TOML: {error}. Write each setting as key = "value"') from None
    if "api_key" in values:
        raise BadSettings(f"{path} holds api_key: keys are not settings, so put it in RLMLOG_API_KEY")
    settings.refuse_unknown(values, OPTIONS, f" in {path}")
    return values


def _normal(values: Mapping[str, Any], base: str) -> dict[str, Any]:
    """Lists as lists, models as a table, and paths absolute, taken from where they were written."""
    normal = {key: OPTIONS[key].value(value, base) for key, value in values.items()}
    if "models" in normal:
        table = settings.model_table(normal["models"])
        if not isinstance(table, Mapping) or not all(isinstance(spec, Mapping) for spec in table.values()):
            raise BadSettings('models is a list of names, or a table for each, as in [models."openai/local"]')
        normal["models"] = {model: dict(spec) for model, spec in table.items()}
    return normal


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}:{value.strip()}"):
            raise BadSettings(f"header {name!r:.60} must be one line of ASCII")
        if name.lower() in _OUR_HEADERS:
            raise BadSettings(f"header {name} follows from the request: leave it out")
