"""Finding the secrets in a session's environment and settings, so that its log never holds them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import filterfalse, pairwise
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from rlmlog.adapters.config.sources import Config
from rlmlog.core.errors import BadSettings
from rlmlog.core.masking import has_a_long_number, is_guessable, is_made_of_words

_SECRET_NAME = re.compile(
    r"(API_?KEYS?|(ACCESS|ADMIN|MASTER|OPENAI|PRIVATE|SECRET)_KEY|(^|_)(TOKEN|SECRET|PASS|PAT)|PASSW(OR)?D|PASSPHRASE"
    r"|AUTH_?TOKEN|_PWD|BEARER_TOKEN_\w+|SECRET_KEY_BASE)(_?\d+)?$",
    re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile("key|token|secret|password|sig|code", re.IGNORECASE)
# Many such variables hold a path or a plain word instead.
_PERHAPS_SECRET_NAME = re.compile("(^|_)(KEY|AUTH|AUTHORIZATION|COOKIE|CREDENTIALS?)$", re.IGNORECASE)
_URL_TOKEN = re.compile(r"(?:://(?=[^/:@\s]+@)|://[^/\s]+/t/)([^/:@\s]+)")
"""In place of a user's name, or in a conda channel's path."""
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def secrets_of_url(url: str) -> list[str]:
    parts = urlsplit(url)
    password = parts.password or parts.username or ""
    in_query = [value for name, value in parse_qsl(parts.query) if _SECRET_PARAMETER.search(name)]
    return list(filter(None, [password, unquote(password), *in_query]))


def secrets_of(config: Config) -> set[str]:
    values = {config.environ.get(route.api_key_env or "", "").strip() for route in config.routes.values()}
    values.update(in_variables(config.environ, inherited=True))
    values.update(_in_headers(config.headers), in_variables(config.kernel_env))
    values.update(secret for route in config.routes.values() for secret in _in_headers(route.headers))
    values.update(secret for server in config.mcp_servers.values() for secret in secrets_of_server(server))
    return (values | {config.api_key or ""}) - {""}


def secrets_of_server(server: Mapping[str, Any]) -> set[str]:
    """What looks secret in an MCP server's settings, which need not be valid."""

    def table(key: str) -> dict[str, str]:
        given = server.get(key)
        return {name: str(value) for name, value in given.items()} if isinstance(given, dict) else {}

    found = {*_in_headers(table("headers")), *in_variables(table("env"))}
    if isinstance(arguments := server.get("args"), list | tuple):
        words = [word for argument in arguments for word in str(argument).split("=", 1)]
        for name, value in pairwise(["", *words]):
            found.update(in_variables({name.replace("-", "_"): value}))
    with suppress(ValueError):
        found.update(secrets_of_url(str(server.get("url", ""))))
    return found - {""}


def _in_headers(headers: Mapping[str, str]) -> Iterator[str]:
    for header, value in headers.items():
        if any(word in header.lower() for word in ("auth", "key", "token", "secret", "cookie")):
            yield from (value, value.rpartition(" ")[2])


def in_variables(variables: Mapping[str, str], *, inherited: bool = False) -> Iterator[str]:
    """The whole `inherited` environment has more names that only look secret than one that was stated for a purpose."""
    for name, given in variables.items():
        value = given.strip()
        is_a_name = inherited and is_made_of_words(value) and ("/" in value or not has_a_long_number(value))
        looks_like_a_key = not (is_a_name or value.startswith(("/", "~", "./")))
        if _SECRET_NAME.search(name) or (looks_like_a_key and _PERHAPS_SECRET_NAME.search(name)):
            yield value
        elif name.endswith("_BASE_URL"):
            with suppress(ValueError):
                yield from secrets_of_url(value)
        for password in _URL_PASSWORD.findall(value):
            yield from (password, unquote(password))
        yield from filterfalse(is_guessable, _URL_TOKEN.findall(value))


def check_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise BadSettings(f"{name!r:.60} cannot be an environment variable: remove any = from its name, and NUL")
