"""Finding a text also where JSON or Python has escaped it.

Encoders differ in what they escape: Go writes & as \\u0026, PHP writes / as \\/, and hex digits come in either case. So
no list of spellings is whole. Instead the escapes are undone in what is searched, and each find is traced back.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate

# JSON in a JSON string in a printed value, for instance.
_LEVELS = 3
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"""(\\(?:u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"""
    rf"""|u{_HEX}{{4}}|x{_HEX}{{2}}|U00(?:0{_HEX}|10){_HEX}{{4}}|[\\/"'bfnrt]))"""
)
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def replace_spans(text: str, spans: list[tuple[int, int]], replacement: str) -> str:
    """The spans are in order. Those that overlap become one."""
    kept, end = [], 0
    for start, stop in spans:
        if start >= end:
            kept += [text[end:start], replacement]
        end = max(end, stop)
    return "".join([*kept, text[end:]]) if kept else text


class Spellings:
    def __init__(self, texts: Collection[str]) -> None:
        # Python shows bytes with an escape for each, and undoing those gives a character for each.
        self._texts = {*texts, *(text.encode(errors="surrogatepass").decode("latin-1") for text in texts)}

    def replace(self, replacement: str, text: str) -> str:
        return replace_spans(text, self.spans(text), replacement)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each spelling starts and stops, in order."""
        if not (self._texts and ("\\" in text or any(map(text.__contains__, self._texts)))):
            return []
        return sorted(self._spans(text, _LEVELS))

    def _spans(self, text: str, levels: int) -> Iterator[tuple[int, int]]:
        for sought in self._texts:
            start = text.find(sought)
            while start >= 0:
                yield start, start + len(sought)
                start = text.find(sought, start + len(sought))
        if not levels or "\\" not in text or len(pieces := _ESCAPE.split(text)) == 1:
            return
        # Plain stretches and escapes alternate. An escape becomes one character, so no find starts or ends inside one.
        plain = pieces.copy()
        plain[1::2] = map(_character, pieces[1::2])
        if found := list(self._spans("".join(plain), levels - 1)):
            starts, plain_starts = ([*accumulate(map(len, each), initial=0)] for each in (pieces, plain))

            def traced(position: int) -> int:
                piece = bisect_right(plain_starts, position) - 1
                return starts[piece] + position - plain_starts[piece]

            yield from ((traced(start), traced(stop)) for start, stop in found)


def unescaped(text: str) -> str:
    """The text with as many levels of escapes undone as `Spellings` sees through, which so finds any part of it."""
    for _ in range(_LEVELS):
        if "\\" not in text or len(pieces := _ESCAPE.split(text)) == 1:
            break
        pieces[1::2] = map(_character, pieces[1::2])
        text = "".join(pieces)
    return text


def _character(escape: str) -> str:
    if len(escape) == 2:
        return _CONTROLS.get(escape[1], escape[1])
    if len(escape) == 12:  # A surrogate pair.
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be")
    return chr(int(escape[2:], 16))
