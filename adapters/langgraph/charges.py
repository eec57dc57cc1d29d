"""What a LangChain reply or error says of its call's cost."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.providers.failures import usage_of_refusal
from rlmlog.adapters.providers.reader import ORDINARY_TIERS
from rlmlog.adapters.recording.replies import was_never_sent
from rlmlog.core import missing
from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.usage import CUT_OFF, NOTHING, PRICE_SETTINGS, Charge, Usage
from rlmlog.core.vendor_usage import langchain_usage

Charges = tuple[Charge, ...]
"""The call's own, and then those for other models' work in it."""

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
                    asked |= {name: place[name] for name in PRICE_SETTINGS if place.get(name)}
    return {name: fact(value) for name, value in asked.items() if value not in ORDINARY_TIERS}


def of_reply(message: AIMessage, asked: Mapping[str, str] | None = None) -> Charges:
    metadata = message.response_metadata
    own, *others = langchain_usage(message.usage_metadata, metadata, message.content)
    return _as_asked(own, asked, metadata, metadata.get("token_usage") or metadata.get("usage")), *others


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
        if cause is not None and was_never_sent(cause):
            return NOTHING
        cause = cause and cause.__cause__
    return CUT_OFF


def model_of(message: BaseMessage, provider: object = None) -> str | None:
    metadata = message.response_metadata
    return model_name(metadata.get("model_provider") or provider, metadata.get("model_name") or metadata.get("model"))


def model_name(provider: object, name: object) -> str | None:
    return as_label(f"{provider}/{name}" if provider else name) if name else None
