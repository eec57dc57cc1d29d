"""Finding a model in the genai-prices table. Its price and its window depend on who hosts it."""

import functools
import importlib.util
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from rlmlog.core.settings import ModelSpec, Settings

# Nobody can run these makers' models for themselves, so any address resells them. The pattern has the exceptions.
_SOLE_SELLERS = ("anthropic", "openai", "google", "x-ai")
_OPEN_WEIGHTS = re.compile("oss|whisper|distill|gguf|ollama|lm.?studio|xai-org", re.IGNORECASE)
_OPEN_FAMILIES = re.compile(
    "qwen|llama|gemma|mi[sx]tral|deepseek|phi-?\\d|glm|kimi|smollm|granite|nemotron", re.IGNORECASE
)
_BEDROCK = re.compile(
    r"((global|us|us-gov|eu|apac|au|jp)\.)?(anthropic|amazon|meta|mistral|cohere|openai|deepseek|qwen)\."
)
_OTHER_NAMES = {"vertex_ai": "google", "google_vertexai": "google", "google_genai": "google", "bedrock_converse": "aws"}
_STALE_AFTER = timedelta(days=30)


class Listing(NamedTuple):
    host: str
    entry: Any
    has_variants: bool
    """Whether its prices for other tiers hold at this host. They do not where the entry is only its maker's."""


def _snapshot() -> Any:
    from genai_prices.data_snapshot import get_snapshot  # A third of a second, so only when a price is needed.

    return get_snapshot()


@functools.lru_cache(maxsize=1024)
def listing(model: str, host: str | None = None) -> Listing | None:
    """`host` is an address or a provider's name. Without one, the model's own spelling may say where it ran."""
    name = model.removesuffix("[1m]")
    prefix, rest = [*re.split("[/:]", name, maxsplit=1), ""][:2]
    bare = name.rpartition("/")[2]
    if host and "://" in host and (provider := _provider(url=host)):
        name = rest or name
    elif host and "://" not in host:
        provider, name = _provider(id=host), f"{host}/{name}" if _OPEN_WEIGHTS.search(host) else name
    elif _BEDROCK.match(bare.removeprefix("bedrock:")):
        provider, name = _provider(id="aws"), bare.removeprefix("bedrock:")
    elif re.search(r"@\d{8}$", bare):
        provider, name = _provider(id="google"), bare.rpartition(":")[2]
    elif bare.startswith("ft:"):
        provider, name = _provider(id="openai"), bare
    elif host:
        provider = None
    else:
        provider, name = (_provider(id=prefix), rest) if rest and _provider(id=prefix) else (None, name)
        if provider and provider.id in ("openai", "anthropic"):  # These also name an API that any server may have.
            provider = None
    if provider is not None:
        return _listed(provider, name)
    for candidate in (bare, bare.partition(":")[2]):
        with suppress(LookupError):
            maker = _snapshot().find_provider(candidate.lower(), None, None)
            if maker.id in _SOLE_SELLERS and not _OPEN_WEIGHTS.search(name) and (found := _listed(maker, candidate)):
                return found
    return None


def _provider(*, id: str | None = None, url: str | None = None) -> Any:
    with suppress(LookupError):
        return _snapshot().find_provider(None, _OTHER_NAMES.get(id or "", id), url)
    return None


def _listed(provider: Any, name: str) -> Listing | None:
    with suppress(LookupError):
        entry = _snapshot().find_provider_model(name, provider, None, None)[1]
        return Listing(provider.id, entry, any(entry is own for own in provider.models))
    return None


def spec_for(model: str, specs: Mapping[str, ModelSpec]) -> ModelSpec | None:
    """A name with a provider and the same name without one match each other. Of several providers, a maker wins."""
    if not specs or model in specs:
        return specs.get(model)
    if "/" in model:
        return specs.get(model.partition("/")[2])
    names = [name for name in specs if name.partition("/")[2] == model]
    return specs[min(names, key=lambda name: (name.partition("/")[0] not in _SOLE_SELLERS, name))] if names else None


def is_another_model(asked: str, served: str, settings: Settings) -> bool:
    """Whether a reply's `model` is more than a dated name or a gateway's alias for the one that was asked for."""
    if served == asked.partition("/")[2]:
        return False
    host = host_of(asked, settings)
    wanted, got = listing(asked, host), listing(f"{asked.partition('/')[0]}/{served}", host)
    if got is None:
        return (
            wanted is not None
            and bool(_OPEN_FAMILIES.search(served) or _OPEN_WEIGHTS.search(served))
            and not _OPEN_FAMILIES.search(asked)
        )
    return wanted is None or wanted.entry is not got.entry


def context_window(model: str, settings: Settings) -> int | None:
    if (spec := spec_for(model, settings.models)) and spec.context_window:
        return spec.context_window
    found = listing(model, host_of(model, settings))
    window: int | None = found.entry.context_window if found else None
    return window


def host_of(model: str, settings: Settings) -> str | None:
    address = settings.addresses.get(model)
    return address if address and "://" in address else None


def staleness(last_day: str) -> str | None:
    """A notice, if calls up to that UTC day are well after the table. It has no date, but is no newer than its file."""
    package = importlib.util.find_spec("genai_prices")
    if package is None or package.origin is None:
        return None
    made = datetime.fromtimestamp(os.path.getmtime(package.origin), UTC)
    if last_day <= f"{made + _STALE_AFTER:%Y-%m-%d}":
        return None
    return (
        f"The price table is from {made:%Y-%m-%d} or earlier, which is older than calls of {last_day}: "
        "upgrade genai-prices, and run rlmlog reprice."
    )
