"""The parent process of one stdio MCP server. When the server or the host ends, it leaves no process behind.

The SDK stops a server only while the host lives, and many servers ignore the end of their input.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time

from rlmlog.adapters.kernel.processes import Signals, adopt_orphans, kill_descendants, reap

LAUNCH_VARIABLE = "RLMLOG_MCP_LAUNCH"
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 1


def _keep(host: int, command: list[str], env: dict[str, str]) -> None:
    adopt_orphans()
    signals = Signals()
    try:
        server = subprocess.Popen(command, env=os.environ | env)
    except OSError as error:
        sys.exit(f"rlmlog: cannot run {command[0]!r}: {error.strerror}")
    # Only the server holds the pipes, so that each side sees the other's end.
    os.close(0)
    os.close(1)
    deadline = float("inf")
    while server.pid not in reap() and time.monotonic() < deadline:
        told = select.select([signals], [], [], _POLL_SECONDS)[0] and signals.told_to_end()
        if told or os.getppid() != host:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    kill_descendants()
    # Where orphans cannot be adopted, the process group that the SDK made for this monitor still holds most of them.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _keep(**json.loads(os.environ.pop(LAUNCH_VARIABLE)))
