"""Who may ask. Any page in the user's browser, and any user of the machine, can reach a port on loopback."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, as an SSH tunnel may have another. Another name is a site that has pointed its own at this machine.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",  # Or erased text would stay in the browser's cache.
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Serves `app` under /`secret`/. That is in the path, because a cookie would also go to every other local port.

    /`ticket` leads there once. It is for starting a browser, whose command line others can read.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.secret, self.ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._turned_away(scope) or self._app)({**scope, "root_path": f"/{self.secret}"}, receive, with_headers)

    def _turned_away(self, scope: Scope) -> Response | None:
        given, slash, _ = scope["path"].removeprefix("/").encode(errors="replace").partition(b"/")
        if not _LOOPBACK.fullmatch(Headers(scope=scope).get("host", "")):
            return PlainTextResponse("rlmlog serve answers only to 127.0.0.1 and localhost.", 403)
        if secrets.compare_digest(given, self.ticket.encode()):
            self.ticket = secrets.token_urlsafe(24)
            return RedirectResponse(f"/{self.secret}/")
        if not secrets.compare_digest(given, self.secret.encode()):
            return PlainTextResponse("Open the address that rlmlog serve printed. It is new each time it starts.", 403)
        return None if slash else RedirectResponse(f"/{self.secret}/")
