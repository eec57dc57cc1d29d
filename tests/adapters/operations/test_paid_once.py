"""No reply is paid for twice."""

import os
import signal
import subprocess
import threading
from collections import Counter
from itertools import count

import pytest

import rlmlog
from rlmlog import Usage
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import RunPaused
from support.commands import COMMAND, clean_environment
from support.commands import rlmlog as command
from support.plays import cell, staged

pytestmark = pytest.mark.anyio
TWO = "print(await asyncio.gather(llm_query('q'), llm_query('q')), flush=True)"


def cells(*codes, reply=None):
    numbers = count(1)

    def script(seen):
        if not seen.has_tools:
            return reply(seen) if reply else Answer(f"r{next(numbers)}")
        done = sum(turn.role == "tool" for turn in seen.messages)
        return cell(codes[done]) if done < len(codes) else Answer("done")

    return script


def sub_calls(stage):
    return Counter(seen.messages[0].text for seen in stage.model.requests if not seen.has_tools)


@pytest.mark.parametrize("ending", ["1/0", "import time; time.sleep(60)", "import os; os._exit(1)"])
async def test_a_cell_that_does_not_succeed_leaves_its_replies_to_the_next_identical_calls(tmp_path, ending):
    failing, three = f"{TWO}; {ending}", "print(sorted([await llm_query('q') for _ in range(3)]))"
    with staged(cells(failing, "1", failing, three, three), tmp_path) as stage:
        await stage.run(cell_timeout_seconds=1)
    first, _, second, third, fourth = await stage.results()
    assert "Run the cell again" in first and "Run the cell again" in second
    assert (third.splitlines()[-1], fourth) == ("['r1', 'r2', 'r3']", "['r4', 'r5', 'r6']\n")
    assert len(await stage.events("reply_reused")) == 4
    stage.assert_exact_bill((await stage.state()).total)


@pytest.mark.parametrize(
    "leaving",
    ["await asyncio.gather(llm_query('slow'), llm_query('bad'))", "await asyncio.wait_for(llm_query('slow'), 0.3)"],
)
async def test_a_call_that_outlasts_its_cell_is_waited_for(tmp_path, leaving):
    def reply(seen):
        return Answer(status=400) if seen.messages[0].text == "bad" else Answer("late", delay=1.5)

    with staged(cells(leaving, "print(await llm_query('slow'))", reply=reply), tmp_path) as stage:
        total = (await stage.run()).state.total
    assert ((await stage.results())[1], sub_calls(stage)["slow"], total.complete) == ("late\n", 1, True)


async def test_waiting_for_a_model_is_not_the_cells_time(tmp_path):
    code = "print([await llm_query('q') for _ in range(3)]); await asyncio.sleep(60)"
    with staged(cells(code, reply=lambda _: Answer("a", delay=0.6)), tmp_path) as stage:
        await stage.run(cell_timeout_seconds=1)
    (result,) = await stage.events("tool_result")
    assert (result.outcome, result.text.splitlines()[0]) == ("timeout", "['a', 'a', 'a']")


async def test_kept_replies_that_were_invalid_do_not_fail_the_cell_for_ever(tmp_path):
    texts, code = ["7", "no", "no"], "await model_call('n', returns=int, attempts=2)"
    with staged(cells(code, code, reply=lambda _: Answer(texts.pop())), tmp_path) as stage:
        await stage.run()
    assert (await stage.results())[1].strip() == "7"


async def test_an_erased_reply_is_not_handed_back(tmp_path):
    with staged(cells(f"{TWO[6:-13]}; 1/0", reply=lambda _: Answer("a private reply")), tmp_path) as stage:
        await stage.run()
        async with rlmlog.open_store(stage.store) as store:
            await rlmlog.redact(store, "s", text="private")
        stage.model.script = cells("", "print(await llm_query('q'))")
        await stage.resume("again")
    assert (await stage.results())[1].endswith("\nr1\n")


async def test_a_cap_lets_a_fan_out_be_wide_and_never_shortens_a_reply(tmp_path):
    def reply(seen):
        is_long = seen.messages[0].text == "199"
        cut_off = is_long and "max_completion_tokens" in seen.body
        return Answer("cut" if cut_off else "whole", cut_off=cut_off, delay=0.2, usage=Usage(10, 10))

    code = "print(set(await asyncio.gather(*(llm_query(str(n)) for n in range(240)))))"
    with staged(cells(code, reply=reply), tmp_path) as stage:
        await stage.run(max_total_tokens=1_000_000)
    assert (await stage.results(), sub_calls(stage).most_common(2)[0]) == (["{'whole'}\n"], ("199", 2))
    in_flight = peak = 0
    for event in await stage.events():
        in_flight += (event.type == "model_called") - (event.type in ("message", "call_ended"))
        peak = max(peak, in_flight)
    assert peak > 16


CLASSIFY = """
chunks = [context[start : start + 8000] for start in range(0, len(context), 8000)]
labels = []
for batch in range(0, len(chunks), 10):
    labels += await asyncio.gather(*(llm_query("Classify:\\n" + chunk) for chunk in chunks[batch : batch + 10]))
    if batch == 100 and not os.path.exists("slept"):
        open("slept", "w").close()
        await asyncio.sleep(60)
await final_answer(len(labels))
"""


async def test_a_long_task_with_every_mishap_costs_little_more_than_one_pass(tmp_path):
    text = "".join(f"{n:07} the printer is on fire again\n" for n in range(54_000))
    (tmp_path / "in.txt").write_text(text)
    asked, killed = count(), threading.Event()

    def script(seen):
        if seen.has_tools:
            return cell(f"import os{CLASSIFY}")
        number = next(asked)
        if number == 165:
            os.kill(host.pid, signal.SIGKILL)
            killed.set()
        is_refused = "0007000" in seen.messages[0].text and sum(one.has_tools for one in stage.model.requests) == 1
        return Answer(status=400) if is_refused else Answer("urgent")

    with staged(script, tmp_path) as stage:
        flags = "--model", "openai/gpt-5", "--session", "s", "--context", "in.txt", "--cell-timeout-seconds", "3"
        run = [*COMMAND, "run", "Classify", *flags, "--max-total-tokens", "450000", *stage.flags]
        host = subprocess.Popen(run, cwd=tmp_path, env=clean_environment(), stderr=subprocess.DEVNULL)
        assert host.wait(90) == -signal.SIGKILL
        with pytest.raises(RunPaused):
            await stage.resume()
        assert command("resume", "s", "--max-total-tokens", "2000000", *stage.flags).stdout == "250\n"
    assert [event.outcome for event in await stage.events("tool_result")] == [
        "error",
        "timeout",
        "unknown",
        "error",
        "ok",
    ]
    one_pass = {
        seen.messages[0].text: seen.served.total_tokens
        for seen in stage.model.requests
        if seen.served and not seen.has_tools
    }
    assert stage.model.bill().total_tokens < 1.05 * sum(one_pass.values())
    assert (tmp_path / "store/s/events.jsonl").stat().st_size < 1.25 * len(text)
    call = (await stage.events("model_called"))[-1]
    async with rlmlog.open_store(stage.store) as store:
        assert await rlmlog.request(store, "s", call.seq) in {seen.raw for seen in stage.model.requests}


@pytest.mark.parametrize("limit", ["asyncio.Semaphore(4)", "contextlib.nullcontext()"])
async def test_a_cell_that_fails_starts_no_more_calls(tmp_path, limit):
    code = (
        f"import contextlib; limit = {limit}\n"
        "async def ask(n):\n    async with limit:\n        return READ(await llm_query(f'p{n}'))\n"
        "print(len(await asyncio.gather(*map(ask, range(40)))))"
    )
    steps = cells(code.replace("READ", "int"), "1", code.replace("READ", "str"), reply=lambda _: Answer("x", delay=0.1))
    with staged(steps, tmp_path) as stage:
        await stage.run(max_concurrent_calls=4)
    rerun = (await stage.events("cell_started"))[-1].seq
    assert sum(call.purpose == "llm_query" and call.seq < rerun for call in await stage.events("model_called")) <= 12
    assert ((await stage.results())[-1], set(sub_calls(stage).values())) == ("40\n", {1})
