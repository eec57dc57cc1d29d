"""The official SDKs through `Session.http_client`, against the scripted model."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from decimal import Decimal
from itertools import count

import anthropic
import httpx2
import openai
import pytest

import rlmlog
from rlmlog import Session, Usage, blocking, errors
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.testkit.apps import assert_recovers

pytestmark = pytest.mark.anyio
KEY = "sk-planted-4f9a1c7e2b6d8035"
APIS = [(api, stream) for api in ("chat", "responses", "messages") for stream in (False, True)]
SCHEMA = {"type": "object", "properties": {}}


def script(seen):
    if seen.has_tools and seen.messages[-1].role != "tool":
        return Answer("Let me look.", tool_calls=[("track", {"order": "a private order"})], usage=Usage(100, 10, 50))
    return Answer(f"It is in the private warehouse, naïvely. {len(seen.messages)}", usage=Usage(200, 20))


@pytest.fixture
def model():
    with ScriptedModel(script) as model:
        yield model


@pytest.fixture
async def store(tmp_path):
    async with rlmlog.open_store(tmp_path / "store") as store:
        yield store


def sdk(model, client, kind=openai.AsyncOpenAI, **options):
    url = model.base_url.removesuffix("/v1") if "anthropic" in kind.__module__ else model.base_url
    return kind(base_url=url, api_key=KEY, http_client=client, **options)


async def ask(client, text="Hi", name="gpt-4o-mini", **options):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return (await client.chat.completions.create(model=name, messages=messages, **options)).choices[0].message.content


async def converse(model, http, api, stream):
    """One tool call and its answer, as each SDK's guide writes that."""
    history = [{"role": "user", "content": "Where is it?"}]
    client = sdk(model, http, anthropic.AsyncAnthropic if api == "messages" else openai.AsyncOpenAI)
    while True:
        if api == "chat":
            request = {"model": "gpt-4o-mini", "messages": [{"role": "system", "content": "Be brief."}, *history]}
            request["tools"] = [{"type": "function", "function": {"name": "track", "parameters": SCHEMA}}]
            if stream:
                async with client.chat.completions.stream(**request) as events:
                    reply = (await events.get_final_completion()).choices[0].message
            else:
                reply = (await client.chat.completions.create(**request)).choices[0].message
            history.append(reply.model_dump(exclude_none=True))
            results = [{"role": "tool", "tool_call_id": one.id, "content": "lost"} for one in reply.tool_calls or ()]
            text = reply.content
        elif api == "responses":
            request = {"model": "gpt-4o-mini", "instructions": "Be brief.", "input": history, "store": False}
            request["tools"] = [{"type": "function", "name": "track", "parameters": SCHEMA}]
            if stream:
                reply = [event async for event in await client.responses.create(**request, stream=True)][-1].response
            else:
                reply = await client.responses.create(**request)
            history += [item.model_dump(exclude_none=True) for item in reply.output]
            calls = [item for item in reply.output if item.type == "function_call"]
            results = [{"type": "function_call_output", "call_id": one.call_id, "output": "lost"} for one in calls]
            text = reply.output_text
        else:
            request = {"model": "claude-sonnet-4-6", "system": "Be brief.", "messages": history, "max_tokens": 99}
            request["tools"] = [{"name": "track", "input_schema": SCHEMA}]
            if stream:
                async with client.messages.stream(**request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await client.messages.create(**request)
            history.append({"role": "assistant", "content": reply.content})
            uses = [block for block in reply.content if block.type == "tool_use"]
            blocks = [{"type": "tool_result", "tool_use_id": one.id, "content": "lost"} for one in uses]
            results, text = [{"role": "user", "content": blocks}] * bool(blocks), reply.content[0].text
        if not results:
            return text
        history += results


async def of_type(store, kind):
    return [event async for event in rlmlog.events(store, "s") if event.type == kind]


def stored(store):
    return (store.directory("s").parent / "events.jsonl").read_text()


@pytest.mark.parametrize(("api", "stream"), APIS)
async def test_a_conversation_is_billed_told_rebuilt_and_given_again(model, store, api, stream):
    async with Session.open(store, "s") as session:
        answer = await converse(model, session.http_client(replay=True), api, stream)
    state = (await rlmlog.verify(store, "s")).state
    assert state.total == Usage(300, 30, 50, 0, state.total.cost_usd) and state.total.cost_usd
    assert [(turn.role, turn.text) for turn in await rlmlog.context(store, "s")] == [
        ("system", "Be brief."),
        ("user", "Where is it?"),
        ("assistant", "Let me look."),
        ("tool", "lost"),
        ("assistant", answer),
    ]
    rebuilt = [await rlmlog.request(store, "s", call.seq) for call in await of_type(store, "model_called")]
    assert rebuilt == [seen.raw for seen in model.requests]
    assert KEY not in stored(store) and "x-stainless" not in stored(store)

    for mode in ("replay", "offline"):
        async with Session.open(store, "s") as session:
            assert await converse(model, session.http_client(**{mode: True}), api, stream) == answer
    assert (len(model.requests), (await rlmlog.replay(store, "s")).seq) == (2, state.seq)

    await rlmlog.redact(store, "s", text=["private warehouse", "private order"])
    assert "private" not in stored(store) and "wareh" not in stored(store)
    with pytest.raises(errors.RequestRedacted):
        await rlmlog.request(store, "s", (await of_type(store, "model_called"))[1].seq)
    assert await rlmlog.request(store, "s", (await of_type(store, "model_called"))[0].seq) == rebuilt[0]
    for format in ("html", "csv", "atif", "otlp"):
        assert (await rlmlog.export(store, "s", format)).content


async def test_a_stream_has_its_usage_unasked_and_comes_again_in_the_same_pieces(model, store):
    runs = []
    for _ in range(2):
        async with Session.open(store, "s") as session:
            chunks = await sdk(model, session.http_client(replay=True)).chat.completions.create(
                model="gpt-4o-mini", messages=[{"role": "user", "content": "Hi"}], stream=True
            )
            runs.append([(chunk.id, chunk.choices[0].delta.content) async for chunk in chunks])
            assert (await session.tree()).total == Usage(200, 20, cost_usd=Decimal("0.000042"))
    assert runs[0] == runs[1] and len(runs[0]) > 3 and len(model.requests) == 1


async def test_a_server_that_refuses_to_be_asked_for_usage_gets_the_callers_own_request(model, store):
    refusal = Answer(status=400, error="Unrecognized request argument: stream_options")
    model.script = lambda seen: refusal if "stream_options" in seen.body else Answer("fine", fault="no_usage")
    async with Session.open(store, "s") as session:
        chunks = await sdk(model, session.http_client()).chat.completions.create(
            model="gpt-4o-mini", messages=[{"role": "user", "content": "Hi"}], stream=True
        )
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "fine"
        assert [turn.text for turn in await session.context("root")] == ["Hi", "fine"]
        assert [one.reason for one in (await session.tree()).total.missing] == ["no_usage"]


@pytest.mark.parametrize(("stop_at", "is_whole"), [("delta", False), ("finish_reason", True)])
async def test_a_stream_that_is_left_early_is_a_lower_bound_unless_only_its_usage_was_due(
    model, store, stop_at, is_whole
):
    model.script = lambda _: Answer("word " * 5, pace=0.02, usage=Usage(7, 5))
    async with Session.open(store, "s") as session:
        async with await sdk(model, session.http_client()).chat.completions.create(
            model="gpt-4o-mini", messages=[{"role": "user", "content": "Hi"}], stream=True
        ) as chunks:
            async for chunk in chunks:
                if getattr(chunk.choices[0], stop_at):
                    break
        total = (await session.tree()).total
    assert (total.output, [one.reason for one in total.missing]) == ((5, []) if is_whole else (0, ["cut_off"]))


async def test_retries_are_each_on_the_log_and_the_question_only_once(model, store):
    answers = [
        Answer("ok", usage=Usage(5, 1)),
        Answer(status=429, error=f"slow down, {KEY}", headers={"retry-after-ms": "1"}),
    ]
    model.script = lambda _: answers.pop()
    async with Session.open(store, "s") as session:
        assert await ask(sdk(model, session.http_client())) == "ok"
        assert [turn.text for turn in await session.context("root")] == ["Hi", "ok"]
        assert (await session.tree()).total.complete
    assert len(await of_type(store, "model_called")) == 2 and KEY not in stored(store)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(Answer(status=502), "gateway"), (Answer(fault="hang_up"), "cut_off"), (Answer("x", delay=5), "cut_off")],
)
async def test_a_call_that_may_have_been_served_marks_the_total(model, store, answer, reason):
    model.script = lambda _: answer
    async with Session.open(store, "s") as session:
        with pytest.raises((openai.APIError, TimeoutError)):
            await asyncio.wait_for(ask(sdk(model, session.http_client(), max_retries=0)), 1)
        assert [one.reason for one in (await session.tree()).total.missing] == [reason]


async def test_identical_requests_get_their_replies_in_order_and_then_go_live(model, store):
    numbers = count()
    model.script = lambda _: Answer(f"r{next(numbers)}")
    for times in (2, 3):
        async with Session.open(store, "s") as session:
            client = sdk(model, session.http_client(replay=True))
            assert [await ask(client) for _ in range(times)] == ["r0", "r1", "r2"][:times]


async def test_offline_shows_where_the_request_differs(model, store):
    async with Session.open(store, "s") as session:
        await ask(sdk(model, session.http_client()), "Refund order 7")
    async with Session.open(store, "s") as session:
        client = sdk(model, session.http_client(offline=True))
        with pytest.raises(errors.NotRecorded, match=r'messages\[0\].content\n.*"Refund order 7"\n.*"Refund order 8"'):
            await ask(client, "Refund order 8")
        await ask(client, "Refund order 7")
        with pytest.raises(errors.NotRecorded, match="no recorded reply left"):
            await ask(client, "Refund order 7")
        with pytest.raises(errors.NotRecorded, match="no model call"):
            await client.models.list()
    assert len(model.requests) == 1


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_spent_budget_refuses_the_next_call(model, store, api):
    async with Session.open(store, "s", max_total_tokens=100) as session:
        with pytest.raises(errors.LimitReached, match="max_total_tokens"):
            await converse(model, session.http_client(), api, False)
    assert len(model.requests) == 1


async def test_a_limit_on_cost_refuses_a_model_that_has_no_price(model, store):
    async with Session.open(store, "s", max_cost_usd=1) as session:
        with pytest.raises(errors.LimitReached, match="no known price"):
            await ask(sdk(model, session.http_client()), name="qwen3")


async def test_conversations_that_grow_in_turn_are_stored_once_across_reopenings(model, store):
    model.script = lambda seen: Answer(f"reply {len(seen.messages)}")
    histories = {name: [{"role": "system", "content": "The same long prompt. " * 900}] for name in "ab"}
    sizes = []
    for turn in range(40):
        async with Session.open(store, "s") as session:
            for name, history in histories.items():
                history.append({"role": "user", "content": f"{name} asks {turn} " + "x" * 500})
                history.append({"role": "assistant", "content": await ask(sdk(model, session.http_client()), history)})
        sizes.append(len(stored(store)))
    assert sizes[39] - sizes[29] < 1.05 * (sizes[11] - sizes[1])
    assert len(await rlmlog.context(store, "s")) == 1 + 2 * 2 * 40
    last = (await of_type(store, "model_called"))[-1]
    assert await rlmlog.request(store, "s", last.seq) == model.requests[-1].raw


async def test_a_childs_calls_are_on_its_parents_bill_and_a_call_block_does_not_bill_them_again(model, store):
    async with Session.open(store, "s") as session:
        await session.spawn("root", "Look", name="scout")
        async with session.call("scout", model="openai/gpt-4o-mini") as call:
            call.reply(await ask(sdk(model, session.http_client("scout"))), usage=Usage(200, 20))
    tree = (await rlmlog.verify(store, "s")).state.tree
    assert (tree.own.input, tree.total.input, tree.total.complete) == (0, 200, True)


def test_blocking_code_records_and_replays(model, tmp_path):
    for _ in range(2):
        with blocking.open_store(tmp_path) as store, blocking.Session.open(store, "s") as session:
            client = sdk(model, session.http_client(replay=True), openai.OpenAI)
            request = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}]}
            whole = client.chat.completions.create(**request).choices[0].message.content
            chunks = client.chat.completions.create(**request, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
            assert (session.tree().total.input, len(model.requests)) == (400, 2)


SCRIPT = """
import sys, openai
from rlmlog import blocking
with blocking.open_store(sys.argv[1]) as store, blocking.Session.open(store, "s") as session:
    client = openai.OpenAI(base_url=sys.argv[2], api_key="none", http_client=session.http_client(replay=True))
    for text in "abc":
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": text}])
        print(reply.choices[0].message.content)
"""


def test_a_script_that_is_killed_pays_only_for_the_call_in_flight_again(model, tmp_path):
    def answer(seen):
        if len(model.requests) == 2:
            os.kill(first.pid, signal.SIGKILL)
        return Answer(seen.messages[0].text.upper(), usage=Usage(10, 1))

    model.script, command = answer, [sys.executable, "-c", SCRIPT, tmp_path, model.base_url]
    first = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    assert first.wait() == -signal.SIGKILL
    assert subprocess.check_output(command, text=True).split() == ["A", "B", "C"]
    assert [json.loads(seen.raw)["messages"][0]["content"] for seen in model.requests] == list("abbc")
    with blocking.open_store(tmp_path) as store:
        total = blocking.replay(store, "s").total
        assert [turn.text for turn in blocking.context(store, "s")] == list("aAbBcC")
    assert (total.input, [one.reason for one in total.missing]) == (30, ["cut_off"])


async def test_calls_at_once_pass_a_budget_by_at_most_one(model, store):
    model.script = lambda _: Answer("ok", usage=Usage(10, 90), delay=0.05)
    async with Session.open(store, "s", max_total_tokens=950) as session:
        client = sdk(model, session.http_client())
        asked = (ask(client, str(n), max_tokens=90) for n in range(40))
        replies = await asyncio.gather(*asked, return_exceptions=True)
    assert replies.count("ok") == len(model.requests) == 10


async def test_a_stream_that_is_put_aside_holds_up_no_call_and_ends_with_its_session(model, store):
    model.script = lambda seen: Answer("word " * 9, fault="stall" if seen.body.get("stream") else None)
    async with Session.open(store, "s", max_total_tokens=1000) as session:
        client = sdk(model, session.http_client())
        messages = [{"role": "user", "content": "Hi"}]
        chunks = await client.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=True)
        assert await ask(client, "Meanwhile")
    with pytest.raises(errors.SessionClosed):
        [chunk async for chunk in chunks]
    assert [one.reason for one in (await rlmlog.verify(store, "s")).state.total.missing] == ["cut_off"]


async def test_a_block_that_makes_another_call_besides_is_billed_for_both(model, store):
    async with Session.open(store, "s") as session:
        async with session.call(model="anthropic/claude-sonnet-4-6") as call:
            await ask(sdk(model, session.http_client()), "Is this safe?")
            call.reply("the answer", usage=Usage(5000, 500))
        assert ((await session.tree()).total.input, (await session.context("root"))[-1].text) == (5200, "the answer")
        with pytest.raises(errors.InvalidInput, match="via"):
            session.http_client(via=session.http_client())


async def test_keys_in_the_body_stay_off_the_log(model, store):
    keys = [f"k{n}9f3A7c1e5B2d8046aa" for n in range(4)]
    server = {"server_url": f"https://mcp.invalid/?t={keys[0]}", "headers": {"X-Auth": f"Bearer {keys[1]}"}}
    body = {"mcp": [server], "domain_secrets": [{"value": keys[2]}], "sources": [{"authentication": {"key": keys[3]}}]}
    async with Session.open(store, "s") as session:
        await ask(sdk(model, session.http_client()), extra_body=body)
    assert [key for key in keys if key in stored(store)] == [] and all(
        key.encode() in model.requests[0].raw for key in keys
    )


async def test_a_stream_that_ends_before_its_second_choice_is_a_lower_bound(model, store):
    choices = [
        {"index": 1, "delta": {"content": "b"}},
        {"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"},
    ]
    model.script = lambda _: Answer(
        events=[{"choices": choices, "usage": {"prompt_tokens": 9, "completion_tokens": 2}}]
    )
    async with Session.open(store, "s") as session:
        request = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}], "n": 2, "stream": True}
        assert [chunk async for chunk in await sdk(model, session.http_client()).chat.completions.create(**request)]
        assert (await session.tree()).total.missing == (("cut_off", 1),)


async def test_identical_calls_at_once_survive_every_crash(model):
    async def vote(store, session_id):
        async with Session.open(store, session_id) as session:
            client = sdk(model, session.http_client(replay=True))
            return await asyncio.gather(*(ask(client) for _ in range(3)))

    assert (await assert_recovers(vote)).crashes == 14


@pytest.mark.parametrize("closes_the_stream", [True, False])
async def test_a_budget_counts_the_text_of_a_stream_that_was_left(model, store, closes_the_stream):
    model.script = lambda _: Answer(events=[{"choices": [{"delta": {"content": "語" * 2000}}]}] * 2, pace=0.3)
    request = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    async with httpx2.AsyncClient() as shared:
        async with Session.open(store, "s", max_total_tokens=1000) as session:
            chunks = await sdk(model, session.http_client(via=shared)).chat.completions.create(**request)
            await anext(chunks)
            if closes_the_stream:
                await chunks.close()
        assert not shared._transport._pool.connections
    async with Session.open(store, "s") as session:
        with pytest.raises(errors.LimitReached, match=r"1,5\d\d tokens are used"):
            await ask(sdk(model, session.http_client()))


async def test_calls_that_start_together_tell_their_shared_turns_once(model, store):
    shared = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    async with Session.open(store, "s") as session:
        client = sdk(model, session.http_client())
        await asyncio.gather(*(ask(client, [*shared, {"role": "user", "content": text}]) for text in "abc"))
        assert sorted(turn.text for turn in (await session.context("root"))[:6]) == sorted(
            ["system", "user", "assistant", *"abc"]
        )
