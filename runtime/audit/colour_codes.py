"""Text as a terminal shows it. A program such as grep puts colour codes in the middle of a word or a key."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from rlmlog.core.spellings import Spellings, unescapings

# Only the codes that set colours, clear to the line's end or hide the cursor. Any other could hide text.
_CODE = re.compile(r"(\x1b\[(?:[0-9;:]*m|0?K|\?25[hl]))")
STORED_ESCAPE = "\\u001b"
"""How each code starts in a stored line."""


def uncoloured(text: str) -> str:
    return _CODE.sub("", text) if "\x1b" in text else text


def readings(text: str) -> Iterator[str]:
    """Each of `unescapings`, first without its colour codes if it has any."""
    for spelling in unescapings(text):
        if (plain := uncoloured(spelling)) != spelling:
            yield plain
        yield spelling


class ColouredSpellings(Spellings):
    """Also finds a text that has colour codes inside it."""

    @property
    def signs(self) -> list[str]:
        """A text that was cut short has only the words of its beginning."""
        return Spellings([self._beginnings.get(text, text) for text in self._texts]).signs

    def spans(self, text: str) -> list[tuple[int, int]]:
        return sorted(self._spans(text, self._levels)) if "\x1b" in text else super().spans(text)

    def _spans(self, text: str, levels: int) -> Iterator[tuple[int, int]]:
        yield from super()._spans(text, levels)
        if "\x1b" not in text or len(pieces := _CODE.split(text)) == 1:
            return
        plain_starts = [*accumulate(map(len, pieces[::2]), initial=0)]
        codes_before = [*accumulate(map(len, pieces[1::2]), initial=0)]

        def traced(position: int) -> int:
            return position + codes_before[bisect_right(plain_starts, position) - 1]

        for start, stop in super()._spans("".join(pieces[::2]), 0):
            yield traced(start), traced(stop - 1) + 1
