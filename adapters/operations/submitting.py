"""Putting sessions on the queue."""

from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.adapters.queue.jobs import ENQUEUE, install
from rlmlog.core.errors import InvalidInput, SessionLocked
from rlmlog.runtime.log.reading import head_at
from rlmlog.stores.memory import MemoryStore
from rlmlog.stores.postgres import PostgresStore


async def submit(store: PostgresStore, session: str, task: str, config: Config, context: str | None = None) -> None:
    """Record a new session and its job in one transaction, so that neither can exist without the other."""
    await install(store)
    draft = MemoryStore()
    draft.secrets = store.secrets
    await running.start(draft, session, task, config, context)
    try:
        async with await store.writer(session) as writer:
            if not await head_at(store, session, 1):
                await writer.append_and_call(1, draft.logs[session], ENQUEUE)
                return
    except SessionLocked:
        pass
    raise InvalidInput(f"session {session} exists: pick another id, or leave out the task to queue it again")


async def resubmit(store: PostgresStore, session: str, config: Config) -> None:
    """Queue a session that was paused, set aside or stopped, with any settings that `config` changes."""
    async with await running.open_run(store, session) as journal:
        await install(store)
        await journal.commit(running.RunSetup(config, journal.state).record(journal))
    await store.database.query(f"SELECT @.rlmlog_durable(), @.{ENQUEUE}($1)", session)
