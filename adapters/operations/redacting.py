"""Erasing text from a session or from all, in the store and in the agents' saved variables alike."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from rlmlog.adapters.frameworks import data_shapes
from rlmlog.adapters.importers import source_files
from rlmlog.adapters.operations import agent_files
from rlmlog.adapters.operations.searching import lines_that_may_hold
from rlmlog.adapters.operations.secrets import secret_texts
from rlmlog.adapters.presentation.amounts import first_few
from rlmlog.adapters.providers.spec import PROVIDERS
from rlmlog.core.errors import InvalidInput, RlmlogError, StoreError, TextRemains
from rlmlog.core.format.scanner import decode_alone
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.core.spellings import Spellings
from rlmlog.runtime.audit.ledger import remember_texts
from rlmlog.runtime.audit.redaction import Redaction, check_texts, erase, in_base64, sources_named_in
from rlmlog.runtime.audit.shared_spend import relatives
from rlmlog.runtime.catalogue.listing import LEDGER
from rlmlog.runtime.log.reading import require_session
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.tails import require_whole
from rlmlog.runtime.session.arguments import one_or_several
from rlmlog.stores.threads import in_thread

T = TypeVar("T")
_IMPORTED, _SET_ASIDE = '{"type":"imported"', ',"moved_to":"torn'
_LINE_LEVELS = 4
"""A line of JSON has one more level of escapes than the text in it."""


class StoreRedaction(Struct):
    """What an erasure from every session changed, or would change."""

    sessions: dict[str, Redaction] = {}
    """Those that held the text."""
    failed: dict[str, str] = {}
    """Why the text stays, or may stay, in each of these."""
    in_sources: list[Path] = []
    """The files that sessions were imported from and that hold it. rlmlog never changes those."""
    sources_gone: int = 0
    """How many sources are no longer where they were imported from, and so were not searched."""
    beyond_reach: str = ""
    """Where the store's server keeps old copies that rlmlog cannot remove."""


async def redact(
    store: Store, session: str, *, text: str | Iterable[str] = (), seq: int | Iterable[int] = (), dry_run: bool = False
) -> Redaction:
    """Erase each `text` wherever it stands, and all the text of each event `seq`. Hashes and totals stay as they were.

    Raises `TextRemains`, once the rest is erased, if the text stays where rlmlog can see it but not erase it.
    """
    texts, seqs = _each(text, str, "text"), _each(seq, int, "seq")
    await require_session(store, session)
    found = await _erase(store, session, texts, seqs, dry_run, remembers=True)
    if found.is_rewritten:
        found.beyond_reach = await store.purge()
    if found.events:
        found.relatives = await relatives(store, session)
    found.in_sources = await in_thread(lambda: _holding(found.sources, texts), abandon=True) if found.sources else []
    if problems := _problems(session, texts, found):
        raise TextRemains("\n".join(problems), found)
    return found


async def redact_all(
    store: Store,
    *,
    text: str | Iterable[str] = (),
    secret: str | Iterable[str] = (),
    dry_run: bool = False,
    confirm: Callable[[list[str]], bool] = lambda sessions: True,
    progress: Progress = no_progress,
) -> StoreRedaction:
    """Erase each `text` from every session. One that fails does not stop the others, and `TextRemains` is raised last.

    A `secret` is an id that `secrets` gave. `confirm` is shown the sessions that hold it,
    and nothing is erased unless it returns true.
    """
    texts, ids = _each(text, str, "text"), _each(secret, str, "secret")
    check_texts(texts := texts + (await secret_texts(store, ids, progress) if ids else []))
    survey = _Survey(store, texts)
    await survey.run()
    report = StoreRedaction(failed=survey.unreadable)
    if not dry_run and survey.holders and not confirm(sorted(survey.holders)):
        return report
    for session in () if dry_run else survey.listed - survey.imported:
        if await store.operator_channel.posts(session):  # A sender that was killed may have left the text there.
            await store.operator_channel.erase(session)
    report.in_sources = await in_thread(lambda: _holding(survey.sources, texts), abandon=True)
    report.sources_gone = await in_thread(lambda: sum(not _files_of(one) for one in {*survey.sources}), abandon=True)
    due = sorted(survey.holders | survey.with_torn_bytes)
    if not dry_run and (report.in_sources or survey.holders & survey.imported):
        await remember_texts(store, texts)
    async with nullcontext() if dry_run else store.erasing_in_bulk():
        for count, session in enumerate(due, 1):
            try:
                found = await _erase(store, session, texts, [], dry_run, remembers=False)
                if session in survey.holders:
                    report.sessions[session] = found
                if problems := _problems(session, texts, found):
                    report.failed[session] = "; ".join(problems)
            except RlmlogError as error:
                report.failed[session] = str(error).partition("\n")[0]
            progress(count, len(due))
    if not dry_run:  # Also with nothing to do, as the last run may have been killed.
        report.beyond_reach = await store.purge()
    if report.failed:
        raise TextRemains("\n".join(f"{session}: {why}" for session, why in report.failed.items()), report)
    return report


class _Survey:
    """Finds the sessions that are worth a closer look, without decoding most lines."""

    def __init__(self, store: Store, texts: list[str]) -> None:
        self._store, self._texts = store, texts
        self._spellings = Spellings(texts, _LINE_LEVELS, cut=True)
        self._encoded = [core for text in texts for core in in_base64(text)]
        self.listed: set[str] = set()
        self.holders: set[str] = set()
        self.with_torn_bytes: set[str] = set()
        self.imported: set[str] = set()
        self.sources: list[str] = []
        self.unreadable: dict[str, str] = {}

    async def run(self) -> None:
        store, signs = self._store, self._spellings.signs
        self.listed = {line.partition(" ")[0] for line in (await store.stamps()).lines if not line.startswith(LEDGER)}
        words = [*signs, *self._encoded, _IMPORTED, _SET_ASIDE] if signs else []
        async with aclosing(lines_that_may_hold(store, sorted(self.listed), words)) as found:
            async for session, lines in found:
                if isinstance(lines, StoreError):
                    self.unreadable[session] = str(lines)
                else:
                    self._take(session, lines)

        def holds_it_elsewhere(session: str) -> bool:
            return any(text in session for text in self._texts) or agent_files.hold(store, session, self._texts)

        self.holders |= await in_thread(lambda: {*filter(holds_it_elsewhere, self.listed - self.holders)}, abandon=True)

    def _take(self, session: str, lines: list[bytes]) -> None:
        for line in lines:
            if line.startswith(_IMPORTED.encode()) and (event := decode_alone(line)):
                self.imported.add(session)
                self.sources += sources_named_in(event)
            if line.startswith(b'{"type":"recovered"') and _SET_ASIDE.encode() in line:
                self.with_torn_bytes.add(session)
            if session not in self.holders and self._is_in(line):
                self.holders.add(session)

    def _is_in(self, line: bytes) -> bool:
        text = line.decode(errors="replace")
        return bool(self._spellings.spans(text)) or any(core in text for core in self._encoded)


async def _erase(
    store: Store, session: str, texts: list[str], seqs: list[int], dry_run: bool, *, remembers: bool
) -> Redaction:
    shapes = [*data_shapes.ALL, *(PROVIDERS[name].data_shape for name in PROVIDERS.names())]

    async def purge(sought: list[str], found: Redaction) -> None:
        if remembers and found.sources and found.events and not dry_run:
            await remember_texts(store, sought)
        search = partial(agent_files.purge_variables, store, session, sought, found.agents, dry_run)
        found.in_files = await in_thread(search)

    # A writer would set the lost events aside, and the erasure would then delete them all.
    if (tail := (state := await replay(store, session)).tail) and tail.size and (tail.altered or tail.missing > 1):
        require_whole(session, state)
    del state  # The erasure folds its own.
    return await erase(store, session, texts=texts, seqs=seqs, shapes=shapes, dry_run=dry_run, purge=purge)


def _files_of(source: str) -> list[str]:
    """It may have been compressed since. A database's latest changes are in a file beside it."""
    plain = source_files.unpacked_name(source)
    return [*filter(os.path.isfile, {source, *(plain + end for end in ("", "-wal", *source_files.COMPRESSED))})]


def _holding(sources: Iterable[str], texts: Sequence[str]) -> list[Path]:
    found, spellings = [], Spellings(texts, _LINE_LEVELS)
    for path in sorted({path for source in {*sources} for path in _files_of(source)}) if texts else ():
        with suppress(OSError, *source_files.CANNOT_UNPACK), source_files.opened(path) as file:
            found += [Path(path)] * spellings.are_in(file.read)
    return found


def _problems(session: str, texts: list[str], found: Redaction) -> list[str]:
    remains = {
        "the text stays in the ids, models or keys of these events, which only rlmlog rm removes": found.in_facts,
        "the text stays as a number or in base64 in these events, so erase each with --seq": found.in_data,
    }
    problems = [f"{problem}: {first_few(places)}" for problem, places in remains.items() if places]
    if any(one in session for one in texts):
        problems.append("the text stays in the session's id: copy it --as another, and rm this one")
    if found.in_files:
        files = ", ".join(map(str, found.in_files))
        problems.append(f"files that the agents wrote still hold the text, so edit or delete them: {files}")
    return problems


def _each(given: T | Iterable[T], kind: type[T], what: str) -> list[T]:
    values = one_or_several(given)
    checked = [value for value in values if isinstance(value, kind) and not isinstance(value, bool)]
    if len(checked) < len(values):
        raise InvalidInput(f"{what} must be one {kind.__name__}, or a list of them")
    return checked
