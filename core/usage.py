"""Token counts and money, in exact arithmetic."""

from collections.abc import Iterable
from decimal import Context, Decimal
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
from rlmlog.core.missing import Missing

# A private context, so that an application's own decimal precision cannot round the bill.
EXACT = Context(prec=100)
_add_exactly = EXACT.add
FREE = Decimal(0)
MAX_TOKENS = 10**15
_figures = attrgetter("input", "output", "cache_read", "cache_write", "cost_usd", "complete")


class Usage(Struct, frozen=True, omit_defaults=True, gc=False, eq=False):
    """Four disjoint token buckets and their cost.

    Where `complete` is false some count or price is unknown and the figures are lower bounds. `missing` says why,
    and `==` leaves it out. `cost_usd` is None where nothing was priced.
    """

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost_usd: Decimal | None = None
    complete: bool = True
    missing: tuple[Missing, ...] = ()

    @staticmethod
    def of(reply: object) -> "Usage":
        """From an SDK's reply or usage object, or its dict: OpenAI's, Anthropic's, Google's, Bedrock's, LangChain's."""
        from rlmlog.core.vendor_usage import usage_of  # That module is built on this one.

        return usage_of(reply)

    @property
    def total_tokens(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and _figures(self) == _figures(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_figures(self))

    def __add__(self, other: "Usage") -> "Usage":
        return total((self, other))

    @property
    def reasons(self) -> tuple[Missing, ...]:
        """`missing`, also where a caller or an earlier release gave none."""
        if self.complete or self.missing:
            return self.missing
        return (Missing(missing.UNSTATED if self.total_tokens else missing.NO_USAGE),)

    def lacking(self, *reasons: str) -> "Usage":
        """The same figures as a lower bound."""
        if not reasons:
            return self
        added = tuple([Missing(reason) for reason in reasons if (reason, 1) not in self.missing])
        return replace(self, complete=False, missing=self.missing + added)

    def as_json(self) -> dict[str, object]:
        """Every field, with the cost as a plain decimal string."""
        return {
            "input": self.input,
            "output": self.output,
            "cache_read": self.cache_read,
            "cache_write": self.cache_write,
            "cost_usd": None if self.cost_usd is None else format(EXACT.normalize(self.cost_usd), "f"),
            "complete": self.complete,
            **({} if self.complete else {"missing": [*map(str, self.reasons)]}),
        }


NOTHING = Usage(cost_usd=FREE)
UNKNOWN = Usage(complete=False)
CUT_OFF = UNKNOWN.lacking(missing.CUT_OFF)


Terms = dict[str, int | str]
"""What a call's price depends on besides its four counts: further counts, such as `web_searches`, and settings, such as
`service_tier`. The names are those of genai-prices."""
PRICE_SETTINGS = ("service_tier", "speed", "inference_geo")
"""The terms that a request chooses, and that its reply may state."""
HOURLY_WRITES = "cache_write_1h_tokens"
SUMMED = "summed"
"""The term for usage that adds up several calls, so that its size says nothing of the rate for long prompts."""
UNSPLIT = "unsplit"
"""The term for an input count that has an unknown number of cache reads in it."""
SERVED_BY = "model"
"""The term that names the model that answered, where that is another than was asked for."""


class Charge(NamedTuple):
    """One model's work in a call, not yet priced. Without a `model`, it is the call's own."""

    usage: Usage
    terms: Terms | None = None
    model: str | None = None
    purpose: str = ""


class _Reasons(Struct, kw_only=True, array_like=True, gc=False):
    """A class of its own only to keep this field last in every subclass, where pickles of 0.1.0 do not have it."""

    reasons: dict[str, int] | None = None


class Tally(_Reasons):
    """A running sum. It counts its unknowns, so that a correction can take one back."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost_usd: Decimal = FREE
    unknowns: int = 0

    def add(self, usage: Usage) -> None:
        self.input += usage.input
        self.output += usage.output
        if usage.cache_read or usage.cache_write:
            self.cache_read += usage.cache_read
            self.cache_write += usage.cache_write
        if (cost := usage.cost_usd) is not None:
            self.cost_usd = _add_exactly(self.cost_usd, cost)
        if not usage.complete:
            self._count_unknown(usage, 1)

    def _count_unknown(self, usage: Usage, sign: int) -> None:
        self.unknowns += sign
        reasons = self.reasons or {}
        for reason, times in usage.reasons:
            reasons[reason] = reasons.get(reason, 0) + sign * times
            if reasons[reason] <= 0:
                del reasons[reason]
        self.reasons = reasons or None

    def swap(self, was: Usage, now: Usage) -> None:
        refund = EXACT.minus(was.cost_usd or FREE)
        self.add(Usage(-was.input, -was.output, -was.cache_read, -was.cache_write, refund))
        if not was.complete:
            self._count_unknown(was, -1)
        self.add(now)

    def usage(self) -> Usage:
        # An unknown cost is never shown as zero.
        cost = None if self.unknowns and not self.cost_usd else self.cost_usd
        reasons = tuple(map(Missing._make, sorted(self.reasons.items()))) if self.reasons else ()
        return Usage(self.input, self.output, self.cache_read, self.cache_write, cost, not self.unknowns, reasons)


def total(usages: Iterable[Usage]) -> Usage:
    tally = Tally()
    for usage in usages:
        tally.add(usage)
    return tally.usage()


def checked(usage: Usage) -> Usage:
    """A caller's usage, fit for the log. A cost given as text or a float becomes the decimal that it prints as."""
    if not isinstance(usage, Usage) or type(usage.complete) is not bool:
        raise InvalidInput(f"usage must be an rlmlog.Usage, not {usage!r:.80}")
    counts = (usage.input, usage.output, usage.cache_read, usage.cache_write)
    for count in counts:
        if type(count) is not int or not 0 <= count < MAX_TOKENS:
            raise InvalidInput(f"token counts must be whole numbers from 0 to 10**15, not {count!r:.40}")
    if usage.missing and (usage.complete or not all(map(_is_a_reason, usage.missing))):
        raise InvalidInput("missing is for rlmlog to fill in: leave it out, and give complete=False")
    if usage.cost_usd is None:
        return usage
    try:
        cost = Decimal(str(usage.cost_usd))
        if 0 <= cost < 10**12 and cost == EXACT.quantize(cost, Decimal("1e-40")):
            return replace(usage, cost_usd=cost)
    except ArithmeticError:
        pass
    raise InvalidInput(f"cost_usd must be from 0 to 10**12 with at most 40 decimals, not {usage.cost_usd!r:.40}")


def _is_a_reason(one: object) -> bool:
    return isinstance(one, Missing) and type(one.reason) is str and one.reason.isprintable() and type(one.times) is int


def with_hourly_writes(terms: Terms | None, count: int) -> Terms | None:
    return {**(terms or {}), HOURLY_WRITES: count} if count else terms
