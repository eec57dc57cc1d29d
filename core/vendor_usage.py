"""`Usage.of`: the usage of a call, from the object that a vendor's SDK gives."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.metering import disjoint_usage, fact, inclusive_usage
from rlmlog.core.usage import PRICE_SETTINGS, UNKNOWN, Charge, Terms, Usage, checked

_PAID_TOOLS = {"web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"}
_SERVER_TOOLS = ("server_tool_use", "server_tool_call", *_PAID_TOOLS)
_HOLDERS = ("usage", "usage_metadata", "usageMetadata")
_GOOGLE_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}
_GOOGLE_ORDINARY = (None, "ON_DEMAND", "TRAFFIC_TYPE_UNSPECIFIED", "unspecified")
_GOOGLE_MODALITIES = ("prompt", "cache", "candidates", "tool_use_prompt")


class VendorUsage(Usage, frozen=True):
    """Has what the price depends on besides the counts, such as a tier, a fee or another model's work."""

    charges: tuple[Charge, ...] = ()

    def __add__(self, other: Usage) -> Usage:
        raise InvalidInput("this usage has a tier or a fee that a sum would lose: record each call by itself")

    __radd__ = __add__


def charges_of(usage: Usage) -> tuple[Charge, ...]:
    """A caller's usage, checked. The first charge is the call's own."""
    return usage.charges if isinstance(usage, VendorUsage) else (Charge(checked(usage)),)


def usage_of(given: object) -> Usage:
    own, *others = charges = tuple(read_charges(given))
    return VendorUsage(**asdict(own.usage), charges=charges) if own.terms or others else own.usage


def read_charges(given: object) -> list[Charge]:
    """From a usage object, or from the whole reply, which may also say at which tier it was served."""
    whole = _as_dict(given)
    if isinstance(whole.get("response_metadata"), dict):
        return langchain_usage(whole.get("usage_metadata"), whole["response_metadata"], whole.get("content"))
    raw = next((_as_dict(whole[name]) for name in _HOLDERS if name in whole), whole)
    names = {_snake_case(name): value for name, value in raw.items()}
    if "prompt_token_count" in names or "total_token_count" in names:
        return [google_usage(raw, whole.get("candidates"))]
    if "inputTokens" in raw:  # Bedrock's Converse API.
        written = names.pop("cache_write_input_tokens", 0)
        names = {name: value for name, value in names.items() if not name.endswith("_token_count")}
        return disjoint_usage(names | {"cache_creation_input_tokens": written})
    if "total_tokens" not in raw and "input_tokens" in raw and "input_tokens_details" not in raw:
        return disjoint_usage(raw)
    return [openai_usage(raw, whole)]


def openai_usage(raw: object, reply: dict[str, Any]) -> Charge:
    """With what the rest of the reply says of the price: its tier, and the tools that OpenAI ran and bills apart."""
    if isinstance(raw, dict) and raw:
        raw = raw | ({"tool_usage": reply["tool_usage"]} if reply.get("tool_usage") else {})
        raw = {"completion_tokens": 0} | raw if reply.get("object") == "list" else raw  # Embeddings have no output.
    charge = inclusive_usage(raw, service_tier=reply.get("service_tier"))
    return charge._replace(usage=with_tool_fees(charge.usage, charge.terms, reply.get("output")))


def with_tool_fees(usage: Usage, terms: Terms | None, output: object) -> Usage:
    """A lower bound, if these items of a Responses reply show a tool whose fee is neither counted nor stated."""
    items = [item for item in output if isinstance(item, dict)] if isinstance(output, list) else []
    unbilled = {str(item.get("type")) for item in items if _is_paid_tool(item)}
    unbilled -= {"web_search_call"} if "web_searches" in (terms or {}) else set()
    return usage.lacking(*(f"{missing.UNKNOWN_FIELD}:{tool}" for tool in sorted(unbilled) if usage.cost_usd is None))


def _is_paid_tool(item: dict[str, Any]) -> bool:
    """A shell is paid for if it runs in OpenAI's container, and not if it runs on the caller's machine."""
    return str(item.get("type")) in _PAID_TOOLS or "container" in str(item.get("environment") or "")


def langchain_usage(counts: Mapping[str, Any] | None, metadata: dict[str, Any], content: object) -> list[Charge]:
    """LangChain's counts leave out fees and stated costs, so the provider's own are read if they are of this call."""
    settings = {name: metadata.get(name) for name in PRICE_SETTINGS}
    counted = inclusive_usage(counts and {k: v for k, v in counts.items() if (k, v) != ("total_cost", 0)}, **settings)
    if raw := metadata.get("token_usage") or metadata.get("usage"):
        for charges in ([inclusive_usage(raw, **settings)], disjoint_usage(raw, **settings)):
            if _buckets(charges[0].usage) == _buckets(counted.usage):
                return charges
    # A streamed reply has no usage of the provider's, but its content shows the tools that have a fee.
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    tools = {fact(block.get("name") or block["type"]) for block in blocks if block.get("type") in _SERVER_TOOLS}
    tools |= {"grounding"} if _was_grounded(metadata) else set()
    return [
        counted._replace(usage=counted.usage.lacking(*(f"{missing.UNKNOWN_FIELD}:{tool}" for tool in sorted(tools))))
    ]


def _buckets(usage: Usage) -> tuple[int, ...]:
    return usage.input, usage.output, usage.cache_read, usage.cache_write


def google_usage(raw: dict[str, Any], candidates: Any = None) -> Charge:
    """Gemini's `usageMetadata`, which leaves out a count of zero. Thoughts are output, and tools' results are input."""
    fields = {_snake_case(name): value for name, value in raw.items() if value is not None}
    if not fields:
        return Charge(UNKNOWN)

    def count(*names: str) -> int:
        return sum(fields.pop(name) for name in names if type(fields.get(name)) is int)

    reasons, audio = [], {}
    for part in _GOOGLE_MODALITIES:
        for detail in fields.pop(f"{part}_tokens_details", ()):
            modality = detail.get("modality")
            if modality == "AUDIO" and part in ("prompt", "candidates"):
                audio[part] = detail.get("tokenCount") or detail.get("token_count")
            elif modality == "AUDIO" or (part == "candidates" and modality not in ("TEXT", None)):
                reasons.append(f"{missing.UNKNOWN_FIELD}:{part}_tokens_details.{fact(modality)}")
    if any(_was_grounded(candidate) for candidate in candidates or ()):
        reasons.append(f"{missing.UNKNOWN_FIELD}:grounding")
    tiers = [fields.pop(name, None) for name in ("traffic_type", "service_tier")]
    tier = next((_GOOGLE_TIERS.get(one, one) for one in tiers if one not in _GOOGLE_ORDINARY), None)
    counts = {
        "prompt_tokens": count("prompt_token_count", "tool_use_prompt_token_count"),
        "output_tokens": count("candidates_token_count", "thoughts_token_count"),
        "total_tokens": count("total_token_count"),
        "prompt_tokens_details": {
            "cached_tokens": count("cached_content_token_count"),
            "audio_tokens": audio.get("prompt"),
        },
        "completion_tokens_details": {"audio_tokens": audio.get("candidates")},
    }
    charge = inclusive_usage(fields | counts, service_tier=tier)
    return charge._replace(usage=charge.usage.lacking(*reasons))


def _was_grounded(candidate: dict[str, Any]) -> bool:
    """Searches have a fee, by the query for some models and by the prompt for others."""
    return any((candidate.get("groundingMetadata") or candidate.get("grounding_metadata") or {}).values())


def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _as_dict(given: Any) -> dict[str, Any]:
    if hasattr(type(given), "model_dump"):
        given = given.model_dump(mode="json", exclude_none=True, warnings=False)
    if given is not None and not isinstance(given, dict):
        raise InvalidInput(f"Usage.of takes a reply or its usage, as an SDK's object or a dict, not {given!r:.60}")
    return given or {}
