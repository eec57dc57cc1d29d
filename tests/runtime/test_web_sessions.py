"""What a web service needs of a session."""

import asyncio
from decimal import Decimal

import anthropic
import openai
import pytest
from google.genai import types as google

import rlmlog
from rlmlog import Session, ToolCall, Usage, errors
from support.commands import rlmlog as command
from support.commands import rlmlog_json

pytestmark = pytest.mark.anyio
REFUND = [ToolCall("c1", "refund")]


@pytest.fixture
async def store(tmp_path):
    async with rlmlog.open_store(tmp_path) as store:
        yield store


async def texts(store):
    return [turn.text[:15] for turn in await rlmlog.context(store, "s")]


async def test_a_tool_call_waits_through_clean_closes_and_through_errors_that_did_not_make_it(store):
    async with Session.open(store, "s") as session:
        await session.record("root", "assistant", "May I?", tool_calls=REFUND)
    with pytest.raises(KeyError):
        async with Session.open(store, "s"):
            raise KeyError
    assert (await rlmlog.replay(store, "s")).status == "waiting"
    async with Session.open(store, "s") as session:
        await session.tool_result("root", "c1", "Refunded.")
    assert await texts(store) == ["May I?", "Refunded."]


@pytest.mark.parametrize("has_moved_on", [False, True])
async def test_a_late_result_replaces_an_unknown_one_until_the_model_has_read_that(store, has_moved_on):
    with pytest.raises(KeyError):
        async with Session.open(store, "s") as session:
            await session.record("root", "assistant", "On it.", tool_calls=REFUND)
            raise KeyError
    async with Session.open(store, "s") as session:
        assert await texts(store) == ["On it.", "outcome unknown"]
        if has_moved_on:
            await session.record("root", "assistant", "Sorry.")
            with pytest.raises(errors.InvalidInput, match="no open tool call"):
                await session.tool_result("root", "c1", "Refunded.")
        else:
            assert len({await session.tool_result("root", "c1", "Refunded.", key="k") for _ in range(2)}) == 1
            assert await texts(store) == ["On it.", "Refunded."]
    await rlmlog.verify(store, "s")
    assert (b"Refunded" in (await rlmlog.export(store, "s", "atif")).content) != has_moved_on


async def test_a_writer_can_wait_its_turn_and_need_not_create(store):
    with pytest.raises(errors.SessionNotFound):
        await Session.open(store, "s", create=False)
    assert await rlmlog.sessions(store) == []
    first = await Session.open(store, "s")
    with pytest.raises(errors.SessionLocked):
        await Session.open(store, "s", wait=0.02)
    second = asyncio.ensure_future(Session.open(store, "s", wait=30, create=False))
    await first.record("root", "user", "one")
    await first.close()
    async with await second as session:
        assert len(await session.context("root")) == 1


async def test_labels_list_sessions_add_up_spend_and_can_be_erased(store, tmp_path):
    for name, user, tokens in [("a", "auth0|1", 1), ("b", "auth0|2", 20), ("c", "auth0|1", 300)]:
        async with Session.open(store, name, labels={"user": user}) as session:
            await session.spend("root", Usage(tokens, cost_usd=1))
    await (await Session.open(store, "a", labels={"plan": "free"})).close()
    mine = {"user": "auth0|1"}
    assert [one.session for one in await rlmlog.sessions(store, labels=mine, limit=20)] == ["a", "c"]
    assert (await rlmlog.usage(store, labels=mine)).total.input == 301
    rows = rlmlog_json("usage", "--by", "label:user", "--store", tmp_path)["rows"]
    assert [(row["label:user"], row["input"]) for row in rows] == [("auth0|1", 301), ("auth0|2", 20)]
    (listed,) = rlmlog_json("ls", "--label", "plan=free", "--store", tmp_path)
    assert listed["labels"] == {"user": "auth0|1", "plan": "free"}
    await rlmlog.redact(store, "b", text="auth0|2")
    assert await rlmlog.sessions(store, labels={"user": "auth0|2"}) == []
    with pytest.raises(errors.InvalidInput, match="label user"):
        await Session.open(store, "a", labels={"user": 7})


@pytest.mark.parametrize(
    ("method", "arguments", "given", "other"),
    [
        ("record", ("root", "assistant", "x"), {"usage": Usage(1)}, {"usage": Usage(2)}),
        ("record", ("root", "assistant", "x"), {"usage": Usage(1)}, {"usage": None}),
        ("record", ("root", "assistant", "x"), {"data": {"a": (b"1",)}}, {"data": {"a": [b"2"]}}),
        ("record", ("root", "assistant", "x"), {"tool_calls": REFUND}, {"tool_calls": ()}),
        ("spend", ("root", Usage(1)), {"model": "openai/gpt-4o"}, {"model": "openai/gpt-4o-mini"}),
        ("spend", ("root",), {"usage": Usage(cost_usd="0.1")}, {"usage": Usage(cost_usd="0.2")}),
        ("emit", ("root", "k"), {"data": {1: 2}}, {"data": None}),
        ("send", (), {"sender": "a", "receiver": "root", "text": "x"}, {"sender": "b"}),
        ("send", (), {"sender": "a", "receiver": "root", "text": "x"}, {"sender": None}),
        ("delete", (), {"agent": "a"}, {"agent": "b"}),
    ],
)
async def test_a_key_is_only_for_the_same_call(store, method, arguments, given, other):
    results = []
    for _ in range(2):
        async with Session.open(store, "s") as session:
            for name in "ab":
                await session.spawn("root", "task", name=name, key=name)
            results.append(await getattr(session, method)(*arguments, **given, key="k"))
            with pytest.raises(errors.InvalidInput, match="already used"):
                await getattr(session, method)(*arguments, **given | other, key="k")
    assert results[0] == results[1]


async def test_bytes_come_back_as_bytes_through_erasure_and_copies(store, tmp_path):
    data = {"secret name": [b"\xff\x00", "/wA=", {"deep": b"holds a secret"}], "odd": "\ud83d\\"}
    async with Session.open(store, "s") as session:
        await session.record("root", "user", "a file", data=data)
        await session.emit("root", "blob", b"")
        assert (await session.context("root"))[0].data == data
    await rlmlog.fork(store, "s", "t")
    assert [event.body.data async for event in rlmlog.events(store, "t", after=1, limit=2)] == [data, b""]
    for arguments in (["replay"], ["view", "-o", tmp_path / "page.html"], ["verify"]):
        command(*arguments, "s", "--store", tmp_path)
    with pytest.raises(errors.TextRemains):
        await rlmlog.redact(store, "s", text="secret")
    (erased,) = [event async for event in rlmlog.events(store, "s", after=1, limit=1)]
    assert erased.body.data["[redacted] name"] == data["secret name"]


CHAT = openai.types.CompletionUsage(
    prompt_tokens=1000, completion_tokens=100, total_tokens=1100, prompt_tokens_details={"cached_tokens": 400}
)
HOURLY = {"ephemeral_1h_input_tokens": 1000, "ephemeral_5m_input_tokens": 0}


@pytest.mark.parametrize(
    ("given", "model", "expected"),
    [
        (CHAT, "gpt-4o-mini", Usage(600, 100, 400, 0, Decimal("0.00018"))),
        ({"usage": CHAT.to_dict(), "service_tier": "flex"}, "gpt-5", Usage(600, 100, 400, 0, Decimal("0.0009"))),
        (
            anthropic.types.Usage(
                input_tokens=10, output_tokens=0, cache_creation_input_tokens=1000, cache_creation=HOURLY
            ),
            "claude-sonnet-4-6",
            Usage(10, 0, 0, 1000, Decimal("0.00603")),
        ),
        (
            google.GenerateContentResponseUsageMetadata(
                prompt_token_count=1000, thoughts_token_count=100, total_token_count=1100
            ),
            "gemini-3.5-flash",
            Usage(1000, 100, 0, 0, Decimal("0.0024")),
        ),
        (
            {"inputTokens": 10, "outputTokens": 1, "cacheReadInputTokens": 100, "totalTokens": 111},
            "claude-sonnet-4-6",
            Usage(10, 1, 100, 0, Decimal("0.000075")),
        ),
        ({**CHAT.to_dict(), "new_fee": 3}, "gpt-4o-mini", Usage(600, 100, 400, 0, Decimal("0.00018"), False)),
        (None, "gpt-4o-mini", Usage(complete=False)),
    ],
)
@pytest.mark.parametrize("way", ["record", "call"])
async def test_a_vendors_usage_is_billed_on_its_terms(store, given, model, expected, way):
    async with Session.open(store, "s") as session:
        if way == "record":
            await session.record("root", "assistant", "Hi", usage=Usage.of(given), model=model)
        else:
            async with session.call(model=model) as call:
                assert not (await session.tree()).total.complete
                call.reply("Hi", usage=Usage.of(given))
    assert ((await rlmlog.verify(store, "s")).state.total, await texts(store)) == (expected, ["Hi"])


async def test_a_call_that_raises_has_unknown_usage_and_a_spent_budget_refuses_one(store):
    async with Session.open(store, "s", model="openai/gpt-4o-mini", max_total_tokens=10) as session:
        with pytest.raises(TimeoutError):
            async with session.call():
                raise TimeoutError
        async with session.call(purpose="title") as call:
            call.reply("A title", usage=Usage(10, 1))
        with pytest.raises(errors.LimitReached):
            async with session.call():
                pytest.fail("it was admitted")
        assert ((await session.tree()).total.missing, await texts(store)) == ((("cut_off", 1),), [])
