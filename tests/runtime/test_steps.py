"""A step runs once."""

import asyncio
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import anyio
import msgspec
import pydantic
import pytest

import rlmlog
from rlmlog import Session, blocking, errors

pytestmark = pytest.mark.anyio


@dataclass
class Receipt:
    amount: Decimal
    at: datetime
    scan: bytes


class Order(pydantic.BaseModel):
    lines: dict[int, str]
    photo: bytes


class Row(msgspec.Struct):
    cells: tuple[int, ...]


RECEIPT = Receipt(Decimal("9.90"), datetime(2027, 1, 2, tzinfo=UTC), b"\xff\x00")


@pytest.fixture(params=["jsonl:{}", "sqlite:{}/agents.db"])
async def store(request, tmp_path):
    async with rlmlog.open_store(request.param.format(tmp_path)) as store:
        yield store


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Receipt, RECEIPT),
        ("list[Receipt | Order]", [RECEIPT, Order(lines={1: "tea"}, photo=b"\xfe")]),
        (Row | None, Row((1, 2))),
        (tuple[set[int], bytes], ({1}, b"a")),
        (None, None),
        ("typing.Any", {"a": [b"\x00", 10**30, "\ud83d"]}),
    ],
)
async def test_a_result_comes_back_as_its_annotation_types_it(store, kind, value):
    calls = []

    def work(number, *, word):
        calls.append((number, word))
        return value

    work.__annotations__ = {} if kind == "typing.Any" else {"number": "NotImported", "return": kind}
    for _ in range(2):
        async with Session.open(store, "s") as session:
            results = await asyncio.gather(*(session.step("x", partial(work, 1), word="w") for _ in range(2)))
            assert results == [value, value]
    assert calls == [(1, "w")]
    assert b"pickle" not in (await rlmlog.export(store, "s", "atif")).content


@pytest.mark.parametrize("ending", [ConnectionError("no answer"), asyncio.CancelledError()])
async def test_a_step_without_a_result_runs_again_only_if_told_to(store, ending):
    async def breaks():
        raise ending

    async with Session.open(store, "s") as session:
        with pytest.raises(type(ending)):
            await session.step("pay", breaks)
    async with Session.open(store, "s") as session:
        with pytest.raises(errors.OutcomeUnknown, match=r"no answer|cut off"):
            await session.step("pay", lambda: 1)
        assert await session.step("pay", lambda: 2, retry=True) == 2
        assert await session.step("pay", lambda: 3) == 2


async def test_a_thread_that_outlasts_its_cancelled_caller_keeps_its_result(store):
    async with Session.open(store, "s") as session:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.step("pay", lambda: time.sleep(0.3) or "paid"), 0.1)
        assert await session.step("pay", lambda: "again") == "paid"


async def test_that_result_is_kept_also_if_an_anyio_scope_cancels_the_whole_block(store):
    def pay(scope, loop):
        loop.call_soon_threadsafe(scope.cancel)
        time.sleep(0.05)
        return "paid " * 100_000  # Too large to be written on the event loop.

    with anyio.CancelScope() as scope:
        async with Session.open(store, "s") as session:
            await session.step("pay", pay, scope, asyncio.get_running_loop())
    async with Session.open(store, "s") as session:
        assert scope.cancelled_caught and (await session.step("pay", str)).startswith("paid")


async def test_a_type_that_cannot_be_kept_is_refused_before_the_step_has_effects(store):
    def connect() -> threading.Thread:
        pytest.fail("it ran")

    async with Session.open(store, "s") as session:
        with pytest.raises(errors.InvalidInput, match="nothing is pickled"):
            await session.step("x", connect)
        with pytest.raises(errors.InvalidInput, match=r"ran and returned <object"):
            await session.step("x", lambda: object())
        with pytest.raises(errors.InvalidInput, match="would wait for itself"):
            await session.step("y", lambda: session.step("y", int))


async def test_a_result_that_does_not_fit_is_kept_and_one_that_is_erased_is_not_made_again(store):
    async with Session.open(store, "s") as session:
        with pytest.raises(errors.InvalidInput, match="is recorded"):
            await session.step("x", lambda: "card 4111", returns=int)
        assert await session.step("x", lambda: "again") == "card 4111"
    await rlmlog.redact(store, "s", seq=3)
    async with Session.open(store, "s") as session:
        with pytest.raises(errors.InvalidInput, match="erased"):
            await session.step("x", lambda: "again")


def test_a_blocking_step_runs_in_the_callers_thread(tmp_path):
    with blocking.open_store(tmp_path) as store, blocking.Session.open(store, "s") as session:
        assert session.step("outer", lambda: session.step("inner", threading.get_ident)) == threading.get_ident()
        with pytest.raises(ZeroDivisionError):
            session.step("bad", lambda: 1 / 0)
        with pytest.raises(errors.OutcomeUnknown):
            session.step("bad", int)
        with pytest.raises(errors.InvalidInput, match="would wait for itself"):
            session.step("same", lambda: session.step("same", int))
        with pytest.raises(RuntimeError, match="StopIteration"):
            session.step("empty", next, iter([]))


async def test_a_thread_that_raises_stop_iteration_ends_its_step(store):
    async with Session.open(store, "s") as session:
        with pytest.raises(RuntimeError, match="StopIteration"):
            await session.step("empty", next, iter([]))


class Aliased(pydantic.BaseModel, strict=True):
    cents: int = pydantic.Field(0, validation_alias="amount", serialization_alias="total")
    at: tuple[datetime, ...] = ()


class Hidden(pydantic.BaseModel):
    token: pydantic.SecretStr


@dataclass
class Scaled:
    cents: int

    def __post_init__(self):
        self.cents *= 100


async def test_a_value_comes_back_as_it_was_or_the_step_says_so(store):
    async with Session.open(store, "s") as session:
        value = Aliased(amount=990, at=(RECEIPT.at,))
        assert await session.step("aliased", lambda: value, returns=Aliased) == value
        assert await session.step("loose", lambda: {"a": (Decimal(1),)}, returns=dict) == {"a": ["1"]}
        for value in (Hidden(token="abc"), Scaled(5)):
            with pytest.raises(errors.InvalidInput, match="comes back as"):
                await session.step(type(value).__name__, lambda value=value: value, returns=type(value))


async def test_many_blocking_steps_run_at_once(store):
    everyone = threading.Barrier(64, timeout=30)
    async with Session.open(store, "s") as session:
        assert sorted(await asyncio.gather(*(session.step(str(n), everyone.wait) for n in range(64)))) == [*range(64)]
