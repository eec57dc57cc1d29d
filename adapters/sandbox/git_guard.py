"""The `git` that cells get where `allow_git` is false. It runs the real one, unless that would leave the branch.

It keeps a model from finding a task's solution in other history. It is no boundary: a cell can still read `.git`.
This file also runs as a script without site packages, so it imports only the standard library.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping

BIN = os.path.join(os.path.dirname(os.path.realpath(__file__)), "bin")
_TAKES_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_OTHER_HISTORY = re.compile(
    "clone|fetch.*|pull|(ls-)?remote|bundle|reflog|tag|describe|name-rev|show-(ref|branch)|for-each-ref|fsck|verify-pack"
)
_EVERY_REF = re.compile(r"--(all|branches|tags|remotes|glob|reflog|walk-reflogs|alternate-refs|stdin|batch)\b")
# Their arguments are paths and messages, and their --all is another.
_NO_REVISIONS = ("add", "commit", "status", "rm", "mv", "clean", "config", "stash", "init", "apply", "help", "ls-files")
_SHORT_FOR_EVERY_REF = {"log": "-g", "show": "-g", "rev-list": "-g"}
_TAKES_TEXT = re.compile(r"-[SGem]|--(grep|author|committer|format|pretty|message)")
_LISTS_BRANCHES = re.compile(r"-[arlv]+$|--(list|verbose|(no-)?(contains|merged)|points-at|format|sort)")


def guarded(environment: Mapping[str, str], branch: str) -> dict[str, str]:
    """The kernels' environment. `branch` stays allowed while another commit is checked out."""
    return {
        **environment,
        "PATH": os.pathsep.join([BIN, environment.get("PATH", os.defpath)]),
        "RLM_GIT_GUARD_PYTHON": sys.executable,
        "RLM_GIT_GUARD_BRANCH": branch,
        "GIT_ALLOW_PROTOCOL": "none",  # Git itself then refuses to clone or fetch, however it is started.
    }


def _refused(git: str, arguments: list[str]) -> str | None:
    place = 0
    while place < len(arguments) and arguments[place].startswith("-"):
        place += 1 + (arguments[place] in _TAKES_A_VALUE)
    command, *rest = arguments[place:] or ["help"]
    if _OTHER_HISTORY.fullmatch(command):
        return command
    if command in _NO_REVISIONS:
        return None

    def ask(*question: str) -> str | None:
        done = subprocess.run([git, *arguments[:place], *question], stdin=subprocess.DEVNULL, capture_output=True)
        return None if done.returncode else os.fsdecode(done.stdout).strip()

    def is_elsewhere(revision: str) -> bool:
        commit = ask("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")
        tips = ("HEAD", f"refs/heads/{os.environ.get('RLM_GIT_GUARD_BRANCH')}", "refs/stash")
        return commit is not None and all(ask("merge-base", "--is-ancestor", commit, tip) is None for tip in tips)

    if (alias := ask("config", f"alias.{command}")) and not alias.startswith(("!", command)):
        return _refused(git, [*arguments[:place], *shlex.split(alias), *rest])
    if command in ("merge", "rebase") and all(word.startswith("-") for word in rest) and is_elsewhere("@{upstream}"):
        return None if {"--abort", "--continue"} & {*rest} else command
    if command == "branch" and (not rest or any(map(_LISTS_BRANCHES.match, rest))):
        return command
    words = rest[: rest.index("--")] if "--" in rest else rest
    is_text = command == "grep" and "-e" not in words  # Its first plain word is the pattern.
    for word in words:
        if is_text and not word.startswith("-"):
            is_text = False
            continue
        if _TAKES_TEXT.match(word):
            is_text = is_text or (bool(_TAKES_TEXT.fullmatch(word)) and word not in ("-m", "--pretty"))
            continue
        word = word.removeprefix("-s") if command == "restore" else word
        if _EVERY_REF.match(word) or word == _SHORT_FOR_EVERY_REF.get(command) or word.startswith(":/"):
            return f"{command} {word}"
        named = "" if word.startswith("-") and "=" not in word else word.rpartition("=")[2].partition(":")[0]
        if any(map(is_elsewhere, filter(None, re.split(r"\.\.\.?", named.lstrip("^"))))):
            return f"{command} {word}"
    return None


def main() -> None:
    others = [folder for folder in os.get_exec_path() if os.path.realpath(folder) != BIN]
    if (git := shutil.which("git", path=os.pathsep.join(others))) is None:
        sys.exit("git: command not found")
    if refused := _refused(git, sys.argv[1:]):
        sys.exit(f"git {refused} is not allowed: use only the current branch and its history")
    os.execv(git, ["git", *sys.argv[1:]])


if __name__ == "__main__":
    main()
