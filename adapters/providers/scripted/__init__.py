"""A scripted model behind real HTTP on loopback, for the demo and for tests."""

import json
import re
import socketserver
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from msgspec.structs import replace

from rlmlog.adapters.providers.scripted.requests import DIALECTS, read_request
from rlmlog.adapters.providers.scripted.wire import Answer, Seen, frame
from rlmlog.core.usage import Usage, total

__all__ = ["Answer", "ScriptedModel", "Seen"]


class ScriptedModel:
    """Serves `script` while it is entered. The script runs on each request's own thread, so it may block.

    `requests` has every valid request, and `invalid` the reason for each one refused. An exception in the script
    is a 400 to the client, and is raised again on exit.
    """

    def __init__(self, script: Callable[[Seen], Answer]) -> None:
        self.script = script
        self.requests: list[Seen] = []
        self.invalid: list[str] = []
        self.crashes: list[Exception] = []
        self.closing = threading.Event()

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.base_url = f"http://127.0.0.1:{self._server.server_address[1]}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
        if self.crashes:
            raise self.crashes[0]

    def bill(self) -> Usage:
        """The tokens of all the usage that was served."""
        return replace(total(seen.served for seen in self.requests if seen.served), cost_usd=None)


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096
    model: ScriptedModel

    def server_bind(self) -> None:
        # HTTPServer would look up the host's name here, which can take seconds.
        socketserver.TCPServer.server_bind(self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(OSError):  # Clients get killed on purpose.
            super().handle()

    def do_POST(self) -> None:
        model = self.server.model
        length = int(self.headers.get("content-length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length or model.closing.is_set():
            self.close_connection = True
            return
        path = self.path.partition("?")[0]
        dialect = next(
            (one for end, one in DIALECTS.items() if path.endswith(end) and re.match(r"(/\w+)?/v1", path)), None
        )
        if dialect is None:
            self._refuse(Answer(status=404, error=f"no such path: {self.path}"))
            return
        try:
            seen = read_request(dialect, raw, {name.lower(): value for name, value in self.headers.items()})
        except (ValueError, LookupError, TypeError) as error:
            model.invalid.append(reason := f"{type(error).__name__}: {error}")
            self._refuse(Answer(status=400, error=reason))
            return
        seen.path = self.path
        model.requests.append(seen)
        try:
            answer = model.script(seen)
        except Exception as error:
            model.crashes.append(error)
            answer = Answer(status=400, error=f"the script raised {error!r}")
        if model.closing.wait(answer.delay) or answer.fault == "hang_up":
            self.close_connection = True
        elif answer.status != 200:
            self._refuse(answer)
        elif seen.body.get("stream"):
            self._stream(answer, dialect.events(seen, answer) if answer.events is None else answer.events, dialect.PING)
        else:
            self._whole(answer, json.dumps(dialect.whole(seen, answer)))

    def _refuse(self, answer: Answer) -> None:
        body = answer.error or f"scripted status {answer.status}"
        if isinstance(body, str):
            body = {"type": "error", "error": {"type": "error", "message": body}}
        self._whole(answer, body if isinstance(body, bytes) else json.dumps(body))

    def _whole(self, answer: Answer, body: str | bytes) -> None:
        content = body.encode() if isinstance(body, str) else body
        self._begin(answer, {"content-type": "application/json", "content-length": str(len(content))})
        self.wfile.write(content)

    def _stream(self, answer: Answer, events: Iterable[Any], ping: Any) -> None:
        self._begin(answer, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        closing = self.server.model.closing
        for event in events:
            self._chunk(frame(event))
            closing.wait(answer.pace)
        if answer.fault == "stall":
            closing.wait()
        while answer.fault == "keepalive" and not closing.wait(0.02):
            self._chunk(b": keep-alive\n\n" + frame(ping))
        if answer.fault == "error":
            error = {"type": "overloaded_error", "message": "Overloaded"}
            self._chunk(frame(answer.error or {"type": "error", "error": error}))
        if answer.fault in ("stall", "keepalive", "drop"):
            self.close_connection = True
        else:
            self._chunk(b"")

    def _begin(self, answer: Answer, headers: dict[str, str]) -> None:
        self.send_response(answer.status)
        for name, value in {**headers, **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
