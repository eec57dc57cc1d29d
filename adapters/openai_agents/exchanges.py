"""One HTTP request of the OpenAI client. Its reply has what the SDK drops: the model, the tier and the whole usage."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from rlmlog.adapters.providers.failures import usage_of_refusal
from rlmlog.core.usage import NOTHING, Usage

Json = dict[str, Any]

_PAID_PATHS = (
    *("/completions", "/responses", "/responses/compact", "/embeddings", "/videos"),
    *("/images/generations", "/images/edits", "/images/variations"),
    *("/audio/speech", "/audio/transcriptions", "/audio/translations"),
)
_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout")
"""By name, as the client takes both httpx and httpx2."""


class _Asked(msgspec.Struct):
    model: str | None = None
    service_tier: str | None = None


def is_paid(request: Any) -> bool:
    return bool(request.method == "POST" and request.url.path.rstrip("/").endswith(_PAID_PATHS))


class Exchange:
    def __init__(self, request: Any) -> None:
        self.path: str = request.url.path.rstrip("/")
        self.asked = _Asked()
        with suppress(ValueError, RuntimeError):  # An upload has no JSON.
            self.asked = msgspec.json.decode(request.content, type=_Asked)
        self._response: Any = None
        self._chunks: list[bytes] = []
        self._failure: str | None = None
        self._read_to_end = False

    def failed(self, error: BaseException) -> None:
        self._failure = type(error).__name__

    def answered(self, response: Any) -> None:
        """A body that is still to come is copied as its reader takes it."""
        self._response = response
        if response.is_closed:
            self._read_to_end = True
            return
        read, read_async = response.iter_bytes, response.aiter_bytes

        def copied(*args: Any, **kwargs: Any) -> Iterator[bytes]:
            for chunk in read(*args, **kwargs):
                self._chunks.append(chunk)
                yield chunk
            self._read_to_end = True

        async def copied_async(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
            chunks = read_async(*args, **kwargs)
            try:
                async for chunk in chunks:
                    self._chunks.append(chunk)
                    yield chunk
                self._read_to_end = True
            finally:
                await chunks.aclose()

        response.iter_bytes, response.aiter_bytes = copied, copied_async

    @property
    def is_over(self) -> bool:
        return self._failure is not None or (self._response is not None and self._response.is_closed)

    def refusal(self) -> Usage | None:
        """What it cost, if the server was not reached or answered with an error."""
        if self._failure in _NEVER_SENT:
            return NOTHING
        if self._response is None or self._response.is_success:
            return None
        return usage_of_refusal(self._response.status_code, self._body().decode(errors="replace"))

    def reply(self) -> tuple[Json, bool]:
        """The reply, or a stream's last event with usage; and whether its counts are final."""
        body = self._body()
        if body.lstrip().startswith(b"{"):
            return _object(body), self._read_to_end
        is_whole = self._read_to_end
        for line in reversed(body.splitlines()):
            data = line.removeprefix(b"data:").strip()
            is_whole |= data == b"[DONE]"
            if b'"usage"' in data:
                event = _object(data)
                if isinstance(response := event.get("response"), dict) and response.get("usage"):
                    return response, True
                if isinstance(groq := event.get("x_groq"), dict):
                    event["usage"] = event.get("usage") or groq.get("usage")
                if event.get("usage"):
                    # Some servers give running totals. The last comes with no more of the reply.
                    choices = event["choices"] if isinstance(event.get("choices"), list) else []
                    return event, is_whole or all(type(one) is dict and one.get("finish_reason") for one in choices)
        return {}, is_whole

    def _body(self) -> bytes:
        with suppress(RuntimeError):  # It was streamed.
            return bytes(self._response.content) if self._response is not None else b""
        return b"".join(self._chunks)


def _object(data: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(data), dict):
            return found
    return {}
