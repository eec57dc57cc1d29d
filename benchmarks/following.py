"""Questions in a process that follows a store.

    python benchmarks/following.py STORE

STORE is one that `fill` in auditing.py has made. A session named `benchmark` is written to it, and removed at the end.
"""

import argparse
import asyncio
import time
from functools import partial

from measure import report

import rlmlog
from rlmlog.adapters.operations.search_index import indexes

MONTH, DAY = {"since": "2026-05-01", "until": "2026-05-30"}, {"since": "2026-05-01", "until": "2026-05-01"}
PROJECT = {"labels": {"project": "p3"}}
LISTINGS = [
    *({"sort": sort} for sort in ("updated", "started", "cost", "tokens", "events", "agents")),
    {"offset": 90_000},
    {"offset": 50_000, "sort": "cost"},
    {"labels": {"user": "u7"}, "sort": "started"},
    {"labels": {"user": None}},
    MONTH,
    {"status": "failed"},
    {"title": "nowhere"},
    {"model": "other"},
    {"live": True},
    {"spent": True, **DAY, **PROJECT},
]
GROUPS = [{"by": by} for by in (["day", "project"], ["day", "model"], ["day", "label:user"], "model")]
GROUPS.append({"by": "session", "sort": "cost", "limit": 10})


async def milliseconds(step):
    began = time.perf_counter()
    await step()
    return (time.perf_counter() - began) * 1000


async def measure(store, followed, session):
    page, usage = partial(rlmlog.sessions, store, limit=50), partial(rlmlog.usage, store)
    screen = [page, partial(rlmlog.count_sessions, store), partial(rlmlog.label_values, store), followed.live]
    screen += [partial(usage, **group, **MONTH) for group in (GROUPS[0], GROUPS[-1])]
    report("a first screen", f"{await milliseconds(lambda: asyncio.gather(*(step() for step in screen))):.0f} ms")
    began = time.perf_counter()
    await rlmlog.search(store, "question", limit=1)
    while indexes[followed].unread:
        await asyncio.sleep(1)
    report("reading the text", f"{time.perf_counter() - began:.0f} s", f"{indexes[followed].size / 1e6:.0f} MB")
    began = time.process_time()
    await asyncio.sleep(25)
    report("idle", f"{(time.process_time() - began) / 25:.1%} of a core")

    async def write():
        version = followed.version
        await session.spend("root", rlmlog.Usage(1, cost_usd=0))
        await followed.changed(version, 60)

    await write()
    steps = [*(partial(page, **one) for one in LISTINGS), partial(rlmlog.count_sessions, store, **MONTH), followed.live]
    steps += [
        partial(usage, **group, **chosen)
        for group in GROUPS
        for chosen in ({}, {**MONTH, "until": "2026-05-31"}, PROJECT)
    ]
    steps += [partial(rlmlog.search, store, text, limit=50) for text in ("small question", "nowhere", "a an")]
    first = [await milliseconds(step) for step in steps]
    await write()
    print("the first time, and after a live session has written")
    for step, taken in zip(steps, first, strict=True):
        name = f"{step.func.__name__} {step.args[1:] or ''}{step.keywords}" if isinstance(step, partial) else "live"
        report(f"{taken:.0f} ms, {await milliseconds(step):.0f} ms", "", name)


async def main(location):
    async with rlmlog.open_store(location) as store, rlmlog.open_store(location) as other:
        try:
            async with rlmlog.Session.open(other, "benchmark") as session:
                await rlmlog.build_catalogue(other)
                async with rlmlog.follow_store(store) as followed:
                    await measure(store, followed, session)
        finally:
            await rlmlog.remove(other, "benchmark")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store")
asyncio.run(main(parser.parse_args().store))
