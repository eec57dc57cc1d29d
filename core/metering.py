"""The one reader of usage objects, for providers, importers and frameworks alike.

Vendors write two shapes. In Anthropic's the counts are disjoint, and in OpenAI's the input includes what was cached.
Every field of either is counted, is a term of the price, or is known to change nothing. Any other field that has a
value makes the usage a lower bound that names it. genai-prices' extractors pass over such fields in silence, and take
a third of a second to load, so the tests only compare with them.
"""

import re
from decimal import Decimal
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.usage import (
    EXACT,
    FREE,
    HOURLY_WRITES,
    MAX_TOKENS,
    PRICE_SETTINGS,
    SERVED_BY,
    SUMMED,
    UNKNOWN,
    Charge,
    Terms,
    Usage,
)

_MOST_NAMED_FIELDS = 5
_MOST_TOKENS = MAX_TOKENS // 4
_MONEY_STEP = Decimal("1e-12")
_ORDINARY = frozenset({"standard", "default", "auto", "on_demand", "global", "not_available"})
_VERTEX_TIER = "extra_properties.google.traffic_type"
_OTHER_MODELS_WORK = {"advisor_message": "advisor", "compaction": "compaction"}
# LangChain repeats each count under the name of its service tier.
_TIERED = re.compile(r"(?:in|out)put_token_details\.(priority|flex)(?:_cache_read|_cache_creation|_reasoning)?")

_WRITE_PARTS = ("cache_creation.ephemeral_5m_input_tokens", "cache_creation.ephemeral_1h_input_tokens")
_FOUR_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_PLAIN_FIELDS = frozenset({*_FOUR_COUNTS, "cache_creation"})
_four_counts = itemgetter(*_FOUR_COUNTS)
_write_parts = itemgetter("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
_CACHE_READS = (
    *("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "input_token_details.cache_read"),
    *("cached_tokens", "cached_input_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"),
    "cache_read_input_tokens",
)
_CACHE_WRITES = (
    *("prompt_tokens_details.cache_write_tokens", "prompt_tokens_details.cache_creation_tokens"),
    *("input_tokens_details.cache_write_tokens", "input_token_details.cache_creation"),
    *("cache_write_input_tokens", "cache_creation_input_tokens"),
)
_LANGCHAIN_PARTS = ("input_token_details.ephemeral_5m_input_tokens", "input_token_details.ephemeral_1h_input_tokens")
_FURTHER_COUNTS = {
    "cache_creation.ephemeral_1h_input_tokens": HOURLY_WRITES,
    "input_token_details.ephemeral_1h_input_tokens": HOURLY_WRITES,
    "prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens": HOURLY_WRITES,
    "cacheWrite1h": HOURLY_WRITES,
    "input_tokens_details.cache_write_tokens_details.ttl_12h_tokens": "cache_write_12h_tokens",
    "server_tool_use.web_search_requests": "web_searches",
    "tool_usage.web_search.num_requests": "web_searches",
    "prompt_tokens_details.audio_tokens": "input_audio_tokens",
    "input_token_details.audio": "input_audio_tokens",
    "completion_tokens_details.audio_tokens": "output_audio_tokens",
    "output_token_details.audio": "output_audio_tokens",
}
# Parts of a count that is billed whole, tools that are free, timings, and the parts of a cost that is stated.
_CHANGE_NOTHING = frozenset(
    """
    cache_creation.ephemeral_5m_input_tokens input_token_details.ephemeral_5m_input_tokens
    prompt_tokens_details.cache_creation_token_details.ephemeral_5m_input_tokens
    input_tokens_details.cache_write_tokens_details.ttl_30m_tokens prompt_cache_miss_tokens
    output_tokens_details.thinking_tokens output_tokens_details.reasoning_tokens output_token_details.reasoning
    reasoning_output_tokens reasoning_tokens reasoning
    completion_tokens_details.accepted_prediction_tokens completion_tokens_details.rejected_prediction_tokens
    completion_tokens_details.text_tokens prompt_tokens_details.text_tokens prompt_tokens_details.image_tokens
    server_tool_use.web_fetch_requests queue_time prompt_time completion_time total_time
    cost_details.upstream_inference_prompt_cost cost_details.upstream_inference_completions_cost
    cost.input cost.output cost.cacheRead cost.cacheWrite cost.input_tokens_cost cost.output_tokens_cost
    cost.request_cost search_context_size
    """.split()  # noqa: SIM905
)


def money(amount: float) -> Decimal:
    """Without the noise that floating point has added."""
    return EXACT.add(EXACT.normalize(EXACT.quantize(Decimal(max(amount, 0)), _MONEY_STEP)), 0)


def fact(text: object) -> str:
    """A field's name or a setting, fit to stand in the log for good."""
    return re.sub(r"[^\w./:@=-]", "_", str(text)[:80], flags=re.ASCII)


class _Fields:
    """The values of a usage object by their paths. Each is taken once, and what is left is not understood."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.left: dict[str, Any] = {}
        self._gather("", raw)

    def _gather(self, prefix: str, raw: dict[str, Any]) -> None:
        for name, value in raw.items():
            if type(value) is dict and prefix.count(".") < 4:
                self._gather(f"{prefix}{name}.", value)
            elif value is not None:
                self.left[f"{prefix}{name}"] = value

    def count(self, *paths: str) -> int | None:
        """The largest of these, which are names for one thing. What is not a count stays."""
        found = None
        for path in paths:
            if (value := self.left.get(path)) is None:
                continue
            if type(value) is not int:
                is_whole = (type(value) is str and value.isdecimal() and len(value) < 15) or (
                    type(value) is float and value.is_integer()
                )
                value = int(value) if is_whole else -1
            if 0 <= value < _MOST_TOKENS:
                del self.left[path]
                found = value if found is None or value > found else found
        return found

    def sum_of(self, paths: tuple[str, ...]) -> int:
        """Some sources give only the parts of a count. They stay, as one may be a term of the price."""
        parts = (self.left.get(path) for path in paths)
        return sum(part for part in parts if type(part) is int and 0 < part < MAX_TOKENS // 8)

    def dollars(self, *paths: str) -> Decimal | None:
        for path in paths:
            value: Any = self.left.get(path)
            if type(value) in (int, float) and 0 <= value < 10**12:
                return money(self.left.pop(path))
        return None

    def terms(self, settings: dict[str, object]) -> Terms:
        terms: Terms = {}
        for path in _FURTHER_COUNTS.keys() & self.left.keys():
            if count := self.count(path):
                terms[_FURTHER_COUNTS[path]] = count
        if self.left.get(_VERTEX_TIER) == "ON_DEMAND":
            del self.left[_VERTEX_TIER]
        for name in PRICE_SETTINGS:
            value = self.left.pop(name, None) or settings.get(name)
            if value and not (type(value) is str and value in _ORDINARY):
                terms["processing" if value == "batch" else name] = fact(value)
        return dict(sorted(terms.items())) if len(terms) > 1 else terms

    def unknown(self) -> list[str]:
        names = [path for path, value in self.left.items() if value and path not in _CHANGE_NOTHING]
        return [f"{missing.UNKNOWN_FIELD}:{fact(name)}" for name in sorted(names)[:_MOST_NAMED_FIELDS]]


def disjoint_usage(raw: object, **settings: object) -> list[Charge]:
    """Anthropic's shape, and pi's. The first charge is the call's own, and others are for work that it leaves out.

    `settings` are those of the price that the source gives outside the usage.
    """
    if type(raw) is not dict or not raw:
        return [Charge(UNKNOWN)]
    if not settings and (charge := _plain_charge(raw)):
        return [charge]
    fields = _Fields(raw)
    fresh, output = fields.count("input_tokens", "input"), fields.count("output_tokens", "output")
    read = fields.count("cache_read_input_tokens", "cacheRead") or 0
    written = fields.count("cache_creation_input_tokens", "cacheWrite") or 0
    written = written or fields.sum_of(_WRITE_PARTS)
    terms, cost, stated = fields.terms(settings), _stated_cost(fields), fields.count("totalTokens", "total_tokens")
    usage = Usage(fresh or 0, output or 0, read, written, cost)
    iterations = fields.left.pop("iterations") if type(fields.left.get("iterations")) is list else []
    reasons = fields.unknown()
    if not usage.input + read + written:
        reasons.append(missing.PLACEHOLDER)
    elif fresh is None or output is None:
        reasons.append(missing.NO_USAGE)
    if stated and stated > usage.total_tokens:
        reasons.append(missing.STATED_TOTAL)
    others = _iterations(iterations, usage, terms, reasons) if iterations else []
    return [Charge(usage.lacking(*reasons) if reasons else usage, terms or None), *others]


def _plain_charge(raw: dict[str, Any]) -> Charge | None:
    """A short cut for nearly every call of Claude Code: the four counts, and nothing else that bears on the price."""
    try:
        fresh, output, read, written = counts = _four_counts(raw)
        brief, hourly = _write_parts(split := raw["cache_creation"])
        for name in raw.keys() - _PLAIN_FIELDS:
            if raw[name] and not (name in PRICE_SETTINGS and raw[name] in _ORDINARY):
                return None
    except (KeyError, TypeError):
        return None
    for count in (*counts, brief, hourly):
        if type(count) is not int or not 0 <= count < _MOST_TOKENS:
            return None
    if len(split) > 2 or brief + hourly != written or not fresh + read + written:
        return None
    return Charge(Usage(fresh, output, read, written), {HOURLY_WRITES: hourly} if hourly else None)


def _iterations(iterations: list[Any], top: Usage, terms: Terms, reasons: list[str]) -> list[Charge]:
    """Those of the type `message` add up to the call's own counts. The others come on top."""
    others, own_tokens = [], 0
    for iteration in iterations:
        counts = dict(iteration) if type(iteration) is dict else {}
        kind, model = str(counts.pop("type", None)), counts.pop("model", None)
        counts.pop("iterations", None)
        # Another model has its own speed and tier, but runs in the same region.
        shared = {name: terms.get(name) for name in (("inference_geo",) if model else PRICE_SETTINGS)}
        usage, its_terms, *_ = disjoint_usage(counts, **shared)[0]
        if kind in _OTHER_MODELS_WORK:
            usage = usage if top.cost_usd is None else replace(usage, cost_usd=FREE)  # It is in the stated cost.
            others.append(Charge(usage, its_terms, fact(model) if model else None, _OTHER_MODELS_WORK[kind]))
        elif kind == "message":
            terms |= {SUMMED: 1} if own_tokens else {}
            own_tokens += usage.total_tokens
            reasons += [one.reason for one in usage.missing if one.code == missing.UNKNOWN_FIELD]
        else:
            reasons.append(f"{missing.UNKNOWN_FIELD}:iterations.{fact(kind)}")
            terms |= {SERVED_BY: fact(model)} if model and kind == "fallback_message" else {}
    if own_tokens > top.total_tokens:
        reasons.append(missing.STATED_TOTAL)
    return others


def inclusive_usage(raw: object, **settings: object) -> Charge:
    """OpenAI's shape, as Chat Completions, Responses, Codex, LangChain, ATIF and compatible servers spell it."""
    if type(raw) is not dict or not raw:
        return Charge(UNKNOWN)
    fields = _Fields(raw)
    for path in [path for path in fields.left if _TIERED.fullmatch(path)]:
        tier, _, part = path.partition(".")[2].partition("_")
        settings["service_tier"], count = tier, fields.left.pop(path)
        if part.startswith("cache"):
            fields.left[f"input_token_details.{part}"] = count
    stated = fields.count("prompt_tokens", "input_tokens"), fields.count("completion_tokens", "output_tokens")
    prompt, output = stated[0] or 0, stated[1] or 0
    read, written = fields.count(*_CACHE_READS) or 0, fields.count(*_CACHE_WRITES) or 0
    written = written or fields.sum_of((*_LANGCHAIN_PARTS, *_WRITE_PARTS))
    reasoning = fields.count("completion_tokens_details.reasoning_tokens")
    # The total shows whether a server left cached or reasoning tokens out of the two counts.
    left_out = max((fields.count("total_tokens") or 0) - prompt - output, 0)
    reasons = [missing.NO_USAGE] if None in stated else [] if prompt else [missing.PLACEHOLDER]
    if left_out and not reasons:
        if left_out == read + written != reasoning:
            prompt += left_out
        elif "completion_tokens" in raw:
            output += left_out
        else:
            reasons.append(missing.STATED_TOTAL)
    if read + written > prompt > 0:
        reasons.append(missing.STATED_TOTAL)
    read = min(read, prompt)
    written = max(min(written, prompt - read), 0)
    usage, terms = Usage(prompt - read - written, output, read, written, _stated_cost(fields)), fields.terms(settings)
    return Charge(usage.lacking(*reasons, *fields.unknown()), terms or None)


def _stated_cost(fields: _Fields) -> Decimal | None:
    cost = fields.dollars("cost", "cost_usd", "cost.total", "cost.total_cost", "estimated_cost")
    if cost is None and (ticks := fields.count("cost_in_usd_ticks")) is not None:
        cost = EXACT.scaleb(ticks, -10)
        fields.count("num_sources_used")  # Their fee is in that cost.
    # With the user's own key, OpenRouter's cost is only its fee, and the model's host bills the rest.
    upstream = fields.dollars("cost_details.upstream_inference_cost")
    if cost is not None and upstream is not None and fields.left.pop("is_byok", False):
        return EXACT.add(cost, upstream)
    return cost
