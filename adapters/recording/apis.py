"""Which requests are model calls, and how the reply to each is read."""

import json
import re
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx2

from rlmlog.adapters.providers.anthropic import MessagesReader
from rlmlog.adapters.providers.openai import ChatReader
from rlmlog.adapters.providers.reader import ReplyReader
from rlmlog.adapters.providers.request_repair import Json, encode
from rlmlog.adapters.providers.responses import ResponsesReader
from rlmlog.adapters.recording.readers import GeminiReader, UsageReader
from rlmlog.core.metering import fact
from rlmlog.core.usage import Terms
from rlmlog.runtime.pricing.costs import HOST

_READERS: dict[str, tuple[str, type[ReplyReader]]] = {
    "/chat/completions$": ("openai", ChatReader),
    "/responses$": ("openai", ResponsesReader),
    "(?<!/threads)/[^/]+/messages$|^/messages$|/anthropic/models/.*[rR]awPredict$": ("anthropic", MessagesReader),
    ":(streamG|g)enerateContent$": ("google", GeminiReader),
}
_FREE = re.compile(
    r"/(count[-_]tokens(:rawPredict)?|input_tokens|moderations|tokenize|assistants)$|:(count|compute)Tokens$"
)
# These are paid for, and need name no model, or not in JSON.
_PAID = re.compile(r"/(batches|runs|submit_tool_outputs|interactions|videos|images/\w+|audio/\w+|batchPredictionJobs)$")
_OTHER_MODEL_APIS = re.compile(
    r"(?i)/(completions|compact|rerank|chat|generate)$|embed\w*$|:\w*predict$|/model/.*/(invoke|converse)"
)
_MODEL_IN_PATH = re.compile(r"/(?:models|tunedModels|endpoints)/([^/:]+):\w+$|/(?:model|deployments)/([^/]+)/")
_MODEL_IN_FORM = re.compile(rb'name="model"\r\n\r\n([^\r]{1,200})')
_ANY_CALL_ID = re.compile("[!-~]{1,256}")


class ModelRequest(NamedTuple):
    path: str
    body: bytes
    payload: Json
    model: str
    terms: Terms
    reader_type: type[ReplyReader]
    purpose: str
    is_told: bool = False
    """Its turns are in the transcript already."""
    hides_usage: bool = False
    """The usage in the reply is one that the caller did not ask for."""

    @property
    def is_a_turn(self) -> bool:
        return self.purpose == "turn"

    @property
    def is_surely_paid(self) -> bool:
        """Another service may also take a field that is named `model`."""
        return self.reader_type is not UsageReader or bool(
            _PAID.search(self.path) or _OTHER_MODEL_APIS.search(self.path)
        )

    @property
    def limits(self) -> Json:
        """The settings that bound its cost."""
        google = self.payload.get("generationConfig")
        google = google if isinstance(google, dict) else {}
        given = {"max_tokens": google.get("maxOutputTokens"), "n": google.get("candidateCount")} | self.payload
        return given | ({"max_tokens": 1} if "embed" in self.path.lower() else {})

    def reader(self) -> ReplyReader:
        # Without the request, as a reader would rename a tool call whose id is in it.
        return self.reader_type(encode(_settings(self.payload, self.body)), _ANY_CALL_ID)


def _settings(payload: Json, body: bytes) -> Json:
    """What a reader needs of a request: the terms that it asked for."""
    asked: Json = {name: payload[name] for name in ("service_tier", "speed") if name in payload}
    is_hourly = bool(re.search(rb'"ttl": ?"1h"', body))
    return {**asked, "messages": [], **({"cache_control": {"ttl": "1h"}} if is_hourly else {})}


def may_be_paid(request: httpx2.Request) -> bool:
    """Any other request is not read, as it may be an upload or a login."""
    path, is_json = request.url.path.rstrip("/"), "json" in request.headers.get("content-type", "")
    return request.method == "POST" and not _FREE.search(path) and bool(is_json or _PAID.search(path))


def model_request(request: httpx2.Request, body: bytes) -> ModelRequest | None:
    """None for a request that costs nothing."""
    url, payload = request.url, {}
    path = url.path.rstrip("/")
    with suppress(ValueError, RecursionError):
        payload = found if isinstance(found := json.loads(body), dict) else {}
    name = _model_name(path, payload, body)
    if not (name or _PAID.search(path) or path.endswith(("/responses", "/chat/completions"))):
        return None
    known = (entry for pattern, entry in _READERS.items() if re.search(pattern, path))
    maker, reader = next(known, ("google" if ":" in path and "/models/" in path else "openai", UsageReader))
    purpose = fact(re.split("[/:]", path)[-1] or "call") if reader is UsageReader else "turn"
    terms: Terms = {HOST: f"{url.scheme}://{url.netloc.decode()}"}
    return ModelRequest(path, body, payload, f"{maker}/{fact(name or 'unknown')}", terms, reader, purpose)


def _model_name(path: str, payload: Json, body: bytes) -> Any:
    if isinstance(payload.get("model"), str):
        return payload["model"].removeprefix("models/")
    if found := _MODEL_IN_PATH.search(path):
        return unquote(found[1] or found[2])
    return (named := _MODEL_IN_FORM.search(body)) and named[1].decode(errors="replace")


def with_a_fixed_boundary(request: httpx2.Request, body: bytes) -> bytes:
    """A form's parts are parted by a random text, with which no two requests would be the same."""
    kind, found, boundary = request.headers.get("content-type", "").partition("; boundary=")
    if not found:
        return body
    parts = body.split(b"--" + boundary.strip('"').encode())
    fixed = blake2b(b"".join(parts), digest_size=16).hexdigest()
    request.headers["content-type"] = f"{kind}{found}{fixed}"
    return (b"--" + fixed.encode()).join(parts)


def asking_for_usage(call: ModelRequest, request: httpx2.Request) -> ModelRequest | None:
    """A Chat Completions stream has no usage unless it is asked for. None if this request needs no change."""
    options = call.payload.get("stream_options") or {}
    if call.reader_type is not ChatReader or not call.payload.get("stream") or not isinstance(options, dict):
        return None
    if options.get("include_usage") or request.headers.get("authorization", "").startswith("AWS4"):  # That signs it.
        return None
    return call._replace(
        body=encode(call.payload | {"stream_options": options | {"include_usage": True}}), hides_usage=True
    )
