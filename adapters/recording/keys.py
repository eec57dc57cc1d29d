"""The credentials in a request, which must stay off the log."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

import httpx2

from rlmlog.adapters.providers.request_repair import Json

_NAME_OF_A_KEY = re.compile(
    "authorization|(?<!idempotency-)(?<!cache_)key$|token$|secret|password|connection_string", re.I
)
_HOLDS_ONLY_KEYS = ("headers", "extra_headers")
_CONVERSATION = ("messages", "input", "contents", "metadata")
_DEEPEST = 8


def keys_of(request: httpx2.Request) -> list[str]:
    named = (*request.headers.items(), *request.url.params.items())
    values = [value.rpartition(" ")[2] for name, value in named if _NAME_OF_A_KEY.search(name)]
    return list(filter(None, [*values, request.url.password]))


def keys_in(payload: Json) -> list[str]:
    """Those for MCP servers, connectors and data sources travel in the body, beside the conversation."""
    settings = {name: value for name, value in payload.items() if name not in _CONVERSATION}
    return [key.rpartition(" ")[2] if key.lower().startswith(("bearer ", "basic ")) else key for key in _keys(settings)]


def _keys(value: Any, name: str = "", depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        if _NAME_OF_A_KEY.search(name):
            yield value
        elif name.endswith("url"):
            yield from (one for _, one in parse_qsl(value.partition("?")[2]))
            yield from re.findall(r"://[^/:@]*:([^/@]+)@", value)
    elif isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from _keys(item, name, depth + 1)
    elif isinstance(value, dict) and depth < _DEEPEST and "properties" not in value:  # That is a tool's schema.
        for key, item in value.items():
            is_a_key = name in _HOLDS_ONLY_KEYS or (key == "value" and "secret" in name)
            yield from _keys(item, "key" if is_a_key else key, depth + 1)
