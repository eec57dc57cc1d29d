"""Importing files and folders into a store."""

import os
from collections.abc import Callable, Iterable

from msgspec import Struct

from rlmlog.adapters.importers import shared_calls
from rlmlog.adapters.importers.discovery import discover, fingerprint
from rlmlog.adapters.importers.formats import atif, atif_identity, claude_code
from rlmlog.adapters.importers.parallel import Job, import_all
from rlmlog.adapters.importers.session_import import SessionImport, conclude
from rlmlog.core.errors import RlmlogError
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.summaries import sessions


class ImportReport(Struct):
    """`unreadable` says what is wrong with each file that looks like a transcript and was left out."""

    sessions: list[SessionImport]
    unreadable: dict[str, str]
    unpriced: list[str]
    """The models that used tokens at an unknown price."""


async def import_transcripts(
    store: Store,
    paths: Iterable[str | os.PathLike[str]],
    *,
    location: str | None = None,
    progress: Callable[[int, int], None] = lambda done, size: None,
) -> ImportReport:
    """Add what is new in these files and folders. A session that fails does not stop the others.

    With the store's `location`, a large import is shared among processes. `progress` gets the bytes done and due.
    """
    sources, unreadable = discover(os.fspath(path) for path in paths)
    stored = await sessions(store)
    stamps = {summary.session: (summary.fingerprint or "").partition(" ")[0] for summary in stored}
    await atif_identity.identify(store, sources, stamps)
    outcomes: dict[str, SessionImport] = {}
    jobs: list[Job] = []
    for source in sources:
        path = source.files[0].path
        if source.format == atif.NAME and (original := source.files[0].details.export_of) in stamps:
            unreadable[path] = f"{path} is an export of session {original}, which this store holds: use another --store"
            continue
        if source.session in outcomes:
            unreadable[path] = f"{path} has the session id of {outcomes[source.session].path}: use another --store"
            continue
        outcomes[source.session] = SessionImport.of(source)
        if (stamp := fingerprint(source)) != stamps.get(source.session):
            source.first_call = claude_code.first_call(source) if source.format == claude_code.NAME else None
            jobs.append((source, stamp))
    if jobs:
        session_links = shared_calls.SessionLinks.of(stored, [source for source, _ in jobs])
        done, due = 0, sum(source.size for source, _ in jobs)

        def advance(size: int) -> None:
            nonlocal done
            progress(done := done + size, due)

        advance(0)
        outcomes |= {one.session: one for one in await import_all(store, location, jobs, session_links, advance)}
        await _settle(store, jobs, outcomes, session_links)
        stored = await sessions(store)
    started, unpriced = {}, set()
    for summary in stored:
        if (outcome := outcomes.get(summary.session)) and outcome.result != "failed":
            outcome.agents, outcome.total, started[summary.session] = summary.agents, summary.total, summary.started_at
            rows = (row for row in summary.spend if row.usage.cost_usd is None and row.usage.total_tokens)
            unpriced |= {row.model or "calls that name no model" for row in rows}
    listed = sorted(outcomes.values(), key=lambda one: (started.get(one.session, ""), one.session))
    return ImportReport(listed, unreadable, sorted(unpriced))


async def _settle(
    store: Store, jobs: list[Job], outcomes: dict[str, SessionImport], session_links: shared_calls.SessionLinks
) -> None:
    waiting = {job[0].session: job for job in jobs if (one := outcomes[job[0].session]).relatives and not one.error}
    for session in waiting:
        for part in outcomes[session].parts:
            session_links.wholes.setdefault(part, set()).add(session)
    for family in shared_calls.families({session: outcomes[session].relatives for session in waiting}):
        members = family & waiting.keys()
        try:
            for session, settled in (await shared_calls.settle(store, family, session_links)).items():
                _tell(session, settled, outcomes, members)
            for session in members:
                async with await Journal.open(store, session) as journal:
                    await conclude(journal, *waiting[session], outcomes[session])
        except RlmlogError as error:
            for session in members:
                outcomes[session].result = "failed"
                outcomes[session].error = f"calls that it shares with other sessions may be counted twice: {error}"


def _tell(
    session: str, settled: shared_calls.Settlement, outcomes: dict[str, SessionImport], members: set[str]
) -> None:
    """A session that is no part of this import is spoken of under those that changed it."""
    if session in outcomes:
        outcome = outcomes[session]
        outcome.gaps = {key: text for key, text in outcome.gaps.items() if key not in settled.closed}
        outcome.result = "updated" if outcome.result == "unchanged" else outcome.result
    if settled.calls:
        remark = f"Calls that {session} repeats from {', '.join(settled.payers)} are counted there: {settled.calls:,}."
        outcomes[session if session in outcomes else min(members)].remarks.append(remark)
