"""Redacting, copying and forking, with a crash in each disk operation in turn."""

import contextlib
import itertools
from random import Random

import pytest

from rlmlog import Session, Usage, copy, events, redact
from rlmlog.runtime.audit.copying import fork
from rlmlog.runtime.audit.verification import verify
from rlmlog.stores import spool
from rlmlog.testkit.disk import Killed, SimulatedDisk
from rlmlog.testkit.plans import Crash
from rlmlog.testkit.process import store_on
from rlmlog.testkit.volume import Volume

pytestmark = pytest.mark.anyio


async def interrupted(command):
    """Gives the store as each crash of the command leaves it."""
    for at in itertools.count():
        for luck in range(6):
            volume, dice = Volume(), Random(f"{at} {luck}")
            async with Session.open(store_on(SimulatedDisk(volume, dice)), "s") as session:
                for text in ("first", "the password is hunter2", "last"):
                    await session.record("root", "assistant", text, usage=Usage(input=1))
            disk = SimulatedDisk(volume, dice, Crash(at))
            with contextlib.suppress(Killed):
                await command(store_on(disk))
            if luck:
                volume.root.lose_power(dice)
            yield store_on(SimulatedDisk(volume, dice))
        if not disk.dead:
            return


async def test_an_interrupted_redaction_loses_nothing_and_a_second_leaves_no_trace():
    async for store in interrupted(lambda store: redact(store, "s", text=["hunter2"])):
        assert (await verify(store, "s")).state.tree.total.input == 3
        await redact(store, "s", text=["hunter2"])
        files = [store.disk.read_file(store.file("s", name)) for name in store.disk.names(store.file("s"))]
        assert b"hunter2" not in b"".join(files)
        assert [event.text async for event in events(store, "s", after=2, limit=2)] == [
            "the password is [redacted]",
            "last",
        ]


async def test_an_interrupted_copy_can_be_made_again():
    async for store in interrupted(lambda store: copy(store, "s", store, "twin")):
        assert (await copy(store, "s", store, "twin")).head == (await verify(store, "s")).state.head


@pytest.mark.parametrize("part_bytes", [2**20, 500])
async def test_an_interrupted_fork_is_whole_or_absent(monkeypatch, part_bytes):
    monkeypatch.setattr(spool, "_PART_BYTES", part_bytes)
    async for store in interrupted(lambda store: fork(store, "s", "branch")):
        if not [lines async for lines in store.read("branch")]:
            await fork(store, "s", "branch")
        assert (await verify(store, "branch")).state.forked_from == "s"
