"""A Codex thread's model calls. Each is reported by a running total, by a record of its own, or by both."""

import operator
from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers.values import label, model_name
from rlmlog.core import missing
from rlmlog.core.metering import fact, inclusive_usage
from rlmlog.core.usage import SUMMED, UNKNOWN, Charge
from rlmlog.runtime.pricing.costs import HOST

_COUNTERS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")
_Counts = dict[str, Any]


def _counters(counts: _Counts) -> tuple[int, ...]:
    return tuple([int(counts.get(name) or 0) for name in _COUNTERS])


def _size(counters: tuple[int, ...]) -> int:
    return counters[0] + counters[3]


class Report(Struct):
    """One line's word on a call. If the other kind of line has just reported that call, this `repeats` it."""

    call: str
    charge: Charge
    repeats: bool


class Meter:
    """Turns the two kinds of line into calls, and checks them against the running total."""

    def __init__(self) -> None:
        self.model: str | None = None
        self.ids: set[str] = set()
        self._tier: object = None
        self._host = "openai"
        self._total: tuple[int, ...] | None = None
        self._inherits = False
        self._unpaired: tuple[bool, tuple[int, ...]] | None = None
        self.unexplained = 0
        """The tokens by which the running total has grown beyond the calls."""

    def start_file(self, inherits: bool) -> None:
        """A file that `inherits` may start from the running total of another."""
        self._total, self._inherits, self._unpaired = None, inherits, None

    def configure(self, settings: dict[str, Any], *, sets_tier: bool = False) -> None:
        self.model = model_name(settings.get("model")) or self.model
        self._host = str(settings.get("model_provider_id") or settings.get("model_provider") or self._host)
        if sets_tier or "service_tier" in settings:
            self._tier = settings.get("service_tier")

    def record(self, payload: dict[str, Any], fallback_id: str) -> Report | None:
        call = label(payload.get("response_id") or fallback_id)
        if call in self.ids:
            return None
        self.ids.add(call)
        self.configure(payload)
        return self._report(call, payload["usage"], is_record=True)

    def count(self, info: dict[str, Any]) -> Report | None:
        stated, last = info["total_token_usage"], info.get("last_token_usage")
        before, total = self._total, _counters(stated)
        self._total = total
        if total == before:
            return None
        if before is None and self._inherits:
            if last is None:
                return Report("", Charge(UNKNOWN.lacking(missing.NO_USAGE)), False) if _size(total) else None
            self.unexplained += _size(_counters(last))
        else:
            # A total that falls has started again.
            before = before if before and all(map(operator.ge, total, before)) else (0,) * 4
            growth = tuple(map(operator.sub, total, before))
            self.unexplained += _size(growth)
            last = dict(zip(_COUNTERS, growth, strict=True)) if last is None else last
        if not _size(counters := _counters(last)):
            return None  # The size of a context, after a compaction.
        others = {name: value for name, value in stated.items() if name not in (*_COUNTERS, "total_tokens")}
        # A call that is copied into a child or a fork has no id, so its token counters serve as one.
        call = "-".join(map(str, (*total, counters[0])))
        report = self._report(call, others | last, is_record=False)
        if info.get("last_token_usage") is None:  # The total may have grown by several calls.
            report.charge = report.charge._replace(terms={**(report.charge.terms or {}), SUMMED: 1})
        return report

    def _report(self, call: str, counts: _Counts, *, is_record: bool) -> Report:
        counters, unpaired = _counters(counts), self._unpaired
        repeats = unpaired == (not is_record, counters)
        self._unpaired = None if repeats else (is_record, counters)
        self.unexplained -= 0 if repeats else _size(counters)
        usage, terms, *_ = inclusive_usage({"output_tokens": 0, **counts}, service_tier=self._tier)
        if self._host != "openai":
            terms = {**(terms or {}), HOST: fact(self._host)}
        return Report(call, Charge(usage, terms), repeats)
