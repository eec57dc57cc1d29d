"""Keeps erased text out of what an import derives from lines that it has read before: titles, labels and amendments.

Nothing is stored for this. What was erased shows, for as long as the import runs, where the log and the source differ.
"""

from rlmlog.core.masking import MASK
from rlmlog.core.spellings import Spellings
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.audit.redaction import SHORTEST_REPEAT, SHORTEST_TEXT


def erased_parts(remains: str, original: str) -> list[str] | None:
    """What stood in the place of each mark in `remains`. None if no erasure would leave that of `original`."""
    first, *pieces = remains.split(REDACTED)
    if not pieces:
        return [] if remains == original else None
    start, end = len(first), len(original) - len(pieces[-1])
    if start > end or not (original.startswith(first) and original.endswith(pieces[-1])):
        return None
    parts = []
    for piece in pieces[:-1]:
        if (found := original.find(piece, start + SHORTEST_TEXT, end)) < 0:
            return None
        parts.append(original[start:found])
        start = found + len(piece)
    return [*parts, original[start:end]]


def is_left_of(remains: str, original: str) -> bool:
    """Whether it is that text, but for what was erased or masked."""
    return remains == original or erased_parts(remains.replace(MASK, REDACTED), original) is not None


class Erasures:
    def __init__(self) -> None:
        self._parts: set[str] = set()
        self._wholes: set[str] = set()

    def learn(self, remains: str, original: str) -> None:
        if REDACTED in remains:
            parts = erased_parts(remains, original) or ()
            self._parts.update(part for part in parts if len(part) >= SHORTEST_TEXT and part != REDACTED)

    def learn_whole(self, original: str) -> None:
        """A text of an event that was erased whole."""
        self._wholes.add(original)
        if len(original) >= SHORTEST_REPEAT:
            self._parts.add(original)

    def mask(self, text: str) -> str:
        return REDACTED if text and text in self._wholes else self.mask_parts(text)

    def mask_parts(self, text: str) -> str:
        return Spellings(self._parts).replace(REDACTED, text) if self._parts else text
