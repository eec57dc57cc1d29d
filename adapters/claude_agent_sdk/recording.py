"""The commits of a conversation. Entries and their translation are one commit, so a kill leaves both or neither."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from rlmlog.adapters.claude_agent_sdk.entries import MAIN, entry_of
from rlmlog.adapters.claude_agent_sdk.fingerprints import Stamp
from rlmlog.adapters.claude_agent_sdk.mirror import Mirror
from rlmlog.adapters.claude_agent_sdk.relatives import Mark, call_id, marks
from rlmlog.adapters.claude_agent_sdk.translation import Changes
from rlmlog.adapters.importers.builder import Builder, Commit
from rlmlog.adapters.importers.import_index import COPY, FROM_COPY, UNSETTLED, ImportedReply, ImportIndex, gap_key
from rlmlog.adapters.importers.ordering import in_order
from rlmlog.adapters.importers.reconciling import Reconciler, fullness
from rlmlog.adapters.importers.shared_calls import Settlement
from rlmlog.adapters.importers.source_files import UNREADABLE, cause
from rlmlog.adapters.importers.steps import WEAK, ReplyStep, SourceAgent
from rlmlog.adapters.importers.values import moment
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Body, Custom, Event, Gap, Imported, Rule
from rlmlog.core.state import Agent
from rlmlog.core.usage import NOTHING
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.corrections import Bill

_UNTRANSLATED = gap_key(ROOT, "untranslated")


class _LiveReconciler(Reconciler):
    """Unlike files, the entries never shrink. So the latest reading stands, up or down, unless text has been erased."""

    def __init__(self, view: Mirror, changes: Changes) -> None:
        replies = view.index.replies
        if not changes.is_whole:
            steps = (step for agent in changes.agents for step in agent.steps if isinstance(step, ReplyStep))
            keys = (key for step in steps for key in (step.key, step.call.removesuffix(WEAK)))
            replies = {key: replies[key] for key in keys if key in replies}
        super().__init__(ImportIndex(replies), [], is_outdated=False)
        self._is_erased, self._has_all = view.is_erased, changes.is_whole and not view.lost_at

    def needs_correction(self, known: ImportedReply, now: Bill, call: str) -> bool:
        was, usage = known.own.usage or NOTHING, now.usage or NOTHING
        if self._is_erased and fullness(usage) < fullness(was):
            return False
        return (usage, usage.reasons, now.terms or None) != (was, was.reasons, known.own.terms or None)

    def inherited(self, agents: list[SourceAgent], logged: Mapping[str, Agent]) -> list[ImportedReply]:
        """Calls that were logged under a child, and that a whole reading gives to another agent by another key."""
        return [one for one in self._unmatched.values() if self._has_all and one.own.usage not in (None, NOTHING)]

    def shrunk_agents(self) -> set[str]:
        return set()


def begin(view: Mirror, journal: Journal, session_id: str, entries: list[Custom]) -> Rule:
    """The mode is that of an import, as the steps are another program's and keep their own times."""
    opened = view.event("opened", {"session_id": session_id}, journal.session)
    at = next(filter(None, map(_time_of, entries)), "")
    return view.applying(_joined([(journal.begin("imported", {}), None, at), ([opened], None, at)]))


def append(view: Mirror, journal: Journal, subpath: str, entries: list[Custom], found: set[Mark]) -> Rule:
    """Record new entries. `found` gets the marks of all that another session may have too."""
    state = journal.state
    at = state.updated_at
    if _UNTRANSLATED in view.index.gaps:
        view.translation.start_again()
    else:
        view.translation.skip(state.agents)
    for entry in entries:
        entry.at = at = max(at, _time_of(entry))
    yield from view.applying(entries)
    first_call = view.first_call
    for event in _joined(_translate(view, journal, entries, at)):
        yield event
        view.apply(event)
        found.update(marks(view.index, event))
    if view.first_call is not first_call:
        view.relatives.are_known = False
    if found and not view.is_unsettled and view.relatives.may_have(found):
        yield from view.applying(_joined([Builder.warning(at)]))
    mtime = time.time_ns() // 10**6 if subpath == MAIN else Stamp.of(view.fingerprint).mtime
    link = call_id(view.first_call) if view.first_call else None
    fingerprint = Stamp(mtime, tuple(view.summary_seqs)).fingerprint(link, view.span)
    yield from view.applying([Imported(agent=ROOT, at=at, source_format="claude-code", fingerprint=fingerprint)])


def _translate(view: Mirror, journal: Journal, entries: list[Custom], at: str) -> Iterator[Commit]:
    state, gaps = journal.state, view.index.gaps
    try:
        changes = view.translation.changes(state.agents, {gap.agent for gap in gaps.values()})
        steps = in_order(changes.agents, at)
    except UNREADABLE as error:  # An import would fail here. The entries must be kept all the same.
        view.translation.start_again()
        if _UNTRANSLATED not in gaps:
            problem = Body(f"the entries from here on cannot be translated: {cause(error)}")
            yield [Gap(agent=ROOT, reason=missing.UNREADABLE, body=problem)], _UNTRANSLATED, at
        return
    builder = Builder(journal, view.index, _LiveReconciler(view, changes), {}, may_repeat=False)
    if (model := changes.agents[0].model) and not state.settings.model:
        yield journal.begin("imported", {"model": model}), None, at
    bills = builder.compare(changes.agents, steps)
    yield from builder.correct({seq: view.correction(state, seq, bill) for seq, bill in bills.items()})
    for step in steps:
        yield from builder.take(*step)
    builder.gaps |= {key: "" for key, gap in gaps.items() if 0 < gap.seq < view.lost_at}
    yield from builder.update_gaps(changes.agents, at)
    # Claude Code states its total as it exits.
    if any((entry_of(event) or {}).get("type") == "cost-state" for event in entries):
        yield from builder.stop_agents(at)


def settle(view: Mirror, journal: Journal, settlement: Settlement, *, concludes: bool) -> Iterator[Commit]:
    """The settlement was worked out without the lock, so what has changed since is left as it is."""
    state, index = journal.state, view.index
    at = state.updated_at
    for seq in sorted(settlement.copies):
        if not index.by_seq[seq].copy:
            yield view.correction(state, seq, Bill(NOTHING)), COPY, at
    for seq, bill in settlement.taken.items():
        if fullness(bill.usage) > fullness(index.by_seq[seq].usage):
            yield view.correction(state, seq, bill), FROM_COPY, at
    for key in [*settlement.closed, *([UNSETTLED] if concludes else [])]:
        if gap := index.gaps.get(key):
            yield [Gap(agent=gap.agent, closes=gap.seq)], key, at


def _joined(commits: Iterable[Commit]) -> Iterator[Event]:
    for events, key, at in commits:
        for place, event in enumerate(events):
            event.key, event.at = None if place else key, at
            yield event


def _time_of(event: Custom) -> str:
    with suppress(*UNREADABLE):
        return moment((entry_of(event) or {}).get("timestamp"))
    return ""
