"""Where a session's agents run on this machine, and what their cells may reach there."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlmlog.adapters.config import locations
from rlmlog.adapters.config.secrets import secrets_of_server
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.sandbox.planning import Places, plan
from rlmlog.core.errors import NoSandbox
from rlmlog.core.ports.store import Footprint
from rlmlog.core.settings import Settings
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
            directory = locations.agents_directory(journal.store, journal.session)
        cwd = journal.state.settings.cwd
        try:
            place_id = _place_id(directory, journal.clock.random_hex(8))
        except OSError as error:
            raise failure("write to", str(directory), error) from error
        try:
            yield Workspace(directory, cwd if cwd is None or os.path.isdir(cwd) else str(directory), place_id)
        finally:
            if not journal.failure and os.path.isdir(directory):
                with contextlib.suppress(OSError):
                    _place_id(directory, place_id)  # A cell may have tidied it away.


def _place_id(directory: Path, new: str) -> str:
    """A random id kept in the directory. A different one than on the log shows that the files were left behind."""
    disk, marker = Disk(), directory / _PLACE_FILE
    disk.make_directories(str(directory))
    if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
        directory.chmod(0o700)
    # A cell may have left anything in its place, and the host follows no link.
    if marker.is_symlink() or not marker.is_file() or not os.access(marker, os.R_OK):
        if os.path.lexists(marker):
            disk.remove_tree(str(marker))
        disk.write_file(str(marker), new.encode(), durable=True)
        disk.sync_entry(str(marker))
        disk.sync_entry(str(directory))
    with marker.open("rb") as file:
        return file.read(16).decode(errors="replace")


async def places_of(journal: Journal, workspace: Workspace, config: Config) -> Places:
    file = [config.file] if config.file else []
    file_has_secrets = any(map(secrets_of_server, config.mcp_servers.values()))
    return Places(
        cwd=workspace.cwd or os.getcwd(),
        agent_files=workspace.directory,
        store=await journal.store.footprint(),
        other_records=[str(locations.data_directory()), *(file if file_has_secrets else [])],
        read_only=file,  # Or a cell could turn the next run's sandbox off.
        caches=_made(locations.cells_cache_directory()),
    )


def _made(directory: Path) -> Path | None:
    with contextlib.suppress(OSError):  # There may be no home directory that we can write.
        directory.mkdir(0o700, parents=True, exist_ok=True)
        return directory
    return None


async def can_confine(cwd: str) -> str | None:
    """The mechanism that confines cells on this machine, if one does."""
    from rlmlog.adapters.kernel.launcher import ForkServer

    places = Places(cwd=cwd, agent_files=Path(cwd), store=Footprint(), other_records=[], read_only=[], caches=None)
    server = ForkServer(os.environ, False, plan(Settings(), places, os.environ))
    try:
        await server.require_confined()
    except NoSandbox:
        return None
    await server.stop()
    return server.confinement.mechanism if server.confinement else None
