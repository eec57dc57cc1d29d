"""The Responses API, with nothing stored on the server.

A reply keeps its items in `data["responses"]["items"]`, in order. A message has only its `length` and `phase`, and a
tool call only its type, as the turn holds their content. Reasoning is whole, and goes back as it came.
"""

import json
import re

from rlmlog.adapters.providers.reader import ReplyReader
from rlmlog.adapters.providers.request_repair import Json, extras, section
from rlmlog.core.events import ToolCall
from rlmlog.core.images import images_in
from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.ports.provider import ProviderError, Reply, Request, Turn
from rlmlog.core.text import plain
from rlmlog.core.usage import Charge, Terms, Usage

_CANNOT_REASON = re.compile(r"(ft:)?(gpt-[34]|chatgpt-)|.*-chat-")
_FIXED = ("input", "instructions", "store", "previous_response_id", "conversation", "background", "stream_options")
# Where this API has the settings that Chat Completions has at its top level.
_MOVED = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_REASONING_FIELDS = ("type", "id", "summary", "content", "encrypted_content")


def body(model: str, request: Request) -> Json:
    extra = {name: value for name, value in extras(request).items() if name not in _FIXED}
    for name, (holder, field) in _MOVED.items():
        if name in extra:
            extra[holder] = {field: extra.pop(name), **section(extra, holder)}
    fields: Json = {"model": model, **({"instructions": request.system} if request.system else {})}
    fields["input"] = [item for turn in request.turns for item in _items(turn)]
    if tool := request.tool:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        fields["tools"] = [{"type": "function", **function, "strict": False}]
        if not request.may_call_tool:
            fields["tool_choice"] = "none"
    limits = extra.pop("max_tokens", None), extra.pop("max_completion_tokens", None), request.max_output_tokens
    if limit := next(filter(None, limits), None):
        fields["max_output_tokens"] = limit
    if request.tool and not _CANNOT_REASON.match(model):
        extra["include"] = list(dict.fromkeys(["reasoning.encrypted_content", *(extra.get("include") or ())]))
    return {**fields, "store": False, "stream": True, **extra}


def _items(turn: Turn) -> list[Json]:
    if turn.role == "user":
        return [{"role": "user", "content": turn.text}]
    if turn.role == "tool":
        images = [{"type": "input_image", "image_url": image.url} for image in images_in(turn.data)]
        output = [{"type": "input_text", "text": turn.text}, *images] if images else turn.text
        return [{"type": "function_call_output", "call_id": turn.tool_call, "output": output}]
    # Whatever the layout has no place for comes after it.
    layout: list[Json] = [
        *section(turn.data, "responses").get("items", ()),
        {"type": "message", "length": len(turn.text)},
    ]
    layout += [{"type": "function_call"}] * len(turn.tool_calls)
    text, calls, items = turn.text, iter(turn.tool_calls), []
    for item in layout:
        if item["type"] == "message":
            part, text = text[: item["length"]], text[item["length"] :]
            phase = {"phase": item["phase"]} if item.get("phase") else {}
            if part.strip():
                items.append({"type": "message", "role": "assistant", "content": part, **phase})
        elif item["type"] == "function_call":
            if call := next(calls, None):
                items.append(
                    {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
                )
        elif item.get("encrypted_content") or item.get("content"):  # The server would look any other up by its id.
            items.append(item)
    while items and items[-1]["type"] == "reasoning":  # It is refused without the item that it led to.
        items.pop()
    return items


class ResponsesReader(ReplyReader):
    pings_while_thinking = False

    def __init__(self, request: bytes, call_id: re.Pattern[str]) -> None:
        super().__init__(request, call_id)
        self.items: list[Json] = []
        self.text: list[str] = []
        self.response: Json = {}
        self.open_item: str | None = None

    def read(self, event: Json) -> str:
        kind = event.get("type", "")
        if kind.endswith(".delta") and isinstance(event.get("delta"), str):
            piece = self.grow(event["delta"])
            if kind == "response.output_text.delta":
                self.text.append(piece)
                return piece
        elif kind == "response.output_item.added":
            self.open_item = self.grow(event["item"]["type"])
        elif kind == "response.output_item.done":
            self.open_item = None
            self.items.append(self.keep(event["item"]))
        elif kind in _ENDINGS or event.get("object") == "response" or (not kind and "output" in event):
            self._end(event.get("response", event))
            return "" if self.text else "".join(map(_text, self.items))
        return ""

    def _end(self, response: Json) -> None:
        self.response, self.ended = response, True
        self.served_by = response.get("model")
        self.stop_reason = (
            (response.get("incomplete_details") or {}).get("reason") or response.get("status") or "completed"
        )
        if usage := response.get("usage"):
            self.raw_usage = plain(usage | ({"tool_usage": tools} if (tools := response.get("tool_usage")) else {}))
        # Some servers leave the items out of their last event, and others out of the stream.
        if len(response.get("output") or ()) > len(self.items):
            self.items = self.keep(response["output"])
        if self.text and not any(item["type"] == "message" for item in self.items):
            self.items.append({"type": "message", "content": [{"type": "output_text", "text": "".join(self.text)}]})

    def is_thinking(self) -> bool:
        return self.open_item == "reasoning"

    def _charge(self) -> Charge:
        return inclusive_usage(self.raw_usage, **{"service_tier": self.response.get("service_tier")} | self.assumed)

    def usage(self) -> Usage:
        usage = self._charge().usage
        return usage if self.response.get("service_tier") else self.unconfirmed(usage, "service_tier")

    def terms(self) -> Terms | None:
        return self._charge().terms

    def reply(self) -> Reply:
        if self.stop_reason in ("failed", "cancelled"):
            raise self._failure(section(self.response, "error"))
        if self.stop_reason == "content_filter":
            raise self.filtered()
        calls = [item for item in self.items if item["type"] == "function_call"]
        layout = [outline for item in self.items if (outline := _outline(item))]
        is_needed = any(item["type"] == "reasoning" or item.get("phase") for item in layout)
        return Reply(
            text="".join(map(_text, self.items)),
            tool_calls=self.named_calls(
                ToolCall(str(call.get("call_id") or ""), str(call.get("name")), str(call.get("arguments") or ""))
                for call in calls
            ),
            cut_off=self.stop_reason != "completed",
            usage=self.usage(),
            terms=self.terms(),
            served_by=self.served_by and fact(self.served_by),
            raw_usage=self.raw_usage or None,
            data={"responses": {"items": layout}} if is_needed else None,
        )

    def _failure(self, stated: Json) -> ProviderError:
        error, code = self.reported(json.dumps(stated)), str(stated.get("code"))
        if (
            error.failure == "transient"
            and stated.get("code")
            and not re.search("server|rate|time|slow|overload", code)
        ):
            error.failure = "withheld" if "policy" in code or code == "invalid_prompt" else "refused"
        error.usage = self.usage() if self.raw_usage else error.usage
        return error


def _text(item: Json) -> str:
    parts = item.get("content") or () if item["type"] == "message" else ()
    return "".join(str(part.get("text") or part.get("refusal") or "") for part in parts)


def _outline(item: Json) -> Json | None:
    match item["type"]:
        case "message":
            return {"type": "message", "length": len(_text(item))} | (
                {"phase": item["phase"]} if item.get("phase") else {}
            )
        case "function_call":
            return {"type": "function_call"}
        case "reasoning":
            return {"summary": []} | {name: item[name] for name in _REASONING_FIELDS if item.get(name)}
    return None
