"""`rlmlog.Session`: the runtime's session, with a client that records at the wire."""

import asyncio
import functools
import os
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Literal, overload
from weakref import WeakSet

from rlmlog.core.errors import InvalidInput
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.session import BaseSession

if TYPE_CHECKING:
    import ssl

    import httpx2

    from rlmlog.adapters.recording.recording import Recording

_CONNECTIONS = 1000
RECORDING_CLIENTS: WeakSet[object] = WeakSet()


class Session(BaseSession):
    __doc__ = BaseSession.__doc__

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self.loop = asyncio.get_running_loop()
        self._recording: Recording | None = None
        self._own_client: httpx2.AsyncClient | None = None

    @overload
    def http_client(
        self,
        agent: str = ...,
        *,
        replay: bool = ...,
        offline: bool = ...,
        via: "httpx2.AsyncClient | None" = ...,
        blocking: Literal[False] = ...,
    ) -> "httpx2.AsyncClient": ...

    @overload
    def http_client(
        self,
        agent: str = ...,
        *,
        replay: bool = ...,
        offline: bool = ...,
        via: "httpx2.AsyncClient | None" = ...,
        blocking: Literal[True],
    ) -> "httpx2.Client": ...

    def http_client(
        self,
        agent: str = "root",
        *,
        replay: bool = False,
        offline: bool = False,
        via: "httpx2.AsyncClient | None" = None,
        blocking: bool = False,
    ) -> "httpx2.AsyncClient | httpx2.Client":
        """For an SDK. Each model call through it is recorded and billed to the agent.

        With `replay`, a request that an earlier run made gets its recorded reply. `offline` does that and never goes
        out. `via` is a client of your own that does the sending. A `blocking` client is for use in threads.
        """
        import httpx2  # With the readers it takes a tenth of a second, which other uses of a session are spared.

        from rlmlog.adapters.recording.transports import BlockingTransport, RecordingTransport

        if via is not None and (via in RECORDING_CLIENTS or not isinstance(via, httpx2.AsyncClient)):
            raise InvalidInput("via must be an httpx2.AsyncClient of your own, which records nothing")

        def way_out() -> httpx2.AsyncClient:
            if via is None and self._own_client is None:
                self._own_client = httpx2.AsyncClient(
                    limits=httpx2.Limits(max_connections=_CONNECTIONS),
                    verify=_certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
                )
            return via or self._own_client  # type: ignore[return-value]

        speaker = self._state.agent(agent).id
        transport = RecordingTransport(
            self.journal, self.recording(), speaker, replay or offline, None if offline else way_out
        )
        client: httpx2.AsyncClient | httpx2.Client = (
            httpx2.Client(transport=BlockingTransport(transport, self.loop), follow_redirects=True)
            if blocking
            else httpx2.AsyncClient(transport=transport, follow_redirects=True)
        )
        RECORDING_CLIENTS.add(client)
        return client

    def recording(self) -> "Recording":
        """For adapters."""
        from rlmlog.adapters.recording.recording import Recording

        self._recording = self._recording or Recording(self.journal, self._call_rules)
        return self._recording

    async def close(self, *, after_error: bool = False) -> None:
        async with AsyncExitStack() as closing:
            if self._recording:
                from anyio import CancelScope

                closing.enter_context(CancelScope(shield=True))
                if self._own_client:
                    closing.push_async_callback(self._own_client.aclose)
                for stream in list(self._recording.streams):
                    stream.broke(GeneratorExit("the session closed before the stream's end"))
                    closing.push_async_callback(stream.response.aclose)
            await super().close(after_error=after_error)


@functools.cache
def _certificates(*_variables: str | None) -> "ssl.SSLContext":
    """Loading them holds up the event loop for 20 ms, and a web service opens a session for each request."""
    import httpx2

    return httpx2.create_ssl_context()
