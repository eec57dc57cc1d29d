"""`explain`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from os.path import commonprefix

import click
from msgspec.structs import astuple

from rlmlog.adapters.cli.common import json_option, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations import explaining
from rlmlog.adapters.operations.explaining import AgentActivity, Explanation
from rlmlog.adapters.presentation.amounts import counted, dollars, lower_bound_note, tokens
from rlmlog.adapters.presentation.plain_text import one_line, table
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import FREE, Usage, total
from rlmlog.projections.call_costs import CacheMiss, CallCost
from rlmlog.projections.tool_activity import ToolAction

_WIDTH = 100
_Rows = Sequence[Sequence[str]]


@store_command("explain")
@session_argument
@click.option(
    "--limit", "-n", type=click.IntRange(1), default=5, show_default=True, help="Rows in each list of findings."
)
@click.option("--all", "everything", is_flag=True, help="Show every row.")
@json_option
async def explain(store: Store, session: str, limit: int, everything: bool, as_json: bool) -> None:
    """Show where a session's money went, and which files and commands each agent touched.

    Each row has a seq: rlmlog replay SESSION --around SEQ shows what happened there. --json has every row.
    """
    found = await explaining.explain(store, session)
    if as_json and sys.stdout.isatty():
        show_json(found.as_json())
    elif as_json:
        sys.stdout.buffer.writelines(found.json_text())
        sys.stdout.flush()
    else:
        show("\n\n".join(filter(None, _Report(found, None if everything else limit).sections())))
    for note in found.notes:
        say(f"note: {note}")
    if found.damage:
        say(f"rlmlog: only the events before the damage are explained: {found.damage}")
        raise click.exceptions.Exit(1)


class _Report:
    def __init__(self, found: Explanation, limit: int | None) -> None:
        self._found, self._limit = found, limit
        names = {agent.id: one_line(agent.name, 32) for agent in found.agents}
        bearers = Counter(names.values())
        self._names = {id: name if bearers[name] == 1 else f"{name} ({id})" for id, name in names.items()}

    def sections(self) -> Iterator[str]:
        found = self._found
        yield self._heading()
        if found.calls:
            yield from (self._split(), self._agents(), self._dearest(), *self._misses())
        yield self._list(
            "Largest steps in context",
            ("seq", "agent", "tokens", "since"),
            ((str(one.seq), self._names[one.agent], f"+{one.tokens:,}", str(one.previous)) for one in found.growth),
            "><>>",
        )
        yield self._list(
            "Largest results",
            ("seq", "agent", "characters", "call"),
            (
                (str(one.seq), self._names[one.agent], f"{one.characters:,}", _call(one.tool, one.subject))
                for one in found.results
            ),
            "><><",
        )
        yield self._list(
            "Repeated tool calls",
            ("seq", "agent", "times", "same result", "call"),
            [
                (
                    str(one.seq),
                    self._names[one.agent],
                    f"{len(one.seqs):,}",
                    f"{one.same_results:,}",
                    _call(one.tool, one.subject),
                )
                for one in found.repeats
            ],
            "><>><",
        )
        for agent in found.agents:
            yield from self._actions(agent)

    def _heading(self) -> str:
        found = self._found
        lines = [
            f"{found.session}: {dollars(found.total)} for {counted(len(found.calls), 'call')} "
            f"by {counted(len(found.agents), 'agent')}.",
            lower_bound_note(found.total),
        ]
        if inherited := [call.usage for call in found.calls if call.inherited]:
            lines.append(f"Of that, {dollars(total(inherited))} was inherited from {found.forked_from}.")
        return "\n".join(filter(None, lines))

    def _split(self) -> str:
        bill = self._found.total
        names = ("input", "output", "cache read", "cache write", "stated costs and fees")
        counts = (bill.input, bill.output, bill.cache_read, bill.cache_write, 0)
        rows = [
            (name, f"{count:,}" if count else "", *(self._cost(cost, bill.complete) if cost else ("", "")))
            for name, count, cost in zip(names, counts, astuple(self._found.split), strict=True)
            if count or cost
        ]
        return _section("What was paid for", ("", "tokens", "cost", "share"), rows, "<>>>")

    def _agents(self) -> str:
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
        return _section("Agents, with their context sizes", header, rows, "<>>>>>>>>")

    def _dearest(self) -> str:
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
        return _section("Dearest calls", ("seq", "agent", "model", "cost", "share", "tokens"), rows, "><<>><")

    def _misses(self) -> Iterator[str]:
        misses = self._found.cache_misses
        by_cause: defaultdict[str, list[CacheMiss]] = defaultdict(list)
        for miss in misses:
            by_cause[miss.cause].append(miss)
        groups = [*by_cause.items(), *[("total", misses)] * (len(by_cause) > 1)]
        sums = [
            (cause, f"{len(some):,}", f"{sum(miss.tokens for miss in some):,}", *self._spend(_extra(some)))
            for cause, some in groups
        ]
        yield _section("Cache misses", ("likely cause", "calls", "paid again", "over a hit", "share"), sums, "<>>>>")
        rows = [
            (
                str(miss.seq),
                self._names[miss.agent],
                f"{miss.tokens:,}",
                dollars(_extra([miss])),
                miss.cause + f" for {_duration(miss.idle_seconds)}" * (miss.cause == "idle"),
            )
            for miss in misses
        ]
        yield self._list(
            "Dearest cache misses", ("seq", "agent", "paid again", "over a hit", "likely cause"), rows, "><>><"
        )

    def _actions(self, agent: AgentActivity) -> Iterator[str]:
        name = self._names[agent.id]
        # What was changed is what an auditor came for, so that list is never shortened.
        yield _section(*_files(f"Files written by {name}", agent.writes))
        yield self._list(*_files(f"Files read by {name}", agent.reads))
        failed = [one for one in agent.commands if one.failed]
        others = [one for one in agent.commands if not one.failed]
        for title, commands in ((f"Commands of {name}", others), (f"Failed commands of {name}", failed)):
            rows = [(str(one.seq), one.outcome, one_line(one.text, _WIDTH)) for one in commands]
            yield self._list(title, ("seq", "outcome", "command"), rows, "><<")

    def _list(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
        shown = [*islice(rest := iter(rows), self._limit)]
        more = f"\n  and {count:,} more, which --all shows" if (count := sum(1 for _ in rest)) else ""
        return _section(title, header, shown, align) + more

    def _spend(self, usage: Usage) -> tuple[str, str]:
        whole = self._found.total.cost_usd
        return dollars(usage), f"{usage.cost_usd / whole:.0%}" if whole and usage.cost_usd is not None else ""

    def _cost(self, cost: Decimal, complete: bool) -> tuple[str, str]:
        return self._spend(Usage(cost_usd=cost, complete=complete))


def _section(title: str, header: Sequence[str], rows: _Rows, align: str) -> str:
    return "\n  ".join([title, *table(header, rows, align).split("\n")]) if rows else ""


def _files(title: str, actions: list[ToolAction]) -> tuple[str, Sequence[str], _Rows, str]:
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
    return title + where, ("seq", "ok", "failed", "unknown", "path"), rows, ">>>><"


def _call(tool: str, subject: str) -> str:
    """Of a path, the end says most."""
    is_long_path = len(subject) > _WIDTH - 20 and subject.startswith("/") and " " not in subject
    return one_line(f"{tool}> {'…' + subject[21 - _WIDTH :] if is_long_path else subject}", _WIDTH)


def _extra(misses: list[CacheMiss]) -> Usage:
    return total(Usage(cost_usd=miss.extra_usd, complete=miss.extra_usd is not None) for miss in misses)


def _duration(seconds: int) -> str:
    return f"{seconds // 60} min" if seconds < 7200 else f"{seconds // 3600:,} h"
