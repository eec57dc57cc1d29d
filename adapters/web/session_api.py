"""What the session view asks. assets/server_source.js is the other end."""

from hashlib import sha256
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
from starlette.requests import Request
from starlette.responses import Response

from rlmlog.adapters.operations import requests
from rlmlog.adapters.operations.open_views import OpenViews
from rlmlog.adapters.operations.viewing import SessionView
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.adapters.web.parameters import parameters
from rlmlog.core.ports.store import Store

_Seq = Annotated[int, Meta(ge=0, le=2**53)]
_Count = Annotated[int, Meta(ge=0, le=1000)]
_Position = Annotated[float, Meta(ge=-(2**53), le=2**53)]


class _Question(Struct):
    known: str = ""
    agent: list[str] = []
    seq: _Seq = 0
    before: _Count = 0
    after: _Count = 0
    keep: _Seq = 0
    minor: bool = False
    whole: bool = False
    start: _Position = field(default=0, name="from")
    end: _Position = field(default=0, name="to")
    clock: bool = False
    text: str = ""


class SessionApi:
    def __init__(self, store: Store, views: OpenViews) -> None:
        self._store, self._views = store, views

    async def _view(self, request: Request) -> tuple[SessionView, _Question]:
        return (await self._views.get(request.path_params["session"])).view, parameters(request, _Question)

    async def heading(self, request: Request) -> object:
        known = parameters(request, _Question).known
        opened = await self._views.get(request.path_params["session"], catch_up=True, recheck=not known)
        return await opened.heading(known)

    async def tree(self, request: Request) -> object:
        view, asked = await self._view(request)
        return await view.tree(asked.seq)

    async def lanes(self, request: Request) -> object:
        view, asked = await self._view(request)
        return view.lanes(asked.agent, (asked.start, asked.end, asked.clock))

    async def entries(self, request: Request) -> object:
        view, asked = await self._view(request)
        place = next(iter(asked.agent), None), asked.seq, asked.before, asked.after
        return await view.entries(*place, minor=asked.minor, keep=asked.keep, whole=asked.whole)

    async def matches(self, request: Request) -> object:
        view, asked = await self._view(request)
        return await view.matches(asked.text, asked.seq)

    async def findings(self, request: Request) -> object:
        return await (await self._views.get(request.path_params["session"])).findings()

    async def request(self, request: Request) -> object:
        asked = parameters(request, _Question)
        body = await requests.request(self._store, request.path_params["session"], asked.seq)
        if asked.whole:
            return Response(body, media_type="application/octet-stream", headers={"Content-Disposition": "attachment"})
        try:
            shown = msgspec.json.format(body)
        except (msgspec.DecodeError, RecursionError):  # A caller's own request need not be JSON.
            shown = body
        return {"text": safe(shown.decode(errors="replace")), "size": len(body), "sha256": sha256(body).hexdigest()}
