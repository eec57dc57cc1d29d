"""Reading source files. They are only ever opened for reading."""

import json
import os
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from rlmlog.adapters.importers.steps import NoteStep, SourceAgent
from rlmlog.adapters.importers.values import label
from rlmlog.core.errors import InvalidInput
from rlmlog.core.format.lines import MAX_LINE
from rlmlog.core.text import map_strings, plain, valid_unicode

T = TypeVar("T")

# What decoding raises, and what translating raises for a record of the wrong shape.
UNREADABLE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
MAX_DOCUMENT = 2**30
_HEAD_LINES = 200
_BUFFER = 2**16
_ANYTHING = msgspec.json.Decoder()


def decoder(kind: type[T]) -> "msgspec.json.Decoder[T]":
    return msgspec.json.Decoder(kind, strict=False)


OBJECT = decoder(dict[str, Any])


def decode(data: bytes, typed: "msgspec.json.Decoder[T]") -> T:
    try:
        return typed.decode(data)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # Agents write half a surrogate pair where they cut text short, and NaN. msgspec refuses both.
        return typed.decode(msgspec.json.encode(map_strings(json.loads(data.decode("utf-8-sig")), valid_unicode)))


def cause(error: Exception, data: bytes = b"") -> str:
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or b"\0" in data[:2] != b"\0\0":
        return "it is saved as UTF-16: save it as UTF-8"
    if isinstance(error, UnicodeError):
        return "it is not UTF-8: save it as UTF-8"
    if isinstance(error, json.JSONDecodeError):
        line = f"line {error.lineno}, " if data.rstrip().count(b"\n") else ""
        return f"it is cut short or not JSON ({error.msg.removesuffix(' at')} at {line}column {error.colno})"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"it lacks the field {error}" if isinstance(error, KeyError) else f"{error!s:.200}"


def read_document(path: str, typed: "msgspec.json.Decoder[T]") -> T:
    data = b""
    try:
        if os.path.getsize(path) > MAX_DOCUMENT:
            raise ValueError(f"it is over the limit of {MAX_DOCUMENT >> 20:,} MiB: split it")
        data = Path(path).read_bytes()
        return decode(data.removeprefix(BOM_UTF8), typed)
    except (*UNREADABLE, OSError) as error:
        raise InvalidInput(f"{path} cannot be read: {cause(error, data)}") from None


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """They end with the first that is too long, which is cut at `MAX_LINE` bytes."""
    while line := file.readline(MAX_LINE):
        yield line
        if len(line) == MAX_LINE:
            return


def begins(longer: str, shorter: str) -> bool:
    """Whether one file begins with the other, whatever their line ends."""
    with open(longer, "rb") as whole, open(shorter, "rb") as part:
        pairs = zip_longest(_lines(whole), _lines(part), fillvalue=b"")
        return all(a.removeprefix(BOM_UTF8).startswith(b.removeprefix(BOM_UTF8).rstrip()) for a, b in pairs)


def read_lines(
    path: str, typed: "msgspec.json.Decoder[T]", agent: SourceAgent, take: Callable[[T, int, bytes], None]
) -> None:
    """Give `take` each record, with its line's number and bytes. Each run of unreadable lines is a gap of `agent`."""
    first_bad, last_bad, why = 0, -1, ""
    try:
        with open(path, "rb", buffering=_BUFFER) as file:
            for number, line in enumerate(_lines(file), 1):
                if len(line) == MAX_LINE:
                    too_long = f"this line is over the limit of {MAX_LINE >> 20} MiB, so the file is read only up to it"
                    agent.gaps[f"line/{number}"] = f"{path}:{number}: {too_long}"
                    break
                try:
                    take(decode(line, typed), number, line)
                except UNREADABLE as error:
                    if not line.removeprefix(BOM_UTF8).strip(b" \t\r\n\x1a"):
                        continue
                    if number > last_bad + 1:
                        first_bad, why = number, cause(error, line)
                    last_bad = number
                    lines = "this line" if first_bad == number else f"this line and all up to {number}"
                    agent.gaps[f"line/{first_bad}"] = f"{path}:{first_bad}: {lines} cannot be read: {why}"
    except OSError as error:
        agent.missing = f"{path} cannot be read: {cause(error)}"


def records(path: str, limit: int | None = _HEAD_LINES) -> Iterator[dict[str, Any]]:
    """The objects on the file's first lines."""
    with open(path, "rb") as file:
        for line in islice(_lines(file), limit):
            with suppress(*UNREADABLE):
                if isinstance(record := decode(line, _ANYTHING), dict):
                    yield record


def note(key: str, at: str, kind: str, line: bytes) -> NoteStep:
    return NoteStep(key, at, label(kind), plain(decode(line, _ANYTHING)))
