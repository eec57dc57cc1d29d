"""The names that kernels and their host agree on. Cheap to import."""

import builtins
import keyword
import re

READY = "ready"
PACKAGES_VARIABLE = "RLM_PACKAGES"
PACKAGES_FOLDER = ".packages"
VARIABLES_FILE = "kernel-state.pickle"
PARTIAL_VARIABLES_FILE = f"{VARIABLES_FILE}.tmp"
# ZeroMQ names an ipc socket PREFIX-PORT. Each kernel has its own directory, so the numbers never collide.
SOCKET_PREFIX = "k"
PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}
_API = ("rlm", "agent_message", "model_call", "llm_query", "history", "compact", "final_answer", "context", "asyncio")
_IPYTHON = ("In", "Out", "get_ipython", "display", "exit", "quit")
_TAKEN = frozenset((*_API, *_IPYTHON, *keyword.kwlist, *dir(builtins)))


def identifier(name: str) -> str:
    """What cells call an MCP server or tool: a Python name that hides no keyword, built-in or part of the API."""
    safe = re.sub(r"[^A-Za-z0-9_]", "_", name)
    if not safe[:1].isalpha():
        safe = f"mcp_{safe}"
    return f"{safe}_" if safe in _TAKEN else safe
