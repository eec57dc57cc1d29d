"""Claude Code's side files. A large result has only a preview, and names a file in `<session>/tool-results`."""

import os
import re
from contextlib import suppress
from pathlib import Path

from rlmlog.adapters.importers import source_files
from rlmlog.adapters.importers.steps import SourceFile

_NAMED = re.compile(r"saved to:? [^\n]*?tool-results[/\\]([\w-]+(?:\.\w+)*)")
_NOTICE_LENGTH = 1000
_MOST_BYTES = 32 * 2**20


def side_files(session: str, files: list[SourceFile]) -> list[str]:
    """Only plain files in the session's own folders. A link could lead to any file, and so is not followed."""
    folders = {
        next((up for up in Path(file.path).parents if up.name == session), None)
        if file.parent
        else Path(file.path).with_name(source_files.stem(file.path) or session)
        for file in files
    }
    found: list[str] = []
    for folder in filter(None, folders):
        with suppress(OSError), os.scandir(results := folder / "tool-results") as entries:
            if not (folder.is_symlink() or results.is_symlink()):
                found += (entry.path for entry in entries if entry.is_file(follow_symlinks=False))
    return sorted(found)


def whole_output(preview: str, by_name: dict[str, str]) -> str:
    """Of the path in the preview, only the file's name is used."""
    named = _NAMED.search(preview, 0, _NOTICE_LENGTH)
    if named and named[1] in by_name:
        with suppress(OSError), open(by_name[named[1]], "rb") as file:
            data = file.read(_MOST_BYTES)
            cut = f"\n[Only the first {_MOST_BYTES >> 20} MiB were imported]" if file.read(1) else ""
            return "" if b"\0" in data[:_NOTICE_LENGTH] else data.decode(errors="replace") + cut
    return ""
