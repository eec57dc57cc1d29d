import asyncio

import pytest
from agents import (
    AgentHooks,
    RunConfig,
    Runner,
    RunState,
    SessionSettings,
    function_tool,
)
from openai import APIError

from rlmlog import blocking, errors, events, open_store, redact, replay, sessions, usage, verify
from rlmlog.adapters.openai_agents import Sessions
from support.agents_sdk import billed, run, transcript
from support.commands import rlmlog, rlmlog_json

pytestmark = pytest.mark.anyio


@function_tool
def weather(city: str) -> str:
    return f"It is raining in {city} all day long."


async def test_a_conversation_carries_on_after_a_restart_with_each_text_stored_once(store, provider, agent):
    city = "a city with rather a long name"
    main = agent("main", ("weather", {"city": city}), tools=[weather])
    await run(store, main, "How is the weather over there?")
    result = await run(store, main, "And tomorrow?")
    assert await Sessions(store).session("chat").get_items() == result.to_input_list()
    tree = await billed(store, provider)
    assert (tree.status, tree.model, tree.total.complete) == ("done", "openai/gpt-5", True)
    assert [role for role, _ in await transcript(store)] == ["user", "assistant", "tool", "assistant"] * 2
    log = (store.directory("chat").parent / "events.jsonl").read_text()
    assert (log.count("over there"), log.count("some length"), log.count(city)) == (1, 2, 1 + 2 * 3)


@pytest.mark.parametrize("streamed", [False, True])
async def test_agents_used_as_tools_are_children_at_any_depth(store, provider, agent, streamed):
    leaf = agent("leaf", model="gpt-5-mini")
    middle = agent("middle", ("dig", {"input": "Deeper"}), tools=[leaf.as_tool("dig", "")])
    main = agent("main", ("ask", {"input": "One"}), ("ask", {"input": "Two"}), tools=[middle.as_tool("ask", "")])
    async with Sessions(store) as opened:
        session = opened.session("chat")
        if streamed:
            for each in (leaf, middle, main):
                each.model_settings.include_usage = True
            async for _ in Runner.run_streamed(main, "Go", session=session, hooks=session.hooks).stream_events():
                pass
        else:
            await Runner.run(main, "Go", session=session, hooks=session.hooks)
    tree = await billed(store, provider)
    assert tree.total.complete
    assert [(child.name, child.status) for child in tree.children] == [("middle", "done"), ("middle-2", "done")]
    assert [(leaf.name, leaf.model) for child in tree.children for leaf in child.children] == [
        ("leaf", "openai/gpt-5-mini")
    ] * 2
    assert await transcript(store, tree.children[0].children[0].id) == [
        ("user", "[task from parent]\n\nDeeper"),
        ("assistant", "An answer of some length to: Deeper"),
    ]


async def test_the_auditors_commands_read_a_conversation(store, location, agent, tmp_path):
    await run(store, agent("main", ("ask", {"input": "Subtask"}), tools=[agent("aide").as_tool("ask", "")]), "Go")
    assert rlmlog_json("tree", "chat", "--store", location)["children"][0]["name"] == "aide"
    assert "openai/gpt-5" in rlmlog("usage", "--by", "model", "--store", location).stdout
    rlmlog("view", "chat", "--store", location, "-o", tmp_path / "chat.html")
    assert "An answer of some length to: Subtask" in (tmp_path / "chat.html").read_text()


async def test_hooks_given_to_a_child_too_count_nothing_twice_and_its_own_still_run(store, provider, agent):
    class Own(AgentHooks):
        ends = []

        async def on_end(self, context, agent, output):
            self.ends.append(agent.name)

    aide = agent("aide", ("weather", {"city": "Oslo"}), tools=[weather], hooks=Own())
    async with Sessions(store) as opened:
        session = opened.session("chat")
        main = agent("main", ("ask", {"input": "One"}), tools=[aide.as_tool("ask", "", hooks=session.hooks)])
        await Runner.run(main, "Go", session=session, hooks=session.hooks)
    assert len((await billed(store, provider)).children) == 1
    before = (await replay(store, "chat")).seq
    await Runner.run(aide, "On its own")
    assert (aide.hooks.ends, (await replay(store, "chat")).seq) == (["aide", "aide"], before)


async def test_a_handoff_inside_a_child_is_billed_to_it(store, provider, agent):
    aide = agent("aide", ("transfer_to_expert", {}), handoffs=[agent("expert")])
    await run(store, agent("main", ("ask", {"input": "One"}), tools=[aide.as_tool("ask", "")]), "Go")
    assert (await billed(store, provider)).children[0].status == "done"


@pytest.mark.parametrize("restart", [False, True])
async def test_a_child_that_waits_for_an_approval_is_billed_in_full(store, provider, agent, restart):
    @function_tool(needs_approval=True)
    def deploy() -> str:
        return "Deployed."

    aide = agent("aide", ("deploy", {}), tools=[deploy])
    main = agent("main", ("ask", {"input": "Ship"}), tools=[aide.as_tool("ask", "")])
    state = (await run(store, main, "Go")).to_state()
    if restart:
        state = await RunState.from_string(main, state.to_string())
    state.approve(state.get_interruptions()[0])
    await run(store, main, state)
    tree = await billed(store, provider)
    assert (tree.total.complete, [child.status for child in tree.children]) == (True, ["done"])
    assert tree.children[0].own.input == sum(seen.served.input for seen in provider.requests[1:3])
    assert (await transcript(store, "aide"))[-1] == ("assistant", "An answer of some length to: Deployed.")


@pytest.mark.parametrize(("given", "missing"), [("fail", []), ("bad gateway", ["gateway"]), ("hang up", ["cut_off"])])
async def test_a_failed_call_makes_a_lower_bound_if_it_may_have_been_paid(store, provider, agent, given, missing):
    with pytest.raises(APIError):
        await run(store, agent("main"), given)
    tree = await billed(store, provider)
    assert (tree.status, [one.code for one in tree.total.missing]) == ("failed", missing)


async def test_a_tool_that_raises_has_an_error_for_its_result(store, agent):
    @function_tool
    def read(path: str) -> str:
        if path == "denied":
            raise PermissionError(path)
        return "text"

    await run(store, agent("main", ("read", {"path": "open"}), ("read", {"path": "denied"}), tools=[read]), "Go")
    assert sorted([one.outcome async for one in events(store, "chat") if one.type == "tool_result"]) == ["error", "ok"]


async def test_a_child_that_raises_has_failed(store, provider, agent):
    await run(store, agent("main", ("ask", {"input": "fail"}), tools=[agent("aide").as_tool("ask", "")]), "Go")
    tree = await billed(store, provider)
    assert (tree.status, tree.children[0].status) == ("done", "failed")


async def test_usage_that_is_not_known_is_never_zero(store, agent):
    await run(store, agent("main"), "unmetered")
    async with Sessions(store) as opened:
        await Runner.run(agent("main"), "No hooks", session=opened.session("bare"))
    assert [(summary.total.complete, summary.total.cost_usd) for summary in await sessions(store)] == [
        (False, None)
    ] * 2


async def test_the_model_that_served_the_call_is_billed(store, agent):
    await run(store, agent("main"), "Go", run_config=RunConfig(model=agent("other", model="gpt-5-mini").model))
    assert [row.group["model"] for row in (await usage(store, by="model")).rows] == ["openai/gpt-5-mini"]


async def test_conversations_run_at_once(tmp_path, provider, agent):
    main = agent("main", ("ask", {"input": "Same"}), tools=[agent("aide").as_tool("ask", "")])
    async with open_store(tmp_path / "a.db") as store:
        async with Sessions(store) as opened:
            chats = [opened.session(f"User {number}") for number in range(8)]
            await asyncio.gather(*(Runner.run(main, "Go", session=chat, hooks=chat.hooks) for chat in chats))
        totals = [(await verify(store, chat.log_id)).state.tree.total.input for chat in chats]
    assert totals == [provider.bill().input / 8] * 8


def test_run_sync_works(location, provider, agent):
    with blocking.open_store(location) as store, Sessions(store) as opened:
        session = opened.session("chat")
        Runner.run_sync(agent("main"), "One", session=session, hooks=session.hooks)
        assert blocking.replay(store, "chat").tree.total.input == provider.bill().input


ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "\ud83d\u2028\0" * 9}, {"type": "input_image"}]},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "AAAA", "big": 2**70, "part": 1.0},
    {"type": "function_call", "call_id": "c\n1", "name": "", "arguments": "{not json, but long enough to share"},
    {"type": "function_call", "call_id": "c2", "name": "f", "arguments": '{"a": "long enough to be shared"}'},
    {"type": "function_call", "call_id": "c2", "name": "f", "arguments": '{"a": "the same id is used again"}'},
    {"type": "function_call_output", "call_id": "c2", "output": "A result that is long enough to share"},
    {"type": "function_call_output", "call_id": "never made", "output": [{"type": "input_text", "text": None}]},
    {"role": "assistant", "content": None},
    {},
]


@pytest.mark.parametrize("location", ["memory:", "jsonl:{}", "sqlite:{}/a.db"])
async def test_items_round_trip_exactly_through_pop_and_clear(location, tmp_path):
    async with open_store(location.format(tmp_path)) as store, Sessions(store) as opened, Sessions(store) as other:
        session, reader = opened.session("chat"), other.session("chat")
        assert (await session.get_items(), await session.pop_item(), await sessions(store)) == ([], None, [])
        await session.add_items(ITEMS)
        assert repr(await session.get_items()) == repr(await reader.get_items()) == repr(ITEMS)
        assert [await session.get_items(limit) for limit in (0, 2, 99)] == [[], ITEMS[-2:], ITEMS]
        assert await other.session("chat", session_settings=SessionSettings(limit=1)).get_items() == ITEMS[-1:]
        assert [await session.pop_item(), await session.pop_item()] == ITEMS[:-3:-1]
        assert await reader.get_items() == ITEMS[:-2]
        await session.clear_session()
        await session.add_items(ITEMS[:1])
        for bad in (["text"], [{"at": object()}], [{"x": float("nan")}]):
            with pytest.raises(errors.InvalidInput):
                await session.add_items(bad)
        assert await reader.get_items() == ITEMS[:1]
        await verify(store, "chat")
        await opened.delete("chat")
        assert (await reader.get_items(), await sessions(store)) == ([], [])


async def test_redacted_and_erased_events_leave_the_rest_readable(store):
    async with Sessions(store) as opened:
        for text in ("The first message, with hunter2222", "Second", "Third", "Fourth"):
            await opened.session("chat").add_items([{"role": "user", "content": text}])
        await opened.session("chat").pop_item()
    await redact(store, "chat", text=["hunter2222"], seq=[6])
    async with Sessions(store) as opened:
        first, third = await opened.session("chat").get_items()
    assert ("hunter2222" in first["content"], third["content"]) == (False, "Third")
