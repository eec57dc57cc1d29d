"""Removing a session."""

from contextlib import suppress

from rlmlog.adapters.importers.session_links import history_mark
from rlmlog.adapters.importers.steps import CALL_LINK
from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.core.errors import DamagedLog, NewerFormat, SessionNotFound
from rlmlog.core.ports.store import Store, Writer
from rlmlog.core.text import is_session_id
from rlmlog.runtime.audit.ledger import RemovedSession, id_digest, remember
from rlmlog.runtime.log.reading import require_session
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.summaries import forgetting
from rlmlog.runtime.session.opening import when_unlocked


async def remove(store: Store, session: str, *, wait: float = 0) -> str:
    """Remove the session with exactly this id: its log, its spend and its agents' files. No import brings it back.

    `wait` is the seconds to wait for its writer. Returns where the store's server keeps old copies that rlmlog cannot
    remove, if it does.
    """
    await require_session(store, session)
    async with await when_unlocked(lambda: store.writer(session), wait) as writer:
        # One that is damaged or half imported is removed so that it can be imported again.
        with suppress(DamagedLog, SessionNotFound, NewerFormat):
            state = await replay(store, session)
            await remember(store, removals(session, None if state.tail else state.fingerprint))
        await remove_locked(store, session, writer)
    return await store.purge()


async def remove_locked(store: Store, session: str, writer: Writer) -> None:
    await remove_files(store, session)  # First, so that a killed removal leaves a session to remove again.
    async with forgetting(store, session):
        await writer.remove()


def pruned_history(session: str, fingerprint: str | None, until: str) -> list[RemovedSession]:
    """For the sessions that are resumed or forked from an imported one, and so repeat its text."""
    if not fingerprint:
        return []
    link, *parts = fingerprint.partition(" ")[2].split(" ")
    return [RemovedSession(id_digest(history_mark(link if link.startswith(CALL_LINK) else session, parts)), "", until)]


def removals(session: str, fingerprint: str | None, text_until: str = "") -> list[RemovedSession]:
    """For an imported session, and for the sessions that its parts would be if they were imported alone."""
    if not fingerprint:
        return []
    stamp, *further = fingerprint.split(" ")
    parts = [] if text_until else filter(is_session_id, further[1:])
    return [RemovedSession(id_digest(one), stamp if one == session else "", text_until) for one in (session, *parts)]
