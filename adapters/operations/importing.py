"""Importing files and folders into a store."""

import os
from collections.abc import Container, Iterable, Mapping
from functools import partial

from msgspec import Struct

from rlmlog.adapters.config.prices import PriceSource, read_prices
from rlmlog.adapters.importers import shared_calls, source_files
from rlmlog.adapters.importers.discovery import Discovery, discover
from rlmlog.adapters.importers.importer import IMPORTERS
from rlmlog.adapters.importers.labels import OF_A_PLACE, SOURCE_CHANGED
from rlmlog.adapters.importers.parallel import Job, import_all
from rlmlog.adapters.importers.session_import import ImportOptions, ImportPlan, SessionImport, conclude, label_session
from rlmlog.adapters.importers.session_links import SPAN, SessionLinks
from rlmlog.adapters.importers.source_changes import stamp_of
from rlmlog.adapters.importers.steps import Source
from rlmlog.adapters.operations.repricing import reprice_session
from rlmlog.core import missing
from rlmlog.core.errors import RlmlogError
from rlmlog.core.ports.catalogue import Catalogue
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.core.settings import Prices
from rlmlog.core.text import check_labels
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage, total
from rlmlog.runtime.audit.ledger import Ledger, read_ledger
from rlmlog.runtime.catalogue.days import as_time
from rlmlog.runtime.catalogue.listing import sessions
from rlmlog.runtime.catalogue.refreshing import ask_afresh
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.summaries import Summary
from rlmlog.runtime.pricing.table import staleness
from rlmlog.runtime.session.arguments import one_or_several
from rlmlog.runtime.session.opening import when_unlocked
from rlmlog.stores.disk import check_path
from rlmlog.stores.threads import in_thread

PathLike = str | os.PathLike[str]


class ImportReport(Struct):
    """`unreadable` says what is wrong with each file that looks like a transcript and was left out."""

    sessions: list[SessionImport]
    unreadable: dict[str, str]
    unpriced: list[str]
    """The models that used tokens at an unknown price."""
    skipped: dict[str, str] = {}
    """Why each other file that may hold spend was passed over."""
    notice: str | None = None
    """Says so if the price table is older than the calls."""
    changed: list[str] = []
    """The sessions whose sources were found to be edited, shortened or gone in part, now or by an earlier import."""

    @property
    def total(self) -> Usage:
        unread = [UNKNOWN.lacking(missing.UNREAD_FILE)] * len(self.unreadable)
        return total([*(one.total for one in self.sessions), *unread])


async def import_transcripts(
    store: Store,
    paths: PathLike | Iterable[PathLike],
    *,
    prices: PriceSource | None = None,
    labels: Mapping[str, str] | None = None,
    restore: bool = False,
    progress: Progress = no_progress,
) -> ImportReport:
    """Add what is new in these files and folders. A session that fails does not stop the others.

    `prices` are as for `reprice`, and hold for all calls of these sessions, as `labels` do.
    A session that was removed stays so, unless you `restore` it. `progress` gets the bytes done and due.
    """
    given = [check_path(path, "each of paths") for path in one_or_several(paths)]
    options = ImportOptions(await in_thread(lambda: read_prices(prices)), check_labels(labels), restore=restore)
    return await import_found(store, await in_thread(lambda: discover(given), abandon=True), options, progress, {})


async def import_found(
    store: Store, found: Discovery, options: ImportOptions, progress: Progress, done_with: dict[str, str]
) -> ImportReport:
    """`done_with` has the stamps of the sessions that need nothing more with these options. It gains the new ones."""
    (sources, unreadable, skipped, empty), table = found, options.prices
    stored = await sessions(store)
    stamps = {summary.session: (summary.fingerprint or "").partition(" ")[0] for summary in stored}
    for name in IMPORTERS.names():
        if identify := IMPORTERS[name].identify:
            known = {source.session: "" for source in sources if source.format != name} | stamps
            refused = await identify(store, [source for source in sources if source.format == name], known)
            sources, unreadable = [one for one in sources if one.files[0].path not in refused], unreadable | refused
    ledger = await read_ledger(store)
    removals = Ledger() if options.restore else ledger
    outcomes, jobs, now = await in_thread(
        partial(_plan, sources, stamps, done_with, unreadable, removals), abandon=True
    )
    if jobs:
        session_links = SessionLinks.of(stored, [source for source, _ in jobs])
        done, due = 0, sum(source.size for source, _ in jobs)

        def advance(size: int) -> None:
            nonlocal done
            progress(done := done + size, due)

        advance(0)
        outcomes |= {
            one.session: one
            for one in await import_all(store, jobs, ImportPlan(session_links, options, ledger), advance)
        }
        await _settle(store, jobs, outcomes, session_links, options.lock_seconds)
    due_sessions = {session for session, stamp in now.items() if done_with.get(session) != stamp}
    unread = due_sessions - {source.session for source, _ in jobs}
    for summary in stored if options.labels else ():
        # These two may have had other values earlier in the session.
        if summary.session in unread and (
            not options.labels.items() <= summary.labels.items() or options.labels.keys() & OF_A_PLACE
        ):
            await label_session(store, outcomes[summary.session], options.labels)
    for session in due_sessions:
        if table and outcomes[session].result in ("updated", "unchanged"):
            await _apply_prices(store, outcomes[session], table)
        if not (outcomes[session].error or outcomes[session].unfinished):
            done_with[session] = now[session]
    emptied = await _note_emptied(store, empty, [one for one in stored if one.fingerprint and one.session not in now])
    skipped |= {path: f"{path} is empty, though session {one} was imported from it" for one, path in emptied.items()}
    stored = await sessions(store) if jobs or table else stored
    changed = [summary.session for summary in stored if SOURCE_CHANGED in summary.labels and summary.session in now] + [
        *emptied
    ]
    started = {}
    for summary in stored:
        if (outcome := outcomes.get(summary.session)) and outcome.result != "failed":
            outcome.agents, outcome.total, started[summary.session] = summary.agents, summary.total, summary.started_at
    unpriced, last_day = await ask_afresh(store, partial(_prices_needed, started), calls=True)
    listed = sorted(outcomes.values(), key=lambda one: (started.get(one.session, ""), one.session))
    return ImportReport(listed, unreadable, sorted(unpriced), skipped, None if table else staleness(last_day), changed)


async def _note_emptied(store: Store, empty: list[str], absent: list[Summary]) -> dict[str, str]:
    """Of the imported sessions that were not found: those whose file is now empty, which get a label that says so."""
    # Codex and pi put a time before the id, which is a UUID there.
    by_id = {name: path for path in empty for stem in [source_files.stem(path)] for name in (stem, stem[-36:])}
    emptied = {one.session: by_id[one.session] for one in absent if one.session in by_id}
    for one in absent:
        if one.session in emptied and SOURCE_CHANGED not in one.labels:
            await label_session(store, SessionImport(one.session, "", emptied[one.session]), {SOURCE_CHANGED: "true"})
    return emptied


async def _prices_needed(imported: Container[str], catalogue: Catalogue) -> tuple[set[str], str]:
    """Of these sessions: the models that used tokens at an unknown price, and the UTC day of the last call."""
    rows = await catalogue.query("""
        SELECT session, model, max(epoch), count(missing) > 0 AND sum(nanodollars) = 0 AND count(rest) = 0
            AND sum(input + output + cache_read + cache_write) > 0
        FROM @.spend GROUP BY session, model""")
    rows = [row for row in rows if row[0] in imported]
    unpriced = {model or "calls that name no model" for _, model, _, is_unpriced in rows if is_unpriced}
    return unpriced, as_time(max((row[2] for row in rows), default=0))[:10]


async def _apply_prices(store: Store, outcome: SessionImport, prices: Prices) -> None:
    repriced = await reprice_session(store, outcome.session, prices)
    if repriced.error or repriced.calls:
        outcome.result, outcome.error = "failed" if repriced.error else "updated", repriced.error


def _plan(
    sources: list[Source], stamps: dict[str, str], done_with: dict[str, str], unreadable: dict[str, str], ledger: Ledger
) -> tuple[dict[str, SessionImport], list[Job], dict[str, str]]:
    """Each session, a job for each whose files have changed, and the stamp that each has now."""
    now: dict[str, str] = {}
    outcomes: dict[str, SessionImport] = {}
    jobs: list[Job] = []
    for source in sources:
        path = source.files[0].path
        if source.session in outcomes:
            unreadable[path] = f"{path} has the session id of {outcomes[source.session].path}: use another --store"
            continue
        outcomes[source.session] = SessionImport.of(source)
        stamp = now[source.session] = stamp_of(source)
        removal = ledger.removal_of(source.session) if source.session not in stamps else None
        if removal is not None:
            outcome = outcomes[source.session]
            outcome.result, outcome.total = "removed", NOTHING
            if removal.stamp not in ("", stamp):
                outcome.remarks.append("It was removed, and its source may have changed since: --restore imports it.")
        elif source.session not in stamps or stamp not in (stamps[source.session], done_with.get(source.session)):
            source.first_call = IMPORTERS[source.format].first_call(source)
            jobs.append((source, stamp))
    return outcomes, jobs, now


async def _settle(
    store: Store, jobs: list[Job], outcomes: dict[str, SessionImport], session_links: SessionLinks, wait: float
) -> None:
    """Count once each call that related sessions have in common, and only then mark those sessions as imported."""
    waiting = {job[0].session: job for job in jobs if (one := outcomes[job[0].session]).ties and not one.error}
    for session, outcome in outcomes.items():
        for part in (part for part in outcome.parts if not part.startswith(SPAN)):
            session_links.wholes.setdefault(part, set()).add(session)
    for family in session_links.families({session: outcomes[session].ties for session in waiting}):
        members = family & waiting.keys()
        try:
            # All of it is tried again, as the other writer may have settled some of the same calls.
            settling = partial(shared_calls.settle, store, family, session_links)
            for session, settled in (await when_unlocked(settling, wait)).items():
                _tell(session, settled, outcomes, members)
            for session in members:
                async with await when_unlocked(partial(Journal.open, store, session), wait) as journal:
                    await conclude(journal, *waiting[session], outcomes[session])
        except RlmlogError as error:
            for session in members:
                outcomes[session].result = "failed"
                outcomes[session].error = f"calls that it shares with other sessions may be counted twice: {error}"


def _tell(
    session: str, settled: shared_calls.Settlement, outcomes: dict[str, SessionImport], members: set[str]
) -> None:
    """Note the settlement in the session's report. If it was not in this import, a relative's report gets the note."""
    if session in outcomes:
        outcome = outcomes[session]
        outcome.gaps = {key: text for key, text in outcome.gaps.items() if key not in settled.closed}
        outcome.result = "updated" if outcome.result == "unchanged" else outcome.result
    if settled.copies:
        payers = ", ".join(sorted(settled.payers))
        remark = f"Calls that {session} repeats from {payers} are counted there: {len(settled.copies):,}."
        outcomes[session if session in outcomes else min(members)].remarks.append(remark)
