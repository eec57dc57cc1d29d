"""What the readers of the APIs' replies share."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from rlmlog.adapters.providers.failures import classify, describe, is_overload
from rlmlog.adapters.providers.request_repair import Json, encode, tool_name
from rlmlog.core.events import ToolCall
from rlmlog.core.metering import fact
from rlmlog.core.missing import CUT_OFF, UNKNOWN_FIELD
from rlmlog.core.ports.provider import Failure, ProviderError, Reply
from rlmlog.core.text import MAX_TEXT, plain
from rlmlog.core.tool_arguments import parse_arguments
from rlmlog.core.usage import MAX_TOKENS, Terms, Usage

ORDINARY_TIERS = (None, "auto", "default", "standard", "standard_only", "global")
"""The values of a request's `service_tier`, `speed` or `inference_geo` that ask for the usual price."""
# What some models leave on a tool's name: a namespace, or the marker of a channel.
_NAME_BLEMISH = re.compile(r"^\s*(functions\.)?|\s*(<\|.*)?$", re.DOTALL)
# A chat template may have opened the tag itself.
_THOUGHT = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)|((?:(?!<think>|```).)*?)\n</think>\n\s*", re.DOTALL)
# Unlike msgspec, the standard decoder takes the lone surrogates that some servers send.
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


def count(fields: Any, *names: str) -> int | None:
    """The first of these fields that holds a token count."""
    for name in names if isinstance(fields, dict) else ():
        value = fields.get(name)
        if type(value) in (int, float) and 0 <= value < MAX_TOKENS // 4 and value == int(value):
            return int(value)
    return None


def distinct(calls: Iterable[ToolCall]) -> list[ToolCall]:
    """Some servers send a call again, under its id or under none."""
    kept: list[ToolCall] = []
    ids: defaultdict[tuple[str, bytes], set[str]] = defaultdict(set)
    for call in calls:
        arguments = parse_arguments(call.arguments)
        earlier = ids[call.name, encode(call.arguments if arguments is None else arguments)]
        if not earlier or (call.id and call.id not in earlier):
            kept.append(call)
        earlier.add(call.id)
    return kept


def apart_from_its_thought(reply: Reply) -> Reply:
    """Open models write `<think>` in their text, and some servers leave it there."""
    if "think>" not in reply.text or not (thought := _THOUGHT.match(reply.text)):
        return reply
    thinking = (thought[1] or thought[2] or "").strip()
    data = {**(reply.data or {}), "thinking": thinking} if thinking else reply.data
    return replace(reply, text=reply.text[thought.end() :], data=data)


class ReplyReader(ABC):
    """Gathers the reply to one request, event by event."""

    pings_while_thinking = True

    def __init__(self, request: bytes, call_id: re.Pattern[str]) -> None:
        self.request, self._call_id = request, call_id
        self.size = 0
        """Characters of content so far. Keep-alives add none."""
        self.ended = False
        """The terminal marker has come."""
        self.stop_reason: str | None = None
        self.raw_usage: Json = {}
        self.served_by: str | None = None
        self.assumed: Terms = {}

    @abstractmethod
    def read(self, event: Json) -> str:
        """Take in an event, or a reply that was not streamed, and return its new text."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def reply(self) -> Reply: ...

    def terms(self) -> Terms | None:
        return None

    def unconfirmed(self, usage: Usage, setting: str) -> Usage:
        """For a reply that does not say how it was served. It is a lower bound if the request asked for a tier."""
        asked = json.loads(self.request).get(setting) if b'"%b":' % setting.encode() in self.request else None
        if asked in ORDINARY_TIERS or usage.cost_usd is not None:
            return usage
        self.assumed = {setting: "flex"} if asked == "flex" else {}
        return usage.lacking(f"{UNKNOWN_FIELD}:{setting}={fact(asked)}")

    def is_thinking(self) -> bool:
        """Whether the model may be at work on something that the server does not send."""
        return False

    def is_whole(self) -> bool:
        return self.ended

    def take(self, data: str) -> str:
        if not data.strip():
            return ""
        if data.strip() == "[DONE]":
            self.ended = True
            return ""
        try:
            event = _decode(data)
            if event.get("error") or "error" in (event.get("type"), event.get("object")):
                raise self.reported(data)
            text = self.read(event)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"sent what is not a model's reply ({type(self).__name__} raised {type(error).__name__})"
            raise self.failure("transient", f"{problem}, so check base_url: {data}") from None
        if self.size > MAX_TEXT:
            raise self.too_large()
        return text

    def grow(self, piece: str) -> str:
        if not isinstance(piece, str):
            raise TypeError
        self.size += len(piece)
        return piece

    def keep(self, value: Any) -> Any:
        """Opaque content, checked to be fit for the log."""
        self.size += len(encode(plain(value)))
        return value

    def failure(self, kind: Failure, message: str) -> ProviderError:
        return self._with_terms(ProviderError(kind, message, replace(self.usage(), missing=()).lacking(CUT_OFF)))

    def reported(self, data: str) -> ProviderError:
        error = self.failure(classify(None, data), f"reported an error: {describe(data)}")
        error.is_overload = is_overload(None, data)
        return error

    def discarded(self) -> ProviderError:
        """For a whole reply that must not be used. The next sample may do."""
        return self._with_terms(
            ProviderError("transient", f"gave an unusable reply ({self.stop_reason})", self.usage())
        )

    def _with_terms(self, error: ProviderError) -> ProviderError:
        error.terms = self.terms()
        return error

    def too_large(self) -> ProviderError:
        return self.failure("refused", "sent a reply over the size limit: set the model's max_output_tokens")

    def overflowed(self) -> ProviderError:
        return self._with_terms(ProviderError("overflow", "has no room left in its context window", self.usage()))

    def filtered(self) -> ProviderError:
        message = f"withheld its reply ({self.stop_reason}): reword the task"
        return self._with_terms(ProviderError("withheld", message, self.usage()))

    def named_calls(self, calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
        """The calls with valid ids that the conversation has not used yet."""
        named: dict[str, ToolCall] = {}
        for call in distinct(calls):
            id = call.id
            if not self._call_id.fullmatch(id) or id in named or b'"id":' + encode(id) in self.request:
                id = f"call_{secrets.token_hex(10)}"  # An id cannot be erased, so it must say nothing of the text.
            named[id] = ToolCall(id, tool_name(_NAME_BLEMISH.sub("", call.name[:200])), call.arguments or "{}")
        return tuple(named.values())
