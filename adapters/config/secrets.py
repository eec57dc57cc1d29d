"""Where a session's requests may go, and what its kernels and its log must never see."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec

from rlmlog.adapters.config.sources import Config, Route
from rlmlog.adapters.providers.endpoints import Endpoint, resolve_endpoint, secret_names
from rlmlog.core.errors import BadSettings
from rlmlog.runtime.log.journal import SHORTEST_SECRET

# Variables that are stated for a server or a kernel are few, so a wider net is safe than for the whole environment.
_CREDENTIAL_NAME = re.compile("(^|_)(KEY|PAT|PASS|PASSWD|AUTH|AUTHORIZATION|COOKIE|CREDENTIALS?)$", re.IGNORECASE)
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)
# A password such as "postgres" may well be part of these, and no cell works without them.
_ESSENTIAL = re.compile(r"\w*PATH|HOME|USER|LOGNAME|PWD|TMPDIR|VIRTUAL_ENV|CONDA_PREFIX")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def endpoints_for(models: Iterable[str], config: Config, noted: Mapping[str, str]) -> dict[str, Endpoint]:
    """`noted` has the addresses that the session has used. Its transcript goes to another only if base_url says so."""
    found = {}
    for model in models:
        route = config.routes.get(model, Route())
        environ, key = config.environ, config.api_key
        if route.base_url or route.api_key_env:
            environ, key = {name: value for name, value in environ.items() if name != "RLMLOG_API_KEY"}, None
        if route.api_key_env and not (key := environ.get(route.api_key_env)):
            raise BadSettings(f"{model} takes its key from {route.api_key_env}, which is not set")
        base_url = route.base_url or config.base_url
        if noted and base_url is None:
            address = resolve_endpoint(model, None, environ, "unused").address
            known = [noted[model]] if model in noted else list(noted.values())
            if address not in known:
                raise BadSettings(
                    f"this session was sent to {known[0]}, and would now go to {address}: say which with --base-url"
                )
        endpoint = resolve_endpoint(model, base_url, environ, key)
        extra = {} if route.base_url else config.headers
        found[model] = msgspec.structs.replace(endpoint, headers={**endpoint.headers, **extra})
    return found


def secrets_of(config: Config, endpoints: Iterable[Endpoint] = ()) -> set[str]:
    names = [*secret_names(config.environ), *(route.api_key_env or "" for route in config.routes.values())]
    values = {config.environ.get(name, "").strip() for name in names}
    values.update(secret for endpoint in endpoints for secret in endpoint.secrets)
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
        found.update(Endpoint(str(server.get("url", ""))).secrets)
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
