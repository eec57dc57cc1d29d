"""The server's side of the Responses API."""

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
    signature,
    text_in,
    usage_of,
)
from rlmlog.core.events import ToolCall
from rlmlog.core.ports.provider import Turn


class ResponsesServer:
    NAME = "responses"
    PING: ClassVar[Json] = {"type": "keepalive"}

    def read(self, body: Json) -> tuple[str | None, list[Turn]]:
        demand(body.get("store") is False, "this server stores nothing")
        turns: list[Turn] = []
        for item in body["input"]:
            kind = item.get("type", "message")
            if kind == "reasoning":
                thinking = "".join(part["text"] for part in item["summary"])
                demand(item.get("encrypted_content") == signature(thinking), "the encrypted content cannot be verified")
            elif kind == "function_call_output":
                turns.append(Turn("tool", text_in(item["output"]), (), item["call_id"]))
            elif item.get("role") == "user":
                turns.append(Turn("user", text_in(item["content"])))
            else:
                said = turns.pop() if turns and turns[-1].role == "assistant" else Turn("assistant", "")
                calls = [ToolCall(item["call_id"], item["name"], item["arguments"])] if kind == "function_call" else []
                turns.append(Turn("assistant", said.text + text_in(item.get("content")), (*said.tool_calls, *calls)))
        return body.get("instructions"), turns

    def whole(self, seen: Seen, answer: Answer) -> Json:
        ending: Json = {"status": "completed"}
        if answer.cut_off:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self._head(seen), **ending, "output": self._items(seen, answer), **self._serve(seen, answer)}

    def events(self, seen: Seen, answer: Answer) -> Iterator[Any]:
        events: list[Json] = [{"type": "response.created", "response": {**self._head(seen), "status": "in_progress"}}]
        for index, item in enumerate(self._items(seen, answer)):
            place = {"output_index": index, "item_id": item["id"]}
            deltas: list[Json]
            if item["type"] == "message":
                empty: Json = {"content": [], "status": "in_progress"}
                place |= {"content_index": 0}
                deltas = [{"type": "response.content_part.added", "part": {**item["content"][0], "text": ""}}]
                deltas += [
                    {"type": "response.output_text.delta", "delta": half, "logprobs": []}
                    for half in halves(answer.text)
                ]
            elif item["type"] == "function_call":
                empty = {"arguments": "", "status": "in_progress"}
                deltas = [
                    {"type": "response.function_call_arguments.delta", "delta": half}
                    for half in halves(item["arguments"])
                ]
            else:
                empty, deltas = {"summary": [], "encrypted_content": None}, []
            events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
            events += [delta | place for delta in deltas]
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        for number, event in enumerate(events[:-2] if answer.fault in MIDWAY else events):
            yield event | {"sequence_number": number}
        if answer.fault not in MIDWAY:
            response = self.whole(seen, answer)
            yield {"type": f"response.{response['status']}", "response": response, "sequence_number": len(events)}

    def _head(self, seen: Seen) -> Json:
        asked = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return {
            "id": "resp_scripted",
            "object": "response",
            "created_at": 0,
            "model": seen.model,
            "output": [],
            **asked,
        }

    def _items(self, seen: Seen, answer: Answer) -> list[Json]:
        items: list[Json] = []
        if answer.thinking is not None:
            is_asked_for = "reasoning.encrypted_content" in seen.body.get("include", ())
            sealed = {"encrypted_content": signature(answer.thinking)} if is_asked_for else {}
            items.append(
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": answer.thinking}], **sealed}
            )
        if answer.text:
            content = [{"type": "output_text", "text": answer.text, "annotations": []}]
            items.append({"type": "message", "role": "assistant", "status": "completed", "content": content})
        for call in calls_of(seen, answer):
            items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
        return [item | {"id": f"item_{index}"} for index, item in enumerate(items)]

    def _serve(self, seen: Seen, answer: Answer) -> Json:
        if answer.fault == "no_usage":
            return {}
        seen.served = usage = usage_of(seen, answer)
        return {
            "usage": {
                "input_tokens": usage.total_tokens - usage.output,
                "output_tokens": usage.output,
                "total_tokens": usage.total_tokens,
                "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
                "output_tokens_details": {"reasoning_tokens": 0},
            }
        }
