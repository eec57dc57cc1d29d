"""The words that a stored line must hold for a pattern to match its text. Only such lines need to be decoded."""

import re
from re import _constants as codes  # type: ignore[attr-defined]
from re import _parser  # type: ignore[attr-defined]
from typing import Any

ESCAPE = "\\\\u"
"""A tool call's arguments are JSON inside the line's JSON, and may spell any character in this way."""
# These have shorter escapes, or are put in when a list of arguments is joined into a command.
_PLAIN_STRETCH = re.compile("[^\"'\\\\/\\s\x00-\x1f\ud800-\udfff]+")
_MOST_ALTERNATIVES = 16


def required_words(pattern: str) -> list[list[str]]:
    """A line without an `ESCAPE` has a word of each list, in some case. The list that rules out most comes first."""
    return sorted(_clauses(_parser.parse(pattern)), key=_strength, reverse=True)


def _strength(words: list[str]) -> tuple[int, int]:
    return min(map(len, words)), -len(words)


def _clauses(items: Any) -> list[list[str]]:
    value: Any
    clauses, literal = [], ""
    for code, value in [*items, (None, 0)]:
        if code is codes.LITERAL:
            literal += chr(value)
            continue
        clauses += [[word] for word in _PLAIN_STRETCH.findall(literal)]
        literal = ""
        if code is codes.SUBPATTERN or (code in (codes.MAX_REPEAT, codes.MIN_REPEAT) and value[0]):
            clauses += _clauses(value[-1])
        elif code is codes.BRANCH and all(branches := [*map(_clauses, value[1])]):
            words = [word for branch in branches for word in max(branch, key=_strength)]
            clauses += [words] if len(words) <= _MOST_ALTERNATIVES else []
    return clauses
