import asyncio

import pytest

from rlmlog import Session, open_store, replay
from rlmlog.runtime.log.priority import Priority, at_priority


@pytest.mark.anyio
async def test_a_read_waits_for_work_of_a_higher_priority_and_for_no_other():
    async def read(priority):
        with at_priority(priority):
            return await replay(store, "s", cache=False)

    async with open_store("memory:") as store:
        async with Session.open(store, "s") as session:
            await session.record("root", "user", "Hello.")
        spare, alike = asyncio.create_task(read(Priority.SPARE)), asyncio.create_task(read(Priority.LONG))
        plain = asyncio.create_task(replay(store, "s", cache=False))
        with at_priority(Priority.LONG):
            await asyncio.gather(alike, plain)
            await asyncio.wait([spare], timeout=0.05)
            assert not spare.done()
        assert (await spare).seq == plain.result().seq
