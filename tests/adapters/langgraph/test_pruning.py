import asyncio
import os
from typing import Annotated

import pytest
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import MessagesState
from langgraph.types import Command

from rlmlog import errors, open_store, redact, verify
from rlmlog.adapters.frameworks import pool
from rlmlog.adapters.langgraph import Checkpointer
from rlmlog.adapters.langgraph.thread import Thread
from rlmlog.runtime.log import reading
from support import postgres
from support.graphs import Cipher, chain, reply, review, thread

pytestmark = pytest.mark.anyio
server, url = postgres.server, postgres.url


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class State(MessagesState):
    page: str
    log: Annotated[list, DeltaChannel(extend)]
    often: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]


def browser(saver):
    def browse(state):
        turn = len(state["log"])
        page = f"page {turn}: {os.urandom(20_000).hex()}"
        return {"page": page, "log": [turn], "often": [turn], "messages": [reply(f"Read page {turn}, all of it.")]}

    return chain(browse, state=State, saver=saver)


async def browse(saver, turns, **options):
    for _ in range(turns):
        state = await browser(saver).ainvoke({"messages": "Next"}, thread("t"), **options)
    return state


async def stored(store, session="t"):
    return b"".join([line async for lines in store.read(session) for line in lines])


async def assert_pruning_frees_space(location, serde=None, **options):
    async with open_store(location) as store, Checkpointer(store, serde=serde) as saver:
        for turns in (7, 14):
            state = await browse(saver, 7, **options)
            before, size = (await verify(store, "t")).state, len(await stored(store))
            await saver.aprune(["t"])
            assert len(await stored(store)) < size - 5 * 40_000
            after = (await verify(store, "t")).state
            assert (after.tree, after.root.context) == (before.tree, before.root.context)
            assert (await browser(saver).aget_state(thread("t"))).values == state
            assert state["log"] == state["often"] == list(range(turns))
        await saver.aprune(["t"])
        assert (await verify(store, "t")).state.seq == after.seq


@pytest.mark.parametrize(
    ("location", "options"),
    [
        ("jsonl:{}", {}),
        ("sqlite:{}/a.db", {"durability": "exit"}),
        ("memory:", {"serde": EncryptedSerializer(Cipher())}),
    ],
)
async def test_pruning_frees_space_and_keeps_the_state_the_transcript_and_the_spend(location, options, tmp_path):
    await assert_pruning_frees_space(location.format(tmp_path), **options)


async def test_pruning_on_postgres(url):
    await assert_pruning_frees_space(url)


async def test_deleting_a_run_erases_only_what_no_other_needs(store):
    async with Checkpointer(store) as saver:
        for run in "abcd":
            state = await browser(saver).ainvoke({"messages": "Next"}, {**thread("t"), "metadata": {"run_id": run}})
        history = [one async for one in browser(saver).aget_state_history(thread("t"))]
        await saver.adelete_for_runs(["a", "b"])
        assert [one.values async for one in browser(saver).aget_state_history(thread("t"))] == [
            one.values for one in history if one.metadata["run_id"] in "cd"
        ]
    assert state["log"] == [0, 1, 2, 3]
    assert [b"page %d:" % turn in await stored(store) for turn in range(4)] == [False, True, True, True]


async def test_a_pruned_thread_resumes_in_its_subgraph_and_can_be_copied_and_redacted(store):
    async with Checkpointer(store) as saver:
        await review(saver, []).ainvoke({"messages": "Review hunter2222"}, thread("t"))
        await saver.aprune(["t"])
        await saver.acopy_thread("t", "copy")
    await redact(store, "t", text=["hunter2222"])
    async with Checkpointer(store) as saver:
        for name in ("t", "copy"):
            done = await review(saver, ran := []).ainvoke(Command(resume="yes"), thread(name))
            assert (ran, len(done["messages"]), "hunter2222" in repr(done)) == ([], 6, name == "copy")
            assert (await verify(store, name)).state.total.input == 6400


async def test_a_pruning_that_is_stopped_leaves_the_thread_whole_and_can_be_run_again(store, monkeypatch):
    def stop(*_):
        raise OSError(5, "Input/output error")

    async with Checkpointer(store) as saver:
        state = await browse(saver, 3)
        with monkeypatch.context() as patch, pytest.raises(errors.StoreError):
            patch.setattr(store.disk, "rename", stop)
            await saver.aprune(["t"])
    async with Checkpointer(store) as saver:
        assert (await browser(saver).aget_state(thread("t"))).values == state
        assert b"page 0:" in await stored(store)
        await saver.aprune(["t"])
    assert b"page 0:" not in await stored(store)


async def test_another_checkpointer_does_not_build_on_what_was_pruned(location, monkeypatch):
    monkeypatch.setattr(pool, "REST_SECONDS", 0.01)
    async with Checkpointer(location) as one, Checkpointer(location) as two:
        first = (await browse(one, 1))["page"]
        await browse(one, 2)
        await two.aprune(["t"])
        await browser(one).aupdate_state(thread("t"), {"page": first})
        assert (await browser(two).aget_state(thread("t"))).values["page"] == first


async def test_a_read_that_overlaps_a_pruning_does_not_build_on_what_it_erased(store):
    async with Checkpointer(store) as saver:
        first = (await browse(saver, 1))["page"]
        await browse(saver, 2)
        old = [event async for event in reading.events(store, "t")]
        await saver.aprune(["t"])
    view = Thread()
    for event in old + [event async for event in reading.events(store, "t", after=len(old))]:
        view.apply(event)
    (draft := view.draft(saver.serde)).add(first)
    assert draft.nodes == [["value", first]]


async def test_a_thread_can_be_pruned_while_it_runs(store):
    async with Checkpointer(store) as saver:
        running = asyncio.create_task(browse(saver, 8))
        while not running.done():
            await saver.aprune(["t"])
            await asyncio.sleep(0.002)
        assert (await browser(saver).aget_state(thread("t"))).values == await running
        assert (await running)["log"] == list(range(8))
    assert (await verify(store, "t")).state.total.input == 800
