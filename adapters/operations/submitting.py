"""Putting sessions on the queue."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.adapters.operations.run_setup import Extras, RunSetup
from rlmlog.core.errors import InvalidInput, MissingExtra, SessionLocked
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.commands import SendCommand
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.reading import head_at
from rlmlog.stores.memory import MemoryStore

if TYPE_CHECKING:
    from rlmlog.stores.postgres import PostgresStore


async def submit(
    task: str | None = None,
    *,
    store: running.StoreLike = None,
    session: str | None = None,
    context: str | None = None,
    config: running.ConfigLike = None,
    labels: Mapping[str, str] | None = None,
    **settings: Any,
) -> str:
    """Queue a task for a worker, and return its session's id. The worker supplies the endpoint and the key.

    Without a task, queue again a session that was paused, set aside or stopped, with any settings that are given.
    """
    if task is None and (session is None or context is not None):
        raise InvalidInput("give a task, or only a session to queue again")
    configured = running.resolved(config, settings)
    session = running.new_session_id() if session is None else session
    async with running.opened(store) as opened:
        if task is None:
            await _queue_again(with_queue(opened), session, configured, Extras(labels=labels))
        else:
            await _queue_new(with_queue(opened), session, task, configured, Extras(labels=labels), context)
    return session


def with_queue(store: Store) -> "PostgresStore":
    """By the class's name, as the class cannot be imported without its extra."""
    if not any(kind.__name__ == "PostgresStore" for kind in type(store).__mro__):
        raise InvalidInput("the queue lives in PostgreSQL: give --store postgresql://..., or use rlmlog run instead")
    try:
        import procrastinate  # noqa: F401
    except ImportError:
        raise MissingExtra("postgres") from None
    return cast("PostgresStore", store)


async def _queue_new(
    store: "PostgresStore", session: str, task: str, config: Config, extras: Extras, context: str | None
) -> None:
    """The first commit is drafted in memory. It then lands in one transaction with its job, or neither does."""
    from rlmlog.adapters.queue.jobs import ENQUEUE, install

    await install(store)
    setup, draft = RunSetup(config, None, extras), MemoryStore()
    running.check_task(task)
    draft.secrets = store.secrets
    async with await Journal.open(draft, session) as journal:
        await journal.commit(setup.record(journal, context), SendCommand(task).rule(journal.state))
    try:
        async with await store.writer(session) as writer:
            if not await head_at(store, session, 1):
                await writer.append_and_call(1, draft.logs[session], ENQUEUE)
                return
    except SessionLocked:
        pass
    raise InvalidInput(f"session {session} exists: pick another id, or leave out the task to queue it again")


async def _queue_again(store: "PostgresStore", session: str, config: Config, extras: Extras) -> None:
    from rlmlog.adapters.queue.jobs import ENQUEUE, install

    async with await running.open_run(store, session) as journal:
        await install(store)
        await journal.commit(RunSetup(config, journal.state, extras).record(journal))
    await store.database.query(f"SELECT @.rlmlog_durable(), @.{ENQUEUE}($1)", session)
