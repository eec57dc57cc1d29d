"""`import`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click

from rlmlog.adapters.cli.common import json_option, prices_option, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.importers.importer import titles
from rlmlog.adapters.operations.importing import ImportReport, import_transcripts
from rlmlog.adapters.presentation.amounts import counted, dollars, lacks, lower_bound_note
from rlmlog.adapters.presentation.plain_text import MISSING, table
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.text import map_strings, valid_unicode

_ROWS = 30


@store_command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@prices_option
@json_option
async def import_(store: Store, paths: tuple[str, ...], prices: str | None, as_json: bool) -> None:
    """Read other agents' transcripts from files or folders.

    It knows Prime Agent, pi, nano-rlm, Claude Code, Codex, Gemini CLI, Copilot CLI, OpenCode, ATIF and plug-ins.
    Sources are never changed. Importing again adds only what is new.
    """
    with _progress_bar() as progress:
        report = await import_transcripts(store, paths, prices=prices, progress=progress)
    errors = [*report.unreadable.values()]
    if not report.sessions:
        nothing = f"found no transcript of {titles()} in {', '.join(paths)}: check the path"
        raise InvalidInput("\n".join([*(errors or [nothing]), *_first(report.skipped)]))
    if as_json:
        show_json(map_strings(_as_json(report), valid_unicode))
    else:
        _show(report)
    for note in filter(None, [*_first(report.skipped), report.notice]):
        say(f"note: {note}")
    errors += [f"{one.path} was not imported: {one.error}" for one in report.sessions if one.error]
    for error in errors:
        say(f"rlmlog: {error}")
    if errors:
        raise click.exceptions.Exit(1)


def _first(skipped: dict[str, str]) -> list[str]:
    more = [f"{len(skipped) - _ROWS:,} more files were passed over, which --json lists"] * (len(skipped) > _ROWS)
    return [*list(skipped.values())[:_ROWS], *more]


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    with ExitStack() as stack:
        bar = None

        def progress(done: int, due: int) -> None:
            nonlocal bar
            if bar is None and sys.stderr.isatty():
                bar = stack.enter_context(
                    click.progressbar(length=due, label=f"Importing {due / 1e6:,.1f} MB", file=sys.stderr)
                )
            if bar is not None:
                bar.update(done - bar.pos)

        yield progress


def _as_json(report: ImportReport) -> dict[str, object]:
    fields = ("session", "format", "path", "result", "agents", "remarks", "error")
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
    }


def _show(report: ImportReport) -> None:
    listed = report.sessions
    if len(listed) > _ROWS:
        listed = [one for one in listed if one.result != "unchanged"][-_ROWS:]
    rows = [
        (
            one.session,
            one.format,
            one.result,
            f"{one.agents:,}",
            f"{one.total.total_tokens:,}",
            dollars(one.total),
            lacks(one.total),
        )
        for one in listed
    ]
    if rows:
        show(table(("session", "format", "result", "agents", "tokens", "cost", MISSING), rows, "<<<>>><") + "\n")
    for one in report.sessions:
        if notes := [*one.remarks, *one.gaps.values()]:
            show("\n  ".join([one.session, *notes]) + "\n")
    bill, count = report.total, len(report.sessions)
    results = ", ".join(f"{n:,} {result}" for result, n in Counter(one.result for one in report.sessions).items())
    show(f"{counted(count, 'session')} ({results}): {bill.total_tokens:,} tokens, {dollars(bill)}.")
    if not bill.complete:
        show(lower_bound_note(bill))
    if report.unpriced:
        show(f"No price is known for {', '.join(report.unpriced)}: give it with --prices.")
    if len(listed) < count:
        show("rlmlog ls lists every session.")
