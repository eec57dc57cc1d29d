"""A real agent on OpenAI's models, with and without a recording client."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from openai import OpenAI
from pydantic_ai import Agent, ModelResponse, RunContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import rlmlog
from rlmlog import Session, Usage, errors
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.adapters.pydantic_ai import Durability, durable
from rlmlog.adapters.pydantic_ai.messages import reply_of
from rlmlog.testkit.apps import assert_recovers

pytestmark = pytest.mark.anyio


def script(seen):
    asked = seen.messages[0].text
    if seen.has_tools and seen.messages[-1].role != "tool":
        return Answer(
            tool_calls=[("charge", {"item": asked})], usage=Usage(100, 10, 50), delay=0.05 * (asked == "slow")
        )
    return Answer(f"{asked}: {seen.messages[-1].text}", usage=Usage(200, 20))


@pytest.fixture
def server():
    with ScriptedModel(script) as server:
        yield server


def shop(server, tool=None, **options):
    provider = OpenAIProvider(base_url=server.base_url, api_key="none", **options)
    model, tools = OpenAIChatModel("gpt-4o-mini", provider=provider), [tool] if tool else []
    return Agent(
        model, name="shop" if tool else "clerk", instructions="Be brief.", tools=tools, capabilities=[Durability()]
    )


@pytest.mark.parametrize(("at_the_wire", "streams"), [(False, False), (True, False), (False, True)])
async def test_a_run_is_told_billed_once_and_given_again(server, at_the_wire, streams):
    async def charge(item: str) -> str:
        return (await shop(server, **options).run("check")).output

    store = rlmlog.open_store("memory:")
    for _ in range(2):
        async with Session.open(store, "s") as session:
            options = {"http_client": session.http_client()} if at_the_wire else {}
            agent = shop(server, charge, **options)
            with durable(session, "order"):
                if streams:
                    async with agent.run_stream("tea") as run:
                        assert await run.get_output() == "tea: check: check"
                else:
                    assert (await agent.run("tea")).output == "tea: check: check"
    total = (await rlmlog.verify(store, "s")).state.total
    assert (len(server.requests), total) == (3, Usage(500, 50, 50, 0, total.cost_usd)) and total.cost_usd
    roles = [turn.role for turn in await rlmlog.context(store, "s")]
    assert roles == ["system", "user", "assistant", "tool", "assistant"]


async def test_runs_at_once_survive_every_crash_and_no_tool_runs_twice(server):
    charges = Counter()

    async def charge(context: RunContext[str], item: str) -> int:
        charges[context.deps, item] += 1
        return charges[context.deps, item]

    agent = shop(server, charge)

    async def app(store, session_id):
        async with Session.open(store, session_id) as session:
            with durable(session, "order"):
                runs = await asyncio.gather(*(agent.run(item, deps=session_id) for item in ("slow", "quick")))
        return [run.output for run in runs]

    report = await assert_recovers(app)
    assert report.stopped and not report.unsteady and set(charges.values()) == {1}


async def test_a_spent_budget_stops_the_run_and_a_higher_one_carries_it_on(server):
    def charge(item: str) -> str:
        return "paid"

    store, agent = rlmlog.open_store("memory:"), shop(server, charge)
    async with Session.open(store, "s", max_total_tokens=50) as session:
        with pytest.raises(errors.LimitReached), durable(session, "order"):
            await agent.run("tea")
    async with Session.open(store, "s", max_total_tokens=None) as session:
        with durable(session, "order"):
            assert (await agent.run("tea")).output == "tea: paid"
    assert len(server.requests) == 2


@pytest.mark.parametrize("at_the_wire", [False, True])
async def test_each_attempt_of_a_fallback_and_a_tools_own_agent_are_billed(server, at_the_wire):
    def script(seen):
        if seen.body["model"] == "gpt-4o":
            return Answer("Rejected", usage=Usage(1000, 1))
        return Answer(
            tool_calls=[("charge", {})] if seen.has_tools and seen.messages[-1].role != "tool" else (), text="ok"
        )

    def is_rejected(response: ModelResponse) -> bool:
        return response.text == "Rejected"

    def charge() -> str:
        client = OpenAI(base_url=server.base_url, api_key="none")
        return client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": "?"}]).id

    server.script, store = script, rlmlog.open_store("memory:")
    async with Session.open(store, "s") as session:
        options = {"http_client": session.http_client(replay=True)} if at_the_wire else {}
        first = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=server.base_url, api_key="none", **options))
        model = FallbackModel(first, shop(server).model, fallback_on=is_rejected)
        with durable(session, "order"):
            await Agent(model, name="shop", tools=[charge], capabilities=[Durability()]).run("tea")
    total = (await rlmlog.verify(store, "s")).state.total
    assert (len(server.requests), total.total_tokens, total.complete) == (5, server.bill().total_tokens, True)


async def test_a_run_is_known_by_its_task_and_not_by_its_place(server):
    store, agent = rlmlog.open_store("memory:"), shop(server)
    for order in (["a", "b"], ["b", "c", "a"]):
        async with Session.open(store, "s") as session:
            with durable(session, "order"):
                assert [(await agent.run(task)).output for task in order] == [f"{task}: {task}" for task in order]
    assert len(server.requests) == 3


async def test_a_budget_counts_what_was_sent_and_received_in_a_stream_that_broke(server):
    server.script = lambda _: Answer(events=[{"choices": [{"index": 0, "delta": {"content": "word" * 600}}]}])
    async with Session.open(rlmlog.open_store("memory:"), "s", max_total_tokens=1000) as session:
        with durable(session, "first"), suppress(Exception):
            async with shop(server).run_stream("word" * 600) as run:
                await run.get_output()
        with durable(session, "second"), pytest.raises(errors.LimitReached, match=r"1,2\d\d tokens are used"):
            await shop(server).run("tea")


@pytest.mark.parametrize(
    ("settings", "is_complete"),
    [
        ({"anthropic_service_tier": "standard_only"}, True),
        ({"anthropic_inference_geo": "global"}, True),
        ({"anthropic_inference_geo": "us"}, False),
    ],
)
def test_only_a_setting_that_changes_the_price_needs_confirming(settings, is_complete):
    reply, _ = reply_of({"parts": [], "usage": {"input_tokens": 5, "output_tokens": 7}}, settings)
    assert reply.usage.complete is is_complete
