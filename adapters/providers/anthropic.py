"""The Messages API.

A reply with thinking keeps this in `data["anthropic"]`:

- `blocks`: its blocks in order. A text block has only its `length` and a tool call only its type, as the turn holds
  their content. All others are whole.
- `seal`: a digest of `blocks`. The API refuses thinking that was changed, as masking or erasure does.
- `after`: a digest of the conversation before it. The API refuses thinking after another one, as follows a compaction.

Thinking that would be refused is left out of the request.
"""

import json
import re
from collections import defaultdict
from hashlib import sha256
from itertools import groupby
from typing import Any

from msgspec import Struct

from rlmlog.adapters.providers.reader import ReplyReader, count
from rlmlog.adapters.providers.request_repair import EMPTY, Json, encode, extras, section
from rlmlog.adapters.providers.spec import ProviderSpec
from rlmlog.core import missing
from rlmlog.core.events import Event, ToolCall
from rlmlog.core.images import images_in
from rlmlog.core.metering import disjoint_usage, fact
from rlmlog.core.ports.data_shapes import DataShape
from rlmlog.core.ports.provider import Reply, Request, Turn
from rlmlog.core.text import map_strings, plain, valid_unicode
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import Terms, Usage, with_hourly_writes

DEFAULT_MAX_TOKENS = 16_384
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_IN_THE_TURN = ("text", "tool_use")
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def body(model: str, request: Request) -> Json:
    extra = extras(request)
    marker = extra.pop("cache_control", {"type": "ephemeral"})
    budget = count(extra.get("thinking"), "budget_tokens") or 0
    limit = request.max_output_tokens or DEFAULT_MAX_TOKENS
    fields: Json = {"model": model, "max_tokens": limit if limit > budget else limit + budget}
    if request.system:
        fields["system"] = [_text(request.system)]
    if tool := request.tool:
        fields["tools"] = [{"name": tool.name, "description": tool.description, "input_schema": tool.parameters}]
        if not request.may_call_tool:
            fields["tool_choice"] = {"type": "none"}
    # Models that take a thinking budget predate the check of the conversation, and need their thinking back.
    bound = not budget and any(turn.data for turn in request.turns)
    fields["messages"] = messages = _messages(request.turns, _Conversation(fields) if bound else None)
    # The cache is searched only 20 blocks back, so the end of the previous request is marked too. A lone question
    # is never sent again, and caching it would only add to its price.
    latest = [message["content"] for message in messages[-1:-4:-2]] if tool or len(messages) > 1 else []
    for blocks in (fields.get("system"), *latest):
        if blocks and marker:
            blocks[-1]["cache_control"] = marker
    return {**fields, "stream": True, **extra}


class _Conversation:
    """A running digest of what thinking is bound to."""

    def __init__(self, fields: Json) -> None:
        self.hash = sha256(encode(fields.get("tools")))
        self.add(fields.get("system", []))

    def add(self, blocks: list[Json]) -> None:
        self.hash.update(encode([{**block, "cache_control": None} for block in blocks]))

    def digest(self) -> str:
        return self.hash.hexdigest()[:16]


def _seal(blocks: Any) -> str:
    return sha256(json.dumps(blocks, sort_keys=True).encode()).hexdigest()[:16]


def _messages(turns: list[Turn], conversation: _Conversation | None) -> list[Json]:
    messages = []
    for is_reply, group in groupby(turns, lambda turn: turn.role == "assistant"):
        run = list(group)
        blocks = _reply_blocks(run[0], conversation) if is_reply else list(map(_user_block, run))
        messages.append({"role": "assistant" if is_reply else "user", "content": blocks})
        if conversation:
            conversation.add(blocks)
    return messages


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _user_block(turn: Turn) -> Json:
    if turn.role == "user":
        return _text(turn.text)
    images = [
        {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.data}}
        for image in images_in(turn.data)
    ]
    content = [_text(turn.text), *images] if images else turn.text
    # A result that is marked as an error may hold only text.
    return {
        "type": "tool_result",
        "tool_use_id": turn.tool_call,
        "content": content,
        "is_error": turn.is_error and not images,
    }


def _layout(kept: Json, conversation: _Conversation | None) -> list[Json]:
    """Empty if the API would refuse its thinking."""
    if not kept or (conversation and kept.get("after") != conversation.digest()):
        return []
    layout: list[Json] = map_strings(kept.get("blocks", []), valid_unicode)
    return layout if kept.get("seal") == _seal(layout) else []


def _reply_blocks(turn: Turn, conversation: _Conversation | None) -> list[Json]:
    layout = _layout(section(turn.data, "anthropic"), conversation)
    # Whatever the layout has no place for comes after it.
    layout += [{"type": "text", "length": len(turn.text)}, *[{"type": "tool_use"}] * len(turn.tool_calls)]
    text, calls, blocks = turn.text, iter(turn.tool_calls), []
    for block in layout:
        if block["type"] == "text":
            part, text = text[: block["length"]], text[block["length"] :]
            blocks += [_text(part)] if part.strip() else []
        elif block["type"] == "tool_use":
            if call := next(calls, None):
                use = {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
                blocks.append(use)
        elif block["type"] != "thinking" or block.get("signature"):
            blocks.append(block)
    return blocks if blocks[-1]["type"] in _IN_THE_TURN else [*blocks, _text(EMPTY)]


class _Block(Struct):
    fields: Json
    pieces: defaultdict[str, list[str]]
    closed: bool = False

    def joined(self, field: str) -> str:
        return str(self.fields.get(field) or "") + "".join(self.pieces[field])


class MessagesReader(ReplyReader):
    def __init__(self, request: bytes, call_id: re.Pattern[str]) -> None:
        super().__init__(request, call_id)
        self.blocks: dict[int, _Block] = {}
        self.billed = False

    def read(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                self._read_usage(event["message"])
            case "content_block_start":
                return self._start(event["index"], event["content_block"])
            case "content_block_delta":
                return self._read_delta(self.blocks[event["index"]], event["delta"])
            case "content_block_stop":
                self.blocks[event["index"]].closed = True
            case "message_delta":
                self.stop_reason = event["delta"].get("stop_reason") or self.stop_reason
                self.billed |= self._read_usage(event)
            case "message_stop":
                self.ended = True
            case "message":
                self.stop_reason, self.billed, self.ended = event["stop_reason"], self._read_usage(event), True
                return "".join(self._start(*entry, closed=True) for entry in enumerate(event["content"]))
        return ""

    def _read_usage(self, holder: Json) -> bool:
        """Counts are running totals, so the last wins. Some gateways repeat them as 0, though."""
        usage, self.served_by = plain(holder.get("usage") or {}), holder.get("model") or self.served_by
        # A later event may move the input to the cache. That keeps its size, which a placeholder would not.
        is_recount = _prompt_size(usage) == _prompt_size(self.raw_usage)
        for name, value in usage.items():
            if value or self.raw_usage.get(name) is None or (is_recount and name in _PROMPT_COUNTS and value == 0):
                self.raw_usage[name] = value
        return bool(count(usage, "output_tokens")) or (count(usage, "output_tokens") == 0 and not self.size)

    def _start(self, index: int, fields: Json, closed: bool = False) -> str:
        self.blocks[index] = block = _Block(self.keep(fields), defaultdict(list), closed)
        return block.joined("text") if fields["type"] == "text" else ""

    def _read_delta(self, block: _Block, delta: Json) -> str:
        if delta["type"] == "signature_delta":
            block.fields["signature"] = self.grow(delta["signature"])
        elif field := _PIECES.get(delta["type"]):
            block.pieces[field].append(self.grow(delta[field]))
            return block.pieces[field][-1] if field == "text" else ""
        return ""

    def is_thinking(self) -> bool:
        """Newer models send only pings meanwhile, at times before they have opened a block for it."""
        last = next(reversed(self.blocks.values()), None)
        return not (self.ended or self.stop_reason) and (
            last is None or last.closed or "thinking" in last.fields["type"]
        )

    def is_whole(self) -> bool:
        return self.ended and self.stop_reason is not None

    def usage(self) -> Usage:
        usage = disjoint_usage(self.raw_usage)[0].usage
        usage = usage if self.raw_usage.get("speed") else self.unconfirmed(usage, "speed")
        return usage if self.billed or not usage.complete else usage.lacking(missing.PROVISIONAL)

    def terms(self) -> Terms | None:
        usage, terms, *_ = disjoint_usage(self.raw_usage)[0]
        # Gateways drop the split by lifetime. Every marker of a request has the same one.
        is_hourly = not self.raw_usage.get("cache_creation") and b'"ttl":"1h"' in self.request
        return with_hourly_writes(terms, usage.cache_write if is_hourly else 0)

    def reply(self) -> Reply:
        if self.stop_reason == "refusal":
            raise self.filtered()
        if self.stop_reason == "schema_enforcement_failed":
            raise self.discarded()
        uses = self._of_type("tool_use")
        calls = [ToolCall(str(use.fields.get("id") or ""), str(use.fields.get("name")), _input(use)) for use in uses]
        return Reply(
            text="".join(block.joined("text") for block in self._of_type("text")),
            tool_calls=self.named_calls(calls),
            cut_off=self.stop_reason in ("max_tokens", "model_context_window_exceeded", "pause_turn")
            or not all(use.closed for use in uses),
            usage=self.usage(),
            terms=self.terms(),
            served_by=self.served_by and fact(self.served_by),
            other_work=tuple(disjoint_usage(self.raw_usage)[1:]),
            raw_usage=self.raw_usage or None,
            data=self._data(),
        )

    def _of_type(self, kind: str) -> list[_Block]:
        return [block for block in self.blocks.values() if block.fields["type"] == kind]

    def _data(self) -> Json | None:
        layout = [_outline(block) for block in self.blocks.values()]
        if all(block["type"] in _IN_THE_TURN for block in layout):
            return None
        sent = json.loads(self.request)
        conversation = _Conversation(sent)
        for message in sent["messages"]:
            conversation.add(message["content"])
        return {"anthropic": {"blocks": layout, "seal": _seal(layout), "after": conversation.digest()}}


def _prompt_size(usage: Json) -> int:
    return sum(count(usage, name) or 0 for name in _PROMPT_COUNTS)


def _input(block: _Block) -> str:
    return block.joined("partial_json") or encode(block.fields.get("input") or {}).decode()


def _outline(block: _Block) -> Json:
    match block.fields["type"]:
        case "text":
            return {"type": "text", "length": len(block.joined("text"))}
        case "tool_use":
            return {"type": "tool_use"}
        case "thinking":
            return {**block.fields, "thinking": block.joined("thinking")}
    return {**block.fields, "input": parse_arguments(_input(block)) or {}} if "input" in block.fields else block.fields


class _ThinkingData(DataShape):
    def without_digests(self, event: Event, data: Any) -> Any:
        if not (kept := section(data, "anthropic")):
            return data
        return {**data, "anthropic": {key: value for key, value in kept.items() if key == "blocks"}}


ANTHROPIC = ProviderSpec(
    url="https://api.anthropic.com/v1",
    key_variable="ANTHROPIC_API_KEY",
    token_variable="ANTHROPIC_AUTH_TOKEN",
    url_variable="ANTHROPIC_BASE_URL",
    url_suffix="/v1",
    path="/messages",
    headers=lambda key: {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {}),
    call_id=re.compile("[A-Za-z0-9_-]{1,40}"),
    body=body,
    reader=MessagesReader,
    data_shape=_ThinkingData(),
)
