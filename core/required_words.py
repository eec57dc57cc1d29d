"""The words that a stored line must hold for a pattern to match its text. Only such lines need to be decoded."""

import re
from re import _constants as codes  # type: ignore[attr-defined]
from re import _parser  # type: ignore[attr-defined]
from typing import Any

DISGUISES = ["\\\\u", "\\\\U", "\\\\x", '"binary":[']
"""A line with one of these may hold any text: as escapes in JSON or Python that it quotes, or in bytes as base64."""
_LISTS = ['\\":[', '\\": [']
"""These start a list in a tool call's arguments. Its items may be joined, with spaces, into a command."""
# Quotes, slashes and control characters have escapes of their own.
_PHRASE = re.compile("[^\"'\\\\/\x00-\x1f\ud800-\udfff]+")
_WORD = re.compile("[^ \"'\\\\/\x00-\x1f\ud800-\udfff]+")
_LINE = re.compile("[^\r\n]+")
_MOST_ALTERNATIVES = 16


def telling_words(pattern: str) -> list[str]:
    """Each line that matches has one of these, in some case. Empty if the pattern has no such words."""
    if not (words := max(_clauses(_parser.parse(pattern), _PHRASE), key=_strength, default=[])):
        return []
    return [*words, *DISGUISES, *_LISTS * any(" " in word for word in words)]


def required_words(pattern: str) -> list[list[str]]:
    """Short of `DISGUISES`, a line has a word of each list, in some case. The list that rules out most comes first."""
    return sorted(_clauses(_parser.parse(pattern), _WORD), key=_strength, reverse=True)


def required_phrases(pattern: str) -> list[list[str]]:
    """As `required_words`, for a text that is already decoded. None of them has a line end."""
    return sorted(_clauses(_parser.parse(pattern), _LINE), key=_strength, reverse=True)


def _strength(words: list[str]) -> tuple[int, int]:
    return min(map(len, words)), -len(words)


def _clauses(items: Any, stretch: re.Pattern[str]) -> list[list[str]]:
    value: Any
    clauses, literal = [], ""
    for code, value in [*items, (None, 0)]:
        if code is codes.LITERAL:
            literal += chr(value)
            continue
        clauses += [[word] for word in stretch.findall(literal)]
        literal = ""
        if code is codes.SUBPATTERN or (code in (codes.MAX_REPEAT, codes.MIN_REPEAT) and value[0]):
            clauses += _clauses(value[-1], stretch)
        elif code is codes.BRANCH and all(branches := [_clauses(one, stretch) for one in value[1]]):
            words = [word for branch in branches for word in max(branch, key=_strength)]
            clauses += [words] if len(words) <= _MOST_ALTERNATIVES else []
    return clauses
