"""A cell's output, in constant memory however much is written."""

import codecs
import re

HEAD = TAIL = 10_000
_ANSI = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Output:
    """Keeps the first and the last characters of a byte stream."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = ""
        self._length = 0

    def add(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        self._length += len(text)
        room = HEAD - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-TAIL:]

    def take(self) -> str:
        """The output since the last call, without colour codes."""
        cut = self._length - len(self._head) - len(self._tail)
        notice = f"\n[... {cut:,} characters cut: print less, or keep the text in a variable ...]\n" if cut else ""
        text = self._head + notice + self._tail
        self._head = self._tail = ""
        self._length = 0
        return _ANSI.sub("", text)
