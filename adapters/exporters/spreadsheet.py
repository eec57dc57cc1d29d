"""CSV in which a spreadsheet finds no formula."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from rlmlog.core.text import valid_unicode
from rlmlog.core.usage import Usage

USAGE_COLUMNS = ("input", "output", "cache_read", "cache_write", "cost_usd", "complete")
# Where the list separator is not a comma, a spreadsheet also starts a cell after a semicolon, a tab or a line end.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[ "\ufeff\xa0]{0,64}[-=+@＝＋－＠])|^(?=[\s\ufeff]+[-=+@＝＋－＠])')  # noqa: RUF001


def usage_cells(usage: Usage | None) -> list[object]:
    return list(map((usage.as_json() if usage else {}).get, USAGE_COLUMNS))


class _Encoder:
    """In place of a file. A CSV writer returns what its file's `write` does."""

    write = staticmethod(str.encode)


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """A row at a time. An unknown value is an empty cell."""
    encode = csv.writer(_Encoder).writerow
    yield encode(header)
    for row in rows:
        yield encode(map(_cell, row))


def _cell(value: object) -> object:
    if isinstance(value, str):
        text = valid_unicode(value).replace("\0", "\ufffd")
        harmless = text.isascii() and not ("-" in text or "=" in text or "+" in text or "@" in text)
        return text if harmless else _FORMULA.sub("'", text)
    return str(value).lower() if isinstance(value, bool) else value
