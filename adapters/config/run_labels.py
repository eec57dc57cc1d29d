"""The labels that rlmlog puts on the sessions that it runs."""

import contextlib
import os
from pathlib import Path
from typing import Any

from rlmlog.core.settings import Settings
from rlmlog.stores.git import Repository, repository_around

_ON_A_BRANCH = b"ref: refs/heads/"


def labelled(old: Settings, cwd: str | None, given: dict[str, str]) -> dict[str, Any]:
    """The settings that hold a session's labels. The caller's beat rlmlog's, until another branch is checked out."""
    is_here = cwd is not None and os.path.isdir(cwd)  # A worker on another host may have no such directory.
    directory = Path(os.path.realpath(cwd or os.curdir))
    repository = repository_around(directory) if is_here else None
    branch = _printable(_branch(repository)) if repository else ""
    project = _printable(_project(repository) if repository else directory.name) if is_here else ""
    first = {"source": "rlmlog"} | ({"project": project} if project else {})
    moved = {"branch": branch} if branch not in ("", old.git_branch) else {}
    return {"labels": first | old.labels | moved | given, "git_branch": branch or old.git_branch}


def _project(repository: Repository) -> str:
    work_tree, own, common = repository
    if own == common:
        return work_tree.name
    return common.parent.name if common.name.startswith(".") else common.name.removesuffix(".git")


def _branch(repository: Repository) -> str:
    """Empty for a detached HEAD, and for a reftable repository, whose HEAD file is a decoy."""
    with contextlib.suppress(OSError), (repository.git_directory / "HEAD").open("rb") as file:
        head = file.readline(4096).strip()
        if head.startswith(_ON_A_BRANCH) and not head.endswith(b"/.invalid"):
            return os.fsdecode(head.removeprefix(_ON_A_BRANCH))
    return ""


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "\ufffd" for char in text)
