"""What a LangChain reply or error says of its call's cost."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.providers.failures import usage_of_refusal
from rlmlog.core import missing
from rlmlog.core.metering import disjoint_usage, fact, inclusive_usage
from rlmlog.core.usage import CUT_OFF, NOTHING, Charge, Usage

Charges = tuple[Charge, ...]
"""The call's own, and then those for other models' work in it."""

_SERVER_TOOLS = ("server_tool_use", "server_tool_call", "web_search_call", "file_search_call", "code_interpreter_call")
_SETTINGS = ("service_tier", "speed", "inference_geo")
_ORDINARY = ("auto", "default", "standard", "standard_only", "global")
# The HTTP clients' names for a request that never left.
_UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ConnectionRefusedError")
_DEEPEST_CAUSE = 8


def is_cache_hit(message: BaseMessage) -> bool:
    """LangChain leaves the first call's counts on a cached reply, and adds a cost of zero."""
    usage: Mapping[str, Any] = getattr(message, "usage_metadata", None) or {}
    return usage.get("total_cost") == 0


def settings_asked(serialized: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, str]:
    """The request's settings that change its price. A call's own parameters override those of the model."""
    asked: dict[str, Any] = {}
    for given in (serialized.get("kwargs"), parameters):
        if isinstance(given, Mapping):
            for place in (given.get("model_kwargs"), given, given.get("extra_body")):
                if isinstance(place, Mapping):
                    asked |= {name: place[name] for name in _SETTINGS if place.get(name)}
    return {name: fact(value) for name, value in asked.items() if value not in _ORDINARY}


def of_reply(message: AIMessage, asked: Mapping[str, str] | None = None) -> Charges:
    """LangChain's counts leave out fees and stated costs, so the provider's own are read if they are of this call."""
    metadata = message.response_metadata
    settings = {name: metadata.get(name) for name in _SETTINGS}
    usage = message.usage_metadata and {
        name: value for name, value in message.usage_metadata.items() if (name, value) != ("total_cost", 0)
    }
    counted = inclusive_usage(usage, **settings)
    if raw := metadata.get("token_usage") or metadata.get("usage"):
        for own, *others in ([inclusive_usage(raw, **settings)], disjoint_usage(raw, **settings)):
            if _counts(own.usage) == _counts(counted.usage):
                return _as_asked(own, asked, metadata, raw), *others
    # A streamed reply has no usage of the provider's, but its content shows the tools that have a fee.
    blocks = (
        (block for block in message.content if isinstance(block, dict)) if isinstance(message.content, list) else ()
    )
    tools = {fact(block.get("name") or block["type"]) for block in blocks if block.get("type") in _SERVER_TOOLS}
    lacking = counted.usage.lacking(*(f"{missing.UNKNOWN_FIELD}:{tool}" for tool in sorted(tools)))
    return (_as_asked(counted._replace(usage=lacking), asked, metadata),)


def _as_asked(charge: Charge, asked: Mapping[str, str] | None, *stated: Any) -> Charge:
    """A setting that the reply does not confirm makes a lower bound, at the cheaper of the prices that may apply."""
    usage, terms = charge.usage, charge.terms or {}
    for name, value in asked.items() if asked and usage.cost_usd is None else ():
        if name not in terms and not any(isinstance(place, dict) and place.get(name) for place in stated):
            usage = usage.lacking(f"{missing.UNKNOWN_FIELD}:{name}={value}")
            terms = terms | {name: value} if value == "flex" else terms
    return charge._replace(usage=usage, terms=terms or None)


def of_failure(error: BaseException, partial: BaseMessage | None, asked: Mapping[str, str]) -> Charges:
    """`partial` is what a stream had given by then."""
    # OpenAI's client raises over a structured reply that was cut short, which is paid for in full.
    completion: Any = getattr(error, "completion", None)
    if hasattr(getattr(completion, "usage", None), "model_dump"):
        tier = {"service_tier": getattr(completion, "service_tier", None)}
        return (_as_asked(inclusive_usage(completion.usage.model_dump(), **tier), asked, tier),)
    if isinstance(partial, AIMessage) and partial.usage_metadata:
        own, *others = of_reply(partial, asked)
        return own._replace(usage=own.usage.lacking(missing.CUT_OFF)), *others
    return (Charge(CUT_OFF if partial else _usage_without_reply(error)),)


def _usage_without_reply(error: BaseException) -> Usage:
    cause: BaseException | None = error
    for _ in range(_DEEPEST_CAUSE):
        response: Any = getattr(cause, "response", None)
        if type(status := getattr(response, "status_code", None)) is int and status >= 400:
            try:
                return usage_of_refusal(status, str(response.text))
            except (AttributeError, RuntimeError):  # A streamed body that was never read.
                return usage_of_refusal(status, "")
        if type(cause).__name__ in _UNSENT:
            return NOTHING
        cause = cause and cause.__cause__
    return CUT_OFF


def _counts(usage: Usage) -> tuple[int, ...]:
    return usage.input, usage.output, usage.cache_read, usage.cache_write


def model_of(message: BaseMessage, provider: object = None) -> str | None:
    metadata = message.response_metadata
    return model_name(metadata.get("model_provider") or provider, metadata.get("model_name") or metadata.get("model"))


def model_name(provider: object, name: object) -> str | None:
    return as_label(f"{provider}/{name}" if provider else name) if name else None
