"""Keeping a store current while agents write their transcripts."""

import asyncio
import os
import stat
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rlmlog.adapters.config.prices import PriceSource, read_prices
from rlmlog.adapters.importers.discovery import discover
from rlmlog.adapters.importers.importer import IMPORTERS
from rlmlog.adapters.importers.session_import import ImportOptions
from rlmlog.adapters.importers.steps import Source
from rlmlog.adapters.operations.importing import ImportReport, PathLike, import_found
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.core.text import check_labels
from rlmlog.runtime.session.arguments import one_or_several
from rlmlog.stores.disk import check_path
from rlmlog.stores.threads import in_thread

_PATIENCE_NS = 60 * 10**9
"""For how long after its last change a file is taken to be still being written."""
_REST_PER_LOOK, _REST_PER_IMPORT = 50, 2
"""Rests are at least so many times as long as the work, so that large folders take a bounded share of a core."""
_LONGEST_REST = 30.0
_LOOKS_A_RETRY = 5

_Listing = dict[str, tuple[int, int]]


async def watch_transcripts(
    store: Store,
    paths: PathLike | Iterable[PathLike],
    *,
    prices: PriceSource | None = None,
    labels: Mapping[str, str] | None = None,
    progress: Progress = no_progress,
    interval: float = 1,
) -> AsyncGenerator[ImportReport, None]:
    """Import these files and folders, and again whenever they change. It never ends.

    The first report is of all sessions. Each later one has only those that changed or newly failed, and new problems.
    `interval` is the least number of seconds between two looks at the files' sizes and times.
    """
    if isinstance(interval, bool) or not isinstance(interval, int | float) or not interval > 0:
        raise InvalidInput(f"interval must be a number of seconds above 0, not {interval!r:.40}")
    given = [os.path.realpath(os.path.expanduser(check_path(one, "each of paths"))) for one in one_or_several(paths)]
    checked, table = check_labels(labels), await in_thread(lambda: read_prices(prices))
    watch, is_first = _Watch(given), True
    done: dict[str, str] = {}
    while True:
        began = time.monotonic()
        is_due = await in_thread(watch.is_due, abandon=True)
        rest = (time.monotonic() - began) * _REST_PER_LOOK
        if is_due:
            # A path that is gone may come back, but a mistyped one should not be watched for ever.
            there = [path for path in given if is_first or os.path.exists(path)]
            found = await in_thread(partial(discover, there), abandon=True)
            await in_thread(partial(watch.look_around, found.sources), abandon=True)
            options = ImportOptions(table, checked, live_since_ns := time.time_ns() - _PATIENCE_NS)
            report = await import_found(store, found, options, progress if is_first else no_progress, done)
            news = watch.news(report, live_since_ns)
            if is_first:
                yield replace(news, sessions=report.sessions)
            else:
                rest = max(rest, (time.monotonic() - began) * _REST_PER_IMPORT)
                if news.sessions or news.unreadable or news.skipped:
                    yield news
            is_first = False
        await asyncio.sleep(max(interval, min(rest, _LONGEST_REST)))


class _Watch:
    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._around: set[tuple[Path, str]] = set()
        """The folders and patterns, beyond those paths, where the sessions may have files."""
        self._listing: _Listing | None = None
        self._looks_left: int | None = None
        """Until what failed or was left for later is tried again."""
        self._told: set[str] = set()

    def is_due(self) -> bool:
        before, self._listing = self._listing, self._list()
        if self._looks_left is not None:
            self._looks_left -= 1
        return self._listing != before or self._looks_left == 0

    def _list(self) -> _Listing:
        listing: _Listing = {}
        # A database's changes go to its write-ahead log first.
        pending = [path + suffix for path in self._paths for suffix in ("", "-wal")]
        for folder, pattern in self._around:
            with suppress(OSError):
                pending += map(str, folder.glob(pattern))
        walked, tops = set(), [Path(path) for path in self._paths]
        for path in pending:
            with suppress(OSError):
                status = os.stat(path)
                if not stat.S_ISDIR(status.st_mode):
                    listing[path] = status.st_size, status.st_ctime_ns
                elif (identity := (status.st_dev, status.st_ino)) not in walked and not _leads_up(path, tops):
                    walked.add(identity)
                    pending += (f"{path}/{name}" for name in os.listdir(path) if name not in (".git", "node_modules"))
        return listing

    def look_around(self, sources: list[Source]) -> None:
        folders = tuple(os.path.join(path, "") for path in self._paths)
        for source in sources:
            around = (place for file in source.files for place in IMPORTERS[source.format].surroundings(file))
            self._around.update(place for place in around if not f"{place[0]}/".startswith(folders))

    def news(self, report: ImportReport, live_since_ns: int) -> ImportReport:
        """What of the report has not been told yet. Also notes if anything is left to do."""
        listing, told = self._listing or {}, self._told
        # A document that is being written cannot be read.
        waiting = {path for path in report.unreadable if listing.get(path, (0, 0))[1] > live_since_ns}
        unreadable = {path: why for path, why in report.unreadable.items() if path not in waiting}
        errors = [f"{one.session} {one.error}" for one in report.sessions if one.error]
        self._told = {*errors, *unreadable.values(), *report.skipped.values()}
        is_left = waiting or errors or any(one.unfinished for one in report.sessions)
        self._looks_left = _LOOKS_A_RETRY if is_left else None
        changed = (one for one in report.sessions if one.result not in ("unchanged", "removed"))
        return replace(
            report,
            sessions=[one for one in changed if f"{one.session} {one.error}" not in told],
            unreadable={path: why for path, why in unreadable.items() if why not in told},
            skipped={path: why for path, why in report.skipped.items() if why not in told},
        )


def _leads_up(folder: str, paths: list[Path]) -> bool:
    """A link to a folder above would lead out to the whole disk."""
    return os.path.islink(folder) and any(Path(folder).resolve() in path.parents for path in paths)
