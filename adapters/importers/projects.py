"""Names the project that an agent worked on. Only the source's words are used, so every machine gives the same name."""

import re

from rlmlog.adapters.importers.steps import Workplace

# Where tools put a repository's worktrees. The group is the repository's name.
_WORKTREES = re.compile(
    r"/\.codex/worktrees/[^/]+/([^/]+)"
    r"|/(?:\.cursor/worktrees|\.claude-worktrees|conductor/workspaces)/([^/]+)"
    r"|/([^/.][^/]*)(?:/\.(?!codex/|cursor/)[\w-]+/|/\.|/|[._-])worktrees/"
)
_HOME = re.compile(r"(?:\w:|/mnt/\w)?(?:/(?:home|users)(?:/[^/]+)?|/root)?", re.IGNORECASE)


def _with_slashes(path: str) -> str:
    return re.sub(r"[/\\]+", "/", path.removeprefix("file://").removeprefix("\\\\?\\")).rstrip("/")


def is_within(directory: str, folder: str) -> bool:
    """Case is ignored, as on Windows and macOS."""
    return f"{_with_slashes(directory)}/".lower().startswith(f"{_with_slashes(folder)}/".lower())


def _name(path: str) -> str:
    path = _with_slashes(path)
    if worktree := _WORKTREES.search(path):
        return next(filter(None, worktree.groups()))
    return path.rpartition("/")[2]


class Projects:
    """Give it a session's workplaces in order: a folder under an earlier one is of that one's project."""

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}

    def of(self, workplace: Workplace) -> str:
        directory = workplace.directory
        if repository := re.split("[?#]", workplace.repository)[0]:
            # Of a URL only the path is used: the rest may hold a password.
            path = re.sub(r"^\w+://[^/]*|^[^/\\]{2,}:", "", repository)
            name = _name(_with_slashes(path).removesuffix(".git"))
        else:
            name = next((name for root, name in self._roots.items() if is_within(directory, root)), "")
        name = name or _name(directory)
        if not _HOME.fullmatch(_with_slashes(directory)):
            self._roots.setdefault(directory, name)
        return name
