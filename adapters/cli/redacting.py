"""`redact`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from rlmlog.adapters.cli.common import confirm, confirm_session, interruptible, json_option, store_command
from rlmlog.adapters.cli.terminal import progress_line, say, show, show_json
from rlmlog.adapters.operations import redacting
from rlmlog.adapters.operations.secrets import secret_texts
from rlmlog.adapters.presentation.amounts import counted, first_few
from rlmlog.core.errors import InvalidInput, TextRemains
from rlmlog.core.ports.store import Store
from rlmlog.core.text import valid_unicode
from rlmlog.runtime.catalogue.listing import find_session

_SEPARATE = "Copies, exports and backups are separate: erase it there too."


@store_command("redact")
@click.argument("reference", metavar="[SESSION]", required=False)
@click.option("--text", "texts", metavar="TEXT", multiple=True, help="Erase this wherever it stands; - reads stdin.")
@click.option("--secret", "secrets", metavar="ID", multiple=True, help="Erase what rlmlog secrets lists under this id.")
@click.option("--seq", "seqs", metavar="SEQ", type=int, multiple=True, help="Erase all the text of this event.")
@click.option("--all", "everywhere", is_flag=True, help="Erase it in every session. It asks first.")
@click.option("--yes", "-y", is_flag=True, help="With --all, do not ask.")
@click.option("--dry-run", is_flag=True, help="Only say what would be erased.")
@json_option
async def redact(
    store: Store,
    reference: str | None,
    texts: tuple[str, ...],
    secrets: tuple[str, ...],
    seqs: tuple[int, ...],
    everywhere: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Erase text from logs, caches and saved variables, for good. Hashes and totals stay as they were."""
    if everywhere and (reference is not None or seqs):
        raise click.UsageError("--all takes no SESSION and no --seq")
    if everywhere and "-" in texts and not (yes or dry_run or sys.stdin.isatty()):
        raise click.UsageError("with the text on stdin, nobody can be asked: give --yes, or --dry-run first")
    with interruptible():
        wanted = [sys.stdin.read().strip("\ufeff\r\n") if text == "-" else text for text in texts]
    wanted += await secret_texts(store, secrets, progress_line("Scanning")) if secrets else []
    if everywhere:
        await _from_all(store, wanted, yes, dry_run, as_json)
        return
    session = await find_session(store, reference)
    if not dry_run:
        confirm_session(f"Erase it from session {session} for good?", reference, session)
    await _from_one(store, session, wanted, seqs, dry_run, as_json)


async def _from_one(
    store: Store, session: str, texts: list[str], seqs: Sequence[int], dry_run: bool, as_json: bool
) -> None:
    remains = None
    try:
        found = await redacting.redact(store, session, text=texts, seq=seqs, dry_run=dry_run)
    except TextRemains as error:
        found, remains = error.redaction, error
    if as_json:
        facts = {name: getattr(found, name) for name in ("events", "requests", "relatives", "beyond_reach")}
        show_json({"session": session, **facts, "sources": _names(found.in_sources), "dry_run": dry_run})
    elif found.events:
        verb = "Would erase" if dry_run else "Erased"
        show(f"{verb} text in {counted(len(found.events), 'event')} of {session}: {first_few(found.events)}.")
    if found.events and not dry_run:
        say(_SEPARATE)
        if found.relatives:
            say(f"Erase it also in these sessions, which may share its history: {', '.join(found.relatives)}")
    _finish(found.in_sources * (not as_json), found.beyond_reach, remains)
    if not found.events:
        raise InvalidInput(f"no event of session {session} holds that text: check its spelling and its case")


async def _from_all(store: Store, texts: list[str], yes: bool, dry_run: bool, as_json: bool) -> None:
    def ask(sessions: list[str]) -> bool:
        return yes or confirm(f"Erase it for good from {counted(len(sessions), 'session')} ({first_few(sessions)})?")

    remains, progress = None, progress_line("Erasing")
    try:
        report = await redacting.redact_all(store, text=texts, dry_run=dry_run, confirm=ask, progress=progress)
    except TextRemains as error:
        report, remains = error.redaction, error
    events = sum(len(found.events) for found in report.sessions.values())
    if as_json:
        rows = [{"session": id, "events": one.events, "requests": one.requests} for id, one in report.sessions.items()]
        facts: dict[str, object] = {
            "failed": report.failed,
            "sources": _names(report.in_sources),
            "beyond_reach": report.beyond_reach,
        }
        facts["sources_gone"] = report.sources_gone
        show_json({"sessions": rows, **facts, "dry_run": dry_run})
    elif report.sessions:
        listed = [f"{id}: {first_few(one.events) or 'no event'}" for id, one in report.sessions.items() if dry_run]
        what = f"text in {counted(events, 'event')} of {counted(len(report.sessions), 'session')}."
        show("\n".join([*listed, f"{'Would erase' if dry_run else 'Erased'} {what}"]))
    if events and not dry_run:
        say(_SEPARATE)
    if report.sources_gone:
        say(f"Not searched: {counted(report.sources_gone, 'source file')} no longer found at the path on record.")
    _finish(report.in_sources * (not as_json), report.beyond_reach * bool(events), remains)
    if not report.sessions and not report.in_sources:
        if not await store.sessions():
            raise InvalidInput("this store has no sessions: check --store")
        raise InvalidInput("no session holds that text: check its spelling and its case")


def _finish(sources: list[Path], beyond_reach: str, remains: TextRemains | None) -> None:
    if sources:
        show("\n  ".join(["It still stands in these source files, which rlmlog only reads:", *_names(sources)]))
    if beyond_reach:
        say(beyond_reach)
    if remains:
        raise remains


def _names(paths: list[Path]) -> list[str]:
    return [valid_unicode(str(path)) for path in paths]
