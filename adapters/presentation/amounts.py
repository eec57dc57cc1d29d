"""Counts, tokens and money in words."""

from collections import Counter
from decimal import ROUND_DOWN, Decimal

from rlmlog.core import missing
from rlmlog.core.usage import EXACT, Usage

_MOST_REASONS = 20


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dollars(usage: Usage) -> str:
    """An incomplete figure is marked as a lower bound."""
    if usage.cost_usd is None:
        return "unknown"
    places = 6 if 0 < usage.cost_usd < 0.0001 else 4
    if usage.complete:
        return f"${usage.cost_usd:,.{places}f}"
    return f"≥${usage.cost_usd.quantize(Decimal(10) ** -places, ROUND_DOWN, EXACT):,f}"


def tokens(usage: Usage) -> str:
    """The buckets are disjoint, as on the log and in the tables: "in" leaves out what was cached."""
    if not usage.complete and not usage.total_tokens:
        return "usage unknown"
    cached = ((usage.cache_read, "cache read"), (usage.cache_write, "cache write"))
    return f"{usage.input:,} in, {usage.output:,} out" + "".join(f", {n:,} {bucket}" for n, bucket in cached if n)


def lacks(usage: Usage) -> str:
    """A table's cell on why this is a lower bound."""
    if usage.complete:
        return ""
    counts: Counter[str] = Counter()
    for one in usage.reasons:
        counts[one.heading] += one.times
    return ", ".join(f"{heading} ({times:,})" for heading, times in counts.items())


def lower_bound_note(usage: Usage) -> str:
    """Empty if it is complete."""
    reasons = [
        *map(str, usage.reasons[:_MOST_REASONS]),
        *["more, which --json lists"] * (len(usage.reasons) > _MOST_REASONS),
    ]
    what = (
        "cost is a lower bound"
        if all(one.code in missing.OF_PRICE for one in usage.reasons)
        else "totals are lower bounds"
    )
    return f"The {what}. Missing: {'; '.join(reasons)}." if reasons else ""


def first_few(seqs: list[int] | list[str]) -> str:
    return ", ".join(map(str, seqs[:20])) + (", ..." if len(seqs) > 20 else "")
