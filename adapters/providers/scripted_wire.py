"""The server's side of both APIs, for the scripted model. It shares no code with the clients that it checks."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.core.events import ToolCall
from rlmlog.core.ports.provider import Turn
from rlmlog.core.usage import Usage

Json = dict[str, Any]
Fault = Literal["stall", "keepalive", "drop", "truncate", "error", "hang_up", "no_usage"]
_MIDWAY = ("stall", "keepalive", "drop", "truncate", "error")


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


def _demand(holds: object, reason: str) -> None:
    if not holds:
        raise ValueError(reason)


def _calls(seen: Seen, answer: Answer) -> list[ToolCall]:
    wanted = [*([] if answer.code is None else [("ipython", {"code": answer.code})]), *answer.tool_calls]
    stem = sha256(seen.raw).hexdigest()[:16]
    return [
        ToolCall(f"call_{stem}_{place}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        for place, (name, arguments) in enumerate(wanted)
    ]


def _usage(seen: Seen, answer: Answer) -> Usage:
    written = answer.text + (answer.thinking or "") + "".join(call.arguments for call in _calls(seen, answer))
    return answer.usage or Usage(input=len(seen.raw) // 4 + 1, output=len(written) // 4 + 1)


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _text(content: str | list[Json] | None) -> str:
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _signature(thinking: str) -> str:
    return sha256(thinking.encode(errors="replace")).hexdigest()


class _ChatCompletions:
    NAME = "openai"
    PING: ClassVar[Json] = {"choices": [{"index": 0, "delta": {"content": ""}}]}

    def read(self, body: Json) -> tuple[str | None, list[Turn]]:
        system, turns = [], []
        for message in body["messages"]:
            role, text = message["role"], _text(message.get("content"))
            calls = tuple(ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls") or ())
            _demand(calls or message.get("content") is not None, "a message needs content or tool calls")
            _demand(message.get("tool_calls") != [], "tool_calls is an empty array")
            _demand(all(len(call.id) <= 40 for call in calls), "a tool call id is too long")
            if role in ("system", "developer"):
                system.append(text)
            else:
                turns.append(Turn(role, text, calls, message.get("tool_call_id")))
        return "\n\n".join(system) if system else None, turns

    def whole(self, seen: Seen, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or None}
        if answer.thinking is not None:
            message["reasoning_content"] = answer.thinking
        if calls := _calls(seen, answer):
            message["tool_calls"] = [self._call(call, call.arguments) for call in calls]
        choice = {"index": 0, "message": message, "finish_reason": self._reason(answer)}
        return {**self._head(seen, "chat.completion"), "choices": [choice], **self._serve(seen, answer)}

    def events(self, seen: Seen, answer: Answer) -> Iterator[Any]:
        head = self._head(seen, "chat.completion.chunk")
        deltas: list[Json] = [{"role": "assistant", "content": ""}]
        for field, text in (("reasoning_content", answer.thinking), ("content", answer.text)):
            deltas += [{field: half} for half in _halves(text)] if text else []
        for index, call in enumerate(_calls(seen, answer)):
            start, rest = _halves(call.arguments)
            deltas.append({"tool_calls": [{"index": index, **self._call(call, start)}]})
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
        for delta in deltas[:-1] if answer.fault in _MIDWAY else deltas:
            yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        if answer.fault in _MIDWAY:
            return
        yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": self._reason(answer)}]}
        if (seen.body.get("stream_options") or {}).get("include_usage"):
            yield {**head, "choices": [], **self._serve(seen, answer)}
        yield b"data: [DONE]\n\n"

    def _head(self, seen: Seen, kind: str) -> Json:
        return {"id": "chatcmpl-scripted", "object": kind, "created": 0, "model": seen.model}

    def _call(self, call: ToolCall, arguments: str) -> Json:
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _reason(self, answer: Answer) -> str:
        return "length" if answer.cut_off else "tool_calls" if answer.code is not None or answer.tool_calls else "stop"

    def _serve(self, seen: Seen, answer: Answer) -> Json:
        if answer.fault == "no_usage":
            return {}
        seen.served = usage = _usage(seen, answer)
        return {
            "usage": {
                "prompt_tokens": usage.total_tokens - usage.output,
                "completion_tokens": usage.output,
                "total_tokens": usage.total_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
            }
        }


class _Messages:
    NAME = "anthropic"
    PING: ClassVar[Json] = {"type": "ping"}

    def read(self, body: Json) -> tuple[str | None, list[Turn]]:
        _demand(body["max_tokens"] > 0, "max_tokens must be positive")
        turns = []
        for message in body["messages"]:
            role, content = message["role"], message["content"]
            _demand(content and role in ("user", "assistant"), "a message needs content, and a user or assistant role")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for block in blocks:
                self._check(block, body)
            if role == "user":
                turns += [self._user_turn(block) for block in blocks]
                continue
            _demand(blocks[-1]["type"] != "thinking", "the final block of an assistant message cannot be thinking")
            uses = [block for block in blocks if block["type"] == "tool_use"]
            calls = tuple(ToolCall(use["id"], use["name"], json.dumps(use["input"])) for use in uses)
            turns.append(Turn(role, _text([block for block in blocks if block["type"] == "text"]), calls))
        _demand(turns and turns[0].role == "user", "the first message must be the user's")
        _demand(turns[-1].role != "assistant", "the last message must be the user's")
        system = _text(body.get("system"))
        _demand(system.strip() or not body.get("system"), "system text must not be blank")
        return system or None, turns

    def _check(self, block: Json, body: Json) -> None:
        match block["type"]:
            case "text":
                _demand(block["text"].strip(), "text blocks must contain non-whitespace text")
            case "thinking":
                _demand(block["signature"] == _signature(block["thinking"]), "invalid signature in thinking block")
            case "tool_use":
                _demand(isinstance(block["input"], dict), "tool_use input must be an object")
                _demand(body.get("tools"), "a request with tool_use blocks must define tools")
                _demand(re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]), "a tool_use id has a bad character")
            case "tool_result":
                _demand(block.get("content") or not block.get("is_error"), "an error result must have content")

    def _user_turn(self, block: Json) -> Turn:
        if block["type"] == "tool_result":
            return Turn("tool", _text(block.get("content")), (), block["tool_use_id"], block.get("is_error", False))
        return Turn("user", block["text"])

    def whole(self, seen: Seen, answer: Answer) -> Json:
        content: list[Json] = []
        if answer.thinking is not None:
            content.append({"type": "thinking", "thinking": answer.thinking, "signature": _signature(answer.thinking)})
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        content += [self._use(call, json.loads(call.arguments)) for call in _calls(seen, answer)]
        served = self._serve(seen, answer, _usage(seen, answer))
        return {**self._head(seen), "content": content, "stop_reason": self._reason(answer), **served}

    def events(self, seen: Seen, answer: Answer) -> Iterator[Any]:
        usage = _usage(seen, answer)
        so_far = self._serve(seen, answer, replace(usage, output=min(1, usage.output)))
        yield {"type": "message_start", "message": {**self._head(seen), "content": [], "stop_reason": None, **so_far}}
        events: list[Json] = []
        for index, (block, deltas) in enumerate(self._blocks(seen, answer)):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        if answer.fault in _MIDWAY:
            yield from events[:-2]
            return
        yield from events
        final = {"usage": {"output_tokens": usage.output}} if self._serve(seen, answer, usage) else {}
        yield {"type": "message_delta", "delta": {"stop_reason": self._reason(answer)}, **final}
        yield {"type": "message_stop"}

    def _blocks(self, seen: Seen, answer: Answer) -> Iterator[tuple[Json, list[Json]]]:
        if answer.thinking is not None:
            deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(answer.thinking)]
            deltas.append({"type": "signature_delta", "signature": _signature(answer.thinking)})
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        if answer.text:
            yield {"type": "text", "text": ""}, [{"type": "text_delta", "text": half} for half in _halves(answer.text)]
        for call in _calls(seen, answer):
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(call.arguments)]
            yield self._use(call, {}), deltas

    def _head(self, seen: Seen) -> Json:
        return {"id": "msg_scripted", "type": "message", "role": "assistant", "model": seen.model}

    def _use(self, call: ToolCall, arguments: Any) -> Json:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}

    def _reason(self, answer: Answer) -> str:
        calls = answer.code is not None or answer.tool_calls
        return "max_tokens" if answer.cut_off else "tool_use" if calls else "end_turn"

    def _serve(self, seen: Seen, answer: Answer, usage: Usage) -> Json:
        if answer.fault == "no_usage":
            return {}
        seen.served = usage
        return {
            "usage": {
                "input_tokens": usage.input,
                "output_tokens": usage.output,
                "cache_read_input_tokens": usage.cache_read,
                "cache_creation_input_tokens": usage.cache_write,
            }
        }


Dialect = _ChatCompletions | _Messages
DIALECTS: dict[str, Dialect] = {"/v1/chat/completions": _ChatCompletions(), "/v1/messages": _Messages()}


def read_request(dialect: Dialect, raw: bytes, headers: dict[str, str]) -> Seen:
    """Raises, as a real provider would refuse, unless the request and its history are well formed."""
    body = json.loads(raw.decode())
    json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # Fails on a lone surrogate.
    _demand(body["messages"], "messages must not be empty")
    _demand(body.get("tools") or not body.get("tool_choice"), "tool_choice needs tools")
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
            _demand(turn.tool_call in awaited, f"result {turn.tool_call} has no tool call")
            awaited.remove(turn.tool_call)
            continue
        _demand(not awaited, f"tool calls {awaited} have no result")
        for call in turn.tool_calls:
            _demand(call.id and call.id not in used, f"tool call id {call.id!r} is empty or repeated")
            _demand(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", call.name), f"{call.name!r} is not a tool name")
            _demand(isinstance(json.loads(call.arguments), dict), "tool arguments must be a JSON object")
            used.add(call.id)
            awaited.add(call.id)
    _demand(not awaited, f"tool calls {awaited} have no result")
