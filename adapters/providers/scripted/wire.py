"""What a script sees and answers, and what the servers of the three APIs share. They share no code with the clients."""

import json
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct

from rlmlog.core.events import ToolCall
from rlmlog.core.ports.provider import Turn
from rlmlog.core.usage import Usage

Json = dict[str, Any]
Fault = Literal["stall", "keepalive", "drop", "truncate", "error", "hang_up", "no_usage"]
MIDWAY = ("stall", "keepalive", "drop", "truncate", "error")


class Seen(Struct, kw_only=True):
    """A request. Each user text is one of `messages`, however the API packs them."""

    raw: bytes
    body: Json
    headers: dict[str, str]
    dialect: str
    model: str
    system: str | None
    messages: list[Turn]
    has_tools: bool
    path: str = ""
    served: Usage | None = None


class Answer(Struct, frozen=True):
    """What to reply. `code` is short for one ipython call.

    With a `status` other than 200, `error` is the message, the JSON body or the raw bytes. `delay` comes before the
    reply and `pace` after each event, in seconds. `events` replaces the stream: JSON values, or raw bytes.

    These faults strike a stream halfway through its last part: `stall` goes silent, `keepalive` only pings, `drop`
    closes the connection, `truncate` ends the body cleanly and `error` sends an error event. `hang_up` closes the
    connection with no reply, and `no_usage` leaves the usage out.
    """

    text: str = ""
    code: str | None = None
    tool_calls: Sequence[tuple[str, Json | str]] = ()
    usage: Usage | None = None
    thinking: str | None = None
    status: int = 200
    error: Json | str | bytes | None = None
    headers: Mapping[str, str] = {}
    delay: float = 0
    pace: float = 0
    cut_off: bool = False
    fault: Fault | None = None
    events: Iterable[Any] | None = None


def frame(event: Any) -> bytes:
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def demand(holds: object, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def calls_of(seen: Seen, answer: Answer) -> list[ToolCall]:
    wanted = [*([] if answer.code is None else [("ipython", {"code": answer.code})]), *answer.tool_calls]
    stem = sha256(seen.raw).hexdigest()[:16]
    return [
        ToolCall(f"call_{stem}_{place}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        for place, (name, arguments) in enumerate(wanted)
    ]


def usage_of(seen: Seen, answer: Answer) -> Usage:
    written = answer.text + (answer.thinking or "") + "".join(call.arguments for call in calls_of(seen, answer))
    return answer.usage or Usage(input=len(seen.raw) // 4 + 1, output=len(written) // 4 + 1)


def halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def text_in(content: str | list[Json] | None) -> str:
    return (
        "".join(part["text"] for part in content if "image" not in part["type"])
        if isinstance(content, list)
        else content or ""
    )


def signature(thinking: str) -> str:
    return sha256(thinking.encode(errors="replace")).hexdigest()
