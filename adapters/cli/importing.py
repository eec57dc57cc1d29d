"""`import`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import click

from rlmlog.adapters.cli.common import json_option, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.importers.importer import titles
from rlmlog.adapters.operations.importing import ImportReport, import_transcripts
from rlmlog.adapters.presentation.amounts import counted, dollars
from rlmlog.adapters.presentation.plain_text import table
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.text import map_strings, valid_unicode
from rlmlog.core.usage import total

_ROWS = 30


@store_command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@json_option
async def import_(store: Store, paths: tuple[str, ...], as_json: bool) -> None:
    """Read transcripts of Prime Agent, pi, nano-rlm, Claude Code, Codex, ATIF or a plug-in from files or folders.

    Sources are never changed. Importing again adds only what is new.
    """
    with _progress_bar() as progress:
        report = await import_transcripts(store, paths, progress=progress)
    errors = [*report.unreadable.values()]
    if not report.sessions:
        nothing = f"found no transcript of {titles()} in {', '.join(paths)}: check the path"
        raise InvalidInput("\n".join(errors) or nothing)
    if as_json:
        show_json(map_strings(_as_json(report), valid_unicode))
    else:
        _show(report)
    errors += [f"{one.path} was not imported: {one.error}" for one in report.sessions if one.error]
    for error in errors:
        say(f"rlmlog: {error}")
    if errors:
        raise click.exceptions.Exit(1)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    with ExitStack() as stack:
        bar = None

        def progress(done: int, due: int) -> None:
            nonlocal bar
            if bar is None:
                label, hidden = f"Importing {due / 1e6:,.1f} MB", not sys.stderr.isatty()
                bar = stack.enter_context(click.progressbar(length=due, label=label, hidden=hidden, file=sys.stderr))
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
        "total": total(one.total for one in report.sessions).as_json(),
    }


def _show(report: ImportReport) -> None:
    listed = report.sessions
    if len(listed) > _ROWS:
        listed = [one for one in listed if one.result != "unchanged"][-_ROWS:]
    rows = [
        (one.session, one.format, one.result, f"{one.agents:,}", f"{one.total.total_tokens:,}", dollars(one.total))
        for one in listed
    ]
    if rows:
        show(table(("session", "format", "result", "agents", "tokens", "cost"), rows, "<<<>>>") + "\n")
    for one in report.sessions:
        if notes := [*one.remarks, *one.gaps.values()]:
            show("\n  ".join([one.session, *notes]) + "\n")
    bill, count = total(one.total for one in report.sessions), len(report.sessions)
    results = ", ".join(f"{n:,} {result}" for result, n in Counter(one.result for one in report.sessions).items())
    show(f"{counted(count, 'session')} ({results}): {bill.total_tokens:,} tokens, {dollars(bill)}.")
    if report.unpriced:
        show(f"No price is known for {', '.join(report.unpriced)}.")
    if not bill.complete:
        show("Some usage or price is unknown, so the total is incomplete. rlmlog replay SESSION --type gap says where.")
    if len(listed) < count:
        show("rlmlog ls lists every session.")
