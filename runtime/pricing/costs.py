"""The cost of one call."""

import functools
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.events import Metered
from rlmlog.core.metering import fact
from rlmlog.core.settings import Settings
from rlmlog.core.usage import EXACT, FREE, HOURLY_WRITES, NOTHING, SERVED_BY, SUMMED, UNSPLIT, Charge, Terms, Usage
from rlmlog.runtime.pricing.table import Listing, host_of, listing, spec_for

HOST = "host"
"""The term that names the provider, where a source gives that apart from the model."""
_TABLE_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_PRICE_KEYS = {
    "web_searches": "web_searches_kcount",
    "input_audio_tokens": "input_audio_mtok",
    "output_audio_tokens": "output_audio_mtok",
}
# No table lists it: Anthropic's rates for inference that stays in the United States are 1.1 times the usual.
_SURCHARGES = {("anthropic", "inference_geo", "us"): Decimal("1.1")}
# Where one of these has no price, the usual price is still a lower bound. Any other setting might be a discount.
_NEVER_CHEAPER = (
    "service_tier=priority",
    "service_tier=fast",
    "service_tier=ultrafast",
    "speed=fast",
    "inference_geo=",
    "searches",
)

_Own = tuple[Decimal | None, ...]
_Settings = tuple[tuple[str, str], ...]


class _Rates(NamedTuple):
    """For calls with more than `above` input tokens: each bucket's price in units of 10**`exponent` dollars."""

    above: int
    units: tuple[int, ...]
    exponent: int
    text: str


class _Prices(NamedTuple):
    tiers: tuple[_Rates, ...]
    """The dearest first. Empty if not even a lower bound is known."""
    unknown: tuple[str, ...]
    others: dict[str, Any] = {}
    """The table's prices for what is not in the four buckets."""


def meter(event: Metered, charge: Charge, at: str, settings: Settings) -> None:
    """Put the charge on the event, priced for the event's model."""
    event.usage, event.rates = price(charge.usage, event.model, at, settings, charge.terms)
    event.terms = charge.terms


def price(
    usage: Usage, model: str | None, at: str, settings: Settings, terms: Terms | None = None
) -> tuple[Usage, str | None]:
    """The usage with its cost, and the rates used. A cost that is given stands; one that cannot be had is unknown."""
    if usage.cost_usd is not None:
        return usage, None
    fresh, output, read, write = usage.input, usage.output, usage.cache_read, usage.cache_write
    if not (fresh or output or read or write):
        return (NOTHING if usage.complete else usage), None
    if model is None:
        return _lacking(usage, f"{missing.NO_PRICE}:an unnamed model"), None
    spec, host, hourly = spec_for(model, settings.models), host_of(model, settings), 0
    chosen: _Settings = ()
    counts: dict[str, int] = {}
    if terms:
        counts = {name: value for name, value in terms.items() if isinstance(value, int)}
        hourly, host = min(counts.pop(HOURLY_WRITES, 0), write), str(terms[HOST]) if HOST in terms else host
        named = ((name, value) for name, value in terms.items() if name not in (HOST, SERVED_BY))
        chosen = tuple((name, value) for name, value in named if isinstance(value, str))
        if SERVED_BY in terms and not (spec and spec.input_price is not None):
            model = f"{model[: model.find('/') + 1]}{terms[SERVED_BY]}"
            spec = spec_for(model, settings.models)
    own = spec and (spec.input_price, spec.output_price, spec.cache_read_price, spec.cache_write_price)
    # Prices change on a date, or with the time of day on the half hour.
    tiers, unknown, others = _prices(model, host, at[:13], at[14] >= "3", own, chosen, "web_searches" in counts)
    if counts and (SUMMED in counts or UNSPLIT in counts):
        tiers, unknown = _cheapest(usage, counts, tiers, unknown)
    for above, units, exponent, text in tiers:
        if fresh + read + write > above:
            whole = fresh * units[0] + output * units[1] + read * units[2]
            cost = EXACT.scaleb(whole + (write - hourly) * units[3] + hourly * units[4], exponent)
            if counts or "requests_kcount" in others:
                cost, unknown = _with_fees(usage, hourly, counts, text, others), unknown + _unpriced(counts, others)
            priced = Usage(fresh, output, read, write, cost, usage.complete, usage.missing)
            return _lacking(priced, *unknown) if unknown else priced, text
    return _lacking(usage, *unknown), None


def _cheapest(
    usage: Usage, counts: dict[str, int], tiers: tuple[_Rates, ...], unknown: tuple[str, ...]
) -> tuple[tuple[_Rates, ...], tuple[str, ...]]:
    """The lowest rates that may apply. Takes these two terms out of `counts`."""
    is_summed, is_unsplit = counts.pop(SUMMED, 0), counts.pop(UNSPLIT, 0)
    if is_summed and len(tiers) > 1 and usage.total_tokens - usage.output > tiers[-2].above:
        tiers, unknown = tiers[-1:], (*unknown, f"{missing.UNPRICED_TERM}:long prompts")
    if is_unsplit and tiers and usage.input and tiers[-1].units[2] < tiers[-1].units[0]:
        _, output, read, *writes = map(Decimal, tiers[-1].text.split("/"))
        tiers, unknown = (
            (_rates(-1, [read, output, read, *writes]),),
            (*unknown, f"{missing.UNPRICED_TERM}:uncached input"),
        )
    return tiers, unknown


def unpriced(usage: Usage, rates: str | None) -> Usage:
    """The usage as it was before `price`. A cost without rates was stated, and stays."""
    left = tuple(one for one in usage.missing if one.code not in missing.OF_PRICE)
    is_complete = usage.complete or (bool(usage.missing) and not left)
    return replace(usage, cost_usd=None if rates else usage.cost_usd, complete=is_complete, missing=left)


def _lacking(usage: Usage, *reasons: str) -> Usage:
    """What it lacked before is spelt out first, so that a later price does not make it complete."""
    return replace(usage, missing=usage.reasons).lacking(*reasons)


def _unpriced(counts: dict[str, int], others: dict[str, Any]) -> tuple[str, ...]:
    return tuple(f"{missing.UNPRICED_TERM}:{name}" for name in counts if _PRICE_KEYS.get(name) not in others)


def _with_fees(usage: Usage, hourly: int, counts: dict[str, int], rates: str, others: dict[str, Any]) -> Decimal:
    """The rare call with searches, audio or a fee for each request, whose counts overlap as genai-prices knows."""
    from genai_prices import types

    priced = {name: count for name, count in counts.items() if _PRICE_KEYS.get(name) in others}
    fees = {key: others[key] for key in (*(_PRICE_KEYS[name] for name in priced), "requests_kcount") if key in others}
    per_million = dict(zip(_TABLE_KEYS, map(Decimal, rates.split("/")), strict=True))
    # Audio is part of the uncached input and of the output, so the cache is priced apart.
    fresh = {"input_tokens": usage.input, "output_tokens": usage.output}
    for name, whole in (("input_audio_tokens", usage.input), ("output_audio_tokens", usage.output)):
        if name in priced:
            priced[name] = min(priced[name], whole)
    prices = types.ModelPrice(input_mtok=per_million["input_mtok"], output_mtok=per_million["output_mtok"], **fees)
    cost: Decimal = prices.calc_price(types.Usage(**fresh, **priced))["total_price"]
    for count, key in zip((usage.cache_read, usage.cache_write - hourly, hourly), _TABLE_KEYS[2:], strict=True):
        cost = EXACT.add(cost, EXACT.scaleb(EXACT.multiply(count, per_million[key]), -6))
    return cost


@functools.lru_cache(maxsize=4096)
def _prices(
    model: str, host: str | None, hour: str, second_half: bool, own: _Own | None, chosen: _Settings, searched: bool
) -> _Prices:
    own = own or (None,) * 4
    are_all_own = own[0] is not None and own[1] is not None
    listed: dict[str, Any] = {}
    factor, unknown = Decimal(1), []
    found, when = (
        listing(model, host) if searched or not are_all_own else None,
        datetime.fromisoformat(f"{hour}:{30 * second_half:02}Z"),
    )
    if found:
        listed = vars(found.entry.get_prices(when, dict(chosen) if found.has_variants else None))
        listed = {key: value for key, value in listed.items() if value is not None}
    # The user's own prices are what they pay for tokens, whatever the tier.
    if are_all_own:
        listed = {key: value for key, value in listed.items() if key == _PRICE_KEYS["web_searches"]}
    elif found:
        for name, value in chosen:
            factor *= _SURCHARGES.get((found.host, name, value), 1)
            if (found.host, name, value) not in _SURCHARGES and not _has_variant(found, name, value, when):
                unknown.append(f"{name}={value}")
        unknown += ["reasoning tokens"] * ("output_reasoning_mtok" in listed)
        unknown += ["searches"] * (found.host == "openai" and "-search-" in model)
    rates: list[Any] = [
        listed.get(key) if mine is None else mine for mine, key in zip((*own, own[3]), _TABLE_KEYS, strict=True)
    ]
    if rates[1] is None and "embed" in model:
        rates[1] = FREE
    if rates[0] is None or rates[1] is None:
        return _Prices((), (f"{missing.NO_PRICE}:{fact(model)}",))
    reasons = tuple(f"{missing.UNPRICED_TERM}:{term}" for term in unknown)
    if not all(term.startswith(_NEVER_CHEAPER) for term in unknown):
        return _Prices((), reasons)
    # A bucket without a price of its own is billed as the nearest one.
    for bucket, nearest in ((2, 0), (3, 0), (4, 3)):
        rates[bucket] = rates[nearest] if rates[bucket] is None else rates[bucket]
    starts = sorted({-1, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))}, reverse=True)
    tiers = tuple(_rates(start, [EXACT.multiply(_in_tier(rate, start), factor) for rate in rates]) for start in starts)
    return _Prices(tiers, reasons, {key: value for key, value in listed.items() if key not in _TABLE_KEYS})


def _has_variant(found: Listing, name: str, value: str, when: datetime) -> bool:
    return found.has_variants and any(
        variant.when.get(name) == value and (variant.constraint is None or variant.constraint.active(when))
        for variant in found.entry.price_variants or ()
    )


def _in_tier(rate: Any, start: int) -> Decimal:
    if isinstance(rate, Decimal):
        return rate
    return Decimal([rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1])


def _rates(above: int, per_million: list[Decimal]) -> _Rates:
    per_million = [EXACT.normalize(rate) or FREE for rate in per_million]
    places = max(0, *(-int(rate.as_tuple().exponent) for rate in per_million))
    units = tuple(int(EXACT.scaleb(rate, places)) for rate in per_million)
    return _Rates(above, units, -places - 6, "/".join(format(rate, "f") for rate in per_million))
