"""Removing a session."""

from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log.reading import require_session


async def remove(store: Store, session: str) -> None:
    """Remove the session with exactly this id: its log, its spend and its agents' files."""
    await require_session(store, session)
    async with await store.writer(session) as writer:
        await writer.remove()
        await remove_files(store, session)
