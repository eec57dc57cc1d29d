"""Where a model's requests go, and with which key."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from rlmlog.adapters.config.options import Route
from rlmlog.adapters.config.secrets import secrets_of_url
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.providers.spec import ProviderSpec, split_model
from rlmlog.core.errors import BadSettings

_VISIBLE_ASCII = re.compile("[!-~]+")


class Endpoint(Struct, frozen=True):
    """`url` is the API's root, such as `https://host/v1`. `stated` says that the user named it."""

    url: str
    key: str | None = None
    headers: Mapping[str, str] = {}
    stated: bool = False
    api: str | None = None

    def __repr__(self) -> str:
        return f"Endpoint({self.address!r})"

    def __rich_repr__(self) -> list[str]:  # type: ignore[override]
        return [self.address]

    @property
    def address(self) -> str:
        """The URL without credentials or query, fit for the log."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower()}{parts.path.rstrip('/')}"

    @property
    def secrets(self) -> tuple[str, ...]:
        """The key and the credentials in the URL, longest first."""
        return tuple(sorted(filter(None, dict.fromkeys([self.key, *secrets_of_url(self.url)])), key=len, reverse=True))


def resolve_endpoint(
    model: str, base_url: str | None, environ: Mapping[str, str], api_key: str | None = None
) -> Endpoint:
    """A key goes only to the address that it was configured with."""
    provider, _ = split_model(model)
    key = _credential(api_key, "api_key")

    def variable(name: str | None) -> str | None:
        return _credential(environ.get(name), name) if name else None

    if base_url is not None:
        return Endpoint(_root(base_url, provider, "base_url"), key or variable("RLMLOG_API_KEY"), stated=True)

    key = key or variable(provider.key_variable)
    headers = {header: value for header, name in provider.header_variables.items() if (value := variable(name))}
    if not key and (key := variable(provider.token_variable)):
        headers["authorization"] = f"Bearer {key}"
    if provider.url_variable and (url := environ.get(provider.url_variable, "").strip()):
        return Endpoint(_root(url, provider, provider.url_variable), key, headers, stated=True)
    if provider.key_variable and not key:
        aside = " (RLMLOG_API_KEY goes only to a base_url)" if environ.get("RLMLOG_API_KEY") else ""
        raise BadSettings(
            f"{model} needs a key{aside}: set {provider.key_variable}, or give base_url for another server"
        )
    return Endpoint(_root(provider.url, provider, f"the provider's url for {model}"), key, headers)


def endpoints_for(models: Iterable[str], config: Config, noted: Mapping[str, str]) -> dict[str, Endpoint]:
    """`noted` has the addresses that the session has used. Its transcript goes to another only if base_url says so."""
    found = {}
    for model in models:
        route = config.routes.get(model, Route())
        environ, key = config.environ, config.api_key
        if route.base_url or route.api_key_env:
            environ, key = {name: value for name, value in environ.items() if name != "RLMLOG_API_KEY"}, None
        if route.api_key_env and not (key := environ.get(route.api_key_env)):
            # What is not written like a variable's name may be the key itself.
            named = re.fullmatch("[A-Z0-9]{1,12}(_[A-Z0-9]{1,12})*", route.api_key_env)
            variable = route.api_key_env if named else "the variable that its api_key_env names"
            raise BadSettings(f"{model} takes its key from {variable}, which is not set")
        base_url = route.base_url or config.base_url
        if noted and base_url is None:
            address = resolve_endpoint(model, None, environ, "unused").address
            known = [noted[model]] if model in noted else list(noted.values())
            if address not in known:
                raise BadSettings(
                    f"this session was sent to {known[0]}, and would now go to {address}: say which with --base-url"
                )
        endpoint = resolve_endpoint(model, base_url, environ, key)
        extra = {
            name.lower(): value.strip()
            for name, value in (({} if route.base_url else config.headers) | route.headers).items()
        }
        found[model] = msgspec.structs.replace(endpoint, headers={**endpoint.headers, **extra})
    return found


def _credential(value: str | None, source: str) -> str | None:
    value = (value or "").strip()
    if value and not _VISIBLE_ASCII.fullmatch(value):
        raise BadSettings(f"{source} holds a space, a line break or a character outside ASCII: copy it again")
    return value or None


def _root(url: str, provider: ProviderSpec, source: str) -> str:
    url = url.strip()
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        # The value is not shown, as it may hold a password.
        raise BadSettings(f"{source} is not an http or https URL: write it like http://localhost:8000/v1")
    # People paste a request's whole URL, and one base_url may serve models of several APIs.
    path = parts.path.rstrip("/").removesuffix(provider.path)
    path = re.sub("/(chat/completions|messages|responses)$", "", path)
    if not path.endswith(provider.url_suffix):
        path += provider.url_suffix
    return parts._replace(path=path, fragment="").geturl()
