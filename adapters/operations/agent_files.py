"""The files that a session's agents keep. A cell may have left anything there, so no link is followed."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlmlog.adapters.config.locations import agents_directory, other_directories
from rlmlog.adapters.kernel.names import VARIABLES_FILE
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store
from rlmlog.core.spellings import Spellings
from rlmlog.stores.disk import Disk, failure
from rlmlog.stores.session_directory import agent_entries
from rlmlog.stores.threads import in_thread


def copy_files(source: Store, session: str, target: Store, name: str) -> None:
    """Files, links, pipes and folders, with their modes and times. They are durable when it returns."""
    old, new, disk = agents_directory(source, session), agents_directory(target, name), Disk()
    if old == new or source.in_memory or target.in_memory:
        return
    try:
        if not (entries := agent_entries(old)):
            return
        disk.make_directories(str(new))
        folders = []
        for path, relative, mode in _walk(entries):
            copied = new / relative
            if stat.S_ISDIR(mode):
                folders.append((path, copied))
            _copy_entry(disk, path, copied, mode)
        for path, copied in reversed(folders):  # Last, as one may be read-only.
            disk.sync_directory(str(copied))
            shutil.copystat(path, copied)
        disk.sync_directory(str(new))
        disk.sync_entry(str(new))
    except OSError as error:
        raise failure("copy the agents' file", str(error.filename or new), error) from error


def _copy_entry(disk: Disk, path: Path, copied: Path, mode: int) -> None:
    if stat.S_ISDIR(mode) and copied.is_dir() and not copied.is_symlink():
        copied.chmod(0o700)
        return
    if os.path.lexists(copied):
        disk.remove_tree(str(copied))
    if stat.S_ISDIR(mode):
        disk.make_directory(str(copied))
    elif stat.S_ISLNK(mode):
        copied.symlink_to(os.readlink(path))
    elif stat.S_ISFIFO(mode):
        os.mkfifo(copied, stat.S_IMODE(mode))
    elif stat.S_ISREG(mode):
        with disk.opened(str(copied), write=True) as fd:
            shutil.copyfile(path, copied)
            shutil.copystat(path, copied)
            os.fchmod(fd, mode & 0o777)  # A set-user-id bit would be that of whoever copies.
            disk.sync(fd)


async def remove_files(store: Store, session: str) -> None:
    directory = agents_directory(store, session)
    try:
        if not store.in_memory and os.path.lexists(directory):
            await in_thread(lambda: Disk().remove_tree(str(directory)))
    except OSError as error:
        raise failure("remove", str(directory), error) from error


def purge_variables(store: Store, session: str, texts: list[str], agents: set[str], dry_run: bool) -> list[Path]:
    """Delete saved variables that hold a text or are these agents'. Returns the other files that hold a text."""
    directory = agents_directory(store, session)
    left = []
    try:
        for path, relative, mode in _walk([] if store.in_memory else agent_entries(directory)):
            if stat.S_ISREG(mode) and path.name.startswith(VARIABLES_FILE):
                if not dry_run and ((relative.parent.name or ROOT) in agents or _holds(path, texts)):
                    path.unlink()
                    Disk().sync_directory(str(path.parent))
            elif _shows(path, mode, texts):
                left.append(path)
        elsewhere = _walk(entry for other in other_directories(store, session) for entry in agent_entries(other))
        left += [path for path, _, mode in elsewhere if stat.S_ISREG(mode) and _holds(path, texts)]
    except OSError as error:
        raise failure("search", str(error.filename or directory), error) from error
    return sorted(left)


def hold(store: Store, session: str, texts: list[str]) -> bool:
    """Whether any of the agents' files, saved variables too, holds a text or cannot be read."""
    try:
        found = _walk([] if store.in_memory else agent_entries(agents_directory(store, session)))
        return any(_shows(path, mode, texts) for path, _, mode in found)
    except OSError:
        return True


def _walk(entries: Iterable[Path]) -> Iterator[tuple[Path, Path, int]]:
    """The entries and all beneath them, parents first, each with its relative path and its mode."""
    pending = [(entry, Path(entry.name)) for entry in entries]
    while pending:
        path, relative = pending.pop()
        yield path, relative, (mode := path.lstat().st_mode)
        if stat.S_ISDIR(mode):
            pending += [(inside, relative / inside.name) for inside in path.iterdir()]


def _shows(path: Path, mode: int, texts: list[str]) -> bool:
    """In its name or its content."""
    return any(text in path.name for text in texts) or (stat.S_ISREG(mode) and _holds(path, texts))


def _holds(path: Path, texts: list[str]) -> bool:
    with path.open("rb") as file:
        return Spellings(texts).are_in(file.read)
