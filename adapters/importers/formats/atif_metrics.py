"""ATIF's usage: a step's `metrics`, and a trajectory's `final_metrics`."""

import re
from typing import Any

from msgspec.structs import replace

from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.usage import SUMMED, Charge

Metrics = dict[str, Any]
_NOT_USAGE = ("prompt_token_ids", "completion_token_ids", "logprobs", "extra", "steps")
# `extra` may hold anything. Converters put there what ATIF has no field for, under the provider's own names.
_BILLING = re.compile("token|cache|cost|fee|charge|bill|price|tier|speed|geo|server_tool")


def charge(metrics: Metrics | None, calls: int | None = 1) -> Charge:
    """`calls` is how many model calls it covers."""
    metrics = metrics or {}
    extra = extra if isinstance(extra := metrics.get("extra"), dict) else {}
    raw = {name: value for name, value in extra.items() if _BILLING.search(name)}
    raw |= {name: value for name, value in metrics.items() if name not in _NOT_USAGE and value is not None}
    usage, terms, *_ = inclusive_usage(raw)
    # rlmlog's exports say whether a step is complete. Other writers give a cost of 0 where they have no price.
    if "complete" not in extra and not usage.cost_usd:
        usage = replace(usage, cost_usd=None)
    elif extra.get("complete") is True and not usage.total_tokens:
        usage = replace(usage, complete=True, missing=())
    elif extra.get("complete") is False:
        given = extra.get("missing") if isinstance(extra.get("missing"), list) else None
        reasons = (":".join(map(fact, str(reason).split(":", 1))) for reason in given or ())
        usage = replace(usage, complete=False, missing=() if given else usage.missing).lacking(*reasons)
    return Charge(usage, terms if calls in (None, 1) else {**(terms or {}), SUMMED: 1})


def final_charge(totals: Metrics | None) -> Charge:
    stated = {name.removeprefix("total_"): value for name, value in (totals or {}).items() if name != "extra"}
    return charge(stated, calls=2)
