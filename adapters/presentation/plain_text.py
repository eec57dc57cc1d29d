"""Text from a log, made fit to show. It stays text: it cannot move the cursor, recolour or reorder anything."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import repeat

from rlmlog.core.spellings import uncoloured

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    if text.isprintable():
        return text
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def readable(text: str) -> str:
    """As `safe`, without a terminal's colour codes."""
    return safe(uncoloured(text))


def one_line(text: str, width: int) -> str:
    line = safe(" ".join(text.split(maxsplit=width + 1)[: width + 1])[: width + 1])
    return line if len(line) <= width else line[: width - 1] + "…"


def shortened(name: str, width: int) -> str:
    """It loses its middle, as long names that start alike mostly differ at their ends."""
    line = one_line(name, len(name) + 1)
    return line if len(line) <= width else f"{line[: width // 2]}…{line[width // 2 + 1 - width :]}"


MISSING = "missing"
"""The heading of the column on why a figure is a lower bound. It is left out where it would be empty."""


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], align: str, optional: Collection[str] = (MISSING,)
) -> str:
    """`align` has a < or a > for each column. The `optional` ones are left out if they are empty."""
    columns = [
        _padded(column, side)
        for column, side in zip(zip(header, *rows, strict=True), align, strict=True)
        if column[0] not in optional or any(column[1:])
    ]
    return "\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True))))


def _padded(cells: Sequence[str], side: str) -> list[str]:
    pad = str.ljust if side == "<" else str.rjust
    if (whole := "".join(cells)).isascii() and whole.isprintable():
        return [*map(pad, cells, repeat(max(map(len, cells))))]
    cells = [safe(cell).replace("\n", " ").replace("\t", " ") for cell in cells]
    width = max(widths := [*map(_width, cells)])
    return [pad(cell, len(cell) + width - own) for cell, own in zip(cells, widths, strict=True)]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in spacing)
