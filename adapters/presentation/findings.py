"""What `explain` finds, as tables of text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from os.path import commonprefix
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from rlmlog.adapters.presentation.amounts import counted, dollars, lower_bound_note, tokens
from rlmlog.adapters.presentation.plain_text import one_line, shortened
from rlmlog.core.usage import FREE, Usage, total
from rlmlog.projections.call_costs import CacheMiss, CallCost
from rlmlog.projections.explanation import AgentActivity, Explanation
from rlmlog.projections.tool_activity import RepeatedCall, ResultSize, ToolAction

T = TypeVar("T")
_WIDTH, _CALL_WIDTH = 100, 90


class FindingTable(Struct, frozen=True):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    """A < or a > for each column."""
    left_out: int = 0


class Findings:
    """`limit` is the most rows in a list. Some of the tables have none."""

    def __init__(self, found: Explanation, limit: int | None) -> None:
        self._found, self._limit = found, limit
        names = {agent.id: shortened(agent.name, 40) for agent in found.agents}
        bearers = Counter(names.values())
        self._names = {id: name if bearers[name] == 1 else f"{name} ({id})" for id, name in names.items()}

    def tables(self) -> Iterator[FindingTable]:
        """Those about the whole session."""
        found = self._found
        if found.calls:
            yield from (self._split(), self._agents(), self._dearest(), *self._misses())
        names = self._names
        yield self._list(
            ("Largest steps in context", ("seq", "agent", "tokens", "since"), "><>>"),
            found.growth,
            lambda one: (str(one.seq), names[one.agent], f"+{one.tokens:,}", str(one.previous)),
        )
        yield self._list(
            ("Largest results", ("seq", "agent", "characters", "call"), "><><"),
            found.results,
            lambda one: (str(one.seq), names[one.agent], f"{one.characters:,}", _call(one)),
        )
        yield self._list(
            ("Repeated tool calls", ("seq", "agent", "times", "same result", "call"), "><>><"),
            found.repeats,
            lambda one: (str(one.seq), names[one.agent], f"{len(one.seqs):,}", f"{one.same_results:,}", _call(one)),
        )

    def heading(self) -> str:
        found = self._found
        lines = [
            f"{found.session}: {dollars(found.total)} for {counted(len(found.calls), 'call')} "
            f"by {counted(len(found.agents), 'agent')}.",
            lower_bound_note(found.total),
        ]
        if inherited := [call.usage for call in found.calls if call.inherited]:
            lines.append(f"Of that, {dollars(total(inherited))} was inherited from {found.forked_from}.")
        return "\n".join(filter(None, lines))

    def _split(self) -> FindingTable:
        bill = self._found.total
        names = ("input", "output", "cache read", "cache write", "stated costs and fees")
        counts = (bill.input, bill.output, bill.cache_read, bill.cache_write, 0)
        rows = [
            (name, f"{count:,}" if count else "", *(self._cost(cost, bill.complete) if cost else ("", "")))
            for name, count, cost in zip(names, counts, astuple(self._found.split), strict=True)
            if count or cost
        ]
        return FindingTable("What was paid for", ("", "tokens", "cost", "share"), rows, "<>>>")

    def _agents(self) -> FindingTable:
        turns: defaultdict[str, list[CallCost]] = defaultdict(list)
        for call in self._found.calls:
            if call.is_turn and call.context_tokens:
                turns[call.agent].append(call)

        def context(agent: AgentActivity) -> tuple[str, ...]:
            if not (own := turns[agent.id]):
                return ("",) * 5
            peak = max(own, key=lambda call: call.context_tokens or 0)
            first, most, last = (f"{call.context_tokens:,}" for call in (own[0], peak, own[-1]))
            return first, most, str(peak.seq), last, f"{len(agent.compactions):,}"

        agents = sorted(self._found.agents, key=lambda agent: agent.usage.cost_usd or FREE, reverse=True)
        shown, rest = agents[: self._limit], agents[self._limit or len(agents) :]
        rows = [(self._names[one.id], f"{one.calls:,}", *self._spend(one.usage), *context(one)) for one in shown]
        if rest:
            spend = self._spend(total(one.usage for one in rest))
            rows.append((f"{len(rest):,} more", f"{sum(one.calls for one in rest):,}", *spend, *[""] * 5))
        header = ("agent", "calls", "cost", "share", "first", "peak", "at seq", "last", "compactions")
        return FindingTable("Agents, with their context sizes", header, rows, "<>>>>>>>>")

    def _dearest(self) -> FindingTable:
        calls, missed = self._found.dearest_calls, {miss.seq for miss in self._found.cache_misses}
        rows = [
            (
                str(call.seq),
                self._names[call.agent],
                call.model or "unknown",
                *self._spend(call.usage),
                tokens(call.usage)
                + f" ({call.purpose})" * (not call.is_turn)
                + " (cache miss)" * (call.seq in missed)
                + " (inherited)" * call.inherited,
            )
            for call in calls[: self._limit]
        ]
        if rest := calls[len(rows) :]:
            spent = total(call.usage for call in rest)
            rows.append(("", f"{len(rest):,} more", "", *self._spend(spent), tokens(spent)))
        return FindingTable("Dearest calls", ("seq", "agent", "model", "cost", "share", "tokens"), rows, "><<>><")

    def _misses(self) -> Iterator[FindingTable]:
        misses = self._found.cache_misses
        by_cause: defaultdict[str, list[CacheMiss]] = defaultdict(list)
        for miss in misses:
            by_cause[miss.cause].append(miss)
        groups = [*by_cause.items(), *[("total", misses)] * (len(by_cause) > 1)]
        sums = [
            (cause, f"{len(some):,}", f"{sum(miss.tokens for miss in some):,}", *self._spend(_extra(some)))
            for cause, some in groups
        ]
        yield FindingTable(
            "Cache misses", ("likely cause", "calls", "paid again", "over a hit", "share"), sums, "<>>>>"
        )
        yield self._list(
            ("Dearest cache misses", ("seq", "agent", "paid again", "over a hit", "likely cause"), "><>><"),
            misses,
            lambda miss: (
                str(miss.seq),
                self._names[miss.agent],
                f"{miss.tokens:,}",
                dollars(_extra([miss])),
                miss.cause + f" for {_duration(miss.idle_seconds)}" * (miss.cause == "idle"),
            ),
        )

    def actions(self, agent: AgentActivity) -> Iterator[FindingTable]:
        name = self._names[agent.id]
        # What was changed is what an auditor came for, so that list is never shortened.
        yield _files(f"Files written by {name}", agent.writes)
        read = _files(f"Files read by {name}", agent.reads)
        yield self._list((read.title, read.header, read.align), read.rows, tuple)
        failed = [one for one in agent.commands if one.failed]
        others = [one for one in agent.commands if not one.failed]
        for title, commands in ((f"Commands of {name}", others), (f"Failed commands of {name}", failed)):
            yield self._list(
                (title, ("seq", "outcome", "command"), "><<"),
                commands,
                lambda one: (str(one.seq), one.outcome, one_line(one.text, _WIDTH)),
            )

    def _list(
        self, look: tuple[str, Sequence[str], str], items: Sequence[T], row: Callable[[T], Sequence[str]]
    ) -> FindingTable:
        (title, header, align), shown = look, items[: self._limit]
        return FindingTable(title, header, [*map(row, shown)], align, len(items) - len(shown))

    def _spend(self, usage: Usage) -> tuple[str, str]:
        whole = self._found.total.cost_usd
        return dollars(usage), f"{usage.cost_usd / whole:.0%}" if whole and usage.cost_usd is not None else ""

    def _cost(self, cost: Decimal, complete: bool) -> tuple[str, str]:
        return self._spend(Usage(cost_usd=cost, complete=complete))


def _files(title: str, actions: list[ToolAction]) -> FindingTable:
    """A row for each path, the most used first, without the folder that they share."""
    by_path: defaultdict[str, list[ToolAction]] = defaultdict(list)
    for action in actions:
        by_path[action.text].append(action)
    shared = commonprefix([path.rstrip("/") for path in by_path])  # noqa: RUF071
    folder = shared[: shared.rfind("/") + 1] if len(by_path) > 1 and shared.rfind("/") > 0 else ""
    rows = []
    for path, uses in sorted(by_path.items(), key=lambda item: -len(item[1])):
        done, failed = sum(use.outcome == "ok" for use in uses), sum(use.failed for use in uses)
        counts = (f"{count:,}" if count else "-" for count in (done, failed, len(uses) - done - failed))
        rows.append((str(uses[0].seq), *counts, path.removeprefix(folder)))
    where = folder and f", in {one_line(folder, len(folder))}"
    return FindingTable(title + where, ("seq", "ok", "failed", "unknown", "path"), rows, ">>>><")


def _call(one: RepeatedCall | ResultSize) -> str:
    return f"{one_line(one.tool, 40)}> {call_in_short(one.subject)}"


def call_in_short(subject: str) -> str:
    """Of a path, the end says most."""
    is_long_path = len(subject) > _CALL_WIDTH and subject.startswith("/") and " " not in subject
    return one_line("…" + subject[1 - _CALL_WIDTH :] if is_long_path else subject, _CALL_WIDTH)


def _extra(misses: list[CacheMiss]) -> Usage:
    return total(Usage(cost_usd=miss.extra_usd, complete=miss.extra_usd is not None) for miss in misses)


def _duration(seconds: int) -> str:
    return f"{seconds // 60} min" if seconds < 7200 else f"{seconds // 3600:,} h"
