"""Keeping a store to its latest days."""

from collections.abc import Callable, Mapping
from datetime import date

from msgspec import Struct

from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.adapters.operations.removing import removals, remove_locked
from rlmlog.core.errors import InvalidInput, RlmlogError, StoreError
from rlmlog.core.ports.catalogue import Catalogue
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.core.text import check_labels
from rlmlog.core.usage import Usage, total
from rlmlog.runtime.audit.ledger import remember
from rlmlog.runtime.audit.redaction import erase_all_text
from rlmlog.runtime.catalogue.days import Day, Period, Zone, as_time, checked_day
from rlmlog.runtime.catalogue.listing import sessions_where, summaries
from rlmlog.runtime.catalogue.refreshing import ask
from rlmlog.runtime.log.reading import head_at
from rlmlog.runtime.log.summaries import Summary


class Pruning(Struct):
    sessions: list[Summary]
    """Those that were pruned, or would be, as they were. The oldest is first."""
    failed: dict[str, str] = {}
    """Why each of these is still there, though it is or may be old enough."""
    beyond_reach: str = ""
    """Where the store's server keeps old copies that rlmlog cannot remove."""

    @property
    def total(self) -> Usage:
        return total(one.total for one in self.sessions)


async def prune(
    store: Store,
    *,
    before: date | str,
    keep_spend: bool = False,
    labels: Mapping[str, str] | None = None,
    since: Day = None,
    until: Day = None,
    tz: Zone = None,
    dry_run: bool = False,
    confirm: Callable[[Pruning], bool] = lambda plan: True,
    progress: Progress = no_progress,
) -> Pruning:
    """Remove the sessions whose last activity was before that day. No import brings them back.

    With `keep_spend` they stay with their figures and labels, and lose their text and their agents' files.
    `confirm` is shown what would be done, and nothing is unless it returns true.
    """
    if (day := checked_day(before, "before")) is None:
        raise InvalidInput("before must be a date, such as 2027-01-31")
    where = sessions_where(check_labels(labels), period := Period.of(since, until, tz))
    where.add(f"last_active < {where.mark(limit := as_time(period.start_of(day)))} AND status <> 'damaged'")
    where.add("has_text = 1" if keep_spend else "TRUE")

    async def plan(catalogue: Catalogue) -> Pruning:
        old = await summaries(catalogue, f"WHERE {where} ORDER BY last_active, id", where.arguments)
        damaged = await summaries(catalogue, "WHERE status = 'damaged' ORDER BY id", [])
        return Pruning(old, {one.session: f"its age is unknown: {one.title}" for one in damaged})

    planned = await ask(store, plan, calls=True)
    if dry_run:
        return planned
    if planned.sessions and not confirm(planned):
        return Pruning([], planned.failed)
    done = Pruning([], planned.failed)
    until_time = limit if keep_spend else ""
    await remember(store, [r for one in planned.sessions for r in removals(one.session, one.fingerprint, until_time)])
    async with store.erasing_in_bulk():
        for count, one in enumerate(planned.sessions, 1):
            try:
                await (_erase_text if keep_spend else _remove)(store, one)
                done.sessions.append(one)
            except RlmlogError as error:
                done.failed[one.session] = str(error).partition("\n")[0]
            progress(count, len(planned.sessions))
    done.beyond_reach = await store.purge()  # Also with nothing to do, as the last run may have been killed.
    return done


async def _remove(store: Store, listed: Summary) -> None:
    async with await store.writer(listed.session) as writer:
        await _require_unchanged(store, listed)
        await remove_locked(store, listed.session, writer)


async def _erase_text(store: Store, listed: Summary) -> None:
    async def prepare() -> None:
        await _require_unchanged(store, listed)
        await remove_files(store, listed.session)

    await erase_all_text(store, listed.session, prepare)


async def _require_unchanged(store: Store, listed: Summary) -> None:
    heads = [await head_at(store, listed.session, seq) for seq in (listed.events, listed.events + 1)]
    if heads != [listed.head, None]:
        raise StoreError("it has changed since it was found to be old: run this again")
