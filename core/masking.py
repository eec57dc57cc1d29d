"""Keeping known secrets out of text, without changing what only happens to be spelt like one.

A password may be an ordinary word, such as "postgres". The less a secret looks like a key, the fewer places lose it:

    like a key                  all text
    like `admin123`             output: what cells, tools and servers give back
    one word, or very short     output, where it stands as a password: after `PASSWORD=`, or in a URL

So a task, a model's code and its answer only ever lose what nobody writes by chance.
"""

import re
from collections.abc import Iterable

from rlmlog.core.spellings import Spellings, replace_spans

MASK = "[masked]"
SHORTEST_SECRET = 8
_ONE_WORD = re.compile("[A-Z]?[a-z]{1,14}|[A-Z]{1,14}")
_SEPARATOR = re.compile("[-_ .:/]")
_WORD_OR_NUMBER = re.compile(r"(?:[a-z]{1,24}|[A-Z]{1,24}|(?:[A-Z][a-z]{1,23}){1,2})\d{0,4}|\d{1,10}")
_KEY_PREFIX = re.compile("sk-(?!no-key)")  # The exception is the placeholder in llama.cpp's examples.
_PLACEHOLDER = re.compile("your|no-key|example|placeholder", re.IGNORECASE)
_BEFORE_PASSWORD = r"""(?i:(?:pass(?:word|wd)?|pwd|secret|token|key)["']?(?:=| = |: )["']?|://[^/:@\s]{0,200}:)"""


def is_made_of_words(value: str) -> bool:
    return all(map(_WORD_OR_NUMBER.fullmatch, _SEPARATOR.split(value.rstrip("!")))) and not _KEY_PREFIX.match(value)


def has_a_long_number(value: str) -> bool:
    return bool(re.search(r"\d{3}", value))


def is_guessable(secret: str) -> bool:
    """Whether other text may hold it by chance. Four words, or three and a long number, are beyond that."""
    words = len(re.findall("[A-Za-z]+", secret))
    is_elaborate = words + has_a_long_number(secret) > 3 and not _PLACEHOLDER.search(secret)
    return len(secret) < SHORTEST_SECRET or (is_made_of_words(secret) and not is_elaborate)


class Secrets:
    def __init__(self, values: Iterable[str] = (), public: str = "") -> None:
        """A value that is part of the `public` paths and names is masked only as a password, or it would break them."""
        self.values = frozenset(filter(None, values))
        self.masks_anything = bool(self.values)
        words = {one for one in self.values if len(one) < SHORTEST_SECRET or _ONE_WORD.fullmatch(one) or one in public}
        self._in_output = Spellings(distinct := self.values - words)
        self._anywhere = Spellings([one for one in distinct if not is_guessable(one)])
        self._words = words
        choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        self._as_password = re.compile(rf"{_BEFORE_PASSWORD}({choices})(?![\w-])")

    def masked(self, text: str) -> str:
        return self._anywhere.replace(MASK, text)

    def masked_output(self, text: str) -> str:
        return replace_spans(text, self.spans_in_output(text), MASK)

    def spans_in_output(self, text: str) -> list[tuple[int, int]]:
        spans = self._in_output.spans(text)
        if any(map(text.__contains__, self._words)):
            spans = sorted([*spans, *(found.span(1) for found in self._as_password.finditer(text))])
        return spans
