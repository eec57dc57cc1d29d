"""Tells a failed command from its output, for sources that have no flag for it."""

import re

# Codex's header, which ends where the command's own output begins, and the JSON of its older versions.
_HEADER = re.compile(
    r"(?:(?:Command|Chunk ID|Wall time):[^\n]*\n)*(?:Process exited with code|Exit code:?) (-?\d+)(?:\n|$)"
)
_METADATA = re.compile(r'"metadata": ?\{[^{}]*"exit_code": ?(-?\d+)[^{}]*\}\}\s*$')
_NOT_RUN = (
    "Script failed\n",
    "aborted by user",
    "apply_patch verification failed",
    "exec command rejected",
    "exec_command failed",
    "execution error:",
    "failed in sandbox",
    "failed to parse function arguments",
    "patch rejected",
    "unsupported call:",
    "write_stdin failed",
)
_TRACEBACK = re.compile(r"^(?:-{20,}\n\w+ +)?Traceback \(most recent call last\)", re.MULTILINE)


def shows_failure(output: str) -> bool:
    code = _HEADER.match(output) or (output.startswith('{"output"') and _METADATA.search(output[-300:]))
    return code[1] != "0" if code else output.startswith(_NOT_RUN)


def shows_exception(output: str) -> bool:
    """For a cell of IPython."""
    return _TRACEBACK.search(output) is not None
