"""Turns stored lines back into events: checks the chain, holds back unfinished commits, and judges damage."""

import functools
import operator
import re
from hashlib import sha256
from itertools import pairwise
from typing import Any

import msgspec

from rlmlog.core.errors import DamagedLog, NewerFormat
from rlmlog.core.events import EVENT_TYPES, FORMAT, Event, Redacted, Unknown
from rlmlog.core.format.lines import ERASED, GENESIS, HASH_MARK, decode_body, seq_of, split

_FIRST_BYTES = b'{"type":"session_started"'
_FORMAT = re.compile(rb'"format":\s*(\d{1,9})')
# Damage can remove the newline between two events, so a head is sought anywhere on a line. One that follows : , or [
# is only data inside a body that looks like a head.
_HEAD = re.compile(rb'(?<![:,\[])\{"type":"[^"]{1,64}","seq":\d')
_SYNCED = re.compile(rb',"synced":(\d{1,18}),"hash":"')
_UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)
_FOLDED_BODIES = frozenset(kind for kind in EVENT_TYPES.values() if kind.traits.body_is_folded)
_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(functools.reduce(operator.or_, EVENT_TYPES.values()))


class _Envelope(msgspec.Struct):
    type: str
    seq: int
    at: str
    agent: str
    more: bool = False


class Tail(msgspec.Struct, frozen=True):
    """What is wrong with the end of a log, after event `after`, the last of a whole commit."""

    after: int
    size: int = 0
    """The bytes that follow that event."""
    altered: bool = False
    """They look edited rather than cut."""
    missing: int = 0
    """How many more events a cache says that the log had."""
    harmless: bool = False
    """A summary shows that the log ended here when it was closed, so no event can be missing."""

    @property
    def is_loss(self) -> bool:
        """No crash explains it."""
        return self.altered or self.missing > 0

    def __str__(self) -> str:
        what = "do not match their hash" if self.altered else "are an unfinished commit"
        had = self.after + self.missing
        faults = {
            f"the last {self.size:,} bytes, after event {self.after}, {what} and are left out": self.size,
            f"the log has {self.after} events, but its caches show that it had {had}": self.missing,
        }
        return "; ".join(fault for fault, applies in faults.items() if applies)


def starts_as_a_log(data: bytes) -> bool:
    """Also if a crash has cut it short or left zeros."""
    return _FIRST_BYTES.startswith(data[: len(_FIRST_BYTES)].partition(b"\0")[0])


def durable_mark(line: bytes) -> int | None:
    """The last seq that the events on this line, which may be damaged, say was durable before them."""
    starts = [head.start() for head in _HEAD.finditer(line)]
    marks = (_SYNCED.search(line, start, end) for start, end in pairwise([*starts, len(line)]))
    return max((int(mark[1]) for mark in marks if mark), default=None)


def _decode_head(head: bytes) -> Event:
    stated = msgspec.json.decode(head + b"}", type=_Envelope)
    if stated.type not in EVENT_TYPES:
        return Unknown(seq=stated.seq, at=stated.at, agent=stated.agent, more=stated.more, stated_type=stated.type)
    event: Event = _decoder.decode(head + b"}")
    return event


def decode_alone(line: bytes) -> Event | None:
    """A line's event, if it can be read. Nothing is checked against the chain."""
    head, _, tail = split(line)
    try:
        try:
            event: Event = _decoder.decode(head + b"}")
        except msgspec.ValidationError:
            event = _decode_head(head)
        event.body, event.erased = decode_body(tail), bool(ERASED.match(tail))
    except _UNDECODABLE:
        return None
    return event


class Scanner:
    """Feed it the lines that follow event `seq`, whose hash is `head`; then call `end`.

    Without `bodies`, only the bodies that the folds need are decoded. All of them are hashed.
    """

    def __init__(self, session: str, seq: int = 0, head: bytes = GENESIS, *, bodies: bool, tears: bool) -> None:
        self._session, self._bodies, self._tears = session, bodies, tears
        self._checked, self._previous = seq, head
        self._held: list[Event] = []
        self._held_lines: list[bytes] = []
        self._fault: str | None = None
        self._altered = False
        self._bad_bytes = 0
        self._damaged = False
        self.unrecorded_erasures: dict[int, str] = {}

    @property
    def damaged(self) -> bool:
        """True once it is certain that `end` will raise."""
        return self._damaged

    def feed(self, lines: list[bytes]) -> tuple[list[Event], list[bytes]]:
        """The events of the commits that these lines complete, and their lines."""
        if self._fault:
            self._weigh(lines)
            return [], []
        if self._checked == 0 and lines:
            self._check_format(lines[0])
        events = self._decode(self._chained_heads(lines), lines)
        self._checked += len(events)
        if len(events) < len(lines):
            if self._fault is None:
                self._diagnose(lines[len(events)])
            self._weigh(lines[len(events) :])
            lines = lines[: len(events)]
        if self._held:
            events, lines = self._held + events, self._held_lines + lines
        whole = len(events)
        while whole and events[whole - 1].more:
            whole -= 1
        self._held, self._held_lines = events[whole:], lines[whole:]
        return events[:whole], lines[:whole]

    def end(self) -> Tail | None:
        """The unfinished tail, if there is one. Raises if anything durable was damaged."""
        if self._damaged or (self._held and not self._tears):
            raise DamagedLog(self._session, self._checked + 1, self._fault or "the rest of its commit is missing")
        if self.unrecorded_erasures:
            raise DamagedLog(self._session, min(self.unrecorded_erasures), "its text was replaced off the record")
        size = self._bad_bytes + sum(map(len, self._held_lines))
        return Tail(self._checked - len(self._held), size, self._altered) if size else None

    def _check_format(self, line: bytes) -> None:
        version = _FORMAT.search(line, 0, 200)
        if version and int(version[1]) > FORMAT:
            raise NewerFormat(
                f"session {self._session} is in format {int(version[1])} and this rlmlog reads up to {FORMAT}: "
                "upgrade rlmlog"
            )
        if not starts_as_a_log(line):
            utf16 = line.startswith((b"\xff\xfe", b"\xfe\xff"))
            reason = "it was saved as UTF-16, not UTF-8" if utf16 else "it does not start as an rlmlog log does"
            raise DamagedLog(self._session, 1, reason)

    def _chained_heads(self, lines: list[bytes]) -> list[bytes]:
        """The heads of the lines up to the first whose hash is wrong. This loop bounds the speed of replay."""
        heads: list[bytes] = []
        previous = self._previous
        for line in lines:
            head, _, rest = line.partition(HASH_MARK)
            stated = rest[:64]
            if sha256(previous + head + sha256(rest[64:]).digest()).hexdigest().encode() != stated:
                erased = ERASED.match(rest, 64)
                if (
                    not erased
                    or sha256(previous + head + bytes.fromhex(erased[1].decode())).hexdigest().encode() != stated
                ):
                    break
                self.unrecorded_erasures[self._checked + len(heads) + 1] = sha256(rest[64:]).hexdigest()
            previous = stated
            heads.append(head)
        self._previous = previous
        return heads

    def _decode(self, heads: list[bytes], lines: list[bytes]) -> list[Event]:
        """The events up to the first that is not valid. Its hash is right, so no crash explains it."""
        try:
            events: list[Event] = _decoder.decode_lines(b"}\n".join([*heads, b""]))
        except _UNDECODABLE:
            events = []
            try:
                events.extend(map(_decode_head, heads))
            except _UNDECODABLE as error:
                self._fault, self._damaged = f"it is not a valid event: {error}", True
        bodies, erasures, seq = self._bodies, self.unrecorded_erasures, self._checked
        for event, line in zip(events, lines, strict=False):
            seq += 1
            if event.seq != seq:
                self._fault, self._damaged = f"it is numbered {event.seq}", True
                return events[: seq - self._checked - 1]
            if bodies or type(event) in _FOLDED_BODIES:
                _, digest, tail = split(line)
                event.hash = digest.decode()
                try:
                    event.body = decode_body(tail)
                except _UNDECODABLE as error:
                    self._fault, self._damaged = f"its body is not valid: {error}", True
                    return events[: seq - self._checked - 1]
            if erasures:
                event.erased = seq in erasures
                if isinstance(event, Redacted):
                    for erased, remains in event.remains.items():
                        if erasures.get(erased) == remains:
                            del erasures[erased]
        return events

    def _diagnose(self, line: bytes) -> None:
        try:
            msgspec.json.decode(line, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            self._fault = "its line is cut short or unreadable"
            return
        self._altered = True
        stated = seq_of(line)
        in_place = stated in (None, self._checked + 1)
        self._fault = "it does not match its hash" if in_place else f"event {stated} stands in its place"

    def _weigh(self, lines: list[bytes]) -> None:
        """Tell damage from a torn write. Each line notes the last seq that was durable when it was written.

        If one says that the bad event had been durable, that event was changed afterwards. If none does, a power cut
        during its write explains it.
        """
        self._bad_bytes += sum(map(len, lines))
        if not self._tears or any((durable_mark(line) or 0) > self._checked for line in lines):
            self._damaged = True
