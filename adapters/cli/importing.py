"""`import`."""

import asyncio
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncGenerator, Coroutine
from contextlib import ExitStack, aclosing, suppress
from itertools import groupby
from operator import attrgetter
from typing import NoReturn

import click

from rlmlog.adapters.cli.common import json_option, parse_labels, prices_option, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.importers.importer import titles
from rlmlog.adapters.importers.labels import SOURCE_CHANGED
from rlmlog.adapters.importers.session_import import SessionImport
from rlmlog.adapters.operations.importing import ImportReport, import_transcripts
from rlmlog.adapters.operations.watching import watch_transcripts
from rlmlog.adapters.presentation.amounts import counted, dollars, lacks, lower_bound_note
from rlmlog.adapters.presentation.plain_text import MISSING, table
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress
from rlmlog.core.text import map_strings, valid_unicode
from rlmlog.core.usage import Usage, total

_ROWS, _NOTES = 10, 5
_SECONDS_A_LINE = 5


@store_command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--label", "labels", multiple=True, metavar="KEY=VALUE", callback=parse_labels, help="Label these sessions."
)
@click.option("--watch", is_flag=True, help="Keep importing as the files change, until Ctrl-C.")
@click.option("--restore", is_flag=True, help="Also import the sessions that rm or prune removed.")
@click.option("--verbose", "-v", is_flag=True, help="List every session, gap and remark.")
@prices_option
@json_option
async def import_(
    store: Store,
    paths: tuple[str, ...],
    labels: dict[str, str],
    watch: bool,
    restore: bool,
    verbose: bool,
    prices: str | None,
    as_json: bool,
) -> None:
    """Read other agents' transcripts from files or folders.

    It knows Prime Agent, pi, nano-rlm, Claude Code, Codex, Gemini CLI, Copilot CLI, OpenCode, ATIF and plug-ins.
    Sources are never changed. Importing again adds only what is new.
    """
    if watch and restore:
        raise InvalidInput("--watch would undo every later removal with --restore: restore first, and then watch")
    with ExitStack() as bar:
        progress = _progress(bar)
        if watch:
            reports = watch_transcripts(store, paths, prices=prices, labels=labels, progress=progress)
            await _until_stopped(_watch(reports, bar, verbose, as_json))
        report = await import_transcripts(
            store, paths, prices=prices, labels=labels, restore=restore, progress=progress
        )
    if not report.sessions:
        nothing = f"found no transcript of {titles()} in {', '.join(paths)}: check the path"
        skipped = _first([*report.skipped.values()], "files were passed over", verbose)
        raise InvalidInput("\n".join([*(report.unreadable.values() or [nothing]), *skipped]))
    if as_json:
        show_json(map_strings(_as_json(report), valid_unicode))
    else:
        _show(report, verbose)
    if _say_problems(report, verbose, report.notice):
        raise click.exceptions.Exit(1)


async def _until_stopped(work: Coroutine[None, None, None]) -> NoReturn:
    task, caught = asyncio.ensure_future(work), []

    def stop(number: int) -> None:
        caught.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with suppress(asyncio.CancelledError):
        await task
    raise click.exceptions.Exit(128 + caught[0])


async def _watch(reports: AsyncGenerator[ImportReport, None], bar: ExitStack, verbose: bool, as_json: bool) -> None:
    is_first = True
    async with aclosing(reports):
        async for report in reports:
            bar.close()
            if as_json:
                show_json(map_strings(_as_json(report), valid_unicode))
            elif is_first and report.sessions:
                _show(report, verbose)
            else:
                for one in report.sessions:
                    _show_change(one, verbose)
            _say_problems(report, verbose, report.notice if is_first else None)
            if is_first:
                say("Watching for changes. Ctrl-C stops.")
            is_first = False


def _say_problems(report: ImportReport, verbose: bool, notice: str | None) -> bool:
    for note in filter(None, [*_first([*report.skipped.values()], "files were passed over", verbose), notice]):
        say(f"note: {note}")
    errors = [*report.unreadable.values()]
    errors += [f"{one.path} was not imported: {one.error}" for one in report.sessions if one.error]
    for error in errors:
        say(f"rlmlog: {error}")
    return bool(errors)


def _first(lines: list[str], what: str, verbose: bool, limit: int = _ROWS) -> list[str]:
    if verbose or len(lines) <= limit + 1:
        return lines
    return [*lines[:limit], f"{len(lines) - limit:,} more {what}, which --verbose and --json list"]


def _progress(stack: ExitStack) -> Progress:
    """A bar on a terminal, and elsewhere a line now and then."""
    bar, last_line = None, time.monotonic()

    def progress(done: int, due: int) -> None:
        nonlocal bar, last_line
        if bar is None and sys.stderr.isatty():
            label = f"Importing {due / 1e6:,.1f} MB"
            bar = stack.enter_context(click.progressbar(length=due, label=label, file=sys.stderr))
        if bar is not None:
            bar.update(done - bar.pos)
        elif 0 < done < due and time.monotonic() - last_line > _SECONDS_A_LINE:
            last_line = time.monotonic()
            say(f"Imported {done / 1e6:,.0f} of {due / 1e6:,.0f} MB")

    return progress


def _as_json(report: ImportReport) -> dict[str, object]:
    fields = ("session", "format", "path", "result", "agents", "remarks", "changes", "error")
    return {
        "sessions": [
            {
                **{name: getattr(one, name) for name in fields},
                "gaps": [*one.gaps.values()],
                "total": one.total.as_json(),
            }
            for one in report.sessions
        ],
        "unreadable": [{"path": path, "error": error} for path, error in report.unreadable.items()],
        "skipped": [{"path": path, "reason": reason} for path, reason in report.skipped.items()],
        "total": report.total.as_json(),
        "notice": report.notice,
        "changed": report.changed,
    }


def _show(report: ImportReport, verbose: bool) -> None:
    listed = report.sessions
    if len(listed) > _ROWS and not verbose:
        listed = [one for one in listed if one.result not in ("unchanged", "removed") or one.remarks]
    is_summary = len(listed) > _ROWS and not verbose
    if is_summary:
        show(_by_format(report.sessions) + "\n")
        edits = [f"{one.session}: {change}" for one in listed for change in one.changes]
        for line in _first(edits, "changes to sources", verbose):
            show(line)
    elif listed:
        rows = [(one.session, one.format, one.result, f"{one.agents:,}", *_amounts(one.total)) for one in listed]
        show(table(("session", "format", "result", "agents", "tokens", "cost", MISSING), rows, "<<<>>><") + "\n")
        for one in listed:
            if notes := [*one.remarks, *_first([*one.gaps.values()], "gaps", verbose, _NOTES)]:
                show("\n  ".join([one.session, *notes]) + "\n")
    bill, count = report.total, len(report.sessions)
    results = ", ".join(f"{n:,} {result}" for result, n in Counter(one.result for one in report.sessions).items())
    show(f"{counted(count, 'session')} ({results}): {bill.total_tokens:,} tokens, {dollars(bill)}.")
    if not bill.complete:
        show(lower_bound_note(bill))
    if any(one.result == "removed" for one in report.sessions):
        show("Sessions that were removed from this store are left out. --restore imports them again.")
    if report.unpriced:
        show(f"No price is known for {', '.join(report.unpriced)}: give it with --prices.")
    if report.changed:
        changed = counted(len(report.changed), "session")
        show(f"The source of {changed} changed after it was imported: rlmlog ls --label {SOURCE_CHANGED}=true")
    if is_summary:
        show("rlmlog ls lists every session, and rlmlog replay SESSION --type gap what is missing from one.")
    elif len(listed) < count:
        show("rlmlog ls lists every session.")


def _by_format(sessions: list[SessionImport]) -> str:
    rows = []
    for name, group in groupby(sorted(sessions, key=attrgetter("format")), attrgetter("format")):
        members = list(group)
        counts = (len(members), sum(one.agents for one in members))
        rows.append((name, *(f"{count:,}" for count in counts), *_amounts(total(one.total for one in members))[:2]))
    return table(("format", "sessions", "agents", "tokens", "cost"), rows, "<>>>>")


def _amounts(usage: Usage) -> tuple[str, str, str]:
    return f"{usage.total_tokens:,}", dollars(usage), lacks(usage)


def _show_change(one: SessionImport, verbose: bool) -> None:
    if not one.error:
        line = f"{time.strftime('%X')} {one.session} {one.result}: {one.total.total_tokens:,} tokens"
        notes = [*one.remarks, *one.gaps.values()] if verbose else one.changes
        show("\n  ".join([f"{line}, {dollars(one.total)}", *notes]))
