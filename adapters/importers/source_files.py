"""Reading source files. They are only ever opened for reading."""

import gzip
import json
import os
import re
import sys
import zlib
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from rlmlog.adapters.importers.steps import NoteStep, SourceAgent
from rlmlog.adapters.importers.values import label
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.format.lines import MAX_LINE
from rlmlog.core.text import map_strings, plain, valid_unicode

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

# What decoding raises, and what translating raises for a record of the wrong shape.
UNREADABLE = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
MAX_DOCUMENT = 2**30
_HEAD_LINES = 200
_BUFFER = 2**16
_ANYTHING = msgspec.json.Decoder()
_OPENERS: dict[str, Callable[[str], Any]] = {".zst": zstd.open, ".gz": gzip.open}
COMPRESSED = tuple(_OPENERS)
CANNOT_UNPACK = (EOFError, zstd.ZstdError, zlib.error, gzip.BadGzipFile)
# A key that counts a model's tokens, in any vendor's spelling. Within a JSON string its quotes would be escaped.
_COUNT = re.compile(
    rb'"(?:input|output|prompt|completion|candidates|cache\w{0,24})_?[tT]okens?(?:Count)?"\s*:\s*[1-9]'
    rb'|"(?:usage|tokens)"\s*:\s*\{[^{}]{0,200}"(?:input|output|cacheRead|cacheWrite)"\s*:\s*[1-9]'
)


def opened(path: str) -> BinaryIO:
    unpack = _OPENERS.get(os.path.splitext(path)[1].lower())
    return unpack(path) if unpack else open(path, "rb", buffering=_BUFFER)


def unpacked_name(path: str) -> str:
    return os.path.splitext(path)[0] if path.lower().endswith(COMPRESSED) else path


def stem(path: str) -> str:
    return Path(unpacked_name(path)).stem


def has_usage(data: bytes) -> bool:
    return (b"oken" in data or b'"usage"' in data) and _COUNT.search(data) is not None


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
    if isinstance(error, CANNOT_UNPACK):
        return f"it is cut short or wrongly compressed ({error!s:.100})"
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return f"it lacks the field {error}" if isinstance(error, KeyError) else f"{error!s:.200}"


def read_document(path: str, typed: "msgspec.json.Decoder[T]") -> T:
    data = b""
    try:
        if os.path.getsize(path) <= MAX_DOCUMENT:
            with opened(path) as file:
                data = b"".join(islice(iter(lambda: file.read(2**20), b""), (MAX_DOCUMENT >> 20) + 1))
        if max(len(data), os.path.getsize(path)) > MAX_DOCUMENT:
            raise ValueError(f"it is over the limit of {MAX_DOCUMENT >> 20:,} MiB: split it")
        return decode(data.removeprefix(BOM_UTF8), typed)
    except (*UNREADABLE, *CANNOT_UNPACK, OSError) as error:
        raise InvalidInput(f"{path} cannot be read: {cause(error, data)}") from None


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """They end with the first that is too long, which is cut at `MAX_LINE` bytes."""
    while line := file.readline(MAX_LINE):
        yield line
        if len(line) == MAX_LINE:
            return


def begins(longer: str, shorter: str) -> bool:
    """Whether one file begins with the other, whatever their line ends."""
    with suppress(*CANNOT_UNPACK), opened(longer) as whole, opened(shorter) as part:
        pairs = zip_longest(_lines(whole), _lines(part), fillvalue=b"")
        return all(a.removeprefix(BOM_UTF8).startswith(b.removeprefix(BOM_UTF8).rstrip()) for a, b in pairs)
    return False


def read_lines(
    path: str, typed: "msgspec.json.Decoder[T]", agent: SourceAgent, take: Callable[[T, int, bytes], None]
) -> None:
    """Give `take` each record, with its line's number and bytes. Each run of unreadable lines is a gap of `agent`."""
    try:
        with opened(path) as file:
            take_lines(_lines(file), path, typed, agent, take)
    except OSError as error:
        agent.missing = f"{path} cannot be read: {cause(error)}"


def take_lines(
    lines: Iterable[bytes],
    path: str,
    typed: "msgspec.json.Decoder[T]",
    agent: SourceAgent,
    take: Callable[[T, int, bytes], None],
    after: int = 0,
) -> None:
    """The same for the lines that follow line `after`, wherever they come from."""
    first_bad, last_bad, number, why = 0, -1, after, ""

    def gap(line: int, problem: str) -> None:
        agent.gap(f"line/{line}", missing.UNREADABLE, f"{path}:{line}: {problem}")

    try:
        for number, line in enumerate(lines, after + 1):
            if len(line) == MAX_LINE:
                gap(number, f"this line is over the limit of {MAX_LINE >> 20} MiB, so the file is read only up to it")
                break
            try:
                try:
                    take(decode(line, typed), number, line)
                except json.JSONDecodeError as error:
                    for piece in _objects(line, error):
                        take(decode(piece, typed), number, piece)
            except UNREADABLE as error:
                if not line.removeprefix(BOM_UTF8).strip(b" \t\r\n\x1a"):
                    continue
                if number > last_bad + 1:
                    first_bad, why = number, cause(error, line)
                last_bad = number
                which = "this line" if first_bad == number else f"this line and all up to {number}"
                gap(first_bad, f"{which} cannot be read: {why}")
                if first_bad == number and not line.endswith(b"\n"):
                    agent.unfinished.append(f"line/{number}")
    except CANNOT_UNPACK as error:
        gap(number + 1, f"the rest cannot be read: {cause(error)}")


def _objects(line: bytes, error: json.JSONDecodeError) -> Iterator[bytes]:
    """Now and then a writer leaves out a line end. Raises `error` if that is not what is wrong."""
    if error.msg != "Extra data":
        raise error
    text, start, parser = line.decode("utf-8-sig").strip(), 0, json.JSONDecoder()
    while start < len(text):
        end = parser.raw_decode(text, start)[1]
        yield text[start:end].encode()
        start = end
        while text[start : start + 1].isspace():
            start += 1


def records(path: str, limit: int | None = _HEAD_LINES) -> Iterator[dict[str, Any]]:
    """The objects on the file's first lines."""
    with suppress(EOFError), opened(path) as file:
        for line in islice(_lines(file), limit):
            with suppress(*UNREADABLE):
                if isinstance(record := decode(line, _ANYTHING), dict):
                    yield record


def keep(agent: SourceAgent, key: str, at: str, kind: str, line: bytes, place: str, is_known: bool = False) -> None:
    """Keep a line that is no part of the conversation. If it has token counts, they may be spend that is left out."""
    agent.steps.append(NoteStep(key, at, label(kind), plain(decode(line, _ANYTHING))))
    if not is_known:
        report_usage(agent, key, kind, line, place)


def report_usage(agent: SourceAgent, key: str, kind: str, line: bytes, place: str) -> None:
    """For a line of an unknown kind: token counts in it are a gap."""
    if has_usage(line):
        problem = f"{place}: this line has token counts, and is of a kind that rlmlog does not know"
        agent.gap(key, f"{missing.UNKNOWN_LINE}:{label(kind)}", problem)
