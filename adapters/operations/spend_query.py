"""The SQL behind `usage`.

Nearly all spend is in plain rows of sessions that have not changed lately. That is the bulk: it is added up in a
statement of its own, which the database answers from one index, and whose result outlasts a live session's writes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rlmlog.core.ports.catalogue import Catalogue, Rows
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit.shared_spend import Shared, shared_events
from rlmlog.runtime.catalogue.days import Period
from rlmlog.runtime.catalogue.follower import edition_of, remembered
from rlmlog.runtime.catalogue.listing import Wanted, Where, ever_labelled

PERIODS = ("day", "week", "month")
COUNTS = ("input", "output", "cache_read", "cache_write", "nanodollars")
_FIELDS = f"session, seq, agent, model, epoch, {', '.join(COUNTS)}, rest, missing"
_SIZES = {
    "cost": "sum(nanodollars) + 1e9 * coalesce(sum(CAST(rest AS double precision)), 0)",
    "tokens": "sum(input) + sum(output) + sum(cache_read) + sum(cache_write)",
}
Statement = tuple[str, tuple[object, ...]]


class Irregular(NamedTuple):
    """The sessions whose rows do not simply count."""

    copies: dict[str, Shared]
    unsettled: list[str]
    damaged: dict[str, str]


async def irregular(store: Store, catalogue: Catalogue) -> Irregular:
    async def find() -> Irregular:
        query = "SELECT id, status, title, unsettled FROM @.sessions WHERE damage <> '' OR unsettled = 1"
        copies, odd = await shared_events(store, catalogue), sorted(await catalogue.query(query))
        damaged = {session: why for session, status, why, _ in odd if status == "damaged"}
        return Irregular(copies, [session for session, *_, is_unsettled in odd if is_unsettled], damaged)

    return await remembered(store, ("irregular", await edition_of(catalogue)), find, lambda found: sum(map(len, found)))


class Share(NamedTuple):
    """The bulk, or all else. The bulk is of sessions that were last written by the change `written`."""

    written: int
    is_bulk: bool
    with_gaps: bool = True
    """Whether sessions with gaps are in the bulk. Without them, no session is in both shares."""


class SpendQuery(NamedTuple):
    catalogue: Catalogue
    period: Period
    labels: Wanted
    irregular: Irregular
    day: str = ""
    """The period's `day_number`, if it groups by time. That takes a while to work out."""
    share: Share | None = None

    def grouped(self, columns: tuple[str, ...], sessions: Sequence[str] = ()) -> Statement:
        """A row of its result has the groups, two values to order them by, `COUNTS`, `rest`, `missing` and a time."""
        where, join_lines = Where(), self.catalogue.join_lines.format
        if sessions:
            where.add(f"session IN ({', '.join(map(where.mark, sessions))})")
        groups = {f"group_{place}": self._group(where, column) for place, column in enumerate(columns)}
        order = [
            "(SELECT updated_at FROM @.sessions WHERE id = spent.session)" if "session" in columns else "''",
            _of_agent("seq") if "agent" in columns else "0",
        ]
        sums = [f"CAST(sum({count}) AS bigint)" for count in COUNTS]
        spent = self._spent(where, bool(self.labels or {*columns} - {"session", "agent", "name", "model"}))
        if any(map(_is_a_label, columns)) and "session" not in columns:
            # The limit makes SQLite look each label up once, and in the order of sessions that is much quicker.
            turn = "ORDER BY session" if self.share and self.share.is_bulk and not self.period.is_bounded else ""
            named = ", ".join(f"{group} AS {name}" for name, group in groups.items())
            spent = f"(SELECT *, {named} FROM {spent} {turn} LIMIT {2**62}) AS spent"
            groups = {name: name for name in groups}
        selected = [*groups.values(), *order, *sums, join_lines("rest"), join_lines("missing"), "max(epoch)"]
        places = ", ".join(str(place) for place, column in enumerate(columns, 1))
        return f"SELECT {', '.join(selected)} FROM {spent} {places and f'GROUP BY {places}'}", (*where.arguments,)

    def largest(self, sort: str, count: int) -> Statement:
        """Sessions, each with roughly its cost or tokens."""
        spent = self._spent(where := Where(), bool(self.labels))
        size = f"CAST({_SIZES[sort]} AS double precision)"
        return f"SELECT session, {size} FROM {spent} GROUP BY 1 ORDER BY 2 DESC LIMIT {count}", (*where.arguments,)

    def session_count(self) -> Statement:
        spent = self._spent(where := Where(), bool(self.labels))
        return f"SELECT count(*) FROM (SELECT 1 FROM {spent} GROUP BY session) AS counted", (*where.arguments,)

    def spenders(self, outer: Where, model: str | None) -> str:
        """A subquery for the sessions under which anything counts, with its arguments added to `outer`."""
        where = Where(outer.arguments)
        if model is not None:
            where.add(f"coalesce(model, '') = {where.mark(model)}")
        return f"SELECT session FROM {self._spent(where, True)}"

    async def rows(self, statement: Statement) -> Rows:
        return await self.catalogue.query(statement[0], *statement[1])

    def _group(self, where: Where, column: str) -> str:
        if column in PERIODS:
            return self.day
        if column == "name":
            return _of_agent("name")
        return _label(where.mark(column.removeprefix("label:"))) if _is_a_label(column) else column

    def _spent(self, where: Where, splits_sessions: bool) -> str:
        for key, value in self.labels.items():
            if value is not None:
                where.add(f"session IN ({ever_labelled(where, key, value)})")
            where.add(f"{_label(where.mark(key))} {'IS NULL' if value is None else f'= {where.mark(value)}'}")
        # Each part gets the conditions, as SQLite does not carry a subquery into a union.
        parts = (f"SELECT * FROM ({part}) AS spent WHERE {where}" for part in self._parts(where, splits_sessions))
        return f"({' UNION ALL '.join(parts)}) AS spent"

    def _parts(self, where: Where, splits_sessions: bool) -> list[str]:
        """All spend of the period. A copy's comes call by call, as only a part of it counts."""
        start, end, (copies, unsettled, _), share = self.period.start, self.period.end, self.irregular, self.share
        marks = {session: where.mark(session) for session in dict.fromkeys((*copies, *unsettled))}
        within = f"epoch >= {start} AND epoch < {end}" if self.period.is_bounded else "TRUE"
        whole = f"session NOT IN ({', '.join(marks.values())})" if marks else "TRUE"
        if share:
            others = f"SELECT id FROM @.sessions WHERE written > {share.written}"
            others += "" if share.with_gaps else " UNION ALL SELECT session FROM @.gaps"
            whole += f" AND session {'NOT IN' if share.is_bulk else 'IN'} ({others})"
        parts, own = [f"SELECT {_FIELDS} FROM @.spend WHERE {within} AND {whole}"], "TRUE"
        if share and share.is_bulk:
            return parts
        if copies:
            cases = " ".join(f"WHEN {marks[copy]} THEN {shared.last}" for copy, shared in copies.items())
            own = f"seq > CASE session {cases} ELSE 0 END"
        if settled := ", ".join(marks[copy] for copy in copies if copy not in unsettled):
            parts.append(f"SELECT {_FIELDS} FROM @.calls WHERE session IN ({settled}) AND {own} AND {within}")
        nothing = ", ".join([*(f"0 AS {count}" for count in COUNTS), "CAST(NULL AS text) AS rest"])
        parts.append(f"""SELECT session, seq, agent, model,
                             CASE WHEN epoch < {end} THEN epoch ELSE {end - 1} END AS epoch, {nothing}, missing
                         FROM @.gaps WHERE epoch >= {start} AND first_epoch < {end} AND {own}""")
        if splits_sessions:  # What a gap leaves out may be of any day or branch on which its session made calls.
            parts.append(f"""SELECT gap.session, seq, gap.agent, gap.model, epoch, {nothing}, mark AS missing
                             FROM (SELECT DISTINCT session, agent, model, mark FROM @.gaps
                                   WHERE mark IS NOT NULL AND {own}) AS gap
                             CROSS JOIN @.spend AS quarter WHERE quarter.session = gap.session AND {within}""")
        return parts


def _is_a_label(column: str) -> bool:
    return column not in ("session", "agent", "name", "model", *PERIODS)


def _label(key_mark: str) -> str:
    return f"""(SELECT value FROM @.labels WHERE session = spent.session AND key = {key_mark} AND since <= spent.seq
                ORDER BY since DESC LIMIT 1)"""


def _of_agent(column: str) -> str:
    return f"(SELECT {column} FROM @.agents WHERE session = spent.session AND agent = spent.agent)"
