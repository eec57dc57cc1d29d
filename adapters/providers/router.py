"""The provider of a session: sends each request to its model's endpoint, once."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Self

import aiohttp
from yarl import URL

from rlmlog.adapters.providers.connections import HttpClients
from rlmlog.adapters.providers.endpoints import Endpoint
from rlmlog.adapters.providers.event_stream import EventStream
from rlmlog.adapters.providers.failures import classify, describe, is_overload, retry_after, usage_of_refusal
from rlmlog.adapters.providers.reader import apart_from_its_thought
from rlmlog.adapters.providers.rendering import render
from rlmlog.adapters.providers.spec import split_model
from rlmlog.core.errors import BadSettings
from rlmlog.core.ports.provider import ProviderError, Reply, Request
from rlmlog.core.usage import NOTHING

MAX_STREAM_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**16
MAX_MESSAGE = 600
# Reading a stream to its end lets the connection be used again, which is worth only a short wait.
DRAIN_SECONDS = 0.25
THINKING_STALLS = 12
"""Hidden thinking may last this many times `stall_seconds`."""


class Router:
    """A `Provider` for the models in `endpoints`, by `provider/id`. Leaving it closes its connections."""

    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._routes = {model: _Route(model, endpoint) for model, endpoint in endpoints.items()}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for route in self._routes.values():
            await route.clients.close()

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
            failed.terms, failed.is_overload = error.terms, error.is_overload
        raise failed  # Outside the handler, so that the unmasked error is not its context.


class _Route:
    def __init__(self, model: str, endpoint: Endpoint) -> None:
        self.model, self.endpoint, self.address = model, endpoint, endpoint.address
        self.provider = split_model(model, endpoint.api)[0]
        try:
            root = URL(endpoint.url)
            self.url = URL(f"{self.address}{self.provider.path}").with_query(root.query)
        except ValueError:
            raise BadSettings(f"{self.address} is not a valid URL: check base_url") from None
        self.clients = HttpClients(self.url)
        headers = {"content-type": "application/json", "user-agent": "rlmlog"}
        headers |= {"accept": "text/event-stream, application/json", "accept-encoding": "identity"}
        if root.user or root.password:
            headers["authorization"] = (
                "Basic " + b64encode(f"{root.user or ''}:{root.password or ''}".encode()).decode()
            )
        of_provider = self.provider.headers(None if "authorization" in endpoint.headers else endpoint.key)
        self.headers = {
            name.lower(): value for name, value in (*headers.items(), *of_provider.items(), *endpoint.headers.items())
        }

    def explain(self, message: str) -> str:
        """One printable line, without the secrets that servers echo."""
        for secret in self.endpoint.secrets:
            if len(secret) > 3:  # A shorter one is a dummy, and masking it would garble the words.
                message = message.replace(secret, "[secret]")
        printable = "".join(letter if letter.isprintable() else " " for letter in message[:MAX_MESSAGE])
        return f"{self.model} at {self.endpoint.address} {' '.join(printable.split())}"


class _Attempt:
    def __init__(self, route: _Route, body: bytes, stall_seconds: float, on_text: Callable[[str], None]) -> None:
        self.route, self.body, self.stall_seconds, self.on_text = route, body, stall_seconds, on_text
        self.reader = route.provider.reader(body, route.provider.call_id)
        self.deadline = asyncio.timeout(stall_seconds)
        self.sent = self.was_thinking = False
        self.content_at: float | None = None
        self.refusal: aiohttp.ClientResponse | None = None
        self.refusal_body = b""

    async def run(self) -> Reply:
        problem, headers = "ended its reply early", {**self.route.headers, "content-length": str(len(self.body))}
        try:
            async with self.deadline, self.route.clients.post(self.route.url, self._content(), headers) as response:
                await (self._read_reply(response) if response.status < 300 else self._read_refusal(response))
        except (aiohttp.ClientError, OSError) as broken:
            cause = str(broken) or type(broken).__name__
            problem = f"broke off its reply: {cause}" if self.sent else f"could not be reached: {cause}"
            if self.deadline.expired():
                problem = f"sent no content for {self.stall_seconds:g} s (stall_seconds)"
        if self.refusal is not None:
            raise self._refused(self.refusal)
        if not self.sent:
            raise ProviderError("transient", problem, NOTHING)
        if not self.reader.is_whole():
            error = self.reader.failure("transient", problem)
            error.is_overload = self.deadline.expired() and not self.reader.size  # It may never have left a queue.
            raise error
        return apart_from_its_thought(self.reader.reply())

    async def _content(self) -> AsyncIterator[bytes]:
        self.sent = True
        yield self.body

    async def _read_reply(self, response: aiohttp.ClientResponse) -> None:
        stream = EventStream() if "text/event-stream" in response.headers.get("content-type", "") else None
        size, whole = 0, []
        async for chunk in response.content.iter_any():
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                raise self.reader.too_large()
            if stream is None:
                whole.append(chunk)
                continue
            for data in stream.feed(chunk):
                if not self.reader.ended:
                    self._take(data)
        if whole:
            self._take(b"".join(whole).decode("utf-8-sig", "replace"))

    def _take(self, data: str) -> None:
        reader, size = self.reader, self.reader.size
        if text := reader.take(data):
            self.on_text(text)
        now = asyncio.get_running_loop().time()
        if reader.size > size or self.content_at is None:
            self.content_at = now
        if reader.ended:
            due = now + DRAIN_SECONDS
        elif reader.is_thinking():
            due = self.content_at + THINKING_STALLS * self.stall_seconds
            due = min(due, now + self.stall_seconds) if reader.pings_while_thinking else due
        elif reader.size > size or self.was_thinking:
            due = now + self.stall_seconds
        else:
            return
        self.was_thinking = reader.is_thinking()
        with suppress(RuntimeError):  # The deadline has just passed, and its cancellation is on the way.
            self.deadline.reschedule(due)

    async def _read_refusal(self, response: aiohttp.ClientResponse) -> None:
        self.refusal = response
        async for chunk in response.content.iter_any():
            self.refusal_body += chunk
            if len(self.refusal_body) > MAX_ERROR_BYTES:
                return

    def _refused(self, response: aiohttp.ClientResponse) -> ProviderError:
        status, body = response.status, self.refusal_body.decode(errors="replace")
        if status < 400:
            message = "redirects are not followed, so set base_url to the final address"
        else:
            message = describe(body) or response.reason or ""
        hint = " (check the model's id and base_url)" if status == 404 else ""
        wait = retry_after(response.headers)
        error = ProviderError(
            classify(status, body), f"answered HTTP {status}{hint}: {message}", usage_of_refusal(status, body), wait
        )
        error.is_overload = is_overload(status, body)
        return error
