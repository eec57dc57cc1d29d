"""Finding a text also where JSON or Python has escaped it, or where a program such as grep has put colour codes in it.

Encoders differ in what they escape: Go writes & as \\u0026, PHP writes / as \\/, and hex digits come in either case. So
no list of spellings is whole. Instead the escapes are undone in what is searched, and each find is traced back.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, takewhile
from operator import eq

# JSON in a JSON string in a printed value, for instance.
_LEVELS = 3
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"""(\\(?:u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"""
    rf"""|u{_HEX}{{4}}|x{_HEX}{{2}}|U00(?:0{_HEX}|10){_HEX}{{4}}|[\\/"'bfnrt]))"""
)
# Only the codes that set colours, clear to the line's end or hide the cursor. Any other could hide text.
_COLOUR_CODE = re.compile(r"(\x1b\[(?:[0-9;:]*m|0?K|\?25[hl]))")
STORED_ESCAPE = "\\u001b"
"""How each colour code starts in a stored line."""
_SHORTEST_BEGINNING = 12
_ELLIPSIS = re.compile(r"\s{0,2}\[?(?:\.\.\.|…)")
_PLAIN = re.compile("[A-Za-z0-9]+")
_PLAIN_ESCAPED = ("\\u00", "\\U00", "\\x")
_PIECE_BYTES, _LONGEST_ESCAPE = 4 * 2**20, 20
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
    def __init__(self, texts: Collection[str], levels: int = _LEVELS, *, cut: bool = False) -> None:
        """With `cut`, also a long beginning of a text where a program has shortened it with an ellipsis."""
        self._levels = levels
        # Python shows bytes with an escape for each, and undoing those gives a character for each.
        self._texts = {*texts, *(text.encode(errors="surrogatepass").decode("latin-1") for text in texts)}
        self._beginnings = {text: text[:_SHORTEST_BEGINNING] for text in texts if cut and text[_SHORTEST_BEGINNING:]}
        self._starts = {*self._texts, *self._beginnings.values()}

    @property
    def signs(self) -> list[str]:
        """Any JSON with a spelling has one of these. There are none if some text has no letter or digit of ASCII."""
        beginnings = (self._beginnings.get(text, text) for text in self._texts)
        longest = {max(_PLAIN.findall(text), key=len, default="") for text in beginnings}
        return [*longest, *_PLAIN_ESCAPED] if all(longest) else []

    def are_in(self, read: Callable[[int], bytes]) -> bool:
        """Whether a file holds any. It is read in pieces that overlap by more than the longest spelling."""
        overlap, piece = _LONGEST_ESCAPE * max(map(len, self._texts), default=0), b""
        exact, signs = [text.encode(errors="surrogatepass") for text in self._texts], [*map(str.encode, self.signs)]
        while overlap and (more := read(_PIECE_BYTES)):
            piece = piece[-overlap:] + more
            for start, stop in _around(piece, [*signs, b"\x1b["], overlap) if signs else [(0, len(piece))]:
                near = piece[start:stop]
                may_hide = b"\\" in near or b"\x1b[" in near
                if any(text in near for text in exact) or (may_hide and self.spans(near.decode(errors="replace"))):
                    return True
        return False

    def replace(self, replacement: str, text: str) -> str:
        return replace_spans(text, self.spans(text), replacement)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each spelling starts and stops, in order."""
        if not (self._texts and ("\\" in text or "\x1b" in text or any(map(text.__contains__, self._starts)))):
            return []
        return sorted(self._spans(text, self._levels))

    def _spans(self, text: str, levels: int) -> Iterator[tuple[int, int]]:
        yield from self._as_written(text)
        yield from self._across_colours(text)
        yield from self._across_escapes(text, levels)

    def _across_colours(self, text: str) -> Iterator[tuple[int, int]]:
        if "\x1b" not in text or len(pieces := _COLOUR_CODE.split(text)) == 1:
            return
        if found := list(self._as_written("".join(pieces[::2]))):
            plain_starts, codes_before = ([*accumulate(map(len, pieces[side::2]), initial=0)] for side in (0, 1))

            def traced(position: int) -> int:
                return position + codes_before[bisect_right(plain_starts, position) - 1]

            yield from ((traced(start), traced(stop - 1) + 1) for start, stop in found)

    def _as_written(self, text: str) -> Iterator[tuple[int, int]]:
        for sought in self._texts:
            start = text.find(sought)
            while start >= 0:
                yield start, start + len(sought)
                start = text.find(sought, start + len(sought))
        for sought, beginning in self._beginnings.items():
            start = text.find(beginning)
            while start >= 0:
                stop = start + sum(takewhile(bool, map(eq, sought, text[start : start + len(sought)])))
                yield from [(start, stop)] if _ELLIPSIS.match(text, stop) else ()
                start = text.find(beginning, stop)

    def _across_escapes(self, text: str, levels: int) -> Iterator[tuple[int, int]]:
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


def _around(data: bytes, signs: list[bytes], reach: int) -> Iterator[tuple[int, int]]:
    """Stretches that cover all within `reach` of each sign."""
    for sign in signs:
        start = data.find(sign)
        while start >= 0:
            yield max(start - reach, 0), start + 2 * reach
            start = data.find(sign, start + reach)


def unescapings(text: str) -> Iterator[str]:
    """The text, and what it becomes as each level of escapes is undone."""
    yield text
    for _ in range(_LEVELS):
        if "\\" not in text or len(pieces := _ESCAPE.split(text)) == 1:
            return
        pieces[1::2] = map(_character, pieces[1::2])
        yield (text := "".join(pieces))


def uncoloured(text: str) -> str:
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text


def readings(text: str) -> Iterator[str]:
    """Each of `unescapings`, first without its colour codes if it has any."""
    for spelling in unescapings(text):
        if (plain := uncoloured(spelling)) != spelling:
            yield plain
        yield spelling


def unescaped(text: str) -> str:
    """The last of those. `Spellings` finds any part of it."""
    return [*unescapings(text)][-1]


def _character(escape: str) -> str:
    if len(escape) == 2:
        return _CONTROLS.get(escape[1], escape[1])
    if len(escape) == 12:  # A surrogate pair.
        return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be")
    return chr(int(escape[2:], 16))
