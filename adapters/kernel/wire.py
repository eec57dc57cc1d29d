"""Frames on the private sockets: a length, a request id, and that many bytes of JSON."""

import asyncio
import json
import os
import socket
import struct
from typing import Any

from rlmlog.core.text import valid_unicode

HEADER = struct.Struct("!II")
MAX_CALL_BYTES = 64 * 2**20


def _path_as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent: use str, numbers, lists and dicts")


_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_path_as_text).encode


def frame(message: Any, request: int = 0) -> bytes:
    body = valid_unicode(_to_json(message)).encode()
    return HEADER.pack(len(body), request) + body


def cancellation(request: int) -> bytes:
    """An empty frame cancels a request."""
    return HEADER.pack(0, request)


PROBE = {"probe": True}
"""Sent under a request's id. The event loop that made the request sends it back, unless it is blocked."""


async def read_frame(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """Raises `EOFError` or `OSError` once the stream has ended or can no longer be trusted."""
    size, request = HEADER.unpack(await reader.readexactly(HEADER.size))
    if size > MAX_CALL_BYTES:
        raise EOFError
    return request, await reader.readexactly(size)


def receive(connection: socket.socket) -> tuple[int, Any]:
    """Block for one message from the host. Raises `EOFError` or `OSError` once the host is gone."""
    size, request = HEADER.unpack(_exactly(connection, HEADER.size))
    return request, json.loads(_exactly(connection, size))


def _exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        count = connection.recv_into(missing)
        if not count:
            raise EOFError
        missing = missing[count:]
    return data
