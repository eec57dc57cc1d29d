import asyncio
import os
import sys

import pytest

from rlmlog import open_store, redact, verify
from rlmlog.adapters.frameworks import pool, transcript
from rlmlog.adapters.frameworks.data_shapes import FrameworkData
from rlmlog.adapters.frameworks.view import View
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.summaries import SUMMARIES
from rlmlog.stores import doorbell

pytestmark = pytest.mark.anyio
rings = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")

WORKER = """
import asyncio, sys
from rlmlog.adapters.frameworks import pool, transcript
from rlmlog.adapters.frameworks.data_shapes import FrameworkData
from rlmlog.adapters.frameworks.view import View

class Notes(View):
    FRAMEWORK = FrameworkData("notes")

async def main():
    pool.REST_SECONDS = 600
    notes = pool.Pool(sys.argv[1], Notes)
    while text := (await asyncio.to_thread(sys.stdin.readline)).strip():
        await notes.write("c", lambda _, journal: transcript.say(journal, journal.state.root, "user", text))
        print(flush=True)
    await notes.close()

asyncio.run(main())
"""


class Notes(View):
    FRAMEWORK = FrameworkData("notes")


@pytest.fixture(params=["jsonl:{}/store", "sqlite:{}/a.db"])
def location(request, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "REST_SECONDS", 600)  # No lock is given up just because time has passed.
    return request.param.format(tmp_path)


@pytest.fixture
async def opened(location):
    pools = []

    def open_pool():
        pools.append(made := pool.Pool(location, Notes))
        made.use_running_loop()
        return made

    yield open_pool
    for each in pools:
        await each.close()


async def say(notes, text):
    def rule(_, journal):
        yield from transcript.say(journal, journal.state.root, "user", text)

    await notes.write("c", rule)


async def said(notes):
    return await notes.read("c", lambda view: list(view.texts.values()))


@rings
async def test_two_processes_take_turns_without_waiting_or_replaying(location, opened, monkeypatch):
    notes, pipe = opened(), asyncio.subprocess.PIPE
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, location, stdin=pipe, stdout=pipe)
    try:
        for number in range(0, 20, 2):
            await say(notes, str(number))
            monkeypatch.setattr(Journal, "open", None)
            worker.stdin.write(b"%d\n" % (number + 1))
            assert await worker.stdout.readline()
    finally:
        worker.stdin.close()
        await worker.wait()
    assert await said(notes) == list(map(str, range(20)))
    assert (await verify(notes.store, "c")).state.seq == 22


@rings
async def test_a_lone_writer_keeps_its_lock(opened):
    notes = opened()
    await say(notes, "One")
    writers = list(notes.store.writers)
    await asyncio.sleep(0.05)
    await say(notes, "Two")
    assert list(notes.store.writers) == writers != []


@rings
async def test_a_forked_child_does_not_keep_the_bell():
    bell, (started, starting), (waiting, done) = doorbell.Doorbell(str(os.getpid()), "c"), os.pipe(), os.pipe()
    assert bell.listen(lambda: None)
    if not (child := os.fork()):
        os.write(starting, b".")
        os._exit(len(os.read(waiting, 1)))
    os.read(started, 1)
    bell.close()
    answered = bell.ring()
    os.write(done, b".")
    os.waitpid(child, 0)
    for descriptor in (started, starting, waiting, done):
        os.close(descriptor)
    assert not answered


async def test_writers_that_cannot_ring_give_the_lock_up_by_themselves(opened, monkeypatch):
    monkeypatch.setattr(doorbell, "_HAS_ABSTRACT_SOCKETS", False)
    for number, notes in enumerate([opened(), opened()] * 3):
        await say(notes, str(number))
    assert await said(notes) == list("012345")


async def test_writers_that_never_rest_all_get_through(opened):
    async def many(notes, name):
        for number in range(30):
            await say(notes, f"{name}{number}")

    pools = [opened() for _ in range(3)]
    await asyncio.gather(*(many(notes, f"{at}{name}") for at, notes in enumerate(pools) for name in "ab"))
    assert len(set(await said(pools[0]))) == 180
    await verify(pools[0].store, "c")


async def test_a_writer_sees_what_was_erased_or_removed_while_it_was_away(opened):
    one, other = opened(), opened()
    await say(one, "hunter2222")
    await say(other, "Two")
    await other.close()
    await redact(one.store, "c", text=["hunter2222"])
    await say(one, "Three")
    assert await said(one) == ["[redacted]", "Two", "Three"]
    await (other := opened()).remove("c")
    await say(other, "Anew")
    await say(one, "Again")
    assert await said(one) == ["Anew", "Again"]
    await verify(one.store, "c")


async def test_a_large_trees_summary_waits_until_closing(location, opened):
    def spawn(_, journal):
        for _ in range(200):
            yield from transcript.spawn(journal, journal.state.root, "child")

    one, other = opened(), opened()
    await one.write("c", spawn)
    for notes in (other, one, other, one):
        await say(notes, "Next")
    await say(other, "Last")
    await other._release(other._entries["c"])
    assert await other.store.sessions() == {"c": None}
    await other.close()
    async with open_store(location) as store:
        assert SUMMARIES.unpack((await store.sessions())["c"]).agents == 201
