"""The Chat Completions API, as OpenAI and compatible servers speak it."""

import dataclasses
import re
from collections import defaultdict
from itertools import groupby
from typing import Any

from msgspec import Struct

from rlmlog.adapters.providers import responses
from rlmlog.adapters.providers.reader import ReplyReader, distinct
from rlmlog.adapters.providers.request_repair import Json, encode, extras, section
from rlmlog.adapters.providers.spec import ProviderSpec
from rlmlog.core import missing
from rlmlog.core.events import ToolCall
from rlmlog.core.images import images_in
from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.ports.provider import Reply, Request, Turn
from rlmlog.core.text import plain
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import Charge, Terms, Usage

# What compatible servers add to a message and need back: text that comes in pieces, and values that come whole.
_REASONING = ("reasoning_content", "reasoning", "reasoning_text")
_OPAQUE = ("extra_content", "reasoning_opaque", "provider_specific_fields")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
# Some servers take a user's turn only after an assistant's. Inside a tool's result, it would read as mere data.
_PAUSE = "[reading new messages]"
_NEXT_MESSAGE = "\n\n[next message]\n\n"
_IMAGES_FOLLOW = "[host] These are the images that your cells displayed."


def body(model: str, request: Request) -> Json:
    system = [{"role": "system", "content": request.system}] if request.system else []
    fields: Json = {"model": model, "messages": [*system, *_messages(request)]}
    extra = extras(request)
    if tool := request.tool:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        fields["tools"] = [{"type": "function", "function": function}]
        if not request.may_call_tool:
            fields["tool_choice"] = "none"
    if request.max_output_tokens and "max_tokens" not in extra:
        fields["max_completion_tokens"] = request.max_output_tokens
    options = extra.pop("stream_options", {})
    if isinstance(options, dict):
        fields["stream_options"] = {"include_usage": True, **options}
    return {**fields, "stream": True, **extra}


def _messages(request: Request) -> list[Json]:
    if not request.alternating:
        return list(map(_message, request.turns))
    messages: list[Json] = []
    for is_reply, group in groupby(request.turns, lambda turn: turn.role == "assistant"):
        if is_reply:
            messages += map(_message, group)
            continue
        turns, texts, images = list(group), [], []
        for turn in turns:
            if turn.role == "user":
                texts.append(turn.text)
            else:
                messages.append(_message(turn))
            if turn.data:
                images += images_in(turn.data)
        if texts or images:  # Only a user's message can hold an image.
            content: str | list[Json] = _NEXT_MESSAGE.join([_IMAGES_FOLLOW] * bool(images) + texts)
            if images:
                shown = ({"type": "image_url", "image_url": {"url": image.url}} for image in images)
                content = [{"type": "text", "text": content}, *shown]
            messages += [{"role": "assistant", "content": _PAUSE}] * (turns[0].role == "tool")
            messages.append({"role": "user", "content": content})
    return messages


def _message(turn: Turn) -> Json:
    if turn.role == "tool":
        return {"role": "tool", "tool_call_id": turn.tool_call, "content": turn.text}
    kept = section(turn.data, "openai")
    message: Json = {"role": turn.role, "content": turn.text or None, **section(kept, "message")}
    if turn.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
                **section(kept.get("calls"), str(place)),
            }
            for place, call in enumerate(turn.tool_calls)
        ]
    return message


class _Call(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []
    opaque: Json = {}

    def is_whole(self) -> bool:
        return parse_arguments("".join(self.arguments)) is not None


class ChatReader(ReplyReader):
    def __init__(self, request: bytes, call_id: re.Pattern[str]) -> None:
        super().__init__(request, call_id)
        self.text: list[str] = []
        self.reasoning: defaultdict[str, list[str]] = defaultdict(list)
        self.details: list[Json] = []
        self.opaque: Json = {}
        self.calls: list[_Call] = []
        self.call_at: dict[int | None, _Call] = {}
        self.billed = False
        self.other_choices: dict[int, bool] = {}
        """Whether each has finished."""
        self.service_tier: object = None

    def read(self, event: Json) -> str:
        text, usage = "", event.get("usage") or (event.get("x_groq") or {}).get("usage")
        self.service_tier = event.get("service_tier") or self.service_tier
        self.served_by = event.get("model") or self.served_by
        for choice in event.get("choices") or ():
            if place := choice.get("index"):
                self.other_choices[place] = self.other_choices.get(place) or bool(choice.get("finish_reason"))
                continue
            text += self._read_delta(choice.get("delta") or choice.get("message") or {})
            self.stop_reason = choice.get("finish_reason") or self.stop_reason
            self.ended = "message" in choice and "delta" not in choice
            usage = usage or choice.get("usage")
        if isinstance(usage, dict) and usage:
            self.raw_usage = plain(usage)  # Counts are running totals, so the last wins.
            self.billed = self.stop_reason is not None and all(self.other_choices.values())
        return text

    def _read_delta(self, delta: Json) -> str:
        content = delta.get("content") or delta.get("refusal") or ""
        if isinstance(content, list):
            self.keep(content)
            content = "".join(part["text"] for part in content if part["type"] == "text")
        if content:
            self.text.append(self.grow(content))
        for field in _REASONING:
            if isinstance(delta.get(field), str):
                self.reasoning[field].append(self.grow(delta[field]))
        self.details += [self.keep(dict(detail)) for detail in delta.get("reasoning_details") or ()]
        self.opaque |= self._opaque(delta)
        for piece in delta.get("tool_calls") or ():
            self._read_call(piece)
        return content

    def _opaque(self, fields: Json) -> Json:
        return {name: self.keep(fields[name]) for name in _OPAQUE if fields.get(name)}

    def _read_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        id, name, arguments = str(piece.get("id") or ""), function.get("name") or "", function.get("arguments") or ""
        if isinstance(arguments, dict):
            arguments = encode(arguments).decode()
        call = self.call_at.get(piece.get("index"))
        # Some servers give every call the same index, or none.
        if call is None or (
            name and call.name and ((id and call.id and id != call.id) or (arguments[:1] == "{" and call.is_whole()))
        ):
            call = self.call_at[piece.get("index")] = _Call()
            self.calls.append(call)
        call.id, call.name = call.id or id, call.name or self.grow(name)
        # Some servers send all the arguments so far in each piece.
        if arguments[:1] == "{" and arguments.startswith(earlier := "".join(call.arguments)):
            self.size -= len(earlier)
            call.arguments.clear()
        call.arguments.append(self.grow(arguments))
        call.opaque |= self._opaque(piece)

    def is_whole(self) -> bool:
        if self.stop_reason is None:
            return self.ended and self.size > 0 and all(call.is_whole() for call in self.calls)
        # Some servers end on the usage, with no [DONE].
        return (self.ended or self.billed) and self.stop_reason not in _BROKEN_OFF

    def _charge(self) -> Charge:
        usage, terms, *_ = inclusive_usage(self.raw_usage, service_tier=self.service_tier)
        usage = usage if self.service_tier else self.unconfirmed(usage, "service_tier")
        # A count that came before the end of the reply is a running one.
        usage = usage if self.billed or not usage.complete else usage.lacking(missing.PROVISIONAL)
        return Charge(usage, self.assumed | (terms or {}) or None)

    def usage(self) -> Usage:
        return self._charge().usage

    def terms(self) -> Terms | None:
        return self._charge().terms

    def reply(self) -> Reply:
        if self.stop_reason == "content_filter":
            raise self.filtered()
        if self.stop_reason == "model_context_window_exceeded" and not self.size:
            raise self.overflowed()
        calls = [ToolCall(call.id, call.name, "".join(call.arguments)) for call in self.calls]
        kept = {id(call) for call in distinct(calls)}
        self.calls = [read for read, call in zip(self.calls, calls, strict=True) if id(call) in kept]
        charge = self._charge()
        return Reply(
            text="".join(self.text),
            tool_calls=self.named_calls(calls),
            cut_off=self.stop_reason in ("length", "model_length", "model_context_window_exceeded"),
            usage=charge.usage,
            terms=charge.terms,
            served_by=self.served_by and fact(self.served_by),
            raw_usage=self.raw_usage or None,
            data=self._data(),
        )

    def _data(self) -> Json | None:
        message: Json = {field: "".join(pieces) for field, pieces in self.reasoning.items()} | self.opaque
        if self.details:
            message.pop("reasoning", None)  # The details hold the same text.
            message["reasoning_details"] = _joined(self.details)
        calls = {str(place): call.opaque for place, call in enumerate(self.calls) if call.opaque}
        kept = {name: part for name, part in (("message", message), ("calls", calls)) if part}
        return {"openai": kept} if kept else None


def _joined(pieces: list[Json]) -> list[Json]:
    """`reasoning_details` as a reply that was not streamed has them. A signature closes its text."""
    details: list[Json] = []
    texts: list[tuple[Json, str, list[str]]] = []
    open_kind: Any = None
    for piece in pieces:
        kind = piece.get("type"), piece.get("index")
        field = "text" if kind[0] == "reasoning.text" else "summary" if kind[0] == "reasoning.summary" else None
        if field is None or kind != open_kind:
            details.append(dict(piece))
            texts += [(details[-1], field, [])] if field else []
        if field:
            details[-1] |= {name: value for name, value in piece.items() if value}
            texts[-1][2].append(str(piece.get(field) or ""))
        open_kind = None if piece.get("signature") else kind
    for detail, field, parts in texts:
        detail[field] = "".join(parts)
    return details


def chat_completions(url: str, key_variable: str | None = None) -> ProviderSpec:
    """A provider that speaks this API at its own address."""
    return ProviderSpec(
        url=url,
        key_variable=key_variable,
        path="/chat/completions",
        headers=lambda key: {"authorization": f"Bearer {key}"} if key else {},
        call_id=re.compile("[A-Za-z0-9_.:-]{1,40}"),
        body=body,
        reader=ChatReader,
    )


OPENAI = dataclasses.replace(
    chat_completions("https://api.openai.com/v1", "OPENAI_API_KEY"),
    url_variable="OPENAI_BASE_URL",
    header_variables={"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
    other_apis={
        "responses": dataclasses.replace(
            chat_completions(""), path="/responses", body=responses.body, reader=responses.ResponsesReader
        )
    },
)
