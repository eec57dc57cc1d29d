"""The files that a session's agents keep beside its log."""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlmlog.adapters.config.locations import agents_directory
from rlmlog.adapters.kernel.names import VARIABLES_FILE
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store
from rlmlog.runtime.agents.live_agents import Workspace
from rlmlog.runtime.audit.redaction import Redaction
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.disk import Disk, failure
from rlmlog.stores.jsonl.store import OWN_FILES
from rlmlog.stores.memory import MemoryStore

_PLACE_FILE = ".place"


@contextlib.contextmanager
def place_for(journal: Journal) -> Iterator[Workspace]:
    """Where the session runs on this machine. Without its working directory, cells run in its own."""
    with contextlib.ExitStack() as stack:
        if isinstance(journal.store, MemoryStore):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlmlog-")))
        else:
            directory = agents_directory(journal.store, journal.session)
        cwd = journal.state.settings.cwd
        try:
            place_id = _place_id(directory, journal)
        except OSError as error:
            raise failure("write to", str(directory), error) from error
        yield Workspace(directory, cwd if cwd is None or os.path.isdir(cwd) else str(directory), place_id)


def _place_id(directory: Path, journal: Journal) -> str:
    disk, marker = Disk(), directory / _PLACE_FILE
    if not marker.exists():
        disk.make_directories(str(directory))
        disk.write_file(str(marker), journal.clock.random_hex(8).encode(), durable=True)
        disk.sync_entry(str(marker))
    return marker.read_bytes()[:16].decode(errors="replace")


def copy_files(source: Store, session: str, target: Store, name: str) -> None:
    old, new = agents_directory(source, session), agents_directory(target, name)
    if old == new or isinstance(target, MemoryStore):
        return
    for path in _files(old):
        copied = new / path.relative_to(old)
        Disk().make_directories(str(copied.parent))
        copied.unlink(missing_ok=True)
        shutil.copy2(path, copied, follow_symlinks=False)


def remove_files(store: Store, session: str) -> None:
    if (directory := agents_directory(store, session)).is_dir():
        shutil.rmtree(directory)


def purge_snapshots(store: Store, session: str, redaction: Redaction) -> list[Path]:
    """Delete the saved variables that may hold the text. Returns the agents' own files that do, which are left."""
    directory = agents_directory(store, session)
    needles = [text.encode(errors="surrogatepass") for text in redaction.texts]
    left = []
    for path in _files(directory):
        if path.name.startswith(VARIABLES_FILE):
            owner = ROOT if path.parent == directory else path.parent.name
            if owner in redaction.agents or _holds(path, needles):
                path.unlink()
                Disk().sync_directory(str(path.parent))
        elif _holds(path, needles):
            left.append(path)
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
