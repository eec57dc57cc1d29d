"""A reader that is part-way through a log while a writer changes it."""

import asyncio
import contextlib

import pytest

from rlmlog import Session, errors, events, open_store, redact

pytestmark = pytest.mark.anyio


async def write(store, texts):
    async with Session.open(store, "s") as session:
        await asyncio.gather(*(session.record("root", "user", text) for text in texts))


async def read_around(store, change):
    async with contextlib.aclosing(events(store, "s")) as reading:
        first = await anext(reading)
        await change()
        return [first, *[event async for event in reading]]


async def test_a_repair_under_a_reader_is_not_taken_for_damage(tmp_path):
    async with open_store(tmp_path) as store:
        await write(store, ["kept", "x" * 100_000])
        log = tmp_path / "s/events.jsonl"
        log.write_bytes(log.read_bytes()[:-100])

        async def repair():
            for _ in range(3):
                await write(store, ["y" * 20_000])

        assert await read_around(store, repair) == [event async for event in events(store, "s")]


async def test_an_erasure_under_a_reader_is_not_taken_for_damage(location):
    async with open_store(location) as store:
        await write(store, ["x" * 1000] * 100 + ["hunter2"])
        found = await read_around(store, lambda: redact(store, "s", seq=[102]))
        assert [event.seq for event in found][:102] == list(range(1, 103))


async def test_a_reader_never_joins_two_sessions_that_had_the_same_id(location):
    async with open_store(location) as store:
        await write(store, ["old"] * 200)

        async def replace():
            async with await store.writer("s") as writer:
                await writer.remove()
            await write(store, ["new"] * 200)

        with contextlib.suppress(errors.SessionNotFound):
            assert {event.text for event in await read_around(store, replace)} == {"", "old"}
