"""The provider of a session: sends each request to its model's endpoint, once."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Self, cast

import httpx
from httpx_sse import EventSource

from rlmlog.adapters.providers.connections import Transports
from rlmlog.adapters.providers.endpoints import Endpoint
from rlmlog.adapters.providers.failures import classify, describe, may_have_been_served, retry_after
from rlmlog.adapters.providers.reader import ReplyReader
from rlmlog.adapters.providers.rendering import render
from rlmlog.adapters.providers.spec import split_model
from rlmlog.core import missing
from rlmlog.core.errors import BadSettings
from rlmlog.core.ports.provider import ProviderError, Reply, Request
from rlmlog.core.usage import NOTHING, UNKNOWN

MAX_STREAM_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**16
MAX_MESSAGE = 600
CONNECT_SECONDS = 30
# Reading a stream to its end lets the connection be used again, which is worth only a short wait.
DRAIN_SECONDS = 0.25


class Router:
    """A `Provider` for the models in `endpoints`, by `provider/id`. Leaving it closes its connections."""

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._pools: dict[str, Transports] = {}
        self._routes = {model: _Route(model, endpoint, self._pools) for model, endpoint in endpoints.items()}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for pool in self._pools.values():
            await pool.close()

    def render(self, request: Request) -> bytes:
        return render(request)

    async def send(self, model: str, body: bytes, *, stall_seconds: float, on_text: Callable[[str], None]) -> Reply:
        route = self._routes.get(model)
        if route is None:
            raise ProviderError("refused", f"{model} has no endpoint: add it to the models setting", NOTHING)
        try:
            return await _Attempt(route, body, stall_seconds, on_text).run()
        except ProviderError as error:
            failed = ProviderError(error.failure, route.explain(str(error)), error.usage, error.retry_after)
            failed.terms = error.terms
        raise failed  # Outside the handler, so that the unmasked error is not its context.


class _Route:
    def __init__(self, model: str, endpoint: Endpoint, pools: dict[str, Transports]) -> None:
        self.model, self.endpoint = model, endpoint
        self.provider = split_model(model)[0]
        try:
            root = httpx.URL(endpoint.url)
            self.url = httpx.URL(endpoint.address + self.provider.path, query=root.query or None)
        except (httpx.InvalidURL, ValueError):
            raise BadSettings(f"{endpoint.address} is not a valid URL: check base_url") from None
        self.headers = httpx.Headers({"content-type": "application/json", "user-agent": "rlmlog"})
        self.headers.update({"accept": "text/event-stream, application/json", "accept-encoding": "identity"})
        if root.scheme == "http":
            # llama.cpp closes a connection after a stream without saying so, and a request sent on it is lost.
            # Without TLS a new one costs little.
            self.headers["connection"] = "close"
        if root.userinfo:
            self.headers["authorization"] = "Basic " + b64encode(f"{root.username}:{root.password}".encode()).decode()
        self.headers.update(self.provider.headers(None if "authorization" in endpoint.headers else endpoint.key))
        self.headers.update(endpoint.headers)
        if endpoint.address not in pools:
            pools[endpoint.address] = Transports(self.url)
        self.connections = pools[endpoint.address]

    def explain(self, message: str) -> str:
        """One printable line, without the secrets that servers echo."""
        for secret in self.endpoint.secrets:
            if len(secret) > 3:  # A shorter one is a dummy, and masking it would garble the words.
                message = message.replace(secret, "[secret]")
        printable = "".join(letter if letter.isprintable() else " " for letter in message[:MAX_MESSAGE])
        return f"{self.model} at {self.endpoint.address} {' '.join(printable.split())}"


class _Bounded(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, reader: ReplyReader) -> None:
        self.stream, self.reader = stream, reader

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self.stream:
            size += len(chunk)
            if size > MAX_STREAM_BYTES:
                raise self.reader.too_large()
            yield chunk

    async def aclose(self) -> None:
        await self.stream.aclose()


class _Attempt:
    def __init__(self, route: _Route, body: bytes, stall_seconds: float, on_text: Callable[[str], None]) -> None:
        self.route, self.body, self.stall_seconds, self.on_text = route, body, stall_seconds, on_text
        self.reader = route.provider.reader(body, route.provider.call_id)
        self.deadline = asyncio.timeout(stall_seconds)
        self.sent = False
        self.refusal: httpx.Response | None = None
        self.refusal_body = b""

    async def run(self) -> Reply:
        problem = "ended its reply early"
        try:
            async with self.deadline, self.route.connections.exchange(self._request()) as response:
                await (self._read_reply(response) if response.is_success else self._read_refusal(response))
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            problem = f"broke off its reply: {cause}" if self.sent else f"could not be reached: {cause}"
        except TimeoutError:
            if not self.deadline.expired():
                raise
            problem = f"sent no content for {self.stall_seconds:g} s (stall_seconds)"
        if self.refusal is not None:
            raise self._refused(self.refusal)
        if not self.sent:
            raise ProviderError("transient", problem, NOTHING)
        if not self.reader.is_whole():
            raise self.reader.failure("transient", problem)
        return self.reader.reply()

    def _request(self) -> httpx.Request:
        async def content() -> AsyncIterator[bytes]:
            self.sent = True
            yield self.body

        headers = {**self.route.headers, "content-length": str(len(self.body))}
        extensions = {"timeout": {"connect": CONNECT_SECONDS}}
        return httpx.Request("POST", self.route.url, headers=headers, content=content(), extensions=extensions)

    async def _read_reply(self, response: httpx.Response) -> None:
        response.stream = _Bounded(cast(httpx.AsyncByteStream, response.stream), self.reader)
        response.encoding = "utf-8-sig"
        if "text/event-stream" not in response.headers.get("content-type", ""):
            await response.aread()
            self._take(response.text)
            return
        async with aclosing(EventSource(response).aiter_sse()) as events:
            async for event in events:
                if not self.reader.ended:
                    self._take(event.data)

    def _take(self, data: str) -> None:
        size = self.reader.size
        if text := self.reader.take(data):
            self.on_text(text)
        if self.reader.ended or self.reader.size > size:
            wait = DRAIN_SECONDS if self.reader.ended else self.stall_seconds
            with suppress(RuntimeError):  # The deadline has just passed, and its cancellation is on the way.
                self.deadline.reschedule(asyncio.get_running_loop().time() + wait)

    async def _read_refusal(self, response: httpx.Response) -> None:
        self.refusal = response
        async for chunk in response.aiter_bytes():
            self.refusal_body += chunk
            if len(self.refusal_body) > MAX_ERROR_BYTES:
                return

    def _refused(self, response: httpx.Response) -> ProviderError:
        status, body = response.status_code, self.refusal_body.decode(errors="replace")
        if status < 400:
            message = "redirects are not followed, so set base_url to the final address"
        else:
            message = describe(body) or response.reason_phrase
        hint = " (check the model's id and base_url)" if status == 404 else ""
        wait = retry_after(response.headers)
        usage = UNKNOWN.lacking(missing.GATEWAY) if may_have_been_served(status, body) else NOTHING
        return ProviderError(classify(status, body), f"answered HTTP {status}{hint}: {message}", usage, wait)
