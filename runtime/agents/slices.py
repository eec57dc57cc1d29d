"""Finding the slices of an agent's `context` in a prompt, so that the log need not hold their text again."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

_PROBE = 200
"""The shortest slice that is worth a reference, in characters."""
_MOST_PROBES = 16
_MISSES_BEFORE_RESTING = 16


class Slice(NamedTuple):
    """At `position` in what is stored of a turn stand the characters from `start` up to `end` of event `source`."""

    turn: int
    position: int
    source: int
    start: int
    end: int


def restored(text: str, turn: int, slices: list[Slice], text_of: Callable[[Slice], str]) -> str:
    pieces: list[str] = []
    done = 0
    for one in slices:
        if one.turn == turn:
            pieces += text[done : one.position], text_of(one)
            done = one.position
    return "".join([*pieces, text[done:]])


class SliceFinder:
    def __init__(self, source: int, text: str) -> None:
        self._source, self._text = source, text
        self._next = self._misses = self._probes = 0

    def cut(self, prompt: str, turn: int) -> tuple[str, list[Slice]]:
        """The prompt without its slices, and where they go."""
        # A miss reads the whole context, so prompts that hold none of it are looked at only now and then.
        self._misses += len(prompt) >= _PROBE
        if self._misses > _MISSES_BEFORE_RESTING and self._misses % _MISSES_BEFORE_RESTING:
            return prompt, []
        self._probes = _MOST_PROBES
        pieces, slices, done, length = [], [], 0, 0
        for at, start, size in self._matches(prompt, 0, len(prompt)):
            pieces.append(prompt[done:at])
            length, done, self._misses = length + at - done, at + size, 0
            slices.append(Slice(turn, length, self._source, start, start + size))
        return "".join([*pieces, prompt[done:]]), slices

    def _matches(self, prompt: str, low: int, high: int) -> list[tuple[int, int, int]]:
        """Between those places in the prompt: each match's place, its place in the context, and its size."""
        if high - low < _PROBE or self._probes <= 0:
            return []
        text, middle = self._text, (low + high - _PROBE) // 2
        probe = prompt[middle : middle + _PROBE]
        # Chunks mostly come in order.
        if (found := text.find(probe, self._next)) < 0 and (found := text.find(probe, 0, self._next + _PROBE)) < 0:
            self._probes -= _MOST_PROBES // 4
            return self._matches(prompt, low, middle) + self._matches(prompt, middle + _PROBE, high)
        self._probes -= 1
        before = _most(min(middle - low, found), lambda n: text.startswith(prompt[middle - n : middle], found - n))
        after = _most(high - middle, lambda n: text.startswith(prompt[middle : middle + n], found))
        first, last = _at_line_ends(prompt, middle - before, middle + after)
        self._next = found + after
        match = (first, found - middle + first, last - first)
        return [*self._matches(prompt, low, first), match, *self._matches(prompt, last, high)]


def _most(limit: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to the limit of which this holds. It holds of all smaller ones."""
    return limit if holds(limit) else bisect_left(range(limit), True, key=lambda number: not holds(number)) - 1


def _at_line_ends(prompt: str, first: int, last: int) -> tuple[int, int]:
    """A match may run on by chance into the text around it. A secret that it parted could not be found and erased."""
    reach = _PROBE // 3
    for mark in "\n ":
        if first and prompt[first - 1] != "\n" and (found := prompt.find(mark, first - 1, first + reach)) >= 0:
            first = found + 1
            break
    for mark in "\n ":
        if last < len(prompt) and (found := prompt.rfind(mark, last - reach, last + 1)) >= 0:
            last = found
            break
    return first, last
