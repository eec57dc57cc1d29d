"""A session in a process of its own, and ways to wait for what it does."""

import contextlib
import subprocess
import time

from rlmlog import blocking, errors
from support.commands import COMMAND, clean_environment
from support.plays import MODEL


def until(holds):
    """Bounded by the test's own timeout."""
    while not (found := holds()):
        time.sleep(0.02)
    return found


def logged(stage, kind=None):
    with blocking.open_store(stage.store) as store, contextlib.suppress(errors.SessionNotFound):
        return [event for event in blocking.events(store, "s") if kind in (None, event.type)]
    return []


@contextlib.contextmanager
def hosted(stage, *arguments, **options):
    """The command, by default a `run` of the task "main" as session "s"."""
    words = arguments or ("run", "main", "--session", "s")
    command = [*COMMAND, *words, "--model", MODEL, *stage.flags]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL} | options
    environment = clean_environment(TERM="xterm", XDG_DATA_HOME=str(stage.directory / "data"))
    with subprocess.Popen(command, cwd=stage.directory, env=environment, text=True, **pipes) as host:
        try:
            yield host
        finally:
            host.kill()
