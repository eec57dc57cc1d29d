"""Reading a request to the scripted model, and refusing what a real provider would."""

import json
import re

from rlmlog.adapters.providers.scripted.chat import ChatServer
from rlmlog.adapters.providers.scripted.messages import MessagesServer
from rlmlog.adapters.providers.scripted.responses import ResponsesServer
from rlmlog.adapters.providers.scripted.wire import (
    Seen,
    demand,
)
from rlmlog.core.ports.provider import Turn

Dialect = ChatServer | MessagesServer | ResponsesServer
DIALECTS: dict[str, Dialect] = {
    "/chat/completions": ChatServer(),
    "/v1/messages": MessagesServer(),
    "/responses": ResponsesServer(),
}
"""By the end of the path."""


def read_request(dialect: Dialect, raw: bytes, headers: dict[str, str]) -> Seen:
    """Raises, as a real provider would refuse, unless the request and its history are well formed."""
    body = json.loads(raw.decode())
    json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # Fails on a lone surrogate.
    demand(body.get("messages") or body.get("input"), "messages must not be empty")
    demand(body.get("tools") or not body.get("tool_choice"), "tool_choice needs tools")
    system, turns = dialect.read(body)
    _check_pairs(turns)
    has_tools = bool(body.get("tools")) and body.get("tool_choice") not in ("none", {"type": "none"})
    return Seen(
        raw=raw,
        body=body,
        headers=headers,
        dialect=dialect.NAME,
        model=body["model"],
        system=system,
        messages=turns,
        has_tools=has_tools,
    )


def _check_pairs(turns: list[Turn]) -> None:
    used: set[str] = set()
    awaited: set[str | None] = set()
    for turn in turns:
        if turn.role == "tool":
            demand(turn.tool_call in awaited, f"result {turn.tool_call} has no tool call")
            awaited.remove(turn.tool_call)
            continue
        demand(not awaited, f"tool calls {awaited} have no result")
        for call in turn.tool_calls:
            demand(call.id and call.id not in used, f"tool call id {call.id!r} is empty or repeated")
            demand(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", call.name), f"{call.name!r} is not a tool name")
            demand(isinstance(json.loads(call.arguments), dict), "tool arguments must be a JSON object")
            used.add(call.id)
            awaited.add(call.id)
    demand(not awaited, f"tool calls {awaited} have no result")
