"""Copying sessions with their agents' files."""

from collections.abc import AsyncGenerator

from msgspec import Struct

from rlmlog.adapters.operations.agent_files import copy_files
from rlmlog.core.errors import DamagedLog, InvalidInput
from rlmlog.core.ports.store import Store, check_store
from rlmlog.projections.state import State
from rlmlog.runtime.audit.copying import copy_log
from rlmlog.stores.threads import in_thread


class Copied(Struct, frozen=True):
    """One session of `copy_all`: the copy's state, or else why it was passed over."""

    session: str
    state: State | None = None
    error: DamagedLog | InvalidInput | None = None


async def copy(source: Store, session: str, target: Store, name: str | None = None, *, salvage: bool = False) -> State:
    """Verify a session and copy it, with its agents' files. An earlier or interrupted copy is brought up to date.

    With `salvage`, a damaged session gives its whole commits before the damage.
    """
    copy_id = session if name is None else name

    async def then() -> None:
        await in_thread(lambda: copy_files(source, session, target, copy_id))

    return await copy_log(source, session, target, copy_id, salvage=salvage, then=then)


async def copy_all(source: Store, target: Store, *, salvage: bool = False) -> AsyncGenerator[Copied, None]:
    """Copy every session as the caller iterates. One that is damaged, or whose id is taken, does not stop the rest."""
    check_store(target)
    for session in sorted(await check_store(source).sessions()):
        try:
            yield Copied(session, await copy(source, session, target, salvage=salvage))
        except (DamagedLog, InvalidInput) as error:
            yield Copied(session, error=error)
