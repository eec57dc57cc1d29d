import asyncio
import dataclasses
import datetime
import decimal
import resource
import uuid
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send

from rlmlog import Session, errors, open_store, redact, replay, verify
from rlmlog.adapters.frameworks import pool
from rlmlog.adapters.langgraph import Checkpointer
from support.graphs import Cipher, chat, thread

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Box:
    inside: object


SERDE = JsonPlusSerializer(allowed_msgpack_modules=[Box])


async def put(saver, name, **values):
    return await saver.aput(thread(name), {**empty_checkpoint(), "channel_values": values}, {}, {})


async def get(saver, name):
    return (await saver.aget_tuple(thread(name))).checkpoint["channel_values"]


TEXT = st.text(max_size=5) | st.sampled_from(["long " * 60, "\u2028\0"])
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    TEXT,
    st.binary(max_size=3),
    st.sampled_from([uuid.UUID(int=5), decimal.Decimal("1.50"), datetime.date(2020, 1, 2), {1}, {(1, 2): {3}}]),
    st.builds(HumanMessage, TEXT, id=st.none() | st.just("1")),
    st.builds(AIMessageChunk, TEXT),
    st.builds(AIMessage, TEXT, extra=st.just(1)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.builds(lambda items, times: items * times, st.lists(LEAVES, max_size=3), st.integers(10, 40)),
        st.tuples(inner),
        st.dictionaries(TEXT | st.integers(0, 3) | st.none(), inner, max_size=3),
        st.builds(Box, inner),
        st.builds(Send, st.just("node"), inner),
        st.builds(
            ToolMessage, TEXT, tool_call_id=st.just("c"), artifact=st.dictionaries(TEXT, st.binary() | st.uuids())
        ),
    ),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(VALUES, min_size=1, max_size=3))
async def test_values_come_back_as_langgraphs_own_serializer_returns_them(values):
    store = open_store("memory:")
    async with Checkpointer(store, serde=SERDE) as saver:
        for value in values:
            await put(saver, "t", value=value)
            async with Checkpointer(store, serde=SERDE) as fresh:
                found = [(await get(reader, "t"))["value"] for reader in (saver, fresh)]
            assert list(map(repr, found)) == [repr(SERDE.loads_typed(SERDE.dumps_typed(value)))] * 2
    await verify(store, "t")


async def test_lone_surrogates_stay_in_the_log_and_come_back_as_from_langgraphs_own_serializer(store):
    values = {"text": "\ud83d", "messages": [HumanMessage("a\udc00", id="1")], "box": {"k\ud83d": ["é\ud83d"]}}
    async with Checkpointer(store) as saver:
        await put(saver, "t", **values)
        assert await get(saver, "t") == {
            "text": "?",
            "messages": [HumanMessage("a?", id="1")],
            "box": {"k?": ["é?"]},
        }
    async with Session.open(store, "t") as session:
        assert [turn.text for turn in await session.context("root")] == ["a\udc00"]


@pytest.mark.parametrize("serde", [None, EncryptedSerializer(Cipher())], ids=["plain", "encrypted"])
@pytest.mark.parametrize("shape", [list, lambda items: {"files": dict(enumerate(items))}], ids=["list", "dict"])
async def test_an_edit_anywhere_in_a_long_value_stores_little(store, serde, shape):
    log, items, chance = store.directory("t").parent / "events.jsonl", [f"item {n}" for n in range(1500)], Random(1)
    async with Checkpointer(store, serde=serde) as saver:
        await put(saver, "t", value=shape(items))
        first = log.stat().st_size
        for step in range(12):
            at = 0 if step % 2 else chance.randrange(len(items))
            items[at : at + (step % 3 if shape is list else 1)] = [f"edit {step}"]
            await put(saver, "t", value=shape(items))
    async with Checkpointer(store, serde=serde) as saver:
        assert await get(saver, "t") == {"value": shape(items)}
    assert (log.stat().st_size - first) / 12 < first / 20


async def test_a_message_changed_in_place_is_saved_and_reads_share_nothing(store):
    message = AIMessage("First", id="1")
    async with Checkpointer(store) as saver:
        await put(saver, "t", messages=[message])
        message.additional_kwargs["seen"] = True
        await put(saver, "t", messages=[message])
        (await get(saver, "t"))["messages"][0].additional_kwargs.clear()
        assert await get(saver, "t") == {"messages": [message]}


@pytest.mark.parametrize("serde", [None, EncryptedSerializer(Cipher())], ids=["plain", "encrypted"])
async def test_a_change_deep_in_a_long_history_is_saved(store, serde):
    messages = [HumanMessage(f"m{n}", id=str(n), additional_kwargs={"n": 1}) for n in range(100)]
    async with Checkpointer(store, serde=serde) as saver:
        for value in (1, 1, 1, True, 1.0, 1):
            messages[40].additional_kwargs["n"] = value
            await put(saver, "t", messages=messages)
            assert repr(await get(saver, "t")) == repr({"messages": messages})


async def test_a_value_that_cannot_be_stored_is_refused_and_never_pickled(store):
    async with Checkpointer(store) as saver:
        await put(saver, "t", fine=1)
        with pytest.raises(TypeError, match="not msgpack serializable"):
            await put(saver, "t", messages=[HumanMessage("Kept", id="1"), object()])
        await put(saver, "t", other="x", messages=[HumanMessage("Kept", id="1")])
        assert (await get(saver, "t"))["messages"][0].text == "Kept"


async def test_an_encrypting_serializer_leaves_usage_but_no_text(store):
    log, sizes = store.directory("t").parent / "events.jsonl", []
    for _ in range(6):
        async with Checkpointer(store, serde=EncryptedSerializer(Cipher())) as saver:
            state = await chat(saver).ainvoke({"messages": "classified " * 200}, thread("t"))
        sizes.append(log.stat().st_size)
    assert len(state["messages"]) == 12
    assert "classified" not in log.read_text()
    assert sizes[5] - sizes[4] < 1.1 * (sizes[2] - sizes[1])
    assert (await replay(store, "t")).tree.total.input == 600


async def test_redaction_reaches_the_graphs_state(store):
    async with Checkpointer(store, serde=SERDE) as reader:
        async with Checkpointer(store, serde=SERDE) as saver:
            await put(saver, "t", messages=[HumanMessage("The password is hunter2222 today")], box=Box("hunter2222"))
        await get(reader, "t")
        await redact(store, "t", text=["hunter2222"])
        values = await get(reader, "t")
    assert "hunter2222" not in repr(values)
    assert values["messages"][0].text.endswith("today")


async def test_any_thread_id_works(store):
    names = [
        "a",
        "A",
        "../up",
        "",
        " ",
        "é\ud800\0",
        "x" * 5000,
        17,
        uuid.uuid4(),
        Checkpointer.session_id("A").lower(),
    ]
    async with Checkpointer(store) as saver:
        for index, name in enumerate(names):
            await put(saver, name, index=index)
        assert [(await get(saver, name))["index"] for name in names] == list(range(len(names)))
        assert {saved.config["configurable"]["thread_id"] async for saved in saver.alist(None)} == set(map(str, names))


async def test_a_deleted_thread_leaves_no_bytes_and_can_be_used_again(store, tmp_path):
    async with Checkpointer(store) as saver, Checkpointer(store) as other:
        await put(saver, "t", text="private")
        assert await get(other, "t") == {"text": "private"}
        await saver.adelete_thread("t")
        assert list((tmp_path / "store").iterdir()) == []
        await put(saver, "t", text="new")
        assert await get(other, "t") == {"text": "new"}


async def test_a_session_of_another_kind_is_left_alone(store):
    async with Session.open(store, "mine") as session:
        await session.record("root", "user", "Keep me")
    async with Checkpointer(store) as saver:
        await saver.adelete_thread("mine")
        with pytest.raises(errors.InvalidInput, match="another id"):
            await put(saver, "mine", value=1)
    assert (await replay(store, "mine")).seq == 2


async def test_two_savers_take_turns(location, monkeypatch):
    monkeypatch.setattr(pool, "REST_SECONDS", 0.02)
    async with Checkpointer(location) as one, Checkpointer(location) as two:
        for saver in (one, two, one, one, two):
            state = await chat(saver).ainvoke({"messages": "Next"}, thread("t"))
            await asyncio.sleep(0.05)
    assert len(state["messages"]) == 10


async def test_a_held_thread_can_be_read_and_a_write_is_refused_clearly(store, monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE_SECONDS", 0.05)
    async with Checkpointer(store) as saver:
        await put(saver, "t", value=1)
    async with Session.open(store, "t"), Checkpointer(store) as saver:
        assert await get(saver, "t") == {"value": 1}
        with pytest.raises(errors.SessionLocked):
            await put(saver, "t", value=2)


async def test_a_failed_write_is_reported_and_the_next_one_works(store, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with Checkpointer(store) as saver:
        await put(saver, "t", value="kept")
        with monkeypatch.context() as patch, pytest.raises(errors.StoreError, match="space"):
            patch.setattr(store.disk, "write", full)
            await put(saver, "t", value="lost")
        assert await get(saver, "t") == {"value": "kept"}
        await put(saver, "t", value="lost")
        assert await get(saver, "t") == {"value": "lost"}


async def test_thousands_of_threads_at_once_fit_a_small_descriptor_limit(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        async with Checkpointer(tmp_path / "a.db") as saver:
            await asyncio.gather(*(put(saver, number, value=number) for number in range(2000)))
            assert [(await get(saver, number))["value"] for number in range(0, 2000, 100)] == list(range(0, 2000, 100))
            await put(saver, "last", value=0)
            assert len(saver._pool._entries) <= 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
