"""What `explain` finds, for the page: its tables, and each agent's calls as the points of a chart."""

from collections import defaultdict
from collections.abc import Iterable

from rlmlog.adapters.presentation.amounts import dollars
from rlmlog.adapters.presentation.findings import Findings, FindingTable
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core.usage import FREE
from rlmlog.projections.call_costs import CallCost
from rlmlog.projections.explanation import Explanation

_ROWS, _POINTS = 200, 400


def findings(found: Explanation) -> dict[str, object]:
    words, missed = Findings(found, _ROWS), {miss.seq for miss in found.cache_misses}
    calls: defaultdict[str, list[CallCost]] = defaultdict(list)
    for call in found.calls:
        calls[call.agent].append(call)

    def point(some: list[CallCost]) -> tuple[object, ...]:
        """Where there are too many calls to draw, the dearest and the largest context stand for their neighbours."""
        dearest = max(some, key=lambda call: call.usage.cost_usd or FREE)
        context = max((call.context_tokens or 0 for call in some if call.is_turn), default=0)
        return dearest.seq, context, float(dearest.usage.cost_usd or 0), dollars(dearest.usage), dearest.seq in missed

    def chart(own: list[CallCost]) -> dict[str, object]:
        step = len(own) // _POINTS + 1
        return {"calls": len(own), "points": [point(own[first : first + step]) for first in range(0, len(own), step)]}

    return {
        "heading": safe(words.heading()),
        "tables": _safe(words.tables()),
        "agents": {one.id: {"tables": _safe(words.actions(one)), **chart(calls[one.id])} for one in found.agents},
    }


def _safe(tables: Iterable[FindingTable]) -> list[FindingTable]:
    return [
        FindingTable(safe(one.title), one.header, [[*map(safe, row)] for row in one.rows], one.align, one.left_out)
        for one in tables
        if one.rows
    ]
