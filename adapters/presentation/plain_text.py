"""Text from a log, made fit to show. It stays text: it cannot move the cursor, recolour or reorder anything."""

import re
import unicodedata
from collections.abc import Sequence

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int) -> str:
    line = safe(" ".join(text[: 4 * width].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


MISSING = "missing"
"""The heading of the column on why a figure is a lower bound. It is left out where it would be empty."""


def table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has a < or a > for each column."""
    cells = [header, *([safe(cell).replace("\n", " ").replace("\t", " ") for cell in row] for row in rows)]
    if MISSING in header and not any(row[header.index(MISSING)] for row in rows):
        empty = header.index(MISSING)
        cells, align = [[*row[:empty], *row[empty + 1 :]] for row in cells], align[:empty] + align[empty + 1 :]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, width: int, side: str) -> str:
        room = " " * (width - _width(cell))
        return cell + room if side == "<" else room + cell

    return "\n".join("  ".join(map(pad, row, widths, align)).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in spacing)
