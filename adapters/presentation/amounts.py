"""Counts, tokens and money in words."""

from rlmlog.core.usage import Usage


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def dollars(usage: Usage) -> str:
    """An incomplete figure is marked as a lower bound."""
    if usage.cost_usd is None:
        return "unknown"
    places = 6 if 0 < usage.cost_usd < 0.0001 else 4
    return f"{'' if usage.complete else '≥'}${usage.cost_usd:,.{places}f}"


def tokens(usage: Usage) -> str:
    """The buckets are disjoint, as on the log and in the tables: "in" leaves out what was cached."""
    if not usage.complete and not usage.total_tokens:
        return "usage unknown"
    cached = ((usage.cache_read, "cache read"), (usage.cache_write, "cache write"))
    return f"{usage.input:,} in, {usage.output:,} out" + "".join(f", {n:,} {bucket}" for n, bucket in cached if n)


def first_few(seqs: list[int]) -> str:
    return ", ".join(map(str, seqs[:20])) + (", ..." if len(seqs) > 20 else "")
