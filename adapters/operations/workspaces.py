"""Where a session's agents run on this machine."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlmlog.adapters.config.locations import agents_directory
from rlmlog.runtime.agents.live_agents import Workspace
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.disk import Disk, failure

_PLACE_FILE = ".place"


@contextlib.contextmanager
def workspace_for(journal: Journal) -> Iterator[Workspace]:
    """If the session's working directory is not on this machine, cells run among the agents' files."""
    with contextlib.ExitStack() as stack:
        if journal.store.in_memory:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlmlog-")))
        else:
            directory = agents_directory(journal.store, journal.session)
        cwd = journal.state.settings.cwd
        try:
            place_id = _place_id(directory, journal)
        except OSError as error:
            raise failure("write to", str(directory), error) from error
        yield Workspace(directory, cwd if cwd is None or os.path.isdir(cwd) else str(directory), place_id)


def _place_id(directory: Path, journal: Journal) -> str:
    """A random id kept in the directory. A different one than on the log shows that the files were left behind."""
    disk, marker = Disk(), directory / _PLACE_FILE
    if not marker.exists():
        disk.make_directories(str(directory))
        disk.write_file(str(marker), journal.clock.random_hex(8).encode(), durable=True)
        disk.sync_entry(str(marker))
    return marker.read_bytes()[:16].decode(errors="replace")
