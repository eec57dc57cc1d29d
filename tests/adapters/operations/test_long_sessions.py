"""Compaction, passivation and budgets."""

import asyncio
import shutil
import subprocess
import threading
import time

import psutil
import pytest

from rlmlog import Usage, open_store
from rlmlog.adapters.providers.rendering import render
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import BadSettings, RunFailed, RunPaused
from rlmlog.runtime.agents import live_agents
from rlmlog.runtime.agents.requests import rebuild
from support.commands import COMMAND, clean_environment, rlmlog
from support.plays import MODEL, cell, heard, is_summary, staged, task_of
from support.steering import logged, until

pytestmark = pytest.mark.anyio

OVERFLOW = Answer(status=400, error={"error": {"code": "context_length_exceeded", "message": "maximum context length"}})


def in_order(*steps, summary=lambda seen: Answer("main"), window=None, others=lambda seen: Answer("fine")):
    """The root takes its steps one by one, whatever is compacted."""
    remaining = list(steps)

    def script(seen):
        if window and len(seen.raw) > window:
            return OVERFLOW
        if is_summary(seen):
            return summary(seen)
        if seen.system.startswith("You are a sub-agent"):
            return others(seen)
        return remaining.pop(0) if remaining else Answer("over")

    return script


async def test_compaction_keeps_the_kernel_the_children_the_history_and_the_bill(tmp_path):
    release = threading.Event()

    def child(seen):
        release.wait(60)
        return Answer("fine")

    def summary(seen):
        return Answer("nothing useful")

    steps = [cell("x = 5; await rlm('job', name='kid'); print('early words')"), *[cell("print('y' * 3000)")] * 6]
    look = cell("x, [entry.compacted for entry in await history() if 'early words' in entry.text]")
    script = in_order(*steps, look, summary=summary, others=child)

    def releasing(seen):
        if "(5, [" in seen.messages[-1].text:
            release.set()
        return script(seen)

    with staged(releasing, tmp_path) as stage:
        answer = await stage.run(compact_at_tokens=2500)
    assert len(await stage.events("compacted")) >= 2
    assert (await stage.results())[-1].strip() == "(5, [True])"
    after = next(seen for seen in stage.model.requests if "nothing useful" in seen.messages[0].text)
    assert "- kid (sub-" in after.messages[0].text
    assert "early words" not in heard(after)
    assert not any(b"no result was recorded" in seen.raw for seen in stage.model.requests)
    stage.assert_exact_bill(answer.state.tree.total)
    async with open_store(stage.store) as store:
        rebuilt = {await rebuild(store, "s", call.seq, render) for call in await stage.events("model_called")}
    assert rebuilt == {seen.raw for seen in stage.model.requests}


@pytest.mark.parametrize("bad", [Answer(" \n"), Answer("half a summ", cut_off=True)])
async def test_a_bad_summary_is_paid_for_and_changes_nothing(tmp_path, bad):
    with staged(in_order(cell("await compact.run(); print('kept')"), summary=lambda _: bad), tmp_path) as stage:
        answer = await stage.run()
    assert await stage.events("compacted") == []
    assert {(event.purpose, event.outcome) for event in await stage.events("call_ended")} == {("compaction", "failed")}
    assert [message.role for message in stage.model.requests[-1].messages] == ["user", "assistant", "tool"]
    stage.assert_exact_bill(answer.state.tree.total)


async def test_an_overflow_is_compacted_even_when_the_summary_request_overflows_too(tmp_path):
    steps = [*[cell("print('y' * 3000)")] * 3, cell("print('z' * 19000)"), cell("'after'")]
    with staged(in_order(*steps, window=14_000), tmp_path) as stage:
        assert await stage.run(model="openai/unlisted") == "over"
    assert "maximum context" not in heard(stage.model.requests[-1])
    assert (await stage.results())[-1].strip() == "'after'"
    assert (await stage.state()).tree.total.cost_usd is None


async def test_an_overflow_that_cannot_be_cured_fails_after_a_few_calls(tmp_path):
    with staged(in_order(window=5000), tmp_path) as stage, pytest.raises(RunFailed, match="maximum context"):
        await stage.run("a long task " * 1000)
    assert len(stage.model.requests) == 2


async def test_a_passivated_grandchild_wakes_in_a_new_process_with_its_function(tmp_path):
    define = "factor = 3\ndef triple(n): return factor * n\nwith open('notes', 'w') as notes: notes.write('mine')"
    parts = {
        "main": [cell("await rlm('child', name='child')"), "over"],
        "child": [cell("await rlm('grandchild', name='grandchild')"), "over"],
        "grandchild": [cell(define), "defined", cell("triple(14)"), "used"],
    }
    with staged(parts, tmp_path) as stage:
        await stage.run(max_depth=2, idle_seconds=0)
        state = await stage.state()
        assert [agent.residency for agent in state.agents.values()] == ["retained", "passivated", "passivated"]
        rlmlog("resume", "s", "use it", "--to", "grandchild", *stage.flags)
    hydrated = [state.agents[event.agent].name for event in await stage.events("hydrated") if event.seq > state.seq]
    assert hydrated[:2] == ["child", "grandchild"]
    before, after = stage.requests("grandchild")[-2:]
    assert "lost: notes" in heard(before)
    assert "triple" in after.messages[-1].text
    assert after.messages[-1].text.split()[-1] == "42"
    assert (tmp_path / "notes").read_text() == "mine"


async def test_the_roots_variables_come_back_after_a_clean_end(tmp_path):
    with staged({"main": [cell("x = [1, 2]"), "one", cell("sum(x)"), "two"]}, tmp_path) as stage:
        await stage.run()
        assert await stage.resume("more") == "two"
    assert (await stage.results())[-1].split()[-1] == "3"


async def test_an_agent_in_a_cell_is_never_passivated(tmp_path):
    parts = {
        "main": [cell("for n in range(4): await rlm('job')"), "over"],
        "job": [cell("await asyncio.sleep(0.3); 'ran'"), "fine"],
    }
    with staged(parts, tmp_path) as stage:
        await stage.run(max_live_kernels=1)
    assert [result.strip() for result in await stage.results()].count("'ran'") == 4
    ended = {event.agent: event.seq for event in await stage.events("status_changed")}
    passivations = await stage.events("passivated")
    assert len(passivations) >= 3
    assert all(event.seq > ended[event.agent] and event.reason == "kernel cap" for event in passivations)


async def test_five_hundred_children_end_with_an_exact_bill_and_flat_memory(tmp_path):
    waves, samples, host = iter(range(20)), [], []

    def script(seen):
        if is_summary(seen):
            return Answer("main")
        if task_of(seen) != "main":
            return cell("data = list(range(1000))") if len(seen.messages) == 1 else Answer("result")
        if (wave := next(waves, None)) is None:
            return Answer("over")
        process = psutil.Process(host[0].pid)
        samples.append((process.memory_info().rss, len(process.children(recursive=True))))
        return cell(
            "for n in range(25): await rlm('job')\n"
            "while any(row.status != 'done' for row in await rlm.list_subagents()): await asyncio.sleep(0.1)\n"
            + ("await compact.run()" if wave in (4, 9, 14) else "")
        )

    with staged(script, tmp_path) as stage:
        command = [*COMMAND, "run", "main", "--session", "s", "--model", MODEL, "--max-live-kernels", "8", *stage.flags]
        host.append(subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), stderr=subprocess.DEVNULL))
        assert host[0].wait() == 0
    state = await stage.state()
    assert [child.status for child in state.registry("root")] == ["done"] * 500
    assert [event.agent for event in await stage.events("compacted")] == ["root"] * 3
    stage.assert_exact_bill(state.tree.total)
    assert samples[-1][0] - samples[7][0] < 12 * 2**20
    # A kernel is two processes, and the last wave's may still be on their way out.
    assert max(processes for _, processes in samples) <= 2 * (8 + 25) + 1
    assert sum(agent.passivated for agent in state.agents.values()) >= 500 - 8


async def test_a_model_that_always_spawns_is_stopped_by_the_defaults(tmp_path):
    def script(seen):
        return cell("for n in range(150): await rlm('more')", usage=Usage(9000, 1000))

    with staged(script, tmp_path) as stage:
        for attempt in (stage.run, stage.resume):
            with pytest.raises(RunPaused, match="max_total_tokens is 2,000,000"):
                await attempt()
    state = await stage.state()
    assert 50 < len(state.agents) <= 100
    assert max(agent.depth for agent in state.agents.values()) == 1
    assert 2_000_000 <= stage.model.bill().total_tokens <= 2_000_000 + 8 * 10_000
    stage.assert_exact_bill(state.tree.total)


async def test_finished_children_free_their_places_and_spawns_are_counted_across_a_restart(tmp_path):
    code = """for n in range({}):
    await rlm('job')
    while (await rlm.list_subagents())[-1].status != 'done': await asyncio.sleep(0.005)"""
    with staged(in_order(cell(code.format(20)), Answer("over"), cell(code.format(5))), tmp_path) as stage:
        await stage.run(max_agents=2, max_spawns=22)
        answer = await stage.resume("more")
    assert len(answer.state.registry("root")) == 22
    assert "all 22 spawns are used" in (await stage.results())[-1]


async def test_calls_in_flight_are_capped_and_count_against_the_budget(tmp_path):
    flying, peaks = [], []

    def job(seen):
        flying.append(seen)
        peaks.append(len(flying))
        time.sleep(0.05)
        flying.pop()
        return Answer("fine", usage=Usage(500, 3500))

    parts = {"main": [cell("await asyncio.gather(*(rlm('job') for n in range(30)))"), "over"], "job": job}
    with staged(parts, tmp_path) as stage:
        with pytest.raises(RunPaused) as pause:
            await stage.run(max_total_tokens=30_000, max_concurrent_calls=5)
        assert pause.value.cause == "budget"
        assert 30_000 <= stage.model.bill().total_tokens < 30_000 + 4000
        answer = await stage.resume(max_total_tokens=10**6)
    assert 2 <= max(peaks) <= 5
    assert len(stage.requests("job")) == 30
    stage.assert_exact_bill(answer.state.tree.total)


async def test_a_cost_budget_needs_a_price_and_the_users_own_price_serves(tmp_path):
    with staged(lambda _: cell("1", usage=Usage(1000, 100)), tmp_path) as stage:
        with pytest.raises(BadSettings, match="no known price"):
            await stage.run(model="openai/local", max_cost_usd=1)
        assert not (tmp_path / "store").exists()
        with pytest.raises(RunPaused, match="max_cost_usd"):
            prices = {"openai/local": {"input_price": 100, "output_price": 1000}}
            await stage.run(model="openai/local", max_cost_usd=0.5, models=prices)
    assert (await stage.state()).tree.total.as_json()["cost_usd"] == "0.6"


async def test_a_server_that_reports_no_usage_still_runs_into_the_budget(tmp_path):
    with staged(lambda _: cell("1", fault="no_usage"), tmp_path) as stage, pytest.raises(RunPaused):
        await stage.run(max_total_tokens=3000)
    total = (await stage.state()).tree.total
    assert (total.complete, total.cost_usd) == (False, None)


async def test_after_a_move_and_back_the_agent_is_told_at_once_and_gets_no_stale_variables(tmp_path):
    steps = [cell("x = 1"), "one", cell("x = 2"), "two", cell("'x' in dir()"), "three"]
    with staged({"main": steps}, tmp_path) as stage:
        await stage.run()
        here, stage.store = stage.store, f"jsonl:{tmp_path}/there"
        (tmp_path / "there/s").mkdir(parents=True)
        shutil.copy(tmp_path / "store/s/events.jsonl", tmp_path / "there/s")
        await stage.resume("more")
        shutil.copy(tmp_path / "there/s/events.jsonl", tmp_path / "store/s")
        stage.store = here
        await stage.resume("more")
    assert [heard(seen).count("has moved") for seen in stage.model.requests] == [0, 0, 1, 1, 2, 2]
    assert (await stage.results())[-1].split()[-1] == "False"


async def test_stopping_in_the_middle_of_a_cell_keeps_the_variables(tmp_path):
    steps = [cell("x = 7; open('busy', 'w'); await asyncio.sleep(60)"), cell("x"), "over"]
    with staged({"main": steps}, tmp_path) as stage:
        run = asyncio.ensure_future(stage.run())
        while not (tmp_path / "busy").exists():
            await asyncio.sleep(0.01)
        run.cancel()
        await asyncio.wait([run])
        await stage.resume()
    interrupted, after = await stage.results()
    assert interrupted.startswith("outcome unknown")
    assert after.split()[-1] == "7"


async def test_variables_are_saved_during_a_run_unless_background_work_may_change_them(tmp_path, monkeypatch):
    monkeypatch.setattr(live_agents, "SAVE_SECONDS", 0)

    def once_saved(_):
        until(lambda: logged(stage, "variables_saved"))
        return "done"

    cells = ["x = 1; task = asyncio.create_task(asyncio.sleep(99))", "task.cancel(); await asyncio.wait([task]); y = 2"]
    with staged({"main": [*map(cell, cells), once_saved]}, tmp_path) as stage:
        assert await stage.run() == "done"
    during, _at_the_end = await stage.events("variables_saved")
    assert during.body.data["kept"] == ["x", "y"]
