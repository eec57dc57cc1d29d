"""The timeline's lanes. Of a long session the page gets only as many marks as it has room to draw."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import get_args

from rlmlog.core.events import ROOT
from rlmlog.projections.outline import MarkKind, Marks, Outline
from rlmlog.projections.tree_history import TreeHistory

_COLUMNS = 500
_ACROSS_LANES: tuple[MarkKind, ...] = ("crash", "pause")


def lanes(
    outline: Outline, history: TreeHistory, agents: Iterable[str], span: tuple[float, float, bool] | None = None
) -> dict[str, object]:
    """`span` is the part in sight: from and to, as seqs or else, if the third is true, as times."""
    edges = _edges(outline, *span) if span else range(1, outline.last + 2)

    def kept(seqs: Sequence[int]) -> Iterable[int]:
        """The places of the first in each column, and of one on either side, which may reach into sight."""
        start, end = max(bisect_left(seqs, edges[0]) - 1, 0), min(bisect_left(seqs, edges[-1]) + 1, len(seqs))
        if end - start <= len(edges):
            return range(start, end)
        return sorted({start, end - 1, *(min(bisect_left(seqs, edge, start, end), end - 1) for edge in edges)})

    def marks(agent: str, kinds: Iterable[MarkKind]) -> dict[str, object]:
        found: dict[str, Marks] = {kind: outline.marks[agent, kind] for kind in kinds if (agent, kind) in outline.marks}
        return {kind: [(seqs[at], others[at]) for at in kept(seqs)] for kind, (seqs, others) in found.items()}

    def lane(agent: str) -> dict[str, object]:
        standing = history.agents[agent].standing
        own = marks(agent, (kind for kind in get_args(MarkKind) if kind not in _ACROSS_LANES))
        return {**own, "standing": [standing[at] for at in kept([change[0] for change in standing])]}

    # Time runs evenly between these, to within a column.
    timed = sorted({1, outline.last, *edges, *(edge - 1 for edge in edges)} - {0, outline.last + 1})
    return {
        "lanes": {agent: lane(agent) for agent in agents if agent in history.agents},
        "stops": marks(ROOT, _ACROSS_LANES),
        "times": [(seq, outline.time_of(seq)) for seq in timed],
    }


def _edges(outline: Outline, start: float, end: float, by_clock: bool) -> Sequence[int]:
    """The first event of each column, and the one after the last."""
    steps = [start + (end - start) * column / _COLUMNS for column in range(_COLUMNS)]
    seqs = [bisect_left(outline.times, step) + 1 for step in steps] if by_clock else [*map(int, steps)]
    after = bisect_right(outline.times, end) + 1 if by_clock else int(end) + 1
    return sorted({min(max(seq, 1), outline.last + 1) for seq in (*seqs, after)})
