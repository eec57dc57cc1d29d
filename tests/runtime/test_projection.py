from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from rlmlog import Projection, Session, errors, open_store, redact
from rlmlog.core.events import Message

pytestmark = pytest.mark.anyio


@dataclass
class Refund:
    KIND = "refund.v1"
    amount: Decimal
    day: date
    lines: dict[int, str]


def refund(amount):
    return Refund(Decimal(amount), date(2026, 1, 2), {1: "book"})


def collecting(event_type, state=(), after=0):
    projection = Projection(state, after=after)
    projection.on(event_type)(lambda found, value, event: (*found, value))
    return projection


@pytest.fixture
async def store():
    store = open_store("memory:")
    async with Session.open(store, "s") as session:
        await session.publish("root", refund("1.10"))
        await session.record("root", "user", "Thanks")
        await session.publish("root", refund("2.20"))
    return store


async def test_typed_events_come_back_as_they_were_published(store):
    assert await collecting(Refund).catch_up(store, "s") == (refund("1.10"), refund("2.20"))
    assert [message.text for message in await collecting(Message).catch_up(store, "s")] == ["Thanks"]


async def test_a_fold_stops_at_any_seq_and_carries_on_from_it(store):
    for seq in range(5):
        early = collecting(Refund)
        await early.catch_up(store, "s", at=seq)
        later = collecting(Refund, early.state, early.seq)
        assert early.seq == seq
        assert await later.catch_up(store, "s") == await later.catch_up(store, "s") == (refund("1.10"), refund("2.20"))


async def test_a_skipped_event_is_refused_and_a_repeated_one_ignored(store):
    async with Session.open(store, "s") as session:
        first, second, _, fourth = [event async for event in session.events()]
    projection = collecting(Refund)
    assert [len(projection.apply(event)) for event in (first, second, second)] == [0, 1, 1]
    with pytest.raises(errors.InvalidInput, match="after=2"):
        projection.apply(fourth)


async def test_an_event_that_no_longer_fits_its_type_is_named(store):
    @dataclass
    class Changed:
        KIND = "refund.v1"
        reason: str

    with pytest.raises(errors.InvalidInput, match=r"event 2 does not fit Changed.*reason"):
        await collecting(Changed).catch_up(store, "s")


async def test_erased_events_are_passed_over(store):
    await redact(store, "s", seq=[2])
    assert await collecting(Refund).catch_up(store, "s") == (refund("2.20"),)
