"""The files that a user gives as `context`, and the project's own notes for agents."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rlmlog.adapters.config.text_files import read_text
from rlmlog.core.errors import InvalidInput
from rlmlog.core.prompts import FILE_HEADING
from rlmlog.core.skills import MAX_BLOCK
from rlmlog.core.text import MAX_TEXT
from rlmlog.stores.session_directory import AGENT_FILES, LOG

_NOT_THE_USERS = ("node_modules", "__pycache__")
_NOTES = "AGENTS.md"


def read_context(paths: Sequence[str], passed_over: Callable[[str], None]) -> str | None:
    """One file's text as it is. Several, or a folder's, each follow a line with their name. `-` is standard input."""
    texts: dict[str, str] = {}
    room = MAX_TEXT
    for path in paths:
        is_folder, has_text = path != "-" and os.path.isdir(path), False
        for file in _files(path, passed_over) if is_folder else [path]:
            try:
                text = read_text(sys.stdin.fileno() if file == "-" else file, "the context file", MAX_TEXT)
            except InvalidInput as error:
                if not is_folder:
                    raise
                passed_over(str(error).partition(": ")[0])
                continue
            name = "stdin" if file == "-" else os.path.normpath(file)
            room -= 0 if name in texts else len(text) + len(name) + len(FILE_HEADING)
            texts.setdefault(name, text)
            has_text = True
            if room < 0 and len(texts) > 1:
                raise InvalidInput(f"the context is over {MAX_TEXT:,} characters: name its folder in the task instead")
        if not has_text:
            raise InvalidInput(f"{path} has no text file: check the path")
    if len(paths) == 1 and not os.path.isdir(paths[0]):
        return next(iter(texts.values()))
    return (
        "\n".join(f"{FILE_HEADING.format(' '.join(name.splitlines()))}\n{text}" for name, text in texts.items()) or None
    )


def _files(top: str, passed_over: Callable[[str], None]) -> Iterator[str]:
    """Hidden files hold keys and histories, and a link may lead to one."""
    for folder, folders, names in os.walk(top, onerror=lambda error: passed_over(f"cannot read {error.filename}")):
        if _is_a_session(folder, folders):
            passed_over(f"{folder} is a session of rlmlog's")
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_THE_USERS)
        for name in [*sorted(names), *folders]:
            path = os.path.join(folder, name)
            if os.path.islink(path):
                passed_over(f"{path} is a link")
            elif name[0] != "." and os.path.isfile(path):
                yield path


def _is_a_session(folder: str, folders: list[str]) -> bool:
    """No cell may read a store, so it must not be handed one's text either."""
    with suppress(OSError):
        if os.path.isfile(log := os.path.join(folder, LOG)):
            with open(log, "rb") as file:
                return b'{"type":"session_started"' in file.read(64)
    return AGENT_FILES in folders and os.path.lexists(os.path.join(folder, AGENT_FILES, ".place"))


def project_notes(cwd: str) -> str:
    """Each AGENTS.md from the top of the repository down to `cwd`."""
    folders = [here := Path(cwd).resolve(), *here.parents]
    top = next((depth for depth, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    notes = []
    for folder in reversed(folders[: top + 1]):
        file = Path(os.path.realpath(folder / _NOTES))
        # This process is not confined, and an earlier session's cell may have left a link to what it could not read.
        if file.is_relative_to(folders[top]) and file.suffix == ".md" and file.is_file():
            notes.append(f"## {folder / _NOTES}\n{read_text(file, 'the project notes', MAX_BLOCK).strip()}")
    return "\n\n".join(notes)
