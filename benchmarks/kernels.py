"""Spawning and kernels in a real run, beside a stock jupyter_client kernel."""

import asyncio
import gc
import json
import statistics
import subprocess
import sys
import threading
import time
import tracemalloc
from datetime import datetime

import psutil
from jupyter_client.manager import start_new_kernel
from measure import MODEL, RLMLOG, medians, report, scratch, verdict

import rlmlog
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.runtime.log import journal

SPAWNS = """import time, json
times = []
for n in range(1000):
    began = time.perf_counter()
    await rlm('child')
    times.append(time.perf_counter() - began)
json.dump(times, open('times', 'w'))
"""
ONE_BY_ONE = """for n in range({count}):
    await rlm('child')
    while (await rlm.list_subagents())[-1].status != 'done': await asyncio.sleep(0.05)
"""


def stock_start():
    began = time.perf_counter()
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL)
    client.execute_interactive("1+1", output_hook=lambda _: None)
    taken = time.perf_counter() - began
    client.stop_channels()
    manager.shutdown_kernel(now=True)
    return taken


def scripted(code, child, at_end=lambda: None):
    def script(seen):
        if seen.messages[0].text != "main":
            return child(seen)
        if len(seen.messages) == 1:
            return Answer(code=code)
        at_end()
        return Answer("over")

    return ScriptedModel(script)


def host(directory, model, *flags):
    command = [RLMLOG, "run", "main", "--session", "s", "--model", MODEL, "--base-url", model.base_url, *flags]
    return subprocess.Popen(
        [*command, "--store", "log"], cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def with_a_cell(seen):
    return Answer(code="1+1") if len(seen.messages) == 1 else Answer("done")


def admission(stock):
    spawned = threading.Event()

    def slow_child(seen):
        while not (directory / "times").exists():
            spawned.wait(0.2)
        return Answer("done")

    with scratch() as directory, scripted(SPAWNS, slow_child) as model:
        assert host(directory, model, "--max-agents", "1001").wait() == 0
        times = json.loads((directory / "times").read_text())
    for name, part in (("first", times[:100]), ("last", times[-100:])):
        ratio = stock / statistics.median(part)
        note = f"1/{ratio:.0f} of a stock start, target 1/150: {verdict(ratio > 150)}"
        report(f"await rlm(), {name} 100 of 1,000 live siblings", f"{statistics.median(part) * 1000:.2f} ms", note)


def first_cell(stock):
    memory = []

    def weigh():
        if sys.platform == "linux":
            memory.append(
                sum(one.memory_full_info().pss for one in psutil.Process(running.pid).children(recursive=True))
            )

    with scratch() as directory, scripted(ONE_BY_ONE.format(count=15), with_a_cell, weigh) as model:
        running = host(directory, model)
        assert running.wait() == 0
        events = [json.loads(line) for line in (directory / "log/s/events.jsonl").read_bytes().splitlines()]
    when = {(event["agent"], event["type"]): datetime.fromisoformat(event["at"]) for event in events}
    children = [agent for agent, kind in when if kind == "spawned"]
    taken = statistics.median(
        (when[child, "tool_result"] - when[child, "spawned"]).total_seconds() for child in children
    )
    note = f"1/{stock / taken:.1f} of a stock start, target 1/12: {verdict(stock / taken > 12)}"
    report("spawn to first cell's result, model call included", f"{taken * 1000:.0f} ms", note)
    if memory:
        each = memory[0] / 16 / 2**20
        report(
            "PSS a kernel at 16, monitors and server included", f"{each:.1f} MiB", f"target 20: {verdict(each <= 20)}"
        )


def passivated():
    """What the host holds after 100 and after 400 children, apart from its fixed cache of recent events."""
    held = {}

    def weigh(count):
        if count not in held:
            time.sleep(1)
            model.requests.clear()
            gc.collect()
            held[count] = (tracemalloc.get_traced_memory()[0], len(psutil.Process().children(recursive=True)))

    journal._RECENT_EVENTS = 0
    for count in (1, 100, 400):  # The first run loads the code.
        code = ONE_BY_ONE.format(count=count).replace("0.05", "0.005")
        with scratch() as directory, scripted(code, with_a_cell, lambda count=count: weigh(count)) as model:
            gc.collect()
            tracemalloc.start()
            asyncio.run(rlmlog.run("main", store=directory, model=MODEL, base_url=model.base_url, idle_seconds=0))
            tracemalloc.stop()
    each = (held[400][0] - held[100][0]) / 300
    note = f"target 5: {verdict(0 < each < 5000)}; {held[400][1] - held[100][1]} processes for 300 more"
    report("host memory a passivated child", f"{each / 1000:.1f} KB", note)


def kernels():
    print("Kernels, in real runs")
    stock = medians({"stock": stock_start}, 7)["stock"]
    report("stock kernel, start to first result", f"{stock * 1000:.0f} ms")
    admission(stock)
    first_cell(stock)
    passivated()
