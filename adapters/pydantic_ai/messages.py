"""Pydantic AI's messages as turns, and its responses as replies with their usage."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_ai import messages

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.providers.reader import ORDINARY_TIERS
from rlmlog.core import missing
from rlmlog.core.events import ToolCall
from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.ports.provider import Reply, Turn
from rlmlog.core.usage import PRICE_SETTINGS, UNKNOWN, Charge, with_hourly_writes
from rlmlog.runtime.pricing.costs import HOST

# Parts of the counts, and Pydantic AI's own estimate of the cost.
_IN_THE_COUNTS = re.compile(r"cost|(?!.*(advisor|compaction|image|audio)).*_tokens")
_A_TERM = re.compile("service_tier|speed|inference_geo")


def turns_of(history: Sequence[messages.ModelMessage]) -> list[Turn]:
    """The system prompts, and then the other turns from the last backwards."""
    turns = []
    for message in history:
        if isinstance(message, messages.ModelResponse):
            calls = tuple(ToolCall("", call.tool_name, call.args_as_json_str()) for call in message.tool_calls)
            text = "".join(part.content for part in message.parts if isinstance(part, messages.TextPart))
            turns.append(Turn("assistant", text, calls))
            continue
        turns += [Turn("system", message.instructions)] if message.instructions else []
        turns += filter(None, map(_turn, message.parts))
    return [turn for turn in turns if turn.role == "system"] + [turn for turn in turns[::-1] if turn.role != "system"]


def prompt_text(prompt: str | Sequence[messages.UserContent] | None) -> str:
    items = [prompt] if isinstance(prompt, str) else prompt or ()
    return "".join(
        item if isinstance(item, str) else getattr(item, "content", None) or f"[{item.kind}]" for item in items
    )


def _turn(part: object) -> Turn | None:
    match part:
        case messages.SystemPromptPart():
            return Turn("system", part.content)
        case messages.UserPromptPart():
            return Turn("user", prompt_text(part.content))
        case messages.ToolReturnPart():
            return Turn("tool", part.model_response_str(), tool_call=part.tool_call_id)
        case messages.RetryPromptPart(tool_name=None):
            return Turn("user", part.model_response())
        case messages.RetryPromptPart():
            return Turn("tool", part.model_response(), tool_call=part.tool_call_id, is_error=True)
    return None


def reply_of(payload: Any, settings: Mapping[str, Any] | None) -> tuple[Reply, str | None]:
    """From a unit's result, which is a response as JSON, perhaps in a wrapper. Also gives the model that it names."""
    response = payload.get("response", payload)
    parts, (usage, terms, *_) = response.get("parts", ()), _charge(response, settings or {})
    calls = tuple(
        ToolCall(as_label(part["tool_call_id"]), as_label(part["tool_name"]), _arguments(part["args"]))
        for part in parts
        if part["part_kind"] == "tool-call"
    )
    text = "".join(part["content"] for part in parts if part["part_kind"] == "text")
    model = "/".join(filter(None, (response.get("provider_name"), response.get("model_name"))))
    return Reply(text=text, tool_calls=calls, usage=usage, terms=terms), as_label(model) if model else None


def _arguments(given: Any) -> str:
    return given if isinstance(given, str) else json.dumps(given or {}, ensure_ascii=False)


def _charge(response: dict[str, Any], settings: Mapping[str, Any]) -> Charge:
    counts, details = dict(response.get("usage") or {}), response.get("provider_details") or {}
    if not counts or counts.get("unmeasured_requests"):
        return Charge(UNKNOWN)
    raw = {
        "input_tokens": counts.pop("input_tokens", 0),
        "output_tokens": counts.pop("output_tokens", 0),
        "cached_tokens": counts.pop("cache_read_tokens", 0),
        "cache_write_input_tokens": counts.pop("cache_write_tokens", 0),
        "cost": details.get("cost"),
    }
    hourly, rest = counts.pop("cache_write_1h_tokens", 0), {**counts.pop("details", {}), **counts}
    raw |= {name: count for name, count in rest.items() if not _IN_THE_COUNTS.fullmatch(name)}
    served = {name: details.get(name) for name in PRICE_SETTINGS}
    usage, terms, *_ = inclusive_usage(raw, **served)
    terms = {**(with_hourly_writes(terms, hourly) or {})}
    unseen = [
        part["tool_name"] for part in response["parts"] if re.fullmatch("(builtin|native)-tool-call", part["part_kind"])
    ]
    for name, value in settings.items():
        if (term := _A_TERM.search(name)) and not served[term[0]] and value not in ORDINARY_TIERS:
            unseen.append(f"{term[0]}={value}")
            terms |= {"service_tier": "flex"} if value == "flex" else {}
    if url := re.match(r"(\w+://)(?:[^/@]*@)?([^/?#]+)", response.get("provider_url") or ""):
        terms[HOST] = url[1] + url[2]
    reasons = (f"{missing.UNKNOWN_FIELD}:{fact(one)}" for one in dict.fromkeys(unseen) if usage.cost_usd is None)
    return Charge(usage.lacking(*reasons), terms or None)
