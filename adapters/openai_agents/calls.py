"""One model call and its bill, from the HTTP replies if they were seen, and else from what the SDK reports."""

from collections.abc import Iterable
from typing import Any

from agents import ModelResponse, OpenAIChatCompletionsModel, OpenAIResponsesModel
from agents.usage import _extract_raw_usage_snapshot
from openai import AsyncOpenAI

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.providers.reader import ORDINARY_TIERS
from rlmlog.adapters.providers.request_repair import Json
from rlmlog.adapters.recording.tap import Exchange
from rlmlog.core import missing
from rlmlog.core.events import CallOutcome
from rlmlog.core.metering import fact
from rlmlog.core.settings import Settings
from rlmlog.core.usage import CUT_OFF, NOTHING, SERVED_BY, UNKNOWN, Charge
from rlmlog.core.vendor_usage import openai_usage
from rlmlog.runtime.pricing.table import is_another_model

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def model_name(selected: object) -> str | None:
    name = selected if isinstance(selected, str) else getattr(selected, "model", None)
    if not isinstance(name, str):
        return None
    name = name.removeprefix("litellm/").removeprefix("any-llm/")
    return as_label(name if "/" in name else f"openai/{name}")


def uses_the_openai_client(model: object) -> bool:
    is_the_sdks = type(model) in (OpenAIChatCompletionsModel, OpenAIResponsesModel)
    return is_the_sdks and isinstance(getattr(model, "_client", None), AsyncOpenAI)


class PaidCall:
    """One attempt at an agent's turn, or one request that other code makes with the OpenAI client."""

    def __init__(self, purpose: str, model: str | None, tier: object = None) -> None:
        self.purpose, self.model, self._tier = purpose, model, tier
        self.seq: int | None = None
        self.started_at = ""
        """With `seq`, this tells its `model_called` from one in a conversation that was deleted and begun again."""
        self.exchanges: list[Exchange] = []
        self.may_be_unseen = False
        """Whether it may have been sent in some other way than those exchanges."""
        self.outcome: CallOutcome | None = None
        self.items: list[Json] | None = None
        """The reply to a turn."""
        self._reported: Json = {}
        self._streamed: list[Any] = []

    @property
    def is_over(self) -> bool:
        return self.outcome is not None or (self.purpose != "turn" and any(one.is_over for one in self.exchanges))

    def replied(self, response: ModelResponse) -> None:
        self._reported = {"usage": getattr(response, "raw_usage", None) or _counts(response.usage)}
        self._take(response.output)

    def streamed(self, event: Any) -> None:
        kind = getattr(event, "type", None)
        if kind == "response.output_item.done":
            self._streamed.append(event.item)
        elif kind in _LAST_EVENTS and (response := getattr(event, "response", None)) is not None:
            self._reported = {name: getattr(response, name, None) for name in ("model", "service_tier")}
            self._reported["usage"] = _extract_raw_usage_snapshot(response) or _counts(response.usage)
            if kind == "response.completed":
                self._take(response.output or self._streamed)
            else:
                self.outcome = "failed"

    def failed(self, error: BaseException) -> None:
        if self.outcome is None:
            self._reported = {"usage": _counts(getattr(error, "_terminal_usage", None))}
            self.outcome = "failed" if isinstance(error, Exception) else "cancelled"

    def _take(self, output: Iterable[Any]) -> None:
        items = [
            item if isinstance(item, dict) else item.model_dump(mode="json", exclude_unset=True, warnings=False)
            for item in output
        ]
        named = (data["model"] for item in items if "model" in (data := item.get("provider_data") or {}))
        self.model = self.model or model_name(next(named, None))
        self.items = self._reported["output"] = items
        self.outcome = "ok"

    def tokens_billed_elsewhere(self) -> int | None:
        if self.exchanges and all(exchange.is_billed_elsewhere for exchange in self.exchanges):
            return sum(exchange.reply().usage.total_tokens for exchange in self.exchanges)
        return None

    def charges(self, settings: Settings) -> list[Charge]:
        """The call's own is the last. The others are for requests before it, such as those that the client retried."""
        reported = _charge(self._reported, self.model, self._tier, settings)
        if self.tokens_billed_elsewhere() is not None:
            return [Charge(NOTHING, model=self.model)]
        seen = [charge for exchange in self.exchanges for charge in exchange.charges(settings, self.model)]
        tokens = [charge.usage.total_tokens for charge in seen]
        if (stated := reported.usage.total_tokens) and not any(tokens):
            # The reply came some other way, or in a form that only the model's own code can read.
            is_same = seen and self.exchanges[-1].was_answered
            return [*seen[: -1 if is_same else None], reported]
        if stated and stated not in tokens and stated != sum(tokens):
            seen[-1] = seen[-1]._replace(usage=seen[-1].usage.lacking(missing.STATED_TOTAL))
        if seen and (self.outcome != "ok" or self.exchanges[-1].was_answered or any(tokens)):
            return seen
        unseen = UNKNOWN if self.outcome == "ok" else CUT_OFF if self.may_be_unseen else NOTHING
        return [*seen, Charge(unseen, model=self.model)]


def _counts(usage: Any) -> Json | None:
    if usage is None or not (usage.input_tokens or usage.output_tokens):  # The SDK's way to say that there is none.
        return None
    details = {name: getattr(usage, name, None) for name in ("input_tokens_details", "output_tokens_details")}
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        **{name: value.model_dump(warnings=False) for name, value in details.items() if value is not None},
    }


def _charge(reply: Json, model: str | None, asked_tier: object, settings: Settings) -> Charge:
    raw, tier = reply.get("usage"), reply.get("service_tier")
    usage, terms, *_ = openai_usage(raw, reply)
    terms, is_confirmed = terms or {}, tier or (isinstance(raw, dict) and raw.get("service_tier"))
    if usage.cost_usd is None and usage.total_tokens and not is_confirmed and asked_tier not in ORDINARY_TIERS:
        # It may be served at the usual tier instead, so the cheaper of the two stands.
        terms |= {"service_tier": "flex"} if asked_tier == "flex" else {}
        usage = usage.lacking(f"{missing.UNKNOWN_FIELD}:service_tier={fact(asked_tier)}")
    if isinstance(served := reply.get("model"), str) and served:
        model = model or model_name(served) or ""
        served = fact(served.removeprefix(model[: model.find("/") + 1]))
        terms |= {SERVED_BY: served} if is_another_model(model, served, settings) else {}
    return Charge(usage, terms or None, model)
