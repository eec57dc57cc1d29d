"""The data of server-sent events. aiohttp has no reader for them, and its `readline` refuses a long line."""

from codecs import BOM_UTF8


class EventStream:
    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[str]:
        """The events that this chunk completes."""
        chunk = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return, events = chunk.endswith(b"\r"), []
        for piece in chunk.splitlines(keepends=True):
            self._unended.append(piece)
            if not piece.endswith((b"\n", b"\r")):
                break
            line, self._unended = b"".join(self._unended).rstrip(b"\r\n").removeprefix(BOM_UTF8), []
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data = []
        return events
