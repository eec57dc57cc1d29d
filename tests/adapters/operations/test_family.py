"""A depth-three tree with a replying, a silent, a failing and a deleted child: whole, and killed at seeded moments."""

import asyncio
import collections
import contextlib
import random

import pytest

from rlmlog import Usage, events, open_store, replay
from rlmlog.adapters.providers.rendering import render
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import RunPaused
from rlmlog.runtime.agents.requests import rebuild
from support.commands import COMMAND, clean_environment
from support.plays import MODEL, heard, staged, task_of

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("kind", ["jsonl", "sqlite"])]

CHILDREN = {"main": ["replier", "silent", "failer", "doomed", "middle"], "middle": ["lower"], "lower": ["leaf"]}
SPAWN = """have = [row.session_name for row in await rlm.list_subagents()]
for name in {names}:
    if name not in have:
        await rlm(name, name=name)
"""
DELETE = """if "doomed" in [row.session_name for row in await rlm.list_subagents()]:
    await rlm.delete_subagent("doomed")
"""


def family(seen):
    """A careful model: after an interrupted cell it looks at what is there before it acts again."""
    task, results = task_of(seen), [message.text for message in seen.messages if message.role == "tool"]
    done = sum("outcome unknown" not in result for result in results)
    usage = Usage(len(seen.raw) // 4, 11 + len(results), cache_read=7 * len(results))

    def cell(code):
        return Answer(code=f"print('{task} {len(results)}', file=open('ran', 'a'), flush=True)\n{code}", usage=usage)

    if task in CHILDREN and done == 0:
        return cell(SPAWN.format(names=CHILDREN[task]))
    if task == "main" and done == 1 and "child doomed" in heard(seen):
        return cell(DELETE)
    if task == "replier" and done == 0 and not any("by receiver: root" in result for result in results):
        return cell("await agent_message.send('news from the replier', receiver_role='parent')")
    if task in ("failer", "leaf") and done == 0:
        return cell("6 * 7")
    if task == "failer":
        return Answer(status=400, error="this request is refused")
    return Answer(f"answer of {task}", usage=usage)


def nodes(node):
    return [node, *(below for child in node.children for below in nodes(child))]


async def assert_each_thing_happened_once(stage):
    state = await stage.state()
    assert {node.name: node.status for node in nodes(state.tree)} == {
        **dict.fromkeys(["root", "replier", "silent", "middle", "lower", "leaf"], "done"),
        "failer": "failed",
        "doomed": "deleted",
    }
    assert len(state.agents) == 8
    last = heard(stage.requests("main")[-1])
    for text in (
        "news from the replier",
        "notice: completed, child replier",
        "notice: completed, child silent",
        "answer of silent",
        "notice: failed, child failer",
        "this request is refused",
        "child doomed",
        "answer of middle",
    ):
        assert last.count(text) == 1, text
    sent = [event.seq for event in await stage.events("message_sent")]
    assert sorted(event.sent for event in await stage.events("message_delivered")) == sent
    assert set(collections.Counter((stage.directory / "ran").read_text().splitlines()).values()) == {1}
    return state


async def test_the_roots_total_is_the_providers_bill_and_its_context_is_its_own(tmp_path, kind):
    with staged(family, tmp_path, kind) as stage:
        assert await stage.run(max_depth=3) == "answer of main"
    state = await assert_each_thing_happened_once(stage)
    tree = state.tree
    stage.assert_exact_bill(tree.total)
    assert tree.total.complete
    assert (
        tree.total.cost_usd * 10**9
        == tree.total.input * 1250 + tree.total.output * 10_000 + tree.total.cache_read * 125
    )
    first, *_, last = stage.requests("main")
    assert tree.context_tokens == last.served.total_tokens
    spawning = state.message(state.agent("middle").spawned_by)
    assert spawning.total_tokens == first.served.total_tokens
    assert spawning.usage.input == first.served.input + tree.total.input - tree.own.input
    async with open_store(stage.store) as store:
        for seq in range(1, state.seq + 1):
            past = (await replay(store, "s", at=seq)).tree
            assert sum(node.own.input for node in nodes(past)) == past.total.input
        rebuilt = [await rebuild(store, "s", call.seq, render) for call in await stage.events("model_called")]
        leaf = store.directory("s").joinpath(*(agent.id for agent in state.lineage(state.agent("leaf"))[1:]))
    assert sorted(rebuilt) == sorted(seen.raw for seen in stage.model.requests)
    assert leaf.is_dir()
    assert str(leaf) in stage.requests("leaf")[0].system


async def test_a_run_whose_budget_ends_at_the_spawning_turn_gets_its_children_after_the_resume(tmp_path, kind):
    with staged(family, tmp_path, kind) as stage:
        with pytest.raises(RunPaused):
            await stage.run(max_depth=3, max_total_tokens=1, idle_seconds=0)
        assert not (tmp_path / "ran").exists()
        await stage.resume(max_total_tokens=None)
    stage.assert_exact_bill((await assert_each_thing_happened_once(stage)).tree.total)


async def reached(store, seq):
    async with contextlib.aclosing(events(store, "s", after=seq - 1, follow=True)) as following:
        await anext(following)


@pytest.mark.parametrize("seed", range(10))
async def test_a_run_that_is_killed_three_times_does_everything_once(tmp_path, kind, seed):
    dice = random.Random(f"{kind}{seed}")
    with staged(family, tmp_path, kind) as stage:

        async def launch(*arguments):
            return await asyncio.create_subprocess_exec(
                *COMMAND,
                *arguments,
                *stage.flags,
                cwd=tmp_path,
                env=clean_environment(),
                stdout=asyncio.subprocess.PIPE,
            )

        arguments = ["run", "main", "--session", "s", "--model", MODEL, "--max-depth", "3"]
        async with open_store(stage.store) as store:
            for moment in sorted(dice.sample(range(3, 125), 3)):
                written = (await replay(store, "s")).seq if arguments[0] == "resume" else 0
                host = await launch(*arguments)
                waits = [
                    asyncio.ensure_future(wait) for wait in (reached(store, max(moment, written + 1)), host.wait())
                ]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.sleep(dice.random() / 100)
                with contextlib.suppress(ProcessLookupError):
                    host.kill()
                waits[0].cancel()
                await asyncio.wait(waits)
                assert host.returncode in (-9, 0)
                arguments = ["resume", "s"]
        host = await launch(*arguments)
        assert (await host.communicate())[0] == b"answer of main\n"
    total = (await assert_each_thing_happened_once(stage)).tree.total
    if total.complete:
        stage.assert_exact_bill(total)
    assert total.input <= stage.model.bill().input
