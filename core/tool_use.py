"""What a tool call runs, reads and writes, as far as its arguments say.

Agents give the same few tools different names and spell their arguments differently. No name means two things, so one
table serves every source, and a session need not say which program wrote it.
"""

import json
import re
import shlex
from typing import Any

from msgspec import Struct

from rlmlog.core.events import ToolCall

# Each tool with the arguments that may hold what it runs. Names are in lower case, as only Claude Code capitalises.
_COMMAND_KEYS = {
    "ipython": ("code",),  # rlmlog, Prime Agent, nano-rlm
    "bash": ("command",),  # Claude Code, pi, nano-rlm, Copilot CLI, OpenCode
    "powershell": ("command",),
    "monitor": ("command",),  # Claude Code
    "shell": ("command", "commands"),  # Codex
    "shell_call": ("commands",),
    "shell_command": ("command",),
    "local_shell": ("command",),
    "local_shell_call": ("command",),
    "container.exec": ("command", "cmd"),
    "exec_command": ("cmd",),
    "write_stdin": ("chars",),
    "exec": ("code", "input", "command"),
    "js_repl": ("code", "input"),
    "run_shell_command": ("command",),  # Gemini CLI
    "write_bash": ("input",),  # Copilot CLI
    "write_powershell": ("input",),
    "bash_command": ("keystrokes",),  # Terminus
}
_TAKE_BARE_CODE = frozenset({"exec", "js_repl"})
_READERS = frozenset(
    {"read", "notebookread", "read_file", "read_many_files", "view", "view_image"}
    | {"grep", "rg", "grep_files", "grep_search", "search_file_content"}
)
_WRITERS = frozenset(
    {"write", "edit", "multiedit", "notebookedit", "write_file", "replace", "create", "str_replace", "insert"}
)
_EDITORS = frozenset({"str_replace_editor", "str_replace_based_edit_tool"})
_PATCHERS = frozenset({"apply_patch", "patch"})
_KNOWN = frozenset(_COMMAND_KEYS) | _READERS | _WRITERS | _EDITORS | _PATCHERS
_PATH_KEYS = ("file_path", "filePath", "path", "absolute_path", "notebook_path", "paths", "dir_path")
_PATCHED_FILE = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)", re.MULTILINE)
_SHELL_WITH_SCRIPT = re.compile(r"(?:\S*/)?(?:ba|z|da)?sh -l?c")


class ToolUse(Struct, frozen=True, gc=False):
    """What a call asks for, whether or not it then succeeds. Files that a command touches are not known."""

    commands: tuple[str, ...] = ()
    """Shell command lines, or a cell's code."""
    reads: tuple[str, ...] = ()
    """Paths that it shows or searches, as the call spells them."""
    writes: tuple[str, ...] = ()
    """Paths that it creates, changes, moves or deletes."""


_NOTHING = ToolUse()


def tool_use(call: ToolCall) -> ToolUse:
    """Empty for a tool that is not known, and for arguments that cannot be read."""
    name = call.name.lower().removeprefix("functions.")
    if name not in _KNOWN:
        return _NOTHING
    arguments = _arguments(call.arguments)
    if name in _PATCHERS:
        texts = (call.arguments,) if arguments is None else _strings(_first(arguments, "input", "patch", "patchText"))
        return ToolUse(writes=_patched(texts) or _strings(_first(arguments or {}, *_PATH_KEYS)))
    if arguments is None:
        return ToolUse(_strings(call.arguments)) if name in _TAKE_BARE_CODE else _NOTHING
    if name in _COMMAND_KEYS:
        return _run(arguments, _COMMAND_KEYS[name])
    paths = _strings(_first(arguments, *_PATH_KEYS))
    if name == "read_many_files":
        paths += _strings(arguments.get("include"))
    is_read = name in _READERS or (name in _EDITORS and arguments.get("command") == "view")
    return ToolUse(reads=paths) if is_read else ToolUse(writes=paths)


def _arguments(text: str) -> dict[str, Any] | None:
    """No odd value beside a command, such as 1e999, may hide it."""
    try:
        value = json.loads(text, strict=False, parse_int=float)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _run(arguments: dict[str, Any], keys: tuple[str, ...]) -> ToolUse:
    key = next((key for key in keys if arguments.get(key)), "")
    words = _strings(arguments.get(key)) if key else ()
    is_argv = words and key != "commands" and isinstance(arguments[key], list)
    # Codex also applies patches through its shell.
    writes = _patched(words) if any("apply_patch" in word for word in words) else ()
    return ToolUse((_command_line(words),) if is_argv else words, writes=writes)


def _command_line(argv: tuple[str, ...]) -> str:
    """`bash -lc SCRIPT` gives the script as it was written, which quoting would hide from a search."""
    return argv[2] if len(argv) == 3 and _SHELL_WITH_SCRIPT.fullmatch(" ".join(argv[:2])) else shlex.join(argv)


def _patched(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path.strip() for text in texts for path in _PATCHED_FILE.findall(text)))


def _first(arguments: dict[str, Any], *keys: str) -> Any:
    return next(filter(None, map(arguments.get, keys)), None)


def _strings(value: Any) -> tuple[str, ...]:
    return tuple(one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str) and one.strip())
