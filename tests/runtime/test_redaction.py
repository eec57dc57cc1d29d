from base64 import b64encode

import pytest

from rlmlog import Session, redact
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT, Body, Custom, ModelCalled
from rlmlog.errors import TextRemains
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.memory import MemoryStore

pytestmark = pytest.mark.anyio


async def holding(*values):
    store = MemoryStore()
    async with Session.open(store, "s"):
        pass
    async with await Journal.open(store, "s") as journal:
        events = [Custom(agent=ROOT, kind="note", body=Body(data={"value": [value]})) for value in values]
        await journal.commit(events)
    return store, events


async def remains(store, *texts):
    with pytest.raises(TextRemains) as raised:
        await redact(store, "s", text=texts)
    return raised.value.redaction


async def test_text_that_stays_as_a_number_or_in_base64_is_reported():
    encoded = [b64encode(b"x" * offset + b"swordfish!!").decode() for offset in range(3)]
    store, events = await holding(*encoded, 4711, 14711, "plain")
    hiding = [event.seq for event in events[:4]]
    assert (await remains(store, "swordfish", "4711")).in_data == hiding
    assert (await redact(store, "s", text=["swordfish", "4711"], seq=hiding)).in_data == []


async def test_a_time_or_a_field_name_is_not_taken_for_the_text():
    store, (event,) = await holding("anything")
    assert (await redact(store, "s", text=[event.at[:4], "synced"])).in_facts == []
    assert (await remains(store, "note")).in_facts == [event.seq]


async def test_a_frameworks_session_is_redacted_but_keeps_its_structure():
    store, (event,) = await holding("swordfish")
    saved = Custom(agent=ROOT, kind="langgraph.writes", body=Body(data={"first": 0, "nodes": [["list", None, 0]]}))
    async with await Journal.open(store, "s") as journal:
        await journal.commit([saved, ModelCalled(agent=ROOT, model="m", purpose="turn")])
    found = await redact(store, "s", text=["swordfish"])
    assert (found.events, found.requests) == ([event.seq], [])
    for word in ("list", "first"):
        with pytest.raises(InvalidInput, match=f"event {saved.seq} needs that text"):
            await redact(store, "s", text=[word])
