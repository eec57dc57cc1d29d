"""The files that a session's agents keep beside its log."""

import mmap
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlmlog.adapters.config.locations import agents_directory, other_directories
from rlmlog.adapters.kernel.names import VARIABLES_FILE
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store
from rlmlog.stores.disk import Disk, failure
from rlmlog.stores.jsonl.files import OWN_FILES
from rlmlog.stores.threads import in_thread


def copy_files(source: Store, session: str, target: Store, name: str) -> None:
    old, new = agents_directory(source, session), agents_directory(target, name)
    if old == new or source.in_memory or target.in_memory:
        return
    try:
        for path in _files(old):
            copied = new / path.relative_to(old)
            Disk().make_directories(str(copied.parent))
            copied.unlink(missing_ok=True)
            shutil.copy2(path, copied, follow_symlinks=False)
    except OSError as error:
        raise failure("copy the agents' files to", str(new), error) from error


async def remove_files(store: Store, session: str) -> None:
    directory = agents_directory(store, session)
    try:
        if not store.in_memory and directory.is_dir():
            await in_thread(lambda: shutil.rmtree(directory))
    except OSError as error:
        raise failure("remove", str(directory), error) from error


def purge_variables(store: Store, session: str, texts: list[str], agents: set[str]) -> list[Path]:
    """Delete saved variables that hold a text or are these agents'. Returns the other files that hold a text."""
    directory = agents_directory(store, session)
    needles = [text.encode(errors="surrogatepass") for text in texts]
    left = []
    try:
        for path in () if store.in_memory else _files(directory):
            if path.name.startswith(VARIABLES_FILE):
                owner = ROOT if path.parent == directory else path.parent.name
                if owner in agents or _holds(path, needles):
                    path.unlink()
                    Disk().sync_directory(str(path.parent))
            elif _holds(path, needles):
                left.append(path)
        left += [path for other in other_directories(store, session) for path in _files(other) if _holds(path, needles)]
    except OSError as error:
        raise failure("search", str(directory), error) from error
    return left


def _files(directory: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(directory):
        for path in (Path(folder, name) for name in names):
            if (path.is_file() or path.is_symlink()) and not (
                path.parent == directory and path.name.startswith(OWN_FILES)
            ):
                yield path


def _holds(path: Path, needles: list[bytes]) -> bool:
    if path.is_symlink() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(needle) >= 0 for needle in needles)
