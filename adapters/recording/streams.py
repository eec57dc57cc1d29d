"""A streamed reply, as it is kept on the log.

A stream has its text in thousands of fragments, where no search, mask or erasure would find it. So the fragments of
each field are joined, and each event is kept as its frame and the lengths of its fragments:

    [frames, rows, texts]     a row is the number of a frame, and then a length or a number for each field in it
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

# These patterns are part of the format.
_FIELD = re.compile(
    r'("(?:content|text|delta|arguments|partial_json|thinking|reasoning\w*|summary|refusal|transcript|token|obfuscation'
    r'|stringValue)": ?)("[^"\\]*(?:\\.[^"\\]*)*")|("(?:sequence_number|created)": ?)(\d{1,15})\b'
)
_PLACE = re.compile(r'"(?:index|output_index|thought)": ?\w+|"type": ?"[\w.]+"')
_BLANK_LINE = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class EventSplitter:
    """Cuts a stream after each event, and changes no byte."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        searched = max(len(self.rest) - 3, 0)
        self.rest += chunk
        ends = [found.end() for found in _BLANK_LINE.finditer(self.rest, searched)]
        events = [bytes(self.rest[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        del self.rest[: ends[-1] if ends else 0]
        return events


def packed(events: Iterable[bytes]) -> list[Any]:
    frames: dict[str, int] = {}
    texts: dict[tuple[str, ...], list[str]] = {}
    rows = []
    for event in events:
        text = event.decode(errors="replace")
        frame = _FIELD.sub(lambda field: f'{field[1]}""' if field[1] else f"{field[3]}0", text)
        row, place = [frames.setdefault(frame, len(frames))], _PLACE.findall(frame)
        for field in _FIELD.finditer(text):
            if field[1]:
                texts.setdefault((field[1], *place), []).append(fragment := _unquoted(field[2]))
            row.append(len(fragment) if field[1] else int(field[4]))
        rows.append(row)
    return [list(frames), rows, ["".join(fragments) for fragments in texts.values()]]


def _unquoted(string: str) -> str:
    try:
        return str(json.loads(string, strict=False))
    except ValueError:
        return string[1:-1]


def unpacked(stored: list[Any]) -> Iterator[bytes]:
    frames, rows, texts = stored
    unused = iter(texts)
    cursors: dict[tuple[str, ...], tuple[str, int]] = {}
    for number, *values in rows:
        frame, parts, end = frames[number], [], 0
        place = _PLACE.findall(frame)
        for field, value in zip(_FIELD.finditer(frame), values, strict=True):
            if field[1]:
                text, start = cursors.get(key := (field[1], *place)) or (next(unused), 0)
                cursors[key], value = (text, start + value), json.dumps(text[start : start + value])
            parts += [frame[end : field.start()], field[1] or field[3], str(value)]
            end = field.end()
        yield "".join([*parts, frame[end:]]).encode()
