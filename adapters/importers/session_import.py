"""Importing one session."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Literal, TypeVar

from msgspec import Struct, field, to_builtins

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.amendments import drop_pruned_text
from rlmlog.adapters.importers.checking import check
from rlmlog.adapters.importers.discovery import REVISION
from rlmlog.adapters.importers.import_index import UNSETTLED
from rlmlog.adapters.importers.importer import IMPORTERS
from rlmlog.adapters.importers.labels import SOURCE_CHANGED, Labels
from rlmlog.adapters.importers.logged_steps import LoggedSteps
from rlmlog.adapters.importers.session_links import SPAN, SessionLinks, history_mark, openings, span
from rlmlog.adapters.importers.source_changes import Audit, audit
from rlmlog.adapters.importers.steps import FORK_GAP, Source, Transcript
from rlmlog.adapters.importers.updating import update
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput, PluginError, RlmlogError
from rlmlog.core.events import ROOT, Body, Gap, Imported
from rlmlog.core.ports.store import Store
from rlmlog.core.settings import Prices
from rlmlog.core.usage import UNKNOWN, Usage
from rlmlog.runtime.audit.ledger import Ledger, WithErasures
from rlmlog.runtime.log.clock import SYSTEM_CLOCK, Clock, timestamp
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.opening import when_unlocked
from rlmlog.stores.threads import in_thread

T = TypeVar("T")

_REPEATS_PRUNED = "It repeats the history of a session that was pruned. Of that time, only its spend is imported."
_SALTS_A_DRAW = 1024
_QUICK_BYTES = 2**20
"""A source up to this size is read in about 5 ms, which is as long as a thread would keep the event loop waiting."""


class SessionImport(Struct):
    """How one session's import went. It has `gaps` and `remarks` only if its source had changed, and so was read.

    `ties` lead to the sessions that may hold some of the same calls, which must then be counted once.
    `parts` are the sessions that its children would be, had they been imported alone, with its `openings` and `span`.
    `unfinished` says that a last line was left for later.
    """

    session: str
    format: str
    path: str
    result: Literal["new", "updated", "unchanged", "removed", "failed"] = "unchanged"
    agents: int = 0
    total: Usage = UNKNOWN.lacking(missing.UNREAD_FILE)
    gaps: dict[str, str] = {}
    remarks: list[str] = []
    error: str | None = None
    ties: set[str] = set()
    parts: list[str] = []
    audit: Audit = field(default_factory=Audit)
    ended_at: str = ""
    unfinished: bool = False

    @property
    def changes(self) -> list[str]:
        """The remarks that say how the source no longer agrees with what was imported from it."""
        return self.audit.findings

    @classmethod
    def of(cls, source: Source) -> "SessionImport":
        return cls(source.session, source.format, source.files[0].path)


class ImportOptions(Struct):
    prices: Prices
    labels: dict[str, str]
    live_since_ns: int | None = None
    """A file that has changed since this time is still being written, so half a line at its end is no gap."""
    restore: bool = False

    @property
    def lock_seconds(self) -> float:
        """How long to wait for a session's writer, which may be another import. A watch tries again by itself."""
        return 0 if self.live_since_ns else 1


class ImportPlan(Struct):
    """What the sessions of one import have in common."""

    session_links: SessionLinks
    options: ImportOptions
    ledger: Ledger


class _ImportClock(Clock):
    """Reads the clock once, as imported events bring their times, and draws salts in quantity."""

    def __init__(self) -> None:
        self._now = super().now()
        self._salts: list[str] = []

    def now(self) -> str:
        return self._now

    def salt(self) -> str:
        if not self._salts:
            self._salts = os.urandom(16 * _SALTS_A_DRAW).hex(" ", 16).split()
        return self._salts.pop()


def _read(source: Source) -> Transcript:
    importer = IMPORTERS[source.format]
    if importer.checks_itself:
        return importer.read(source)
    try:
        check(transcript := importer.read(source))
    except (RlmlogError, OSError, *source_files.UNREADABLE):
        raise
    except Exception as error:
        raise PluginError(f"its importer raised {error!r:.200}") from error
    return transcript


async def _off_the_loop(source: Source, work: Callable[[], T]) -> T:
    return work() if source.size <= _QUICK_BYTES else await in_thread(work, abandon=True)


async def _logged(journal: Journal, size: int = 0) -> LoggedSteps:
    state = journal.state
    if state.seq and (state.mode != "imported" or state.forked_from):
        raise InvalidInput("the store has a session with this id that was not imported: use another --store")
    return await LoggedSteps.read(journal.store, journal.session, size) if state.seq else LoggedSteps()


def _examine(source: Source, transcript: Transcript, logged: LoggedSteps) -> Audit:
    logged.learn_erasures(transcript.agents)
    return audit(source, transcript.agents, logged, only_appends=IMPORTERS[source.format].only_appends)


async def label_session(store: Store, outcome: SessionImport, labels: dict[str, str]) -> None:
    """Give the user's labels to a session whose source has not changed."""
    try:
        async with await Journal.open(store, outcome.session) as journal:
            events, key = Labels(await _logged(journal)).give(labels, journal.state.seq + 1)
            journal.stage(events, key=key, at=journal.state.updated_at)
            await journal.sync()
        outcome.result = "updated" if events else outcome.result
    except RlmlogError as error:
        outcome.result, outcome.error = "failed", str(error)


async def import_session(store: Store, source: Source, stamp: str, plan: ImportPlan) -> SessionImport:
    outcome, session_links, options = SessionImport.of(source), plan.session_links, plan.options
    try:
        transcript = await _off_the_loop(source, lambda: _read(source))
        if options.live_since_ns and max(file.modified_ns for file in source.files) > options.live_since_ns:
            for agent in transcript.agents:
                for key in agent.unfinished:
                    outcome.unfinished |= agent.gaps.pop(key, None) is not None
        root = transcript.agents[0]
        if source.fork_of:
            problem = f"it is a fork of {source.fork_of} and may repeat calls that were made there"
            advice = "import that session too, and each is counted once"
            root.gap(FORK_GAP, missing.FORK, f"{outcome.path}:1: {problem}: {advice}")
        for number, path in enumerate(source.left_out):
            root.gap(f"left-out/{number}", missing.UNREAD_FILE, f"{path}: this file of the session was left out")
        outcome.remarks, outcome.ties = transcript.remarks, session_links.ties(source, transcript)
        outcome.parts = [part for part in transcript.parts if part != source.session]
        outcome.parts += openings(source, transcript) + span(source, transcript)
        undated = timestamp(datetime.fromtimestamp(source.files[0].modified_ns / 1e9, UTC))
        opening = partial(Journal.open, store, source.session, clock=_ImportClock())
        async with await when_unlocked(opening, options.lock_seconds) as journal:
            before, known = journal.state.seq, journal.state.last_import
            is_settled = known is not None and missing.FORK not in journal.state.gap_reasons.values()
            if source.fork_of and is_settled and session_links.source_of(source.session):
                del root.gaps[FORK_GAP]
            logged = await _logged(journal, source.size)
            found = await _off_the_loop(source, lambda: _examine(source, transcript, logged))
            journal.secrets = WithErasures(store.secrets, plan.ledger)
            pruned = plan.ledger.removal_of(source.session)
            if pruned and pruned.text_until and logged.has_erasures:
                drop_pruned_text(transcript, journal.state.keys, logged, pruned.text_until)
                transcript.title = ""
            history = plan.ledger.removal_of(history_mark(source.link, outcome.parts))
            # A session that has a record of its own is here because it was restored, or is dealt with above.
            is_due = not pruned and (before or not options.restore)
            if history and is_due and drop_pruned_text(transcript, journal.state.keys, logged, history.text_until):
                transcript.title, outcome.remarks = "", [*outcome.remarks, _REPEATS_PRUNED]
            outcome.audit, outcome.remarks = found, [*outcome.remarks, *found.findings]
            outcome.gaps, outcome.ended_at = await update(
                journal,
                transcript,
                logged,
                format=source.format,
                undated=undated,
                prices=options.prices,
                given=options.labels | ({SOURCE_CHANGED: "true"} if found.findings else {}),
                may_repeat=bool(outcome.ties),
            )
            is_updated = journal.state.seq > before or found.findings
            outcome.result = "new" if known is None else "updated" if is_updated else "unchanged"
            # The last line then vouches for all others, so that damage to one is not taken for a torn write.
            await journal.sync()
            if not outcome.ties:
                await conclude(journal, source, stamp, outcome)
    except (RlmlogError, OSError, *source_files.UNREADABLE, *source_files.CANNOT_UNPACK) as error:
        outcome.result, outcome.error = (
            "failed",
            str(error) if isinstance(error, RlmlogError) else source_files.cause(error),
        )
    return outcome


async def conclude(journal: Journal, source: Source, stamp: str, outcome: SessionImport) -> None:
    """Mark the source as read. Until this is durable, the next import reads it again."""
    state = journal.state
    earlier_parts = [part for part in (state.fingerprint or "").split(" ")[2:] if not part.startswith(SPAN)]
    stamp += "+" * outcome.unfinished  # So that it is read again even if it stays as it is.
    fingerprint = " ".join([stamp, source.link, *dict.fromkeys([*earlier_parts, *outcome.parts])]).rstrip()
    found = outcome.audit
    if state.last_import != state.seq or found.is_news or not (state.fingerprint or "").startswith(REVISION):
        data = {"path": found.path, "imported_at": SYSTEM_CLOCK.now(), "files": to_builtins(found.files)}
        body, at = Body("\n".join(outcome.remarks), data=data), max(state.updated_at, outcome.ended_at)
        unsettled = [seq for seq, reason in state.gap_reasons.items() if reason == missing.UNSETTLED]
        journal.stage(
            [Gap(agent=ROOT, closes=seq) for seq in unsettled],
            [Imported(agent=ROOT, source_format=source.format, fingerprint=fingerprint, body=body)],
            key=UNSETTLED if unsettled else None,
            at=at,
        )
    await journal.sync()
