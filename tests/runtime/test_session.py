import asyncio
import enum
import random
from decimal import Decimal

import pytest

from rlmlog import Session, ToolCall, Usage, errors, open_store, replay, verify

pytestmark = pytest.mark.anyio
CALL = ToolCall("c1", "search", '{"q": "auth"}')


@pytest.fixture(params=["memory:", "jsonl:{}", "sqlite:{}/agents.db"])
async def store(request, tmp_path):
    async with open_store(request.param.format(tmp_path)) as store:
        yield store


@pytest.fixture
async def session(store):
    async with Session.open(store, "s", model="openai/gpt-5") as session:
        yield session
        assert await session.tree() == (await verify(store, "s")).state.tree


async def texts(turns):
    return [turn.text for turn in await turns]


async def test_a_child_is_on_its_parents_bill_and_not_in_its_context(store, session):
    turn = await session.record("root", "assistant", "Delegating.", usage=Usage(input=900, output=40))
    child = await session.spawn("root", "Review the auth flow", name="auth", caused_by=turn)
    await session.record(child.id, "assistant", "Two findings.", usage=Usage(input=5000, output=700))
    await session.finish(child.id, "Two findings.")
    assert [(row.name, row.status) for row in await session.registry()] == [("auth", "done")]
    await session.delete(child.id)

    state = await replay(store, "s")
    assert (state.tree.own.input, state.tree.total.input, state.tree.total.cost_usd) == (900, 5900, Decimal("0.014775"))
    assert (state.message(turn).usage.input, state.message(turn).total_tokens) == (5900, 940)
    assert state.message(turn) == await session.message(turn)
    assert state.registry("root") == []
    assert (await replay(store, "s", at=turn)).tree.total.input == 900


async def test_a_tool_call_gets_exactly_one_result(session):
    await session.record("root", "assistant", "", tool_calls=[CALL], data={"signature": "x"})
    await session.tool_result("root", "c1", "Not found", error=True)
    with pytest.raises(errors.InvalidInput, match="no open tool call"):
        await session.tool_result("root", "c1", "Again")
    call, result = await session.context("root")
    assert (call.tool_calls, call.data, result.tool_call, result.is_error) == ((CALL,), {"signature": "x"}, "c1", True)
    assert not (await session.tree()).total.complete


async def test_reopening_after_a_crash_closes_open_tool_calls_unless_told_not_to(store):
    session = await Session.open(store, "s")
    await session.record("root", "assistant", "", tool_calls=[CALL])
    await session.journal.close()  # As a crash leaves it.
    session = await Session.open(store, "s", recover=False)
    assert len(await session.context("root")) == 1
    await session.journal.close()
    async with Session.open(store, "s") as session:
        assert (await texts(session.context("root", last=1)))[0].startswith("outcome unknown")


async def test_spend_and_corrections_reach_the_causing_message(session):
    turn = await session.record("root", "assistant", "Go", usage=Usage(input=1))
    await session.spawn("root", "Task", name="a")
    free = await session.spend("a", Usage(), purpose="title")
    await session.correct(free, Usage(input=10))
    await session.correct(turn, Usage(input=100))
    assert (await session.message(turn)).usage.input == (await session.tree()).total.input == 110


async def test_a_call_is_corrected_while_the_next_event_is_on_its_way_to_the_disk(session):
    async def after(turns, call):
        for _ in range(turns):
            await asyncio.sleep(0)
        await call

    for lag in range(8):
        turn = session.journal.state.seq + 1
        await asyncio.gather(
            session.record("root", "assistant", "Go", usage=Usage(input=1)),
            session.correct(turn, Usage(input=100)),
            after(lag, session.record("root", "user", "More")),
        )
    assert (await session.tree()).total.input == 800


async def test_mail_enters_the_context_once(session):
    await session.spawn("root", "Task", name="a")
    await session.send("a", "root", "Halfway")
    await session.fail("a", "Out of ideas")
    unread = await texts(session.inbox("root"))
    assert [text.partition("\n\n")[2] for text in unread] == ["Halfway", "Out of ideas"]
    assert await texts(session.receive("root")) == unread == await texts(session.context("root"))
    assert await session.receive("root") == []


async def test_cancel_reaches_the_subtree_and_only_the_operator_undoes_it(session):
    await session.spawn("root", "Task", name="a")
    await session.spawn("a", "Subtask", name="b")
    await session.cancel("a")
    assert [row.status for row in await session.registry("a")] == ["cancelled"]
    with pytest.raises(errors.Undeliverable):
        await session.send("root", "a", "Go on")
    await session.send(None, "a", "Go on")
    assert (await session.registry())[0].status == "queued"


async def test_compaction_keeps_a_call_with_its_result(session):
    await session.record("root", "user", "Old")
    await session.record("root", "assistant", "Calling", tool_calls=[CALL])
    await session.tool_result("root", "c1", "Result")
    await session.compact("root", "Summary", keep=1)
    summary, *kept = await texts(session.context("root"))
    assert (summary.endswith("Summary"), kept) == (True, ["Calling", "Result"])


async def test_passivation_ends_on_request_or_with_mail(session):
    await session.spawn("root", "Task", name="a")
    await session.finish("a", "Done")
    seen = []
    for step in (session.passivate("a"), session.hydrate("a"), session.passivate("a"), session.send("root", "a", "Hi")):
        await step
        seen.append((await session.registry())[0].residency)
    assert seen == ["passivated", "retained", "passivated", "active"]


async def test_refusals_are_typed(store, session):
    await session.set_max_depth(1)
    await session.spawn("root", "Task", name="a")
    for error, call in [
        (errors.DepthLimit, session.spawn("a", "Deeper")),
        (errors.NameTaken, session.spawn("root", "Task", name="a")),
        (errors.UnknownAgent, session.record("nobody", "user", "Hi")),
        (errors.NotAllowed, session.delete("root")),
        (errors.SessionLocked, Session.open(store, "s")),
        (errors.BadSettings, Session.open(store, "t", max_dept=1)),
        (errors.InvalidInput, Session.open("sqlite:a.db", "t")),
        (errors.SessionNotFound, replay(store, "t")),
    ]:
        with pytest.raises(error):
            await call
    await session.close()
    with pytest.raises(errors.SessionClosed):
        await session.record("root", "user", "Late")


async def test_events_are_paged_and_followed(session):
    seqs = await asyncio.gather(*(session.emit("root", "tick", number) for number in range(5)))
    assert [event.body.data async for event in session.events(after=seqs[0], limit=2)] == [1, 2]
    following = asyncio.ensure_future(anext(session.events(after=seqs[-1], follow=True)))
    await asyncio.sleep(0.01)
    await session.emit("root", "tick", text="new")
    assert (await following).text == "new"


KEYED = [
    lambda session, key: session.record("root", "assistant", "Hi", usage=Usage(input=5), tool_calls=[CALL], key=key),
    lambda session, key: session.tool_result("root", "c1", "Hi", key=key),
    lambda session, key: session.spend("root", Usage(input=7), key=key),
    lambda session, key: session.correct(2, Usage(input=6), key=key),
    lambda session, key: session.spawn("root", "Hi", name="a", key=key),
    lambda session, key: session.spawn("root", "Hi", name="b", key=key),
    lambda session, key: session.finish("a", "Hi", key=key),
    lambda session, key: session.record("a", "assistant", "Hi", key=key),
    lambda session, key: session.fail("a", "Hi", key=key),
    lambda session, key: session.send("b", "root", "Hi", key=key),
    lambda session, key: session.receive("root", key=key),
    lambda session, key: session.compact("root", "Hi", key=key),
    lambda session, key: session.emit("root", "note", text="Hi", key=key),
]


async def test_a_keyed_call_is_recorded_once_under_concurrency_and_across_a_restart(store):
    first = []
    async with Session.open(store, "s") as session:
        for number, call in enumerate(KEYED):
            results = await asyncio.gather(*(call(session, f"k{number}") for _ in range(3)))
            assert results == results[:1] * 3
            first.append(results[0])
    before = await replay(store, "s")
    assert before.tree.total.input == 13
    async with Session.open(store, "s") as session:
        assert [await call(session, f"k{number}") for number, call in enumerate(KEYED)] == first
        for number, call in enumerate(KEYED):
            for other in set(range(len(KEYED))) - {number}:
                with pytest.raises(errors.InvalidInput, match="different call"):
                    await call(session, f"k{other}")
    assert (await replay(store, "s")).head == before.head


class Markup(str):
    pass


class Colour(enum.StrEnum):
    RED = "user"


def nested(depth):
    return [nested(depth - 1)] if depth else []


ODD = [None, "", " ", "\ud800", "a\nb", Markup("a"), Colour.RED, -1, 2, True, 10**30, 1.5, float("nan"), b"x"]
ODD += [object(), [], ["x"], {1: {2: object()}}, nested(500), Usage(input=-1), Usage(cost_usd="x")]
ODD += [[ToolCall(Markup("c"), Markup("f"), Markup("{}"))], [ToolCall("c", "f", {})], [CALL, CALL]]
AGENTS = ["root", "a", "b"]
CALLS = {
    "record": {
        "agent": AGENTS,
        "role": ["user", "assistant"],
        "text": ["Hi"],
        "usage": [None, Usage(input=1)],
        "model": [None],
        "tool_calls": [(), [CALL]],
        "data": [None],
    },
    "tool_result": {"agent": AGENTS, "tool_call": ["c1"], "text": ["Hi"], "data": [None], "error": [False]},
    "spend": {"agent": AGENTS, "usage": [Usage(input=1), Usage()], "model": [None], "purpose": ["call"]},
    "correct": {"seq": range(1, 30), "usage": [Usage(input=3)]},
    "spawn": {
        "parent": AGENTS,
        "prompt": ["Task"],
        "name": ["a", "b"],
        "model": [None],
        "caused_by": [None],
        "tool_call": [None, "c1"],
    },
    "send": {"sender": [*AGENTS, None], "receiver": AGENTS, "text": ["Hi"], "caused_by": [None]},
    "receive": {"agent": AGENTS, "key": [None]},
    "finish": {"agent": AGENTS, "answer": [None, "Done"], "key": [None]},
    "fail": {"agent": AGENTS, "error": ["Boom"]},
    "cancel": {"agent": AGENTS, "reason": ["Stop"]},
    "compact": {"agent": AGENTS, "summary": ["Summary"], "keep": [0, 1]},
    "set_max_depth": {"agent": AGENTS, "max_depth": [1, 5]},
    "emit": {"agent": AGENTS, "kind": ["note"], "data": [None], "text": [""], "key": [None, "k"]},
    "context": {"agent": AGENTS, "last": [None]},
    "message": {"seq": [1]},
    **{name: {"agent": AGENTS} for name in ("delete", "passivate", "hydrate", "inbox")},
}


@pytest.mark.parametrize("seed", range(4))
async def test_no_input_closes_the_session_or_raises_an_untyped_error(seed):
    dice, store = random.Random(seed), open_store("memory:")
    for round in range(40):
        async with Session.open(store, f"s{round}") as session:
            for name in dice.choices([*CALLS, "spawn", "record"], k=150):
                given = {parameter: dice.choice(usual) for parameter, usual in CALLS[name].items()}
                if dice.random() < 0.5:
                    given[dice.choice(list(given))] = dice.choice(ODD)
                before = session.journal.state.seq
                try:
                    await getattr(session, name)(**given)
                except (errors.InvalidInput, errors.Refused):
                    assert (session.journal.failure, session.journal.state.seq) == (None, before)
            assert await session.tree() == (await verify(store, session.id)).state.tree


async def test_data_that_cannot_be_encoded_is_refused_before_an_idle_agent_is_woken(session):
    await session.finish("root", "Done")
    with pytest.raises(errors.InvalidInput, match="cannot be stored"):
        await session.record("root", "user", "Hi", data=10**5000)
    assert (await session.tree()).status == "done"
