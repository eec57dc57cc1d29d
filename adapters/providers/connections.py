"""Connections to one endpoint. They keep no cookie, and read no credentials from the environment."""

import importlib
import ipaddress
import os
import ssl
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import aiohttp
import certifi
from yarl import URL

from rlmlog.core.errors import BadSettings

CONNECT_SECONDS = 30
# Just under the 5 s after which common servers close an idle connection.
_IDLE_SECONDS = 4


def client_for(url: URL) -> Callable[[], aiohttp.ClientSession]:
    """Checks the settings now. A client can only be made inside an event loop."""
    # llama.cpp closes a connection after a stream without saying so, and a request sent on it is lost.
    # Without TLS a new one costs little.
    options: dict[str, Any] = {"force_close": True}
    if url.scheme == "https":
        options = {
            "ssl": _tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            "keepalive_timeout": _IDLE_SECONDS,
        }
    connector: Any = aiohttp.TCPConnector
    if (proxy := _proxy(url)) and proxy.scheme.startswith("socks"):
        try:
            socks = importlib.import_module("aiohttp_socks")
        except ImportError:
            raise BadSettings("a SOCKS proxy is set: run pip install aiohttp-socks, or unset ALL_PROXY") from None
        connector, proxy = partial(socks.ProxyConnector.from_url, str(proxy).replace("socks5h:", "socks5:")), None
    timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)
    return lambda: aiohttp.ClientSession(
        connector=connector(limit=0, **options), proxy=proxy, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()
    )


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
