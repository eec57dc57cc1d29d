"""Finding the git repository around a path, and keeping a store out of it."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_SPECIAL_IN_PATTERN = re.compile(rb"[\\*?\[ ]")


class Repository(NamedTuple):
    work_tree: Path
    git_directory: Path
    """The work tree's own. For a linked work tree, it lies in `common`."""
    common: Path


def repository_around(directory: Path) -> Repository | None:
    for work_tree in (directory, *directory.parents):
        with contextlib.suppress(OSError):
            own = work_tree / ".git"
            if own.is_file():  # A linked work tree or a submodule, whose file says where its repository is.
                own = _named_in(own, work_tree, b"gitdir: ")
            if (own / "HEAD").is_file():
                linked = (own / "commondir").is_file()
                return Repository(work_tree, own, _named_in(own / "commondir", own) if linked else own)
    return None


def _named_in(file: Path, base: Path, prefix: bytes = b"") -> Path:
    with file.open("rb") as opened:
        name = opened.readline(4096).removeprefix(prefix).rstrip(b"\r\n").replace(b"\0", b"")
    return Path(os.path.realpath(base / os.fsdecode(name)))


def exclude(paths: Sequence[str]) -> None:
    """Keep paths of one directory from `git add -A`, `git stash -u` and `git clean -fd`, if a repository is around.

    They go in the repository's private list, as a `.gitignore` would be a change to the user's work.
    """
    directory = Path(os.path.realpath(os.path.dirname(paths[0])))
    if (repository := repository_around(directory)) is None:
        return
    relative = (os.fsencode((directory / os.path.basename(path)).relative_to(repository.work_tree)) for path in paths)
    patterns = [b"/" + _SPECIAL_IN_PATTERN.sub(rb"\\\g<0>", name).replace(b"\n", b"?") for name in relative]
    with contextlib.suppress(OSError):  # The repository may be another user's, or read-only.
        (repository.common / "info").mkdir(exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(repository.common / "info" / "exclude", flags, 0o666), "r+b") as listed:
            present = listed.read().splitlines()
            if missing := [pattern for pattern in patterns if pattern not in present]:
                listed.write(b"\n".join([b"\n# A store of rlmlog", *missing, b""]))
