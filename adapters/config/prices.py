"""The user's own prices, from the `[models."..."]` tables of a settings file."""

import os
from collections.abc import Mapping
from typing import Any

from rlmlog.core import settings
from rlmlog.core.errors import BadSettings

PriceSource = str | os.PathLike[str] | Mapping[str, Mapping[str, Any]]
"""A file, or what its `models` would hold."""


def read_prices(source: PriceSource | None) -> settings.Prices:
    if source is None:
        return {}
    from rlmlog.adapters.config.sources import configure  # Slow to load, and most imports have no prices.

    if not isinstance(source, Mapping | str | os.PathLike):
        raise BadSettings(f"prices must be the path of a TOML file or a dict by model, not {source!r:.40}")
    config = configure({"models": source}, environ={}) if isinstance(source, Mapping) else configure({}, source, {})
    prices = {
        model: {name: value for name, value in spec.items() if name.endswith("_price") and value is not None}
        for model, spec in config.given.get("models", {}).items()
    }
    if not any(prices.values()):
        where = "prices" if isinstance(source, Mapping) else source
        raise BadSettings(f'{where} has no prices: give input_price and output_price under [models."provider/name"]')
    return {model: spec for model, spec in prices.items() if spec}
