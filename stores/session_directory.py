"""A session's directory in a file store: rlmlog's own files, and one folder with all that is the agents'."""

import contextlib
import os
import re
from pathlib import Path

from rlmlog.core.errors import InvalidInput
from rlmlog.stores.disk import Disk

AGENT_FILES = "agent-files"
LOG = "events.jsonl"
SNAPSHOT = "snapshot.cache"
SUMMARY = "summary.cache"
REWRITE = "events.rewrite"
TORN = "torn-"
POST = "post-"
POST_FILE = re.compile(r"post-[0-9a-f]{32}(\.new)?")
BESIDE_LOG = re.compile(
    r"snapshot\.cache(\.new)?|summary\.cache|events\.rewrite|torn-after-\d+-[0-9a-f]{8}|" + POST_FILE.pattern
)
"""The other files of a JSONL session. Each may hold text of the log."""

# Release 0.1.0 kept the agents' files directly in the session's directory. Every run left one of these there.
_SIGN_OF_OLD_LAYOUT = re.compile(r"\.place|kernel-state\.pickle|sub-[0-9a-f]{8}")
_MOVING = f"{AGENT_FILES}.moving"


def has_remains(names: list[str]) -> bool:
    """Whether a directory with these entries holds something of a session, other than its log."""
    return any(
        name in (AGENT_FILES, _MOVING) or BESIDE_LOG.fullmatch(name) or _SIGN_OF_OLD_LAYOUT.fullmatch(name)
        for name in names
    )


def not_ours(directory: str) -> InvalidInput:
    return InvalidInput(f"{directory} is a folder that rlmlog did not make, so it is left alone")


def unmoved(directory: str, names: list[str]) -> list[str] | None:
    """The agents' files that stand directly in a session's directory with these entries. None in today's layout."""
    signs = (name for name in names if _SIGN_OF_OLD_LAYOUT.fullmatch(name) and not _is_forwarding(directory, name))
    if _MOVING not in names and (not any(signs) or os.path.lexists(f"{directory}/{AGENT_FILES}/.place")):
        return None
    own = (name for name in names if name in (LOG, _MOVING) or BESIDE_LOG.fullmatch(name))
    return sorted(name for name in {*names} - {*own} if not _is_forwarding(directory, name))


def agent_entries(agent_files: Path) -> list[Path]:
    """The top level of the agents' files, wherever their move has got to. It changes nothing."""
    found: list[Path] = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        session = agent_files.parent
        if agent_files.name == AGENT_FILES and (names := unmoved(str(session), os.listdir(session))) is not None:
            found, agent_files = [session / name for name in names], session / _MOVING
        found += agent_files.iterdir()
    return found


def upgrade(disk: Disk, directory: str, names: list[str]) -> None:
    """Move the agents' files into their folder, under the session's lock. After a kill, the next writer finishes it."""
    if (waiting := unmoved(directory, names)) is None:
        return
    moving = f"{directory}/{_MOVING}"
    disk.make_directories(moving)
    disk.sync_directory(directory)
    for name in waiting:
        disk.rename(f"{directory}/{name}", f"{moving}/{name}")
    # Saved variables and the model's context still name the old paths.
    for name in {*disk.names(moving)} - {AGENT_FILES, ".place"}:
        with contextlib.suppress(FileExistsError):
            os.symlink(f"{AGENT_FILES}/{name}", f"{directory}/{name}")
    disk.sync_directory(moving)
    disk.rename(moving, f"{directory}/{AGENT_FILES}")
    disk.sync_directory(directory)


def forwarding_links(directory: str, names: list[str]) -> list[str]:
    """The links that `upgrade` left at the old paths."""
    return [name for name in names if _is_forwarding(directory, name)]


def _is_forwarding(directory: str, name: str) -> bool:
    path = f"{directory}/{name}"
    return os.path.islink(path) and os.readlink(path) == f"{AGENT_FILES}/{name}"


def remove_agent_files(disk: Disk, directory: str) -> None:
    names = disk.names(directory)
    for name in forwarding_links(directory, names):
        disk.unlink(f"{directory}/{name}")
    if AGENT_FILES in names:
        disk.remove_tree(f"{directory}/{AGENT_FILES}")
