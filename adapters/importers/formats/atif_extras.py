"""What ATIF has no field for, and Harbor's converters put in `extra`."""

from rlmlog.adapters.importers.formats.exit_codes import shows_failure
from rlmlog.adapters.importers.steps import Workplace
from rlmlog.adapters.importers.values import workplace

_FAILURES = ("is_error", "tool_result_is_error", "exit_code")


def _only_or_first(value: object) -> object:
    return value[0] if isinstance(value, list) and value else value


def workplace_of(extra: object) -> Workplace | None:
    if not isinstance(extra, dict):
        return None
    git = git if isinstance(git := extra.get("git"), dict) else {}
    directory = extra.get("cwd") or _only_or_first(extra.get("cwds"))
    branch = git.get("branch") or extra.get("git_branch") or _only_or_first(extra.get("git_branches"))
    return workplace(directory, branch, git.get("repository_url"))


def has_failed(output: str, *extras: object) -> bool:
    flags = (extra.get(name) for extra in extras if isinstance(extra, dict) for name in _FAILURES)
    return any(isinstance(flag, int) and flag for flag in flags) or shows_failure(output)
