"""What a session's kernels and its log must never see."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from rlmlog.adapters.config.sources import Config
from rlmlog.core.errors import BadSettings
from rlmlog.runtime.log.journal import SHORTEST_SECRET

_SECRET_NAME = re.compile(
    r"(API_?KEYS?|(ACCESS|ADMIN|MASTER|OPENAI|PRIVATE|SECRET)_KEY|(^|_)(TOKEN|SECRET)|PASSWORD|BEARER_TOKEN_\w+)(_?\d+)?$",
    re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile("key|token|secret|password|sig|code", re.IGNORECASE)
# Further names, for the few variables that are stated for a server or a kernel. In the whole environment these would
# match too much.
_CREDENTIAL_NAME = re.compile("(^|_)(KEY|PAT|PASS|PASSWD|AUTH|AUTHORIZATION|COOKIE|CREDENTIALS?)$", re.IGNORECASE)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
# A password such as "postgres" may well be part of these, and no cell works without them.
_ESSENTIAL = re.compile(r"\w*PATH|HOME|USER|LOGNAME|PWD|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def secret_names(environ: Mapping[str, str]) -> list[str]:
    """The variables to hide from kernels, and whose values to mask in logs."""
    return [
        name
        for name, value in environ.items()
        if _SECRET_NAME.search(name) or (name.endswith("_BASE_URL") and re.search("[@?]", value))
    ]


def secrets_of_url(url: str) -> list[str]:
    parts = urlsplit(url)
    password = parts.password or parts.username or ""
    in_query = [value for name, value in parse_qsl(parts.query) if _SECRET_PARAMETER.search(name)]
    return list(filter(None, [password, unquote(password), *in_query]))


def secrets_of(config: Config) -> set[str]:
    names = [*secret_names(config.environ), *(route.api_key_env or "" for route in config.routes.values())]
    values = {config.environ.get(name, "").strip() for name in names}
    values.update(_in_headers(config.headers), _in_variables(config.kernel_env))
    values.update(secret for server in config.mcp_servers.values() for secret in secrets_of_server(server))
    return (values | {config.api_key or ""}) - {""}


def secrets_of_server(server: Mapping[str, Any]) -> set[str]:
    """What looks secret in an MCP server's settings, which need not be valid."""

    def table(key: str) -> dict[str, str]:
        given = server.get(key)
        return {name: str(value) for name, value in given.items()} if isinstance(given, dict) else {}

    found = {*_in_headers(table("headers")), *_in_variables(table("env"))}
    if isinstance(arguments := server.get("args"), list | tuple):
        words = [word for argument in arguments for word in str(argument).split("=", 1)]
        for name, value in pairwise(["", *words]):
            found.update(_in_variables({name.replace("-", "_"): value}))
    with suppress(ValueError):
        found.update(secrets_of_url(str(server.get("url", ""))))
    return found - {""}


def _in_headers(headers: Mapping[str, str]) -> Iterator[str]:
    for header, value in headers.items():
        if any(word in header.lower() for word in ("auth", "key", "token", "secret", "cookie")):
            yield from (value, value.rpartition(" ")[2])


def _in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    secret = secret_names(variables)
    for name, value in variables.items():
        if name in secret or _CREDENTIAL_NAME.search(name):
            yield value.strip()
        yield from _URL_PASSWORD.findall(value)


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _HEADER.fullmatch(f"{name}:{value.strip()}"):
            raise BadSettings(f"header {name!r:.60} must be one line of ASCII")


def check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise BadSettings(f"{name!r:.60} cannot be an environment variable: remove any = from its name, and NUL")


def kernel_environment(config: Config, secrets: Iterable[str]) -> dict[str, str]:
    """The user's environment without rlmlog's own variables, and without any that is or holds a secret."""
    hidden = {*secret_names(config.environ), *(route.api_key_env for route in config.routes.values())}
    telling = [secret for secret in secrets if len(secret) >= SHORTEST_SECRET]

    def withheld(name: str, value: str) -> bool:
        if name in hidden or name.startswith("RLMLOG_"):
            return True
        return not _ESSENTIAL.fullmatch(name) and any(secret in value for secret in telling)

    environ = config.environ.items()
    inherited = {name: value for name, value in environ if name in config.pass_env or not withheld(name, value)}
    return inherited | config.kernel_env
