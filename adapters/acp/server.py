"""The protocol's methods."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

from acp import PROTOCOL_VERSION, Client, RequestError, schema

from rlmlog.adapters.acp import contract, live_session, requests
from rlmlog.adapters.acp.live_session import LiveSession
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations.running import new_session_id
from rlmlog.adapters.task_groups import concurrently
from rlmlog.core import errors
from rlmlog.core.ports.store import Closing, Store
from rlmlog.core.text import check_session_id, valid_unicode
from rlmlog.runtime.catalogue.listing import sessions
from rlmlog.runtime.log.replay import replay
from rlmlog.stores.threads import until_done

PAGE = 100
_UNSUPPORTED = {
    "additional_directories": "additionalDirectories",
    "system_prompt": "systemPrompt",
    "config_options": "configOptions",
}
_PAUSES: dict[str, Callable[[], RequestError]] = {
    "quota": RequestError.quota_exceeded,
    "outage": RequestError.overloaded,
}


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    """An expected error goes to the client with its own words as the message, which is all that many show."""
    try:
        yield
    except errors.RunPaused as pause:
        code = _PAUSES.get(pause.cause, RequestError.internal_error)().code
        message = f"{pause}. The next prompt carries on the work"
        raise RequestError(code, valid_unicode(message), {"paused": pause.cause}) from None
    except (errors.RlmlogError, OSError) as error:
        kind = RequestError.internal_error()
        if isinstance(error, errors.SessionNotFound):
            kind = RequestError.resource_not_found()
        elif isinstance(error, errors.InvalidInput | errors.Refused):
            kind = RequestError.invalid_params()
        raise RequestError(kind.code, valid_unicode(str(error))) from None


class _Held:
    """Keeps a session open in a task of its own, so that no request's cancellation can cut its closing short."""

    def __init__(self, opening: contextlib.AbstractAsyncContextManager[LiveSession]) -> None:
        self.session: LiveSession | None = None
        self._opened, self._released = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._hold(opening))
        self.task.add_done_callback(lambda _: self._opened.set())

    async def _hold(self, opening: contextlib.AbstractAsyncContextManager[LiveSession]) -> None:
        async with opening as self.session:
            self._opened.set()
            await self._released.wait()

    async def open(self) -> None:
        try:
            await self._opened.wait()
        except asyncio.CancelledError:
            self.release()
            raise
        if self.session is None:
            await self.task

    def release(self) -> None:
        if self.session is None and not self._released.is_set():
            self.task.cancel()
        self._released.set()

    async def close(self) -> None:
        self.release()
        await until_done(self.task)
        if not self.task.cancelled():
            self.task.result()


class AcpServer(Closing):
    """Serves one client. Closing it stops all work, and leaves that work for a later `session/load`."""

    def __init__(self, store: Store, config: Config, client_has_left: Callable[[], bool]) -> None:
        self._store, self._config, self._client_has_left = store, config, client_has_left
        self._held: dict[str, _Held] = {}

    def on_connect(self, conn: Client) -> None:
        self._client = conn

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=PROTOCOL_VERSION,
            agent_info=schema.Implementation(name="rlmlog", version=version("rlmlog")),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=True, sse=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    resume=schema.SessionResumeCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                ),
            ),
            field_meta={contract.CONTRACT: True},
        )

    async def new_session(self, **request: Any) -> schema.NewSessionResponse:
        with _answering():
            config, named = self._configure(request)
            session = new_session_id() if named is None else named
            await self._open(session, live_session.opened(self._store, session, config, self._client, is_new=True))
        return schema.NewSessionResponse(session_id=session)

    async def load_session(self, session_id: str, **request: Any) -> schema.LoadSessionResponse:
        await self._load(session_id, request, replay=True)
        return schema.LoadSessionResponse()

    async def resume_session(self, session_id: str, **request: Any) -> schema.ResumeSessionResponse:
        await self._load(session_id, request, replay=False)
        return schema.ResumeSessionResponse()

    async def prompt(self, session_id: str, prompt: Sequence[Any], **_: Any) -> schema.PromptResponse:
        with _answering():
            session = self._session(session_id)

            def abandoned() -> None:
                if not self._client_has_left():
                    session.cancel()

            stop = await session.prompt(requests.prompt_text(prompt), abandoned)
        return schema.PromptResponse(stop_reason=stop.reason, field_meta=session.meta())

    async def cancel(self, session_id: str, **_: Any) -> None:
        with contextlib.suppress(errors.SessionNotFound):
            self._session(session_id).cancel()

    async def close_session(self, session_id: str, **_: Any) -> schema.CloseSessionResponse:
        with _answering():
            session, held = self._session(session_id), self._held[session_id]
            try:
                await session.finish()
            finally:
                await held.close()
        return schema.CloseSessionResponse(field_meta=session.meta())

    async def list_sessions(
        self, cwd: str | None = None, cursor: str | None = None, archived: str | None = None, **_: Any
    ) -> schema.ListSessionsResponse:
        found: list[schema.SessionInfo] = []
        with _answering():
            for summary in await sessions(self._store) if archived != "only" else ():
                place = f"{summary.updated_at} {summary.session}"
                if summary.mode != "run" or (cursor and place >= cursor):
                    continue
                with contextlib.suppress(errors.StoreError):  # Removed or damaged since it was listed.
                    began_in = (await replay(self._store, summary.session, at=1, cache=False)).settings.cwd
                    if began_in and (cwd is None or os.path.normpath(cwd) == began_in):
                        title, at = summary.title or None, summary.updated_at
                        found.append(
                            schema.SessionInfo(session_id=summary.session, cwd=began_in, title=title, updated_at=at)
                        )
                if len(found) == PAGE:
                    return schema.ListSessionsResponse(sessions=found, next_cursor=place)
        return schema.ListSessionsResponse(sessions=found)

    async def close(self) -> None:
        await concurrently(*(held.close for held in self._held.values()))

    def _configure(self, request: dict[str, Any]) -> tuple[Config, str | None]:
        """The SDK puts the keys of `_meta` among the request's own."""
        for name, on_the_wire in _UNSUPPORTED.items():
            if request.get(name):
                raise errors.BadSettings(f"rlmlog cannot honour {on_the_wire}: leave it out")
        runtime = contract.read_runtime(request)
        config = requests.with_workspace(self._config, request["cwd"], request["mcp_servers"] or ())
        return contract.configured(config, runtime), runtime.session_id

    async def _load(self, session: str, request: dict[str, Any], *, replay: bool) -> None:
        with _answering():
            config, named = self._configure(request)
            if named not in (None, session):
                raise errors.BadSettings(f"session_id of {contract.RUNTIME} is not this session's: make them the same")
            held = self._held.get(session)
            if held is not None and held.session is not None and not held.session.busy:
                await held.close()
            opening = live_session.opened(self._store, session, config, self._client, is_new=False, replay=replay)
            await self._open(session, opening)

    async def _open(self, session: str, opening: contextlib.AbstractAsyncContextManager[LiveSession]) -> None:
        if check_session_id(session) in self._held:
            raise errors.NotAllowed(f"session {session} is open and in use: close it first")
        held = self._held[session] = _Held(opening)
        held.task.add_done_callback(lambda _: self._held.pop(session))
        await held.open()

    def _session(self, session: str) -> LiveSession:
        held = self._held.get(session)
        if held is None or held.session is None:
            raise errors.SessionNotFound(f"session {session!r:.140} is not open: use session/new or session/load")
        return held.session
