import asyncio
import threading

import pytest

from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import RunFailed, RunPaused
from support.plays import cell, heard, staged

pytestmark = pytest.mark.anyio

TRY = """async def attempt(call):
    try:
        print('ok', await call)
    except Exception as error:
        print('refused', error)
"""


async def test_refusals_are_raised_in_the_cell_and_admit_no_child(tmp_path):
    calls = [
        "rlm('a', name='twin')",
        "rlm('b', name=' twin ')",
        "rlm('c', thinking='high')",
        "rlm('d', model='openai/gpt')",
        "rlm('e', name='')",
        "rlm('f', name=5)",
        "rlm('g', model='OPENAI/gpt-5-mini', name='small')",
        "agent_message.send('x', receiver_role='parent')",
        "agent_message.send('x', receiver_role='child', receiver_name='nobody')",
        "rlm.delete_subagent('root')",
        "rlm.find_models('mini')",
    ]
    parts = {
        "main": [cell(TRY + "\n".join(f"await attempt({call})" for call in calls)), "over"],
        "a": [cell(TRY + "await attempt(rlm('deeper'))"), "fine"],
    }
    with staged(parts, tmp_path) as stage:
        answer = await stage.run(models=["openai/gpt-5-mini"])
    lines = stage.requests("main")[1].messages[2].text.splitlines()
    assert [line.split()[0] for line in lines] == ["ok", *["refused"] * 5, "ok", *["refused"] * 3, "ok"]
    assert "already have a child named 'twin'" in lines[1]
    assert "only name and model" in lines[2]
    assert "openai/gpt-5-mini" in lines[-1]
    assert "refused depth limit 1 reached" in heard(stage.requests("a")[1])
    assert [(child.name, child.model) for child in answer.state.registry("root")] == [
        ("twin", "openai/gpt-5"),
        ("small", "openai/gpt-5-mini"),
    ]
    small, served = answer.state.tree.children[1].own, stage.requests("g")[0].served
    assert small.cost_usd * 10**8 == served.input * 25 + served.output * 200


async def test_a_follow_up_is_billed_to_the_message_that_sent_it(tmp_path):
    def after_notice(seen):
        asked = any("agent_message" in call.arguments for message in seen.messages for call in message.tool_calls)
        if "notice" in heard(seen) and not asked:
            return cell("await agent_message.send('again', receiver_role='child', receiver_name='kid')")
        return "over"

    parts = {
        "main": [cell("await rlm('job', name='kid')"), after_notice],
        "job": [cell("x = 41"), "one", cell("x + 1"), "two"],
    }
    with staged(parts, tmp_path) as stage:
        await stage.run()
    spawning, asking = (
        event.seq for event in await stage.events("message") if event.agent == "root" and event.tool_calls
    )
    billed = [(event.origin, event.target) for event in await stage.events("usage_attributed")]
    assert billed == [("spawn_task", spawning)] * 2 + [("agent_message", asking)] * 2
    assert stage.requests("job")[-1].messages[-1].text.strip() == "42"


async def test_a_siblings_message_wakes_a_finished_child(tmp_path):
    wait = (
        "while [a for a in (await agent_message.list_agents()).entries if a.name == 'b' and a.status != 'done']: pass\n"
    )
    parts = {
        "main": [cell("await rlm('b', name='b'); await rlm('a', name='a')"), "over"],
        "a": [cell(wait + "await agent_message.send('psst', receiver_role='sibling', receiver_name='b')"), "sent"],
    }
    with staged(parts, tmp_path) as stage:
        state = (await stage.run()).state
    assert "[message from sibling a" in stage.requests("b")[1].messages[-1].text
    b = state.agent("b")
    billed = [(event.origin, event.target) for event in await stage.events("usage_attributed") if event.child == b.id]
    assert billed == [("spawn_task", b.spawned_by), ("sibling", b.spawned_by)]
    assert heard(stage.requests("main")[-1]).count("child b (") == 2


async def test_deleting_a_child_stops_its_whole_subtree(tmp_path):
    parts = {
        "main": [
            cell("import os\nkid = await rlm('kid')\nwhile not os.path.exists('busy'): await asyncio.sleep(0.01)"),
            cell("await rlm.delete_subagent(kid); await rlm('new', name=kid.name); len(await rlm.list_subagents())"),
            "over",
        ],
        "kid": [cell("await rlm('grandchild')"), Answer("slow", delay=60)],
        "grandchild": [cell("open('busy', 'w'); await asyncio.sleep(60)")],
    }
    with staged(parts, tmp_path) as stage:
        tree = (await stage.run(max_depth=2)).state.tree
    kid = tree.children[0]
    assert (kid.status, kid.children[0].status, tree.children[1].status) == ("deleted", "cancelled", "done")
    assert heard(stage.requests("main")[-1]).count("notice: cancelled") == 1
    assert len(stage.requests("grandchild")) == 1
    (tombstone,) = await stage.events("tombstone")
    assert not [
        call for call in await stage.events("model_called") if call.seq > tombstone.seq and call.agent == kid.id
    ]
    assert kid.total.input > 0
    await stage.state()


async def test_a_dead_kernel_fails_one_cell_and_the_next_gets_a_new_one(tmp_path):
    steps = [cell("x = 1"), cell("open('ran', 'a').write('.')\nimport os; os._exit(3)"), cell("'x' in dir()"), "over"]
    with staged({"main": steps}, tmp_path) as stage:
        await stage.run()
    _, died, fresh = await stage.results()
    assert "variables were lost" in died
    assert "new kernel" in fresh
    assert fresh.rstrip().endswith("False")


async def test_malformed_and_cut_off_tool_calls_are_answered_and_never_run(tmp_path):
    touch = "open('ran', 'w')"
    steps = [
        Answer(tool_calls=[("ipython", '{"code": '), ("bash", {"code": touch}), ("ipython", {"code": 5})]),
        cell(touch, cut_off=True),
        Answer("half an ans", cut_off=True),
        "whole",
    ]
    with staged({"main": steps}, tmp_path) as stage:
        assert await stage.run() == "whole"
    assert not (tmp_path / "ran").exists()
    assert all(result.startswith("Not run") for result in await stage.results())


async def test_a_failed_root_is_an_error_and_a_message_restarts_it(tmp_path):
    def script(seen):
        return Answer("better") if "again" in heard(seen) else Answer(status=400, error="no such thing")

    with staged(script, tmp_path) as stage:
        for attempt in (stage.run, stage.resume):
            with pytest.raises(RunFailed, match="no such thing"):
                await attempt()
        assert await stage.resume("again") == "better"


async def test_the_request_after_a_restart_is_the_one_that_was_interrupted(tmp_path):
    calls, arrived = [], threading.Event()

    def second(seen):
        calls.append(seen.raw)
        arrived.set()
        return Answer("over", delay=60 if len(calls) == 1 else 0)

    with staged({"main": [cell("1", thinking="let me think \u2028 hard"), second]}, tmp_path) as stage:
        run = asyncio.ensure_future(stage.run(model="anthropic/claude-sonnet-4-5"))
        await asyncio.to_thread(arrived.wait, 60)
        run.cancel()
        await asyncio.wait([run])
        assert await stage.resume() == "over"
    assert calls[0] == calls[1]
    assert b"let me think" in calls[1]
    assert not (await stage.state()).tree.total.complete


async def test_a_tree_may_mix_providers(tmp_path):
    parts = {"main": [cell("await rlm('job', model='anthropic/claude-sonnet-4-5')"), "over"]}
    with staged(parts, tmp_path) as stage:
        answer = await stage.run(models=["anthropic/claude-sonnet-4-5"])
    assert [stage.requests(task)[0].dialect for task in ("main", "job")] == ["openai", "anthropic"]
    stage.assert_exact_bill(answer.state.tree.total)


async def test_retries_are_counted_and_an_outage_pauses_the_session(tmp_path):
    faults = [Answer(status=429, headers={"retry-after": "0.01"}), Answer("half of it", fault="drop")]
    faults += [Answer(status=503, headers={"retry-after": "0"})]
    with staged(lambda _: faults.pop(0) if faults else Answer("over"), tmp_path) as stage:
        with pytest.raises(RunPaused, match="3 attempts"):
            await stage.run(max_retries=2)
        assert (await stage.state()).status == "paused"
        assert await stage.resume() == "over"
    assert [event.usage.complete for event in await stage.events("call_ended")] == [True, False, True]
    assert len({seen.raw for seen in stage.model.requests}) == 1


async def test_a_spent_quota_pauses_the_whole_tree_after_one_round(tmp_path):
    quota = Answer(status=429, error={"error": {"type": "insufficient_quota", "code": "insufficient_quota"}})
    spent = [True]
    parts = {
        "main": [cell("for n in range(20): await rlm('job')"), "over"],
        "job": lambda _: quota if spent else "fine",
    }
    with staged(parts, tmp_path) as stage:
        with pytest.raises(RunPaused) as pause:
            await stage.run(max_concurrent_calls=2)
        assert pause.value.cause == "quota"
        assert len(stage.requests("job")) <= 2
        spent.clear()
        answer = await stage.resume()
    assert [child.status for child in answer.state.registry("root")] == ["done"] * 20


async def test_a_one_shot_reply_that_was_cut_off_says_so(tmp_path):
    parts = {"main": [cell("print(await llm_query('long'), await model_call('long'))"), "over"]}
    with staged({**parts, "long": Answer("the begin", cut_off=True)}, tmp_path) as stage:
        await stage.run()
    assert (await stage.results())[0].count("the begin\n[cut off") == 2
