"""Reading a whole session into memory, for an export."""

from contextlib import aclosing, suppress

from rlmlog.core.errors import DamagedLog, StoreError
from rlmlog.core.events import Event
from rlmlog.core.ports.store import Store
from rlmlog.projections.timeline import Timeline
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log import reading
from rlmlog.stores.threads import in_thread


async def read_timeline(store: Store, session: str) -> Timeline:
    """The events that verify. Raises `DamagedLog` only if there are none."""
    damage = state = None
    try:
        state = (await verify(store, session)).state
        last = state.seq
    except DamagedLog as found:
        damage, last = found, found.seq - 1
    events: list[Event] = []
    with suppress(DamagedLog):
        async with aclosing(reading.events(store, session, limit=max(last, 1))) as stored:
            async for event in stored:
                events.append(event)
    del events[last:]
    if damage and not events:
        raise damage
    if state and (not events or events[-1].hash != state.head):
        raise StoreError(f"session {session} did not read back as it verified: run rlmlog verify {session}")
    timeline = await in_thread(lambda: Timeline(session, events, damage), abandon=True)
    timeline.state.tail = state.tail if state else None
    return timeline
