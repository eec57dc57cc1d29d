"""Removing a session."""

from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log.reading import require_session
from rlmlog.runtime.session.opening import when_unlocked


async def remove(store: Store, session: str, *, wait: float = 0) -> str:
    """Remove the session with exactly this id: its log, its spend and its agents' files.

    `wait` is the seconds to wait for its writer. Returns where the store's server keeps old copies that rlmlog cannot
    remove, if it does.
    """
    await require_session(store, session)
    async with await when_unlocked(lambda: store.writer(session), wait) as writer:
        await remove_files(store, session)  # First, so that a killed removal leaves a session to remove again.
        await writer.remove()
    return await store.purge()
