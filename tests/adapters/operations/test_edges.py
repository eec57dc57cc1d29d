"""Budgets, pauses, compaction and failing disks at awkward moments."""

import asyncio
import collections
import threading

import pytest

from rlmlog import Usage, open_store
from rlmlog.adapters.operations import running
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core import prompts
from rlmlog.core.errors import RunPaused, StoreError
from support.plays import MODEL, cell, heard, is_summary, staged, task_of

pytestmark = pytest.mark.anyio

QUOTA = Answer(status=429, error={"error": {"code": "insufficient_quota", "message": "spent"}})


@pytest.mark.parametrize("budget", [{"max_total_tokens": 160_000}, {"max_cost_usd": "0.48"}])
async def test_parallel_calls_far_above_their_estimates_pass_the_budget_by_one_call(tmp_path, budget):
    large = Usage(40_000, 10_000)
    parts = {
        "main": [cell("await asyncio.gather(*(rlm('job') for n in range(12)))", usage=large), Answer(usage=large)],
        "job": Answer("fine", usage=large, delay=0.05),
    }
    with staged(parts, tmp_path) as stage, pytest.raises(RunPaused):
        await stage.run(**budget)
    assert stage.model.bill().total_tokens == 200_000


async def test_a_pause_inside_a_gather_waits_for_the_calls_in_flight_and_says_to_call_again(tmp_path):
    parts = {
        "main": [cell("await asyncio.gather(llm_query('slow'), llm_query('refused'))"), "over"],
        "slow": Answer("late", delay=0.6),
        "refused": Answer(status=QUOTA.status, error=QUOTA.error, delay=0.1),
    }
    with staged(parts, tmp_path) as stage:
        with pytest.raises(RunPaused):
            await stage.run()
        total = (await stage.resume()).state.tree.total
    assert total.complete
    stage.assert_exact_bill(total)
    assert "Make the call again" in stage.model.requests[-1].messages[-1].text


async def test_a_pause_that_holds_up_no_agent_does_not_withhold_the_answer(tmp_path):
    asked = threading.Event()

    def last_turn(_):
        asked.set()
        return Answer("over", delay=0.2)

    aside = "import threading; threading.Thread(target=asyncio.run, args=[llm_query('aside')], daemon=True).start()"
    parts = {
        "main": [cell(aside), last_turn],
        "aside": lambda _: asked.wait(60) and QUOTA,
    }
    with staged(parts, tmp_path) as stage:
        assert await stage.run() == "over"
    assert len(await stage.events("paused")) == 1
    assert (await stage.state()).status == "done"


async def test_results_that_overflow_the_window_are_listed_as_unread_and_kept_in_history(tmp_path):
    steps = [
        cell(
            "for name in ('small', *'abcdefg'):\n    await rlm(name if name == 'small' else 'big', name=name)\n"
            "    while (await rlm.list_subagents())[-1].status != 'done': await asyncio.sleep(0.01)"
        ),
        cell("[len(e.text.partition('\\n\\n')[2]) for e in await history() if e.text.startswith('[notice')]"),
        cell("await compact.run()"),
        Answer("over"),
    ]

    def script(seen):
        if len(seen.raw) > 60_000:
            return Answer(status=400, error="maximum context length")
        if is_summary(seen):
            return Answer("main")
        return steps.pop(0) if task_of(seen) == "main" else Answer("z" * {"small": 9, "big": 9000}[task_of(seen)])

    with staged(script, tmp_path) as stage:
        await stage.run()
    *_, first, second = (event.body.data for event in await stage.events("compacted"))
    assert first.count("done, with an unread result") == 8
    assert "history()" in first
    assert "unread" not in second
    assert (await stage.results())[1].strip() == str([9, *[9000] * 7])


async def test_a_cell_that_prints_the_same_again_is_asked_for_words(tmp_path):
    steps = [*map(cell, ["42", "42", "43", "x = 1", "x = 1"]), "over"]
    with staged({"main": steps}, tmp_path) as stage:
        await stage.run()
    results = [result.strip() for result in await stage.results()]
    assert results == ["42", f"42\n{prompts.REPEATED[0]}", "43", "[no output]", "[no output]"]


async def test_the_first_kernel_says_when_the_working_directory_is_gone(tmp_path):
    (project := tmp_path / "project").mkdir()
    with staged({"main": ["one", cell("1"), "two"]}, tmp_path) as stage:
        await stage.run(cwd=project)
        project.rmdir()
        await stage.resume("more")
    assert f"cells now run in {tmp_path}/store/s/agent-files." in (await stage.results())[0]


async def test_a_child_whose_spawn_cannot_be_written_never_starts(tmp_path):
    parts = {"main": [cell("await rlm('job'); open('returned', 'w')"), "over"]}
    with staged(parts, tmp_path) as stage:
        async with open_store(stage.store) as store:
            real_writer = store.writer

            async def failing_writer(session):
                writer = await real_writer(session)
                append = writer.append

                def append_unless_spawn(first, lines):
                    if any(b'"spawned"' in line for line in lines):
                        raise StoreError("the disk is full")
                    return append(first, lines)

                writer.append = append_unless_spawn
                return writer

            store.writer = failing_writer
            with pytest.raises(StoreError, match="the disk is full"):
                await running.run(
                    "main", store=store, session="s", model=MODEL, base_url=stage.model.base_url, cwd=tmp_path
                )
        assert (await stage.resume()).state.tree.children == []
    assert stage.requests("job") == []
    assert not (tmp_path / "returned").exists()


async def test_mail_that_races_finish_passivation_and_delete_arrives_once_or_is_recorded(tmp_path):
    race = """for n in range(6):
    kid = await rlm(f'job{n}')
    for m in range(4):
        await agent_message.send(f'note {n}.{m};', 'child', kid)
        await asyncio.sleep(0.015 * n)
    await agent_message.send(f'note {n}.last;', 'child', kid)
    if n % 2 == 0: await rlm.delete_subagent(kid)"""
    with staged({"main": [cell(race), "over"]}, tmp_path) as stage:
        stage.model.script = lambda seen, rest=stage.model.script: (
            cell("x = 1") if task_of(seen) != "main" and seen.messages[-1].role == "user" else rest(seen)
        )
        await asyncio.wait_for(stage.run(idle_seconds=0, max_concurrent_calls=1), 60)
    settled = [*await stage.events("message_delivered"), *await stage.events("message_undeliverable")]
    assert collections.Counter(event.sent for event in settled) == {
        event.seq: 1 for event in await stage.events("message_sent")
    }
    for n in (1, 3, 5):
        last = heard(stage.requests(f"job{n}")[-1])
        assert [last.count(f"note {n}.{m};") for m in (0, 1, 2, 3, "last")] == [1] * 5


async def test_a_child_is_priced_at_its_own_rate_and_new_prices_leave_old_calls_alone(tmp_path):
    def prices(rate):
        return {MODEL: {"input_price": rate, "output_price": 0}, "openai/small": {"input_price": 1, "output_price": 0}}

    usage = Usage(1000, 0)
    spawn = "await rlm('job', model='openai/small')\nwhile (await rlm.list_subagents())[0].status != 'done': pass"
    parts = {"main": [cell(spawn, usage=usage), Answer("over", usage=usage)], "job": Answer("fine", usage=usage)}
    with staged(parts, tmp_path) as stage:
        await stage.run(models=prices(10))
        await stage.resume("more", models=prices(100))
        tree = (await stage.resume("more", models=["openai/small"])).state.tree
    assert (tree.own.as_json()["cost_usd"], tree.children[0].own.as_json()["cost_usd"]) == ("0.22", "0.001")


async def test_a_retry_after_of_days_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr("rlmlog.runtime.agents.model_calls.LONGEST_RETRY_AFTER_SECONDS", 0.01)
    replies = [Answer(status=429, headers={"retry-after": "864000"}), Answer("over")]
    with staged(lambda _: replies.pop(0), tmp_path) as stage:
        assert await asyncio.wait_for(stage.run(), 60) == "over"
