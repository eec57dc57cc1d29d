"""Keeping a store to its latest days."""

from collections.abc import Callable, Mapping
from datetime import date

from msgspec import Struct

from rlmlog.adapters.operations.agent_files import remove_files
from rlmlog.adapters.operations.removing import pruned_history, removals, remove_locked
from rlmlog.adapters.operations.spend import usage
from rlmlog.core.errors import InvalidInput, RlmlogError, StoreError
from rlmlog.core.ports.catalogue import Catalogue
from rlmlog.core.ports.store import Store
from rlmlog.core.progress import Progress, no_progress
from rlmlog.core.text import check_labels
from rlmlog.core.usage import NOTHING, Usage, total
from rlmlog.runtime.audit.ledger import remember
from rlmlog.runtime.audit.redaction import erase_all_text
from rlmlog.runtime.catalogue.days import Day, Period, Zone, as_time, checked_day
from rlmlog.runtime.catalogue.listing import sessions_where, summaries
from rlmlog.runtime.catalogue.refreshing import ask_afresh
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.log.summaries import Summary
from rlmlog.runtime.log.tails import require_whole


class Pruning(Struct):
    sessions: list[Summary]
    """Those that were pruned, or would be, as they were. The oldest is first."""
    failed: dict[str, str] = {}
    """Why each of these is still there, though it is or may be old enough."""
    beyond_reach: str = ""
    """Where the store's server keeps old copies that rlmlog cannot remove."""
    total: Usage = NOTHING
    """What they add to the store's spend, in which no call counts twice."""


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
    wanted, period = check_labels(labels), Period.of(since, until, tz)
    limit, last_active = as_time(period.start_of(day)), dict[str, str]()

    async def plan(catalogue: Catalogue) -> Pruning:
        where = sessions_where(catalogue, wanted, period)
        where.add(f"last_active < {where.mark(limit)} AND damage = ''")
        where.add("has_text = 1" if keep_spend else "TRUE")
        old = await summaries(catalogue, f"WHERE {where} ORDER BY last_active, id", where.arguments)
        query = f"SELECT id, last_active FROM @.sessions WHERE {where}"
        last_active.update(await catalogue.query(query, *where.arguments))
        damaged = await catalogue.query("SELECT id, damage FROM @.sessions WHERE damage <> '' ORDER BY id")
        return Pruning(old, {session: f"its age is unknown, as it is damaged: {why}" for session, why in damaged})

    planned = await ask_afresh(store, plan, calls=True)
    bills = {row.group["session"]: row.usage for row in (await usage(store)).rows} if planned.sessions else {}
    planned.total = total(bills.get(one.session, NOTHING) for one in planned.sessions)
    if dry_run:
        return planned
    if planned.sessions and not confirm(planned):
        return Pruning([], planned.failed)
    done = Pruning([], planned.failed)
    records = []
    for one in planned.sessions:
        records += removals(one.session, one.fingerprint, min(limit, one.updated_at) if keep_spend else "")
        records += pruned_history(one.session, one.fingerprint, last_active.get(one.session, ""))
    await remember(store, records)
    async with store.erasing_in_bulk():
        for count, one in enumerate(planned.sessions, 1):
            try:
                await (_erase_text if keep_spend else _remove)(store, one)
                done.sessions.append(one)
            except RlmlogError as error:
                done.failed[one.session] = str(error).partition("\n")[0]
            progress(count, len(planned.sessions))
    done.total = total(bills.get(one.session, NOTHING) for one in done.sessions)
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

    require_whole(listed.session, await replay(store, listed.session, cache=False))  # A writer would cut it short.
    await erase_all_text(store, listed.session, prepare)


async def _require_unchanged(store: Store, listed: Summary) -> None:
    """Every event is checked, as a session that proves damaged may be younger than it seems."""
    require_whole(listed.session, state := await replay(store, listed.session, cache=False))
    if state.head != listed.head:
        raise StoreError("it has changed since it was found to be old: run this again")
