import asyncio
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import agents
import anthropic
import httpx2
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesCompactionSession,
    OpenAIResponsesModel,
    RunHooks,
    Runner,
    RunState,
    ToolGuardrailFunctionOutput,
    function_tool,
)
from openai import APIError, DefaultHttpxClient, OpenAI

from rlmlog import Session, Usage, errors, replay, verify
from rlmlog.adapters.openai_agents import Sessions
from rlmlog.adapters.providers.scripted import Answer
from support.agents_sdk import billed, client_of, run, transcript

pytestmark = pytest.mark.anyio
both_ways = pytest.mark.parametrize("streamed", [False, True])


def names(node):
    return {child.name: names(child) for child in node.children}


def codes(tree):
    return [one.code for one in tree.total.missing]


@both_ways
@pytest.mark.parametrize("api", [OpenAIChatCompletionsModel, OpenAIResponsesModel])
async def test_guardrails_and_tools_that_run_an_agent_are_named_children(store, provider, agent, streamed, api):
    def guard(name, verdict):
        async def check(*_):
            await Runner.run(agent(name, api=api), "Is this fine?")
            return verdict

        return check

    fine, allowed = GuardrailFunctionOutput(None, False), ToolGuardrailFunctionOutput.allow()

    @function_tool(
        tool_input_guardrails=[agents.tool_input_guardrail(guard("before tool", allowed))],
        tool_output_guardrails=[agents.tool_output_guardrail(guard("after tool", allowed))],
    )
    async def research(context: agents.RunContextWrapper) -> str:
        inner = agent("shared", input_guardrails=[agents.input_guardrail(guard("inner", fine))])
        await asyncio.gather(Runner.run(inner, "One", context=context), Runner.run(agent("apart"), "Two"))
        async for _ in Runner.run_streamed(agent("streamer", api=api), "Three").stream_events():
            pass
        await asyncio.to_thread(in_a_thread)
        return "Found."

    def in_a_thread():
        Runner.run_sync(agent("blocking").clone(model=api("gpt-5", client_of(provider.base_url))), "Four")

    main = agent(
        "main",
        ("research", {}),
        api=api,
        tools=[research],
        input_guardrails=[
            agents.input_guardrail(guard("first", fine), run_in_parallel=False),
            agents.input_guardrail(guard("beside", fine)),
        ],
        output_guardrails=[agents.output_guardrail(guard("last", fine))],
    )
    await run(store, main, "Go", streamed=streamed)
    tree = await billed(store, provider)
    leaves = ("first", "beside", "before tool", "apart", "streamer", "blocking", "after tool", "last")
    assert names(tree) == {"shared": {"inner": {}}, **{name: {} for name in leaves}}
    assert (tree.total.complete, {node.status for node in (tree, *tree.children)}) == (True, {"done"})
    assert all(child.own.input for child in tree.children)


@both_ways
@pytest.mark.parametrize("kind", ["first", "beside", "output"])
async def test_a_guardrail_that_trips_is_billed(store, provider, agent, streamed, kind):
    asked, script = threading.Event(), provider.script

    def slow_main(seen):
        if kind == "beside" and seen.messages[-1].text == "Go":
            asked.set()
            return Answer("Late", delay=0.3 if streamed else 30)  # The SDK lets a stream finish.
        return script(seen)

    async def check(*_):
        if kind == "beside":
            await asyncio.to_thread(asked.wait)
        await Runner.run(agent("guard"), "Is this fine?")
        return GuardrailFunctionOutput(None, True)

    provider.script, main = slow_main, agent("main")
    if kind == "output":
        main.output_guardrails = [agents.output_guardrail(check)]
    else:
        main.input_guardrails = [agents.input_guardrail(check, run_in_parallel=kind == "beside")]
    with pytest.raises(agents.AgentsException, match="tripwire"):
        await run(store, main, "Go", streamed=streamed)
    tree = await billed(store, provider)
    assert (names(tree), codes(tree)) == ({"guard": {}}, ["cut_off"] * (kind == "beside" and not streamed))


@both_ways
async def test_an_approval_two_levels_down_resumes_the_same_children(store, provider, agent, streamed):
    @function_tool(needs_approval=True)
    def deploy() -> str:
        return "Deployed."

    leaf = agent("leaf", ("deploy", {}), tools=[deploy], model="gpt-5-mini")
    middle = agent("middle", ("dig", {"input": "Deeper"}), tools=[leaf.as_tool("dig", "")])
    main = agent("main", ("ask", {"input": "One"}), tools=[middle.as_tool("ask", "")])
    state = await RunState.from_string(main, (await run(store, main, "Go", streamed=streamed)).to_state().to_string())
    for interruption in state.get_interruptions():
        state.approve(interruption)
    await run(store, main, state, streamed=streamed)
    tree = await billed(store, provider)
    assert (names(tree), codes(tree)) == ({"middle": {"leaf": {}}}, [])
    assert [role for role, _ in await transcript(store, "leaf")] == ["user", "assistant", "tool", "assistant"]


@both_ways
@pytest.mark.parametrize("by", ["sdk", "client"])
@pytest.mark.parametrize(("status", "missing"), [(429, []), (502, ["gateway"])])
async def test_each_retry_is_seen(store, provider, client, agent, streamed, by, status, missing):
    answers = iter([Answer(status=status, headers={"retry-after-ms": "1"}), Answer("Hi", usage=Usage(70, 7))])
    provider.script, main = lambda _: next(answers), agent("main")
    if by == "sdk":
        retry = ModelRetrySettings(max_retries=1, policy=lambda _: agents.RetryDecision(retry=True, delay=0))
        main.model_settings = ModelSettings(include_usage=True, retry=retry)
    else:
        client.max_retries = 1
    await run(store, main, "Go", streamed=streamed)
    tree = await billed(store, provider)
    assert (tree.total.input, codes(tree)) == (70, missing)


@both_ways
async def test_a_reply_that_the_sdk_rejects_is_still_billed(store, provider, agent, streamed):
    provider.script = lambda _: Answer("Half", usage=Usage(70, 7), cut_off=True)
    with pytest.raises(agents.ModelBehaviorError):
        await run(store, agent("main", api=OpenAIResponsesModel), "Go", streamed=streamed)
    tree = await billed(store, provider)
    assert (tree.total.input, codes(tree)) == (70, [])


async def test_a_tools_own_use_of_the_openai_client_is_billed(store, provider, client, agent):
    asked = {"model": "gpt-5-mini", "messages": [{"role": "user", "content": "Direct"}]}

    @function_tool
    async def direct() -> str:
        await client.chat.completions.create(**asked)
        async for _ in await client.chat.completions.create(
            **asked, stream=True, stream_options={"include_usage": True}
        ):
            pass
        return "Done."

    @function_tool
    def blocking() -> str:
        with OpenAI(base_url=provider.base_url, api_key="-", http_client=DefaultHttpxClient(trust_env=False)) as own:
            return own.responses.create(model="gpt-5-mini", input=asked["messages"], store=False).output_text

    await run(store, agent("main", ("direct", {}), ("blocking", {}), tools=[direct, blocking]), "Go")
    assert (len(provider.requests), codes(await billed(store, provider))) == (5, [])


async def test_spend_that_a_tool_only_reports_to_the_sdk_makes_a_lower_bound(store, provider, agent):
    @function_tool
    def elsewhere(context: agents.RunContextWrapper) -> str:
        context.usage.add(agents.Usage(1, input_tokens=5))
        return "Done."

    await run(store, agent("main", ("elsewhere", {}), tools=[elsewhere]), "Go")
    assert codes(await billed(store, provider)) == ["stated_total"]


async def test_a_model_without_http_is_billed_from_what_it_reports(store):
    class Own(agents.Model):
        model = "gpt-5"

        async def get_response(self, *_, **__):
            return agents.ModelResponse([], agents.Usage(1, input_tokens=900, output_tokens=100), None)

        def stream_response(self, *_, **__):
            raise NotImplementedError

    await run(store, Agent("main", model=Own()), "Go")
    total = (await replay(store, "chat")).total
    assert (total.input, total.output, total.complete) == (900, 100, True)


@pytest.mark.parametrize("wrapped", [False, True])
async def test_hooks_of_ones_own_that_pass_calls_on_count_nothing_twice(store, provider, agent, wrapped):
    async with Sessions(store) as opened:
        session, ends = opened.session("chat"), []

        class Own(RunHooks):
            on_llm_start, on_tool_end = (
                staticmethod(session.hooks.on_llm_start),
                staticmethod(session.hooks.on_tool_end),
            )

            async def on_agent_end(self, context, agent, output):
                ends.append(agent.name)

        main = agent("main", ("ask", {"input": "One"}), tools=[agent("aide").as_tool("ask", "")])
        await Runner.run(main, "Go", session=session if wrapped else None, hooks=Own())
    tree = await billed(store, provider)
    assert (names(tree), codes(tree), ends) == ({"aide": {}}, [], ["main"])


async def test_each_call_goes_to_its_own_conversation_and_a_later_run_to_none(store, provider, agent):
    provider.script = lambda seen: Answer("Hi", usage=Usage(int(seen.messages[-1].text), 1))
    over, later = asyncio.Event(), []

    async def afterwards():
        await over.wait()
        await Runner.run(agent("unrelated"), "9000")

    async def check(context, _, given):
        await Runner.run(agent("guard"), given)
        later.append(asyncio.create_task(afterwards()))
        return GuardrailFunctionOutput(None, False)

    main = agent("main", input_guardrails=[agents.input_guardrail(check)])
    async with Sessions(store) as opened:
        chats = {number: opened.session(f"c{number}") for number in range(1, 9)}
        await asyncio.gather(*(Runner.run(main, str(n), session=one, hooks=one.hooks) for n, one in chats.items()))
        over.set()
        await asyncio.gather(*later)
    for number in chats:
        tree = (await verify(store, f"c{number}")).state.tree
        assert (tree.own.input, tree.total.input, codes(tree)) == (number, 2 * number, [])


async def test_a_run_that_outlives_its_parent_is_billed_and_leaves_it_done(store, provider, agent):
    go_on, started = asyncio.Event(), []

    async def wait(*_):
        await go_on.wait()
        return GuardrailFunctionOutput(None, False)

    @function_tool
    async def start() -> str:
        late = agent("late", input_guardrails=[agents.input_guardrail(wait, run_in_parallel=False)])
        started.append(asyncio.create_task(Runner.run(late, "Later")))
        return "Started."

    async with Sessions(store) as opened:
        session = opened.session("chat")
        await Runner.run(agent("main", ("start", {}), tools=[start]), "Go", session=session, hooks=session.hooks)
        go_on.set()
        await started[0]
    tree = await billed(store, provider)
    assert (tree.status, tree.children[0].status, codes(tree)) == ("done", "done", [])


@pytest.mark.parametrize("fault", ["drop", "error", "stall"])
@pytest.mark.parametrize("api", [OpenAIChatCompletionsModel, OpenAIResponsesModel])
async def test_a_stream_that_breaks_or_is_cancelled_is_cut_off(store, provider, agent, api, fault):
    provider.script = lambda _: Answer("A reply of some length", fault=fault)
    async with Sessions(store) as opened:
        session = opened.session("chat")
        result = Runner.run_streamed(agent("main", api=api), "Go", session=session, hooks=session.hooks)
        with suppress(APIError, httpx2.HTTPError, agents.ModelBehaviorError):
            async for event in result.stream_events():
                if fault == "stall" and event.type == "raw_response_event":
                    result.cancel()
    assert codes((await verify(store, "chat")).state.tree) == ["cut_off"]


@pytest.fixture
def responses():
    """A Responses API that also compacts. What is put in `stated` goes into each reply."""
    stated = {}

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            content = [{"type": "output_text", "text": "Hi", "annotations": []}]
            item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
            tokens = 1000
            if self.path.endswith("/compact"):
                item, tokens = {"type": "compaction", "id": "c", "encrypted_content": "AAAA"}, 50_000
            usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
            body = json.dumps({"id": "r", "status": "completed", "output": [item], "usage": usage, **stated}).encode()
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield client_of(f"http://127.0.0.1:{server.server_port}/v1"), stated
        server.shutdown()


@pytest.mark.parametrize("automatic", [False, True])
async def test_compaction_is_billed(store, responses, automatic):
    client, _ = responses
    async with Sessions(store) as opened:
        session = opened.session("chat")
        outer = OpenAIResponsesCompactionSession(
            "chat", session, client=client, model="gpt-5", should_trigger_compaction=lambda _: automatic
        )
        await Runner.run(
            Agent("a", model=OpenAIResponsesModel("gpt-5", client)), "Go", session=outer, hooks=session.hooks
        )
        if not automatic:
            await outer.run_compaction({"force": True})
        assert [item["type"] for item in await session.get_items()] == ["compaction"]
    tree = (await verify(store, "chat")).state.tree
    assert (tree.total.input, tree.status, codes(tree)) == (51_000, "done", [])
    assert await transcript(store) == [("user", "Go"), ("assistant", "Hi")]


async def test_a_call_is_priced_as_it_was_served(store, responses):
    (client, stated), costs = responses, [0]
    for served in ({"model": "gpt-5"}, {"model": "gpt-5-mini"}, {"model": "gpt-5", "service_tier": "flex"}):
        stated.update(served)
        await run(store, Agent("a", model=OpenAIResponsesModel("gpt-5", client)), "Go")
        costs.append((total := (await replay(store, "chat")).total).cost_usd - sum(costs))
    assert (costs[1] / costs[2], costs[1] / costs[3], total.complete) == (5, 2, True)


@pytest.mark.parametrize("other", ["adapter", "recovery"])
async def test_a_call_in_flight_while_another_writer_has_the_lock_is_billed_once(store, provider, agent, other):
    asked, go_on, script = threading.Event(), threading.Event(), provider.script

    def held(seen):
        if seen.messages[-1].text == "Slow":
            asked.set()
            go_on.wait(30)
        return script(seen)

    provider.script = held
    main = agent("main", ("ask", {"input": "Slow"}), tools=[agent("aide").as_tool("ask", "")])
    slow = asyncio.create_task(run(store, main, "Go"))
    await asyncio.to_thread(asked.wait)
    if other == "adapter":
        async with Sessions(store) as opened:
            await Runner.run(agent("other"), "Meanwhile", hooks=opened.session("chat").hooks)
    while other == "recovery" and codes((await replay(store, "chat")).tree) == ["in_flight"]:
        with suppress(errors.SessionLocked):
            async with Session.open(store, "chat"):
                pass
        await asyncio.sleep(0.02)
    assert codes((await replay(store, "chat")).tree) == ["in_flight" if other == "adapter" else "cut_off"]
    go_on.set()
    await slow
    assert codes(await billed(store, provider)) == []


async def test_a_turn_writes_no_more_when_a_guardrail_is_handed_a_long_history(store, agent):
    async def check(context, _, given):
        await Runner.run(agent("guard"), [*history, {"role": "user", "content": "Next"}])
        return GuardrailFunctionOutput(None, False)

    main, sizes = agent("main", input_guardrails=[agents.input_guardrail(check)]), []
    for length in (0, 0, 200):
        history = [{"role": "user", "content": "An earlier message"}] * length
        await run(store, main, "Next")
        sizes.append((store.directory("chat").parent / "events.jsonl").stat().st_size)
    assert sizes[2] - sizes[1] < 1.1 * (sizes[1] - sizes[0])


async def test_a_tools_request_to_another_vendor_is_billed_and_one_through_a_session_only_there(store, provider, agent):
    question = {"messages": [{"role": "user", "content": "Why?"}], "max_tokens": 9}

    @function_tool
    async def consult() -> str:
        claude = anthropic.AsyncAnthropic(base_url=provider.base_url.removesuffix("/v1"), api_key="-")
        await claude.messages.create(model="claude-sonnet-4-6", **question)
        async with Session.open(store, "wire") as session:
            recorded = claude.with_options(http_client=session.http_client())
            return (await recorded.messages.create(model="claude-sonnet-4-6", **question)).content[0].text

    async with Sessions(store) as sessions:
        session = sessions.session("chat")
        await Runner.run(agent("a", ["consult", {}], tools=[consult]), "Hi", session=session, hooks=session.hooks)
    own, at_the_wire = [(await verify(store, name)).state.total for name in ("chat", "wire")]
    assert (own + at_the_wire).total_tokens == provider.bill().total_tokens and own.complete and at_the_wire.input
