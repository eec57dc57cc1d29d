"""Each command, and the web app, on one JSONL session of several shapes, at a usual size and at ten times that."""

import asyncio
import json
import time
from collections import defaultdict

from measure import MODEL, RLMLOG, process_seconds, report, scratch, texts
from scale import build, fill, siblings
from viewer import browser_page, serving

from rlmlog import Session, ToolCall, Usage


async def turns(store, count):
    """One agent edits files and runs commands, and its context only grows."""
    words = texts(3000)
    async with Session.open(store, "s", model=MODEL) as session:
        await session.record("root", "user", "Delegating nothing.")
        for turn in range(count):
            tool, arguments = ("Bash", {"command": f"make t{turn}"}) if turn % 2 else ("Edit", {"file_path": f"{turn}"})
            call, usage = ToolCall(f"c{turn}", tool, json.dumps(arguments)), Usage(800, 200, 1000 * turn)
            await session.record("root", "assistant", words[turn % 64][:300], usage=usage, tool_calls=[call])
            await session.tool_result("root", call.id, words[turn % 64])


async def steps(store, count):
    async def work(number):
        return {"order": number}

    async with Session.open(store, "s") as session:
        await session.record("root", "user", "Delegating nothing.")
        for start in range(0, count, 500):
            await asyncio.gather(*(session.step(f"s{n}", work, n, retry=True) for n in range(start, start + 500)))


SHAPES = {
    "events of 64 agents": (fill, 10_000),
    "turns of one agent": (lambda location, size: build(location, turns, size), 200),
    "children": (lambda location, size: build(location, siblings, size), 500),
    "steps": (lambda location, size: build(location, steps, size), 100_000),
}
COMMANDS = (
    "ls",
    "usage",
    "tree s",
    "verify s",
    "replay s",
    "explain s",
    "search nowhere",
    "secrets",
    *(f"export s --format {form} -o out" for form in ("csv", "atif", "otlp", "html")),
    "copy s --to copy.db",
    "fork s --as branch",
    "redact branch --text Delegating",
    "rm branch --yes",
    "prune --before 2999-01-01 --keep-spend --yes",
)


def in_the_app(page, location):
    with serving(location) as (address, _):
        began = time.perf_counter()
        page.goto(f"{address}session/s")
        page.wait_for_selector(".entry")
        yield "serve: the first screen", time.perf_counter() - began
        page.wait_for_selector("#verdict.verified")
        yield "serve: until it is verified", time.perf_counter() - began


def commands():
    for title, (make, usual) in SHAPES.items():
        print(f"{usual:,} and {10 * usual:,} {title}, as whole processes")
        rows = defaultdict(list)
        for size in (usual, 10 * usual):
            with scratch() as directory:
                asyncio.run(make(store := f"jsonl:{directory}/store", size))
                with browser_page() as page:
                    for label, taken in in_the_app(page, store):
                        rows[label].append(taken)
                for words in COMMANDS:
                    rows[words].append(process_seconds(RLMLOG, *words.split(), "--store", store, cwd=directory))
        for label, (small, large) in rows.items():
            report(label, f"{small:.2f} s, {large:.2f} s", f"{large / small:.1f}x")
