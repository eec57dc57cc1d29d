"""The labels that rlmlog puts on the sessions that it runs."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from rlmlog.core.settings import Settings
from rlmlog.projections.transcript import REDACTED
from rlmlog.stores.git import Repository, repository_around

_ON_A_BRANCH = b"ref: refs/heads/"


def labelled(old: Settings, cwd: str | None, given: dict[str, str]) -> dict[str, Any]:
    """The settings that hold a session's labels. The caller's beat rlmlog's."""
    is_here = cwd is not None and os.path.isdir(cwd)  # A worker on another host may have no such directory.
    directory = Path(os.path.realpath(cwd or os.curdir))
    repository = repository_around(directory) if is_here else None
    branch = _printable(_branch(repository)) if repository else ""
    project = _printable(_project(repository) if repository else directory.name) if is_here else ""
    first = {"source": "rlmlog"} | ({"project": project} if project else {})
    labels, noted = first | old.labels, old.git_branch
    if repository and not _is_noted(branch, noted):
        if labels.get("branch", noted) == noted:  # Or else it is the caller's.
            labels = {key: value for key, value in (labels | {"branch": branch}).items() if value}
        noted = branch
    return {"labels": labels | given, "git_branch": noted}


def _is_noted(branch: str, noted: str) -> bool:
    """Also if its name has been erased, which must not bring it back."""
    return re.fullmatch(".+".join(map(re.escape, noted.split(REDACTED))), branch) is not None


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
