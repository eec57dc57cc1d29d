"""The server's side of Chat Completions."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rlmlog.adapters.providers.scripted.wire import (
    MIDWAY,
    Answer,
    Json,
    Seen,
    calls_of,
    demand,
    halves,
    text_in,
    usage_of,
)
from rlmlog.core.events import ToolCall
from rlmlog.core.ports.provider import Turn


class ChatServer:
    NAME = "openai"
    PING: ClassVar[Json] = {"choices": [{"index": 0, "delta": {"content": ""}}]}

    def read(self, body: Json) -> tuple[str | None, list[Turn]]:
        """What only serves to make the roles alternate is taken out again."""
        system, turns = [], []
        for message in body["messages"]:
            role, text = message["role"], text_in(message.get("content"))
            calls = tuple(ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls") or ())
            demand(calls or message.get("content") is not None, "a message needs content or tool calls")
            demand(message.get("tool_calls") != [], "tool_calls is an empty array")
            demand(all(len(call.id) <= 40 for call in calls), "a tool call id is too long")
            if role in ("system", "developer"):
                system.append(text)
            elif role == "user":
                turns += [Turn(role, part) for part in text.split("\n\n[next message]\n\n")]
            elif (role, text) != ("assistant", "[reading new messages]"):
                turns.append(Turn(role, text, calls, message.get("tool_call_id")))
        return "\n\n".join(system) if system else None, turns

    def whole(self, seen: Seen, answer: Answer) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or None}
        if answer.thinking is not None:
            message["reasoning_content"] = answer.thinking
        if calls := calls_of(seen, answer):
            message["tool_calls"] = [self._call(call, call.arguments) for call in calls]
        choice = {"index": 0, "message": message, "finish_reason": self._reason(answer)}
        return {**self._head(seen, "chat.completion"), "choices": [choice], **self._serve(seen, answer)}

    def events(self, seen: Seen, answer: Answer) -> Iterator[Any]:
        head = self._head(seen, "chat.completion.chunk")
        deltas: list[Json] = [{"role": "assistant", "content": ""}]
        for field, text in (("reasoning_content", answer.thinking), ("content", answer.text)):
            deltas += [{field: half} for half in halves(text)] if text else []
        for index, call in enumerate(calls_of(seen, answer)):
            start, rest = halves(call.arguments)
            deltas.append({"tool_calls": [{"index": index, **self._call(call, start)}]})
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
        for delta in deltas[:-1] if answer.fault in MIDWAY else deltas:
            yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        if answer.fault in MIDWAY:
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
        seen.served = usage = usage_of(seen, answer)
        return {
            "usage": {
                "prompt_tokens": usage.total_tokens - usage.output,
                "completion_tokens": usage.output,
                "total_tokens": usage.total_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
            }
        }
