import asyncio
import operator
import signal
import subprocess
import sys
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send

from rlmlog import Session, blocking, errors, open_store, replay, usage, verify
from rlmlog.adapters.langgraph import Checkpointer
from support import graphs, postgres
from support.commands import rlmlog, rlmlog_json
from support.graphs import chain, chat, reply, review, thread

pytestmark = pytest.mark.anyio
server, url = postgres.server, postgres.url


async def transcript(store, session, agent="root"):
    async with Session.open(store, session, recover=False) as opened:
        return [(turn.role, turn.text) for turn in await opened.context(agent) if not turn.text.startswith("[notice")]


async def assert_conforms(location):
    @checkpointer_test(name="rlmlog")
    async def saver():
        async with open_store(location) as store, Checkpointer(store) as saver:
            yield saver

    results = (await validate(saver)).results
    assert {name: (result.passed, result.failures) for name, result in results.items()} == dict.fromkeys(
        results, (True, [])
    )
    assert len(results) == 8


@pytest.mark.parametrize("location", ["memory:", "jsonl:{}", "sqlite:{}/a.db"])
async def test_passes_the_conformance_suite_with_every_capability(location, tmp_path):
    await assert_conforms(location.format(tmp_path))


async def test_passes_the_conformance_suite_on_postgres(url):
    await assert_conforms(url)


async def test_a_graph_killed_in_its_subgraph_resumes_and_is_billed_once(tmp_path):
    location, ran = f"sqlite:{tmp_path}/a.db", []
    killed = subprocess.run([sys.executable, "-P", graphs.__file__, location])
    assert killed.returncode == -signal.SIGKILL
    async with Checkpointer(location) as saver:
        stopped = await review(saver, ran).ainvoke(None, thread("t"))
    assert stopped["__interrupt__"][0].value == "Ship it?"
    assert rlmlog_json("tree", "t", "--store", location)["status"] == "waiting"
    async with Checkpointer(location) as saver:
        done = await review(saver, ran).ainvoke(Command(resume="yes"), thread("t"))
    assert ran == []
    assert [message.text for message in done["messages"]][-3:] == ["Verdict: yes", "Audited.", "All done."]

    async with open_store(location) as store:
        tree = (await verify(store, "t")).state.tree
        (child,) = tree.children
        assert (tree.status, tree.own.input, tree.total.output, tree.total.complete) == ("done", 1900, 40, True)
        assert (child.name, child.status, child.own.input, child.own.cache_read) == ("audit", "done", 4500, 500)
        assert await transcript(store, "t") == [
            ("user", "Review auth"),
            ("assistant", "Delegating."),
            ("tool", "Audited."),
            ("assistant", "All done."),
        ]
        assert [text for _, text in await transcript(store, "t", "audit")][1:] == ["Reading the code.", "Verdict: yes"]


async def test_the_auditors_commands_read_a_thread(store, location, tmp_path):
    async with Checkpointer(store) as saver:
        await review(saver, []).ainvoke({"messages": "Review auth"}, thread("t"))
    assert "audit" in rlmlog("usage", "--by", "agent", "--store", location).stdout
    rlmlog("view", "t", "--store", location, "-o", tmp_path / "t.html")
    page, shown = (tmp_path / "t.html").read_text(), rlmlog("replay", "t", "--store", location).stdout
    assert "Reading the code." in page and "Reading the code." in shown
    assert "langgraph.checkpoint" not in shown
    assert page.count('"name":"langgraph.checkpoint"') == page.count('"name":"langgraph.checkpoint","minor":true') > 0
    assert "langgraph.checkpoint" in rlmlog("replay", "t", "--all", "--store", location).stdout


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_invoke_works_without_async(location, durability):
    with blocking.open_store(location) as store, Checkpointer(store) as saver:
        graph = review(saver, [])
        graph.invoke({"messages": [HumanMessage("Review auth")]}, thread("t"), durability=durability)
        done = graph.invoke(Command(resume="yes"), thread("t"), durability=durability)
        assert next(graph.get_state_history(thread("t"))).values == done
        tree = blocking.verify(store, "t").state.tree
    assert (tree.status, tree.total.input, tree.total.output) == ("done", 6400, 40)


async def test_invoke_inside_async_with_needs_a_thread_and_says_so(store):
    async with Checkpointer(store) as saver:
        await asyncio.to_thread(chat(saver).invoke, {"messages": "One"}, thread("t"))
        with pytest.raises(errors.InvalidInput, match="ainvoke"):
            chat(saver).invoke({"messages": "Two"}, thread("t"))
    with pytest.raises(errors.SessionClosed):
        await saver.aget_tuple(thread("t"))


async def test_each_message_is_stored_once(store):
    log, sizes = store.directory("t").parent / "events.jsonl", []
    for turn in range(40):
        async with Checkpointer(store) as saver:
            await chat(saver).ainvoke({"messages": [("user", f"<{turn}>" + "words " * 100)]}, thread("t"))
        sizes.append(log.stat().st_size)
    assert log.read_text().count("<7>") == 2  # The question, and the answer that quotes it.
    assert sizes[39] - sizes[29] < 1.05 * (sizes[19] - sizes[9])


async def test_a_repeated_question_is_in_the_transcript_each_time(store):
    async with Checkpointer(store) as saver:
        for given in ("Again", ("user", "Again"), HumanMessage("Again"), HumanMessage("Again", id=None)):
            await chat(saver).ainvoke({"messages": [given]}, thread("t"))
    assert await transcript(store, "t") == [("user", "Again"), ("assistant", "Answer to: Again")] * 4


async def test_fanned_out_subgraphs_are_children_and_the_state_sent_to_them_is_shared(store):
    worker = chain(work=lambda state: {"messages": [reply("Worked.", 7)]})
    graph = StateGraph(MessagesState).add_node("worker", worker)
    graph.add_conditional_edges(START, lambda state: [Send("worker", state)] * 5)
    async with Checkpointer(store) as saver:
        await graph.compile(checkpointer=saver).ainvoke(
            {"messages": "A question, long enough to share." + "." * 200}, thread("t")
        )
    tree = (await verify(store, "t")).state.tree
    assert [(child.status, child.own.input) for child in tree.children] == [("done", 7)] * 5
    assert (store.directory("t").parent / "events.jsonl").read_text().count("long enough") == 1


async def test_subgraphs_nest(store):
    inner = chain(leaf=lambda state: {"messages": [reply("Deep.", 5)]})

    async def twice(state):
        return await inner.ainvoke(await inner.ainvoke(state))

    async with Checkpointer(store) as saver:
        await chain(saver=saver, outer=chain(twice)).ainvoke({"messages": "Go"}, thread("t"))
    (outer,) = (await verify(store, "t")).state.tree.children
    assert [(child.name, child.own.input) for child in outer.children] == [("twice", 5), ("twice-2", 5)]


async def test_a_failed_node_fails_the_run_and_a_retry_restarts_it(store):
    outcomes = [RuntimeError("boom")]

    def flaky(state):
        if outcomes:
            raise outcomes.pop()
        return {"messages": [reply("Fine.")]}

    async with Checkpointer(store) as saver:
        graph = chain(saver=saver, sub=chain(flaky))
        with pytest.raises(RuntimeError):
            await graph.ainvoke({"messages": "Go"}, thread("t"))
        assert (await replay(store, "t")).status == "failed"
        await graph.ainvoke(None, thread("t"))
    tree = (await verify(store, "t")).state.tree
    assert (tree.status, tree.children[0].status, tree.total.input) == ("done", "done", 100)


async def test_edits_and_time_travel_bill_only_new_calls(store):
    async with Checkpointer(store) as saver:
        graph = chat(saver)
        question, answer = (await graph.ainvoke({"messages": "One"}, thread("t")))["messages"]
        before = [state async for state in graph.aget_state_history(thread("t"))][1]
        answer.content = "Edited."
        await graph.aupdate_state(thread("t"), {"messages": [answer, RemoveMessage(question.id)]})
        assert (await graph.aget_state(thread("t"))).values == {"messages": [answer]}
        assert (await replay(store, "t")).tree.total.input == 100
        await graph.ainvoke(None, before.config)
        await graph.ainvoke({"messages": [reply("From another thread.", 5000), "Two"]}, thread("t"))
    assert (await replay(store, "t")).tree.total.input == 300


async def test_a_copied_thread_adds_no_spend(store):
    async with Checkpointer(store) as saver:
        await chat(saver).ainvoke({"messages": "One"}, thread("a"))
        await saver.acopy_thread("a", "B/b")
        assert len((await chat(saver).ainvoke({"messages": "Two"}, thread("B/b")))["messages"]) == 4
        assert {saved.config["configurable"]["thread_id"] async for saved in saver.alist(None)} == {"a", "B/b"}
        with pytest.raises(errors.InvalidInput, match="already exists"):
            await saver.acopy_thread("a", "B/b")
    await verify(store, saver.session_id("B/b"))
    assert (await usage(store)).total.input == 200


async def test_pruning_keeps_what_a_delta_channel_is_built_from(store):
    class State(TypedDict):
        log: Annotated[list, DeltaChannel(lambda state, writes: [*state, *(x for write in writes for x in write)])]

    async with Checkpointer(store) as saver:
        graph = chain(state=State, saver=saver, note=lambda state: {"log": [len(state["log"])]})
        for _ in range(3):
            await graph.ainvoke({"log": ["in"]}, thread("t"))
        await saver.aprune(["t"])
        assert len([saved async for saved in saver.alist(thread("t"))]) == 1
        assert (await graph.aget_state(thread("t"))).values == {"log": ["in", 1, "in", 3, "in", 5]}


async def test_messages_that_never_get_ids_are_billed_once(store):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    async with Checkpointer(store) as saver:
        graph = chain(
            state=State, saver=saver, bot=lambda state: {"messages": [reply(str(len(state["messages"])), id=None)]}
        )
        for turn in "abc":
            await graph.ainvoke({"messages": [HumanMessage(turn, id=None)]}, thread("t"))
    assert [text for _, text in await transcript(store, "t")] == ["a", "1", "b", "3", "c", "5"]
    assert (await replay(store, "t")).tree.total.input == 300


async def test_replies_without_ids_that_have_the_same_text_are_each_billed_once(store):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    async with Checkpointer(store) as saver:
        graph = chain(
            state=State, saver=saver, bot=lambda state: {"messages": [reply("ok", len(state["messages"]), id=None)]}
        )
        for _ in range(3):
            await graph.ainvoke({"messages": [HumanMessage("ok", id=None)]}, thread("t"))
    assert (await replay(store, "t")).tree.total.input == 1 + 3 + 5


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_replies_in_a_delta_channel_are_billed(store, durability):
    class State(TypedDict):
        messages: Annotated[list, DeltaChannel(lambda state, writes: [*state, *(x for one in writes for x in one)])]

    def say(state):
        return {"messages": [reply("Hello.")]}

    async with Checkpointer(store) as saver:
        for _ in range(2):
            graph = chain(state=State, saver=saver, one=say, two=say)
            await graph.ainvoke({"messages": [reply("Given.", 5000)]}, thread("t"), durability=durability)
    assert (await replay(store, "t")).tree.total.input == 400
