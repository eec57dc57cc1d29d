from decimal import Decimal

import pytest

from support.transcripts import Claude, at, write

pytestmark = pytest.mark.anyio
main, side, child = Claude(), Claude(isSidechain=True), Claude(isSidechain=True, agentId="a1")


async def test_a_split_message_counts_once_with_its_largest_output(auditor, tmp_path):
    thinking = {"type": "thinking", "thinking": "hmm"}
    lines = main.user(1, "hi"), main.reply(2, thinking, id="m", out=1, stop=None), main.reply(3, "yes", id="m", out=50)
    tree = await auditor.load(write(tmp_path / "log.txt", *lines))
    assert (tree.total.input, tree.total.output, tree.total.complete, tree.status) == (100, 50, True, "done")
    _, reply = await auditor.events("message")
    assert (reply.text, reply.body.data, reply.at) == ("yes", {"thinking": "hmm"}, at(2)[:-1] + "000Z")


async def test_hour_long_cache_writes_cost_more_and_iterations_add_nothing(auditor, tmp_path):
    split = {"cache_creation": {"ephemeral_1h_input_tokens": 400}, "iterations": [{"input_tokens": 9}]}
    reply = main.reply(1, tokens=0, out=0, usage={"cache_creation_input_tokens": 1000, **split})
    tree = await auditor.load(write(tmp_path / "s.jsonl", reply))
    assert tree.total.cost_usd == (600 * Decimal("3.75") + 400 * 6) / 10**6


async def test_a_call_without_a_stop_reason_is_a_lower_bound(auditor, tmp_path):
    tree = await auditor.load(write(tmp_path / "s.jsonl", main.user(1, "hi"), main.reply(2, stop=None)))
    assert (tree.total.output, tree.total.complete, tree.status) == (10, False, "unknown")
    assert "s.jsonl:2: the usage falls short" in auditor.gaps[0]
    assert auditor.missing == {"provisional": 1}


@pytest.mark.parametrize("place", ["s1/subagents/agent-a1", "s1/subagents/workflows/w/agent-a1", "agent-a1"])
@pytest.mark.parametrize("named", ["parent", "child", "folder"])
async def test_a_child_is_found_wherever_it_is_and_counted_once(auditor, tmp_path, place, named):
    last = {"input_tokens": 7, "output_tokens": 900}
    progress = main.line(5, "progress", data={"type": "agent_progress", "message": child.reply(4)})
    parent = write(
        tmp_path / "s1.jsonl", main.spawn(1, "t1", "look"), progress, main.result(6, "t1", agentId="a1", usage=last)
    )
    lines = child.user(2, "look"), child.reply(3, stop="tool_use"), child.reply(4, tokens=7, out=1, stop=None)
    paths = {"parent": parent, "child": write(tmp_path / f"{place}.jsonl", *lines), "folder": tmp_path}
    tree = await auditor.load(paths[named])
    (node,) = tree.children
    assert (node.name, node.status, node.own.input, node.own.output) == ("helper", "done", 107, 910)
    assert (tree.total.input, tree.total.complete) == (207, True)
    (spawn,) = await auditor.events("spawned")
    assert spawn.tool_call == "t1"
    assert auditor.states["s1"].message(spawn.caused_by).usage.input == 207


async def test_inline_children_with_equal_prompts_are_told_apart_and_a_rejected_call_has_none(auditor, tmp_path):
    path = write(
        tmp_path / "s.jsonl",
        *(main.spawn(n, f"t{n}", "same") for n in (1, 2, 3)),
        main.result(4, "t1", error=True),
        side.user(5, "same", parentUuid=None),
        side.user(6, "same", parentUuid=None),
        side.reply(7, tokens=5, parentUuid="u5"),
        side.reply(8, tokens=6, parentUuid="u6"),
        main.result(9, "t2", usage={"input_tokens": 6}),
        main.result(10, "t3", usage={"input_tokens": 5}),
    )
    tree = await auditor.load(path)
    calls = {spawn.agent: spawn.tool_call for spawn in await auditor.events("spawned")}
    assert {calls[node.id]: node.own.input for node in tree.children} == {"t2": 6, "t3": 5}
    assert {node.name for node in tree.children} == {"helper", "helper-2"}
    assert tree.total.complete


async def test_a_missing_child_is_a_gap_until_its_file_arrives(auditor, tmp_path):
    notice = "<task-notification><task-id>{}</task-id><status>killed</status></task-notification>"
    launched = main.result(2, "t1", agentId="a1", status="async_launched")
    notices = main.user(8, notice.format("shell")), main.user(9, notice.format("a1"))
    path = write(tmp_path / "s1.jsonl", main.spawn(1, "t1", "look"), launched, *notices)
    tree = await auditor.load(path)
    assert [(node.status, node.own.cost_usd) for node in tree.children] == [("cancelled", None)]
    assert "s1.jsonl:1: the transcript of the child" in auditor.gaps[0]
    file = write(tmp_path / "s1/subagents/agent-a1.jsonl", child.user(3, "look"), child.reply(4))
    assert (await auditor.load(path)).total.input == 200
    file.unlink()
    tree = await auditor.load(path)
    assert (tree.total.input, tree.total.complete, len(await auditor.events("message_sent"))) == (200, True, 1)


async def test_a_side_question_does_not_pay_for_the_history_that_it_repeats(auditor, tmp_path):
    write(tmp_path / "s1.jsonl", main.reply(1))
    write(tmp_path / "s1/subagents/agent-a1.jsonl", child.reply(2, id="msg_1"), child.reply(3, tokens=5))
    tree = await auditor.load(tmp_path)
    assert (tree.own.input, tree.total.input) == (100, 105)


async def test_compactions_local_messages_and_unknown_lines_are_kept(auditor, tmp_path):
    path = write(
        tmp_path / "s.jsonl",
        main.reply(1),
        {"type": "novelty", "message": "kept"},
        main.line(2, "system", subtype="compact_boundary", compactMetadata={"preTokens": 999}),
        main.user(3, "so far", isCompactSummary=True),
        main.reply(4, model="<synthetic>", tokens=55),
    )
    assert (await auditor.load(path)).total.input == 100
    (compacted,) = await auditor.events("compacted")
    assert (compacted.text, compacted.replaces) == ("so far", 1)
    assert (await auditor.events("custom"))[0].body.data == {"type": "novelty", "message": "kept"}
    assert "s.jsonl:4: the call that wrote this summary" in auditor.gaps[0]


async def test_a_cost_that_an_early_build_recorded_stands(auditor, tmp_path):
    tree = await auditor.load(write(tmp_path / "s.jsonl", main.reply(1, costUSD=0.25)))
    assert tree.total.cost_usd == Decimal("0.25")


@pytest.mark.parametrize("tool", ["Task", "Agent"])
async def test_either_spawning_tool_tells_of_a_child_whose_file_is_missing(auditor, tmp_path, tool):
    lines = main.spawn(1, "t1", "look", tool=tool), main.result(2, "t1", agentId="a1")
    tree = await auditor.load(write(tmp_path / "s.jsonl", *lines))
    assert ([child.name for child in tree.children], tree.total.complete) == (["helper"], False)
