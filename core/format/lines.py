"""An event as one hash-chained line of JSON.

    {"type":...,"seq":...,"synced":6,"hash":"<64 hex>","body":{"salt":...}}
    `------------- head ------------'                `------- tail -------'

The hash is SHA-256 of the previous hash, the head, and the SHA-256 of the tail. Erasure replaces the tail, salt and
all, and keeps its digest in `erased`, so every hash stands and the old text cannot be guessed.
"""

import re
from base64 import b64decode
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import msgspec

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import NO_BODY, Body, Event, ToolCall
from rlmlog.core.text import map_strings, paths_of_bytes

NOT_COVERED = "what is left is not covered by the original hash"
HASH_MARK = b',"hash":"'
GENESIS = b"0" * 64
MAX_LINE = 256 * 2**20
ERASED = re.compile(rb'","erased":"([0-9a-f]{64})')
_BARE_TAIL = b'"}'
_SEQ = re.compile(rb'\{"type":"[^"]{1,64}","seq":(\d{1,18}),')
_ESCAPED = re.compile(r"\\u([0-9a-f]{4})")
_TO_ESCAPE = re.compile("[\\\\\ud800-\udfff]")
_encode = msgspec.json.Encoder().encode


class _StoredBody(Body, frozen=True):
    escaped: bool = False


_decode_body = msgspec.json.Decoder(_StoredBody).decode


def encode_head(event: Event) -> bytes:
    """The event's facts, left open for `seal`."""
    body, event.body = event.body, NO_BODY
    try:
        return _encode(event)[:-1]
    finally:
        event.body = body


def encode_tail(body: Body, salt: Callable[[], str]) -> bytes:
    if body is NO_BODY:
        return _BARE_TAIL
    try:
        fields = _encode(body)
    except UnicodeEncodeError:
        # UTF-8 has no lone surrogates, and JSON's own escapes would merge a pair of them into one character.
        escaped = map_body(body, lambda text: _TO_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", text))
        fields = b'{"escaped":true,' + _encode(escaped)[1:]
    if len(fields) > MAX_LINE:
        raise InvalidInput(f"an event of {len(fields):,} bytes is over the limit of {MAX_LINE:,}: put it in a file")
    if len(fields) == 2:
        return _BARE_TAIL
    return b'","body":{"salt":"%b",%b}' % (salt().encode(), fields[1:])


def seal(previous: bytes, head: bytes, tail: bytes, *, more: bool, synced: int) -> tuple[bytes, bytes]:
    """The finished line and its hash. `synced` is the last seq that was durable when the line was written."""
    head = (b'%b,"more":true,"synced":%d' if more else b'%b,"synced":%d') % (head, synced)
    digest = sha256(previous + head + sha256(tail).digest()).hexdigest().encode()
    return b"".join((head, HASH_MARK, digest, tail)), digest


def seal_event(previous: bytes, event: Event, salt: Callable[[], str], *, synced: int) -> tuple[bytes, bytes]:
    """An event that is a commit of its own."""
    return seal(previous, encode_head(event), encode_tail(event.body, salt), more=False, synced=synced)


def split(line: bytes) -> tuple[bytes, bytes, bytes]:
    """The line's head, hash and tail."""
    head, _, rest = line.partition(HASH_MARK)
    return head, rest[:64], rest[64:]


def seq_of(line: bytes) -> int | None:
    found = _SEQ.match(line)
    return int(found[1]) if found else None


def decode_body(tail: bytes) -> Body:
    _, found, rest = tail.partition(b',"body":')
    if not found:
        return NO_BODY
    stored = _decode_body(memoryview(rest)[:-1])
    data = _with_bytes(stored.data, stored.binary) if stored.binary else stored.data
    body = Body(stored.text, stored.name, stored.tool_calls, data, stored.raw_usage, stored.binary)
    if stored.escaped:
        return map_body(body, lambda text: _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text))
    return body


def _with_bytes(data: Any, paths: tuple[tuple[str | int, ...], ...]) -> Any:
    top = [data]
    for path in paths:
        holder: Any = top
        *way, last = (0, *path)
        try:
            for key in way:
                holder = holder[key]
            holder[last] = b64decode(holder[last])
        except (LookupError, TypeError) as error:
            raise ValueError("its body has no bytes where it says") from error
    return top[0]


def erase(line: bytes, remains: Body, salt: Callable[[], str]) -> bytes:
    """The line with `remains` for its body."""
    head, digest, tail = split(line)
    erased_before = ERASED.match(tail)
    original = erased_before[1] if erased_before else sha256(tail).hexdigest().encode()
    return head + HASH_MARK + digest + b'","erased":"' + original + encode_tail(remains, salt)


def remains_digest(line: bytes) -> str:
    """What a `redacted` event records of an erased line."""
    return sha256(split(line)[2]).hexdigest()


def map_body(body: Body, change: Callable[[str], str]) -> Body:
    """The body with every string in it changed."""
    return Body(
        change(body.text),
        change(body.name),
        tuple(ToolCall(change(call.id), change(call.name), change(call.arguments)) for call in body.tool_calls),
        data := map_strings(body.data, change),
        map_strings(body.raw_usage, change),
        tuple(paths_of_bytes(data)) if body.binary else (),
    )
