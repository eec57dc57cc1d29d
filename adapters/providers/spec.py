"""The one record that describes a provider. Ours and other packages' are found by the same entry points."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rlmlog.adapters.providers.reader import ReplyReader
from rlmlog.adapters.providers.request_repair import Json
from rlmlog.core.errors import BadSettings
from rlmlog.core.ports.data_shapes import DataShape
from rlmlog.core.ports.entry_points import Plugins
from rlmlog.core.ports.provider import Request


@dataclass(frozen=True, kw_only=True)
class ProviderSpec:
    """Everything that rlmlog knows of the models whose names start with this entry point's name and a slash."""

    url: str
    """The API's root, where no `base_url` is given."""
    key_variable: str | None = None
    """The environment variable with the key for that address. None if it needs no key."""
    token_variable: str | None = None
    """One with a bearer token, which is sent if there is no key."""
    url_variable: str | None = None
    """One that replaces `url`."""
    header_variables: Mapping[str, str] = field(default_factory=dict)
    """Further headers, each with the variable that holds its value."""
    url_suffix: str = ""
    """Added to a root that lacks it."""
    path: str
    """Where requests go, below the root."""
    headers: Callable[[str | None], dict[str, str]]
    """The headers of each request, given the key."""
    call_id: re.Pattern[str]
    """The ids that the API accepts for a tool call. Others are replaced."""
    body: Callable[[str, Request], Json]
    """The request's JSON, given the model's id. Recorded requests are rebuilt with it, so it must never change."""
    reader: type[ReplyReader]
    """Gathers a reply."""
    data_shape: DataShape = field(default_factory=DataShape)
    """Describes `Reply.data` to redaction."""
    other_apis: Mapping[str, "ProviderSpec"] = field(default_factory=dict)
    """By the `api` setting. They share this one's address and key."""


PROVIDERS: Plugins[ProviderSpec] = Plugins(
    "rlmlog.providers", lambda loaded: isinstance(loaded, ProviderSpec), "an rlmlog.plugins.ProviderSpec"
)


def split_model(model: str, api: str | None = None) -> tuple[ProviderSpec, str]:
    """The provider, and the id that it knows the model by."""
    provider, _, name = model.partition("/")
    if provider not in PROVIDERS or not name:
        raise BadSettings(
            f"model {model!r:.80} names no known provider and id: write anthropic/ID for the Messages API, "
            "or openai/ID for OpenAI or, with base_url, any compatible server. "
            f"The installed providers are {', '.join(PROVIDERS.names())}"
        )
    spec = PROVIDERS[provider]
    return spec.other_apis.get(api or "", spec), name
