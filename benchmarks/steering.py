"""How long `send` takes to reach a session in another process, and how long it takes to ask which sessions are live."""

import asyncio
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import MODEL, RLMLOG, process_seconds, report, scratch

import rlmlog
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.postgres import Server

SENDS, IDS = 200, 100_000


async def seconds(call):
    began = time.perf_counter()
    await call
    return time.perf_counter() - began


async def measure(kind, location, model, directory):
    model.requests.clear()
    flags = ["--session", "s", "--store", location, "--model", MODEL, "--base-url", model.base_url]
    with subprocess.Popen([RLMLOG, "run", "Wait.", *flags], cwd=directory, stderr=subprocess.DEVNULL) as host:
        try:
            while not model.requests:
                await asyncio.sleep(0.05)
            async with rlmlog.open_store(location) as store:
                times = sorted([await seconds(rlmlog.send(store, "s", f"Mail {n}")) for n in range(SENDS)])
                ids = ["s", *(f"session-{n}" for n in range(IDS))]
                asking = statistics.median([await seconds(store.live(ids)) for _ in range(5)])
            command = statistics.median(
                process_seconds(RLMLOG, "send", "s", "Hi", "--store", location) for _ in range(5)
            )
        finally:
            host.terminate()
    report(f"{kind}: rlmlog.send, median", f"{times[SENDS // 2] * 1e3:.1f} ms", f"p99 {times[-3] * 1e3:.1f} ms")
    report(f"{kind}: the send command", f"{command * 1e3:.0f} ms")
    report(f"{kind}: live, of {IDS:,} ids", f"{asking * 1e3:.0f} ms")


print("Steering")
with (
    scratch() as directory,
    contextlib.closing(Server()) as server,
    ScriptedModel(lambda _: Answer("Done.", delay=600)) as model,
):
    stores = {"jsonl": f"jsonl:{directory}/store", "sqlite": f"sqlite:{directory}/s.db", "postgres": server.url()}
    for kind, location in stores.items():
        asyncio.run(measure(kind, location, model, directory))
