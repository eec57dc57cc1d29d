"""Connections to one endpoint. Bare transports follow no redirect, keep no cookie and log no URL."""

import ipaddress
import ssl
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import httpx

from rlmlog.core.errors import BadSettings

# Just under the 5 s after which common servers close an idle connection.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=4)


class Transports:
    """Each call borrows a transport of its own, as the time spent in a shared pool grows with its size squared."""

    def __init__(self, url: httpx.URL) -> None:
        try:
            # Loading the certificates is slow, and plain HTTP needs none.
            tls = httpx.create_ssl_context() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        except OSError as error:
            raise BadSettings(f"cannot load certificates ({error}): check SSL_CERT_FILE and SSL_CERT_DIR") from None
        self._new = partial(httpx.AsyncHTTPTransport, verify=tls, proxy=_proxy(url), limits=_LIMITS)
        try:
            self._idle = [self._new()]
        except ImportError:
            raise BadSettings("a SOCKS proxy is set: run pip install 'httpx[socks]', or unset ALL_PROXY") from None
        except (ValueError, httpx.InvalidURL):
            raise BadSettings("the proxy is not a valid URL: check HTTPS_PROXY, HTTP_PROXY and ALL_PROXY") from None
        self._all = list(self._idle)

    @asynccontextmanager
    async def exchange(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        if self._idle:
            transport = self._idle.pop()
        else:
            self._all.append(transport := self._new())
        try:
            response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        finally:
            self._idle.append(transport)

    async def close(self) -> None:
        for transport in self._all:
            await transport.aclose()


def _proxy(url: httpx.URL) -> str | None:
    if _is_local(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
