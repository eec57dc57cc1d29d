import asyncio
import functools
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmlog import Session, errors, sessions
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import Scan
from rlmlog.testkit import strategies
from rlmlog.testkit.disk import SimulatedDisk
from rlmlog.testkit.process import store_on
from rlmlog.testkit.steps import perform, random_step
from rlmlog.testkit.virtual_time import SeededClock
from rlmlog.testkit.volume import Volume

pytestmark = pytest.mark.usefixtures("no_live_writer")
TYPED = (errors.DamagedLog, errors.NewerFormat)


def store_with(log):
    store = store_on(SimulatedDisk(Volume(), Random(0)))
    store.disk.make_directories(store.file("s"))
    store.disk.write_file(store.file("s", "events.jsonl"), log)
    return store


def log_of(store):
    return store.disk.read_file(store.file("s", "events.jsonl"))


async def read(store):
    scan = Scan(store, "s")
    return [event async for batch, _ in scan.batches() for event in batch], scan.tail


@functools.cache
def sound_log(steps):
    async def write():
        store, dice = store_with(b""), Random(steps)
        async with Session.open(store, "s", clock=SeededClock(dice)) as session:
            for _ in range(steps):
                await asyncio.gather(*(perform(session, random_step(dice)) for _ in range(2)))
        return log_of(store), (await read(store))[0]

    return asyncio.run(write())


async def check(original, written, log):
    store = store_with(log)
    assert len(await sessions(store)) <= 1
    try:
        found, tail = await read(store)
    except TYPED:
        for attempt in (verify, Session.open):
            with pytest.raises(TYPED):
                await attempt(store, "s")
        assert log_of(store) == log
        return
    assert found == written[: len(found)] and not (found and found[-1].more)
    # Only whole lines can go from the end unnoticed. `verify --head` is the check for that.
    assert tail or b"".join(log.split()) == b"".join(b"".join(original.splitlines()[: len(found)]).split())
    async with Session.open(store, "s") as session:
        last = await session.record("root", "user", "later")
    assert (await verify(store, "s")).state.seq == last
    after, _ = await read(store)
    assert after[: len(found)] == found
    assert any(getattr(event, "torn_bytes", 0) for event in after) == bool(tail)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.sampled_from([1, 4, 30]), st.data())
def test_damaged_bytes_give_a_typed_error_or_a_reported_prefix(steps, data):
    original, written = sound_log(steps)
    asyncio.run(check(original, written, data.draw(strategies.damaged(original))))


def test_no_single_flipped_byte_goes_unnoticed():
    original, written = sound_log(1)

    async def flip_each():
        for at, byte in enumerate(original):
            await check(original, written, original[:at] + bytes([byte ^ 1 << at % 8]) + original[at + 1 :])

    asyncio.run(flip_each())
