"""The server's side of the Messages API."""

import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from rlmlog.adapters.providers.scripted.wire import (
    MIDWAY,
    Answer,
    Json,
    Seen,
    calls_of,
    demand,
    halves,
    signature,
    text_in,
    usage_of,
)
from rlmlog.core.events import ToolCall
from rlmlog.core.ports.provider import Turn
from rlmlog.core.usage import Usage


class MessagesServer:
    NAME = "anthropic"
    PING: ClassVar[Json] = {"type": "ping"}

    def read(self, body: Json) -> tuple[str | None, list[Turn]]:
        demand(body["max_tokens"] > 0, "max_tokens must be positive")
        turns = []
        for message in body["messages"]:
            role, content = message["role"], message["content"]
            demand(content and role in ("user", "assistant"), "a message needs content, and a user or assistant role")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for block in blocks:
                self._check(block, body)
            if role == "user":
                turns += [self._user_turn(block) for block in blocks]
                continue
            demand(blocks[-1]["type"] != "thinking", "the final block of an assistant message cannot be thinking")
            uses = [block for block in blocks if block["type"] == "tool_use"]
            calls = tuple(ToolCall(use["id"], use["name"], json.dumps(use["input"])) for use in uses)
            turns.append(Turn(role, text_in([block for block in blocks if block["type"] == "text"]), calls))
        demand(turns and turns[0].role == "user", "the first message must be the user's")
        demand(turns[-1].role != "assistant", "the last message must be the user's")
        system = text_in(body.get("system"))
        demand(system.strip() or not body.get("system"), "system text must not be blank")
        return system or None, turns

    def _check(self, block: Json, body: Json) -> None:
        match block["type"]:
            case "text":
                demand(block["text"].strip(), "text blocks must contain non-whitespace text")
            case "thinking":
                demand(block["signature"] == signature(block["thinking"]), "invalid signature in thinking block")
            case "tool_use":
                demand(isinstance(block["input"], dict), "tool_use input must be an object")
                demand(body.get("tools"), "a request with tool_use blocks must define tools")
                demand(re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]), "a tool_use id has a bad character")
            case "tool_result":
                demand(block.get("content") or not block.get("is_error"), "an error result must have content")

    def _user_turn(self, block: Json) -> Turn:
        if block["type"] == "tool_result":
            return Turn("tool", text_in(block.get("content")), (), block["tool_use_id"], block.get("is_error", False))
        return Turn("user", block["text"])

    def whole(self, seen: Seen, answer: Answer) -> Json:
        content: list[Json] = []
        if answer.thinking is not None:
            content.append({"type": "thinking", "thinking": answer.thinking, "signature": signature(answer.thinking)})
        if answer.text:
            content.append({"type": "text", "text": answer.text})
        content += [self._use(call, json.loads(call.arguments)) for call in calls_of(seen, answer)]
        served = self._serve(seen, answer, usage_of(seen, answer))
        return {**self._head(seen), "content": content, "stop_reason": self._reason(answer), **served}

    def events(self, seen: Seen, answer: Answer) -> Iterator[Any]:
        usage = usage_of(seen, answer)
        so_far = self._serve(seen, answer, replace(usage, output=min(1, usage.output)))
        yield {"type": "message_start", "message": {**self._head(seen), "content": [], "stop_reason": None, **so_far}}
        events: list[Json] = []
        for index, (block, deltas) in enumerate(self._blocks(seen, answer)):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        if answer.fault in MIDWAY:
            yield from events[:-2]
            return
        yield from events
        final = {"usage": {"output_tokens": usage.output}} if self._serve(seen, answer, usage) else {}
        yield {"type": "message_delta", "delta": {"stop_reason": self._reason(answer)}, **final}
        yield {"type": "message_stop"}

    def _blocks(self, seen: Seen, answer: Answer) -> Iterator[tuple[Json, list[Json]]]:
        if answer.thinking is not None:
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(answer.thinking)]
            deltas.append({"type": "signature_delta", "signature": signature(answer.thinking)})
            yield {"type": "thinking", "thinking": "", "signature": ""}, deltas
        if answer.text:
            yield {"type": "text", "text": ""}, [{"type": "text_delta", "text": half} for half in halves(answer.text)]
        for call in calls_of(seen, answer):
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(call.arguments)]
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
