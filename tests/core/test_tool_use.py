import json

import pytest

from rlmlog.core.events import ToolCall
from rlmlog.core.tool_use import ToolUse, tool_use

PATCH = "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n@@\n-x\n+y\n*** Delete File: c d.py\n*** End Patch"
PATCHED = ("a.py", "b.py", "c d.py")


def use(name, arguments):
    return tool_use(ToolCall("1", name, arguments if isinstance(arguments, str) else json.dumps(arguments)))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("ipython", '{"code": "a = 1\nprint(a)"}', ToolUse(("a = 1\nprint(a)",))),
        ("Bash", {"command": "ls", "description": "rm -rf"}, ToolUse(("ls",))),
        ("exec_command", {"cmd": "date", "workdir": "/w"}, ToolUse(("date",))),
        ("shell", {"command": ["/bin/bash", "-lc", "rm -rf 'a b'"]}, ToolUse(("rm -rf 'a b'",))),
        ("local_shell_call", {"command": ["rm", "-rf", "a b"]}, ToolUse(("rm -rf 'a b'",))),
        ("shell_call", {"commands": ["ls", "pwd"]}, ToolUse(("ls", "pwd"))),
        ("exec", "await tools.x()", ToolUse(("await tools.x()",))),
        ("run_shell_command", {"command": "ls"}, ToolUse(("ls",))),
        ("bash_command", {"keystrokes": "ls\n"}, ToolUse(("ls\n",))),
        ("write_stdin", {"chars": ""}, ToolUse()),
        ("Read", {"file_path": ".env"}, ToolUse(reads=(".env",))),
        ("read", {"filePath": ".env"}, ToolUse(reads=(".env",))),
        ("Grep", {"pattern": "KEY", "path": ".env"}, ToolUse(reads=(".env",))),
        ("read_many_files", {"include": ["a", "b"]}, ToolUse(reads=("a", "b"))),
        ("str_replace_editor", {"command": "view", "path": "a"}, ToolUse(reads=("a",))),
        ("str_replace_editor", {"command": "create", "path": "a"}, ToolUse(writes=("a",))),
        ("NotebookEdit", {"notebook_path": "a.ipynb"}, ToolUse(writes=("a.ipynb",))),
        ("edit", {"path": "a", "oldText": "x"}, ToolUse(writes=("a",))),
        ("apply_patch", PATCH, ToolUse(writes=PATCHED)),
        ("apply_patch", {"patchText": PATCH}, ToolUse(writes=PATCHED)),
        ("Task", {"prompt": "run rm -rf", "command": "x", "path": "y"}, ToolUse()),
    ],
)
def test_what_a_call_asks_for(name, arguments, expected):
    assert use(name, arguments) == expected


def test_a_patch_that_goes_through_the_shell_names_its_files():
    assert use("shell", {"command": ["apply_patch", PATCH]}).writes == PATCHED
    assert use("exec_command", {"cmd": f"apply_patch <<'EOF'\n{PATCH}\nEOF"}).writes == PATCHED


@pytest.mark.parametrize("name", ["Bash", "shell", "Read", "Edit", "apply_patch", "str_replace_editor"])
def test_arguments_of_the_wrong_shape_give_nothing(name):
    for arguments in ("", "{", "[1]", "null", "[" * 100_000, {"command": [1, None], "path": {"a": 1}, "input": 3}):
        assert use(name, arguments) == ToolUse()
