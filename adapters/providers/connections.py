"""Connections to one endpoint. They keep no cookie, and read no credentials from the environment."""

import asyncio
import importlib
import ipaddress
import os
import ssl
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from typing import Any

import aiohttp
import certifi
from aiohttp.connector import Connection
from yarl import URL

from rlmlog.core.errors import BadSettings

CONNECT_SECONDS = 30
# A request is lost if it meets the server closing an idle connection: commonly after 5 s, and at the soonest after 2.
# Only a TLS connection is worth keeping for longer.
_IDLE_SECONDS = {"http": 1, "https": 4}
_TRIAL_SECONDS = 0.25


class _Response(aiohttp.ClientResponse):
    transport: asyncio.Transport | None

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        self.transport = connection.transport
        return await super().start(connection)


class HttpClients:
    """Some local servers, such as llama.cpp, close a connection after a stream without saying so, which loses the
    next request sent on it. So without TLS, connections are reused only after one has been seen to stay open.
    """

    def __init__(self, url: URL) -> None:
        is_secure = url.scheme == "https"
        self._tls = _tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")) if is_secure else True
        self._idle_seconds, self._proxy = _IDLE_SECONDS[url.scheme], _proxy(url)
        self._connector: Any = aiohttp.TCPConnector
        if self._proxy and self._proxy.scheme.startswith("socks"):
            try:
                socks = importlib.import_module("aiohttp_socks")
            except ImportError:
                raise BadSettings("a SOCKS proxy is set: run pip install aiohttp-socks, or unset ALL_PROXY") from None
            self._connector = partial(socks.ProxyConnector.from_url, str(self._proxy).replace("socks5h:", "socks5:"))
            self._proxy = None
        self._clients: dict[bool, aiohttp.ClientSession] = {}
        self._reuses = self._was_tried = is_secure

    @asynccontextmanager
    async def post(self, url: URL, data: Any, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        is_trial, self._was_tried = not self._was_tried, True
        answered: Any = None
        try:
            client = self._client(self._reuses or is_trial)
            async with client.post(url, data=data, headers=headers, allow_redirects=False) as response:
                yield response
            answered = response if response.status < 300 else None
        finally:
            if is_trial and answered:
                asyncio.get_running_loop().call_later(_TRIAL_SECONDS, self._end_trial, answered.transport)
            elif is_trial:
                self._was_tried = False

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    def _end_trial(self, transport: asyncio.Transport | None) -> None:
        self._reuses = transport is not None and not transport.is_closing()

    def _client(self, reuses: bool) -> aiohttp.ClientSession:
        if reuses not in self._clients:
            reuse = {"keepalive_timeout": self._idle_seconds} if reuses else {"force_close": True}
            self._clients[reuses] = aiohttp.ClientSession(
                connector=self._connector(limit=0, ssl=self._tls, **reuse),
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                response_class=_Response,
            )
        return self._clients[reuses]


@cache
def _tls(file: str | None, folder: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=file or (None if folder else certifi.where()), capath=folder or None)
    except OSError as error:
        raise BadSettings(f"cannot load certificates ({error}): check SSL_CERT_FILE and SSL_CERT_DIR") from None


def _proxy(url: URL) -> URL | None:
    if _is_local(url.host or "") or urllib.request.proxy_bypass(url.raw_authority):
        return None
    proxies = urllib.request.getproxies()
    if not (given := proxies.get(url.scheme) or proxies.get("all")):
        return None
    with suppress(ValueError):
        proxy = URL(given if "://" in given else f"http://{given}")
        if proxy.host and proxy.port != 0 and proxy.scheme.startswith(("http", "socks")):
            return proxy
    raise BadSettings("the proxy is not a valid URL: check HTTPS_PROXY, HTTP_PROXY and ALL_PROXY")


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
