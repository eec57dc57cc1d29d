"""A cell's output, in constant memory however much is written.

The monitor keeps more than is shown, and the host makes the final cut. Only the host knows the secrets, and it must
see the whole of one that lies across a cut, or a part would get through.
"""

import codecs
import re
from collections.abc import Callable

from rlmlog.core.text import OUTPUT_CUT

HEAD = TAIL = OUTPUT_CUT
_MARGIN = 20_000
_ANSI = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

Taken = tuple[str, int, str]
"""The start of the output, the number of characters that were dropped after it, and its end."""


class Output:
    """Keeps the first and the last characters of a byte stream."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = ""
        self._length = 0

    def add(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        self._length += len(text)
        room = HEAD + _MARGIN - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-TAIL - _MARGIN :]

    def take(self) -> Taken:
        """The output since the last call."""
        taken = self._head, self._length - len(self._head) - len(self._tail), self._tail
        self._head = self._tail = ""
        self._length = 0
        return taken


def shown(taken: Taken, secrets_in: Callable[[str], list[tuple[int, int]]]) -> str:
    """Without colour codes, and cut to size. A secret that a cut would part is left out whole."""
    head, dropped, tail = taken
    head, tail = (_ANSI.sub("", head), _ANSI.sub("", tail)) if dropped else (_ANSI.sub("", head + tail),) * 2
    if not dropped and len(head) <= HEAD + TAIL:
        return head
    end, start = min(HEAD, len(head)), max(len(tail) - TAIL, 0)
    for first, stop in reversed(secrets_in(head)):
        end = first if first < end < stop else end
    for first, stop in secrets_in(tail):
        start = stop if first < start < stop else start
    cut = len(head) - end + dropped + start if dropped else start - end
    return f"{head[:end]}\n[... {cut:,} characters cut: print less, or keep the text in a variable ...]\n{tail[start:]}"
