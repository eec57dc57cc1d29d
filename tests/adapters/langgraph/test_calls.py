"""Real LangChain models and agents against a scripted server. A thread's total must be what the server served."""

import asyncio
import itertools
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, SummarizationMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.cache.memory import InMemoryCache as NodeCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import CachePolicy, Send
from pydantic import BaseModel

from rlmlog import Usage, blocking, errors, open_store, verify
from rlmlog.adapters.langgraph import Checkpointer, calls, steps
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from support.graphs import Cipher, chain, reply, thread

HTTP = openai.DefaultHttpxClient(trust_env=False)
FAULTS = {
    "refuse": {"status": 400},
    "gateway": {"status": 502},
    "stall": {"fault": "stall"},
    "short": {"cut_off": True},
}


@pytest.fixture
def server():
    """Each call has other counts. The last message can ask for a fault, or for a tool by its name."""
    count = itertools.count(1)

    def script(seen):
        last, usage = seen.messages[-1], Usage(1000 + next(count), 10)
        if seen.has_tools and last.role == "user":
            return Answer(tool_calls=[(name, {"question": "Why?"}) for name in last.text.split()], usage=usage)
        return Answer('{"word": "yes"}', usage=usage, **FAULTS.get(last.text, {}))

    with ScriptedModel(script) as server:
        yield server


def model_at(url, **options):
    # Each `asyncio.run` has its own loop, on which the connections of another are of no use.
    once = openai.DefaultAsyncHttpxClient(trust_env=False, headers={"connection": "close"})
    http = {"http_client": HTTP, "http_async_client": once}
    return ChatOpenAI(model="gpt-5", base_url=url, api_key="-", max_retries=0, stream_usage=True, **http, **options)


@pytest.fixture
def model(server):
    return model_at(server.base_url)


@pytest.fixture
def store(location):
    with blocking.open_store(location) as store:
        yield store


@pytest.fixture
def saver(store):
    with Checkpointer(store) as saver:
        yield saver
    assert not steps._running


def tree(store, name="t"):
    return blocking.verify(store, name).state.tree


def assert_exact(server, *trees):
    assert [one.total.missing for one in trees] == [()] * len(trees)
    assert sum(one.total.total_tokens for one in trees) == server.bill().total_tokens > 0


def run(graph, given, how="sync", name="t", **options):
    given = {"messages": given}
    if how == "sync":
        return graph.invoke(given, thread(name), **options)
    if how == "async":
        return asyncio.run(graph.ainvoke(given, thread(name), **options))
    return list(graph.stream(given, thread(name), stream_mode="messages", subgraphs=True, **options))


def answering(model):
    return lambda state: {"messages": [model.invoke(state["messages"][-1].text)]}


def team(model, saver):
    researcher = create_agent(model, name="researcher")
    unnamed = chain(answer=answering(model))
    private = unnamed.builder.compile(checkpointer=InMemorySaver(), name="private")

    @tool
    def research(question: str) -> str:
        """Ask the researcher."""
        return researcher.invoke({"messages": question})["messages"][-1].text

    @tool
    def look(question: str) -> str:
        """Ask two graphs and a model."""
        unnamed.invoke({"messages": question})
        private.invoke({"messages": question}, thread("its own"))
        return model.invoke(question).text

    summaries = SummarizationMiddleware(model, trigger=("messages", 4), keep=("messages", 1))
    return create_agent(model, [research, look], middleware=[summaries], checkpointer=saver)


@pytest.mark.parametrize(
    ("how", "durability"), [("sync", "async"), ("sync", "exit"), ("async", "sync"), ("stream", "async")]
)
def test_an_agent_with_sub_agents_and_summaries_is_billed_what_was_served(server, model, store, saver, how, durability):
    for given in ("research look", "research"):
        run(team(model, saver), given, how, durability=durability)
    root = tree(store)
    assert_exact(server, root)
    assert any("summar" in seen.messages[-1].text.lower() for seen in server.requests)
    assert sorted(child.name.partition("-")[0] for child in root.children) == ["look", "private", *["researcher"] * 2]
    assert [(child.status, child.own.output) for child in root.children] == [("done", 10)] * 4
    assert (root.status, root.model) == ("done", "openai/gpt-5")
    assert root.context_tokens == server.requests[-1].served.total_tokens


class Word(BaseModel):
    word: str


@pytest.mark.parametrize("how", ["sync", "async"])
def test_calls_that_leave_no_message_are_billed(server, model, store, saver, how):
    def work(state, config):
        model.with_structured_output(Word).invoke("a")
        with pytest.raises(openai.LengthFinishReasonError):
            model.with_structured_output(Word).invoke("short")
        model.invoke("b", {"callbacks": [BaseCallbackHandler()]})
        model.batch(["c", "d"])
        with ThreadPoolExecutor() as threads:
            threads.submit(model.invoke, "e", config).result()
            list(threads.map(model.invoke, "gh"))
        (helper := threading.Thread(target=model.invoke, args=("i",))).start()
        helper.join()

    graph = StateGraph(MessagesState).add_node(work).add_node("worker", chain(answer=answering(model)))
    graph.add_conditional_edges(START, lambda state: model.invoke("which way?") and "work")
    graph.add_conditional_edges("work", lambda state: [Send("worker", {"messages": ["f"]})] * 3)
    graph.add_conditional_edges("worker", lambda state: model.invoke("and now?") and END)
    run(graph.compile(checkpointer=saver), "Go", how)
    assert_exact(server, tree(store))
    assert [child.own.output for child in tree(store).children] == [10] * 3


def test_a_pool_that_a_node_started_bills_only_that_nodes_jobs(server, model, store, saver):
    inside, outside = threading.Event(), threading.Event()

    def work(state):
        shared.submit(model.invoke, "a").result()
        inside.set()
        outside.wait()

    with ThreadPoolExecutor(1) as shared, ThreadPoolExecutor(1) as caller:
        running = caller.submit(run, chain(work, saver=saver), "Go")
        inside.wait()
        shared.submit(model.invoke, "another caller's").result()
        server.requests.pop()
        outside.set()
        running.result()
    assert_exact(server, tree(store))


def test_a_graph_with_a_callback_manager_of_its_own_is_billed(server, model, store, saver):
    graph = chain(saver=saver, route=lambda state: model.invoke("a") and None, sub=chain(answer=answering(model)))
    graph.invoke({"messages": "Go"}, {**thread("t"), "callbacks": CallbackManager([])})
    assert_exact(server, tree(store))
    assert [(child.name, child.own.output) for child in tree(store).children] == [("sub", 10)]


def test_the_functional_api_is_billed(server, model, store, saver):
    @task
    def ask(question):
        return model.invoke(question)

    @task
    def own():
        return reply("From a client of its own.")

    @entrypoint(checkpointer=saver)
    def flow(given):
        own().result()
        return [answer.result().text for answer in [ask("a"), ask("b")]] + [model.invoke("c").text]

    run(flow, "Go")
    assert (tree(store).total.total_tokens, tree(store).total.complete) == (server.bill().total_tokens + 110, True)


def test_each_call_goes_to_its_own_thread_and_store(server, model, store, saver):
    with blocking.open_store("memory:") as elsewhere, Checkpointer(elsewhere) as other:
        inner = chain(saver=other, answer=answering(model))
        outer = chain(saver=saver, nested=lambda state: inner.invoke(state, thread("t")), answer=answering(model))
        graph = chain(saver=saver, answer=answering(model))
        for _ in graph.stream({"messages": "Go"}, thread("a")):
            saver.get_tuple(thread("b"))
            model.invoke("between the steps of a stream")
            server.requests.pop()
        chain(saver=InMemorySaver(), answer=answering(model)).invoke({"messages": "Go"}, thread("a"))
        server.requests.pop()
        graph.batch([{"messages": "Go"}] * 2, [thread("b"), thread("c")])
        run(outer, "Go")
        trees = [*(tree(store, name) for name in "abct"), tree(elsewhere)]
    assert_exact(server, *trees)
    assert [one.total.output for one in trees] == [10] * 5


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_no_call_counts_twice(server, model, store, saver, durability):
    class Wrapper(BaseChatModel):
        _llm_type = "wrapper"

        def _generate(self, messages, **_):
            return ChatResult(generations=[ChatGeneration(message=model.invoke(messages))])

    def rebuild(state):
        first, second, chunks = model.invoke("a"), model.invoke("b"), list(model.stream("c"))
        labelled = AIMessage(f"Bot: {second.text}", usage_metadata=second.usage_metadata)
        return {"messages": [AIMessage(first.text), labelled, sum(chunks[1:], chunks[0]), Wrapper().invoke("d")]}

    said = run(chain(rebuild, saver=saver), "Go", durability=durability)["messages"]
    run(chain(saver=saver, copy=lambda state: {"messages": said}), "Go", name="node", durability=durability)
    earlier = [*said, reply("From a client of its own."), ("assistant", "Typed in.")]
    graph = chain(saver=saver, idle=lambda state: {})
    run(graph, earlier, name="input", durability=durability)
    graph.update_state(thread("update"), {"messages": [*said, reply("Another.")]}, as_node="idle")
    assert_exact(server, tree(store))
    assert [tree(store, name).total for name in ("node", "input", "update")] == [Usage(cost_usd=0)] * 3


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_only_the_call_that_fills_a_cache_is_billed(server, model, store, saver, durability):
    graph = StateGraph(MessagesState).add_node("ask", answering(model_at(server.base_url, cache=InMemoryCache())))
    kept = CachePolicy(key_func=lambda state: "always")
    graph.add_node("kept", answering(model), cache_policy=kept).add_edge(START, "ask").add_edge("ask", "kept")
    graph.add_node("own", lambda state: {"messages": [reply("Own.")]}, cache_policy=kept).add_edge("kept", "own")
    graph = graph.compile(checkpointer=saver, cache=NodeCache())
    for name in "abc":
        run(graph, "Go", name=name, durability=durability)
    totals = [tree(store, name).total for name in "abc"]
    assert [(total.total_tokens, total.complete) for total in totals] == [(2023 + 110, True), (0, True), (0, True)]


def test_a_refused_or_unsent_call_is_free_and_its_fallback_is_billed(server, model, store, saver):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = model_at(f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        refused = ((lambda _: "refuse") | model).with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
        run(chain(saver=saver, answer=answering(refused.with_fallbacks([down, model]))), "Go")
    assert_exact(server, tree(store))
    assert len(server.requests) == 3


def broken_off(model):
    for _ in model.stream("stall"):
        break


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (broken_off, "cut_off"),
        (lambda model: model.batch(["gateway"], return_exceptions=True) and None, "gateway"),
        (
            lambda model: list(model.stream("a", service_tier="priority")) and None,
            "unknown_field:service_tier=priority",
        ),
        (lambda model: model.invoke("a", extra_body={"speed": "fast"}) and None, "unknown_field:speed=fast"),
        (lambda model: {"messages": [AIMessage("From a client of its own.")]}, "no_usage"),
    ],
)
def test_what_cannot_be_seen_makes_a_lower_bound(server, model, store, saver, work, reason):
    run(chain(saver=saver, answer=answering(model), work=lambda state: work(model)), "Go")
    total = tree(store).total
    assert (total.total_tokens, [one.reason for one in total.missing]) == (server.bill().total_tokens, [reason])


@pytest.mark.anyio
async def test_a_cancelled_run_ends_its_call(server, model, location):
    async def answer(state):
        return {"messages": [await model.ainvoke("stall", stream=True)]}

    async with open_store(location) as store:
        async with Checkpointer(store) as saver:
            running = asyncio.create_task(chain(answer, saver=saver).ainvoke({"messages": "Go"}, thread("t")))
            while not server.requests:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.3)  # LangChain loses a cancellation that comes together with a chunk.
            running.cancel()
            await asyncio.wait([running])
        assert [one.reason for one in (await verify(store, "t")).state.total.missing] == ["cut_off"]


@pytest.mark.anyio
async def test_blocking_calls_on_the_checkpointers_own_loop_are_billed(server, model, location, monkeypatch):
    async def answer(state):
        model.batch(["a", "b"])
        return {"messages": [model.invoke("c"), await model.ainvoke("d")]}

    monkeypatch.setattr(calls, "_STALLED_SECONDS", 0.05)
    async with open_store(location) as store, Checkpointer(store) as saver:
        await chain(answer, saver=saver, threaded=answering(model)).ainvoke({"messages": "Go"}, thread("t"))
        assert_exact(server, (await verify(store, "t")).state.tree)


@pytest.mark.anyio
async def test_a_task_that_outlives_its_graph_is_billed(server, model, location):
    ended, left = asyncio.Event(), []

    async def later():
        await ended.wait()
        await model.ainvoke("A title, please.")

    async def leave(state):
        left.append(asyncio.create_task(later()))

    async with open_store(location) as store, Checkpointer(store) as saver:
        await chain(leave, saver=saver).ainvoke({"messages": "Go"}, thread("t"))
        ended.set()
        await left[0]
        root = (await verify(store, "t")).state.tree
    assert_exact(server, root)
    assert root.status == "done"


KILLED = """
import os, sys
from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph
from rlmlog.adapters.langgraph import Checkpointer

class Model(FakeListChatModel):
    def _call(self, *_, **__):
        os.kill(os.getpid(), 9)

graph = StateGraph(MessagesState).add_node("ask", lambda state: Model(responses=[]).invoke("a")).add_edge(START, "ask")
graph = graph.compile(checkpointer=Checkpointer(sys.argv[1]))
graph.invoke({"messages": "Go"}, {"configurable": {"thread_id": "t"}}, durability="exit")
"""


def test_a_kill_during_a_call_leaves_a_lower_bound(model, location, store, saver):
    assert subprocess.run([sys.executable, "-c", KILLED, location]).returncode == -signal.SIGKILL
    run(chain(saver=saver, answer=answering(model)), "Again")
    assert (tree(store).total.input, [one.reason for one in tree(store).total.missing]) == (1001, ["in_flight"])


def test_a_call_whose_start_cannot_be_recorded_is_not_made(server, model, store, saver, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def answer(state):
        with monkeypatch.context() as patch, pytest.raises(errors.StoreError):
            patch.setattr(store.wrapped.disk, "write", full)
            model.invoke("a")

    run(chain(answer, saver=saver), "Go", durability="sync")
    assert (server.requests, tree(store).total.complete) == ([], True)


def test_an_encrypted_thread_has_its_bill_and_no_text(server, model, store):
    def fail(state):
        with suppress(openai.APIError):
            model.invoke("refuse")
        raise ValueError("classified")

    config = {**thread("t"), "metadata": {"title": "classified"}}
    with Checkpointer(store, serde=EncryptedSerializer(Cipher())) as saver:
        team(model, saver).invoke({"messages": [("system", "classified"), "research look"]}, config)
        with pytest.raises(ValueError, match="classified"):
            chain(fail, saver=saver).invoke({"messages": "classified"}, config)
        assert next(saver.list(thread("t"), filter={"title": "classified"}))
    assert_exact(server, tree(store))
    log = (store.wrapped.directory("t").parent / "events.jsonl").read_text()
    assert [text for text in ("classified", "Why?", "word", "scripted status") if text in log] == []


@pytest.mark.parametrize("how", ["sync", "async"])
def test_a_nodes_own_client_is_billed_once_whether_or_not_it_leaves_a_message(server, model, store, saver, how):
    client = openai.OpenAI(base_url=server.base_url, api_key="-", http_client=HTTP)
    claude = anthropic.Anthropic(base_url=server.base_url.removesuffix("/v1"), api_key="-")
    question = [{"role": "user", "content": "Why?"}]

    def node(state):
        with claude.messages.stream(model="claude-sonnet-4-6", messages=question, max_tokens=9) as stream:
            stream.get_final_message()
        model.generate([[HumanMessage("One")], [HumanMessage("Two")]])
        said = client.chat.completions.create(model="gpt-5", messages=question)
        usage = {"input_tokens": said.usage.prompt_tokens, "output_tokens": 10, "total_tokens": said.usage.total_tokens}
        return {"messages": [AIMessage(said.choices[0].message.content, usage_metadata=usage)]}

    async def in_a_coroutine(state):
        await model.agenerate([[HumanMessage("One")], [HumanMessage("Two")]])
        return node(state)

    graph = (
        StateGraph(MessagesState).add_node("node", node if how == "sync" else in_a_coroutine).add_edge(START, "node")
    )
    run(graph.compile(checkpointer=saver), "Hi", how)
    assert_exact(server, tree(store))


def test_a_clients_own_retry_after_a_gateway_error_marks_the_total(server, store, saver):
    answers = [Answer("ok", usage=Usage(100, 1)), Answer(status=502, headers={"retry-after-ms": "1"})]
    server.script = lambda _: answers.pop()
    model = ChatOpenAI(model="gpt-5", base_url=server.base_url, api_key="-", http_client=HTTP)
    run(create_agent(model, checkpointer=saver), "Hi")
    assert (tree(store).total.input, tree(store).total.missing) == (100, (("gateway", 1),))


def test_a_call_through_a_recording_client_is_billed_only_to_that_session(server, store, saver):
    with blocking.Session.open(store, "wire") as session:
        model = ChatOpenAI(model="gpt-5", base_url=server.base_url, api_key="-", http_client=session.http_client())
        run(create_agent(model, checkpointer=saver), "Hi")
    assert_exact(server, tree(store), tree(store, "wire"))


@pytest.mark.parametrize(
    ("rewritten", "is_exact"),
    [
        (lambda said: said.model_copy(update={"id": None, "content": "Shorter"}), True),
        (lambda said: AIMessage(f"Scout: {said.text}", usage_metadata=said.usage_metadata), True),
        (
            lambda said: AIMessage(
                "Hello", usage_metadata=dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
            ),
            True,
        ),
        (lambda said: AIMessage("Other words", usage_metadata=said.usage_metadata), False),
    ],
)
def test_a_reply_that_a_later_node_rewrites_is_never_billed_again(server, model, store, saver, rewritten, is_exact):
    def edit(state):
        return {"messages": [rewritten(state["messages"][-1])]}

    run(chain(saver=saver, answer=answering(model), edit=edit), "Go")
    assert (tree(store).total.total_tokens, tree(store).total.complete) == (server.bill().total_tokens, is_exact)


def test_a_limits_notice_and_another_services_request_leave_the_total_exact(server, model, store, saver):
    @tool
    def look(question: str) -> str:
        """Asks a service that is no model."""
        cars = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json={})))
        return cars.post("http://cars.invalid/search", json={"model": "Focus"}).text

    limit = ModelCallLimitMiddleware(run_limit=1, exit_behavior="end")
    run(create_agent(model, [look], middleware=[limit], checkpointer=saver), "look")
    assert_exact(server, tree(store))


def test_where_recorders_nest_only_the_innermost_pays(server, model, store, saver):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

    from rlmlog.adapters.openai_agents import Sessions
    from support.agents_sdk import client_of

    def in_a_block(state):
        with blocking.Session.open(store, "block") as session, session.call(model="openai/gpt-5") as call:
            call.reply(usage=Usage.of(model.invoke("In a block")))

    @function_tool
    def look(question: str) -> str:
        run(chain(saver=saver, answer=answering(model), work=in_a_block), "Go")
        return "done"

    set_tracing_disabled(True)
    agent = Agent("a", model=OpenAIChatCompletionsModel("gpt-5", client_of(server.base_url)), tools=[look])
    with Sessions(store) as sessions:
        session = sessions.session("outer")
        asyncio.run(Runner.run(agent, "look", session=session, hooks=session.hooks))
    trees = [tree(store, name) for name in ("outer", "t", "block")]
    assert_exact(server, *trees)
    assert [one.total.input // 1000 for one in trees] == [2, 1, 1]
