"""The routes, and the server that listens for them."""

import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from importlib.resources import files

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.adapters.exporters.viewer.page import COMMON_SCRIPTS, html, session_page
from rlmlog.adapters.operations.following import follow_store
from rlmlog.adapters.operations.open_views import OpenViews
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.adapters.web.guard import Guard
from rlmlog.adapters.web.session_api import SessionApi
from rlmlog.adapters.web.store_api import StoreApi
from rlmlog.core import errors
from rlmlog.core.ports.store import Store

_ASSETS = files("rlmlog.adapters.web") / "assets"
_STORE_SCRIPTS = ("client", "filters", "overview", "sessions", "search", "store")
_STATUSES = {errors.SessionNotFound: 404, errors.RequestRedacted: 410, errors.InvalidInput: 400, errors.Refused: 400}
_Endpoint = Callable[[Request], Awaitable[Response]]


async def serve(store: Store, port: int, announce: Callable[[str, str], None]) -> None:
    """Until it is cancelled. `announce` gets the app's address, and one that leads there once."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise errors.InvalidInput(f"cannot listen on port {port}: {error.strerror}. Give another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener:
        async with follow_store(store) as followed, OpenViews(store) as views:
            guard = Guard(_app(StoreApi(store, followed), SessionApi(store, views)))
            origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
            options = uvicorn.Config(
                guard, lifespan="off", ws="none", proxy_headers=False, log_config=None, access_log=False
            )
            announce(f"{origin}/{guard.secret}/", f"{origin}/{guard.ticket}")
            await _Server(options).serve([listener])


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """It only reads, so Ctrl-C need not wait for any answer."""
        yield


def _app(store: StoreApi, session: SessionApi) -> Starlette:
    scripts = [*COMMON_SCRIPTS, *(_ASSETS / f"{name}.js" for name in _STORE_SCRIPTS)]
    of_store = store.status, store.labels, store.spend, store.dearest, store.sessions, store.search
    of_session = session.heading, session.tree, session.lanes, session.entries, session.matches
    routes = {
        "/": _page(html(_ASSETS / "store.html", [_ASSETS / "store.css"], scripts, served=True)),
        "/session/{session}": _page(session_page([_ASSETS / "client.js", _ASSETS / "server_source.js"])),
        **{f"/api/{one.__name__}": _json(one) for one in of_store},
        **{
            f"/api/session/{{session}}/{one.__name__}": _json(one)
            for one in (*of_session, session.findings, session.request)
        },
    }
    return Starlette(routes=[Route(path, endpoint) for path, endpoint in routes.items()])


def _page(content: bytes) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        return HTMLResponse(content)

    return endpoint


def _json(answer: Callable[[Request], Awaitable[object]]) -> _Endpoint:
    async def endpoint(request: Request) -> Response:
        try:
            found, status = await answer(request), 200
        except errors.RlmlogError as error:
            found = {"error": safe(str(error))}
            status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
        return found if isinstance(found, Response) else Response(as_json(found), status, media_type="application/json")

    return endpoint
