"""Durable steps on SQLite beside DBOS, each returning 800 characters, and model calls through a recording client."""

import asyncio
import itertools
import multiprocessing
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from dbos import DBOS
from measure import medians, report, scratch, texts, verdict
from openai import AsyncOpenAI
from sub_calls import serve

from rlmlog import Session, open_store

_TEXT = texts(800, 1)[0]
_names = map(str, itertools.count())


async def work() -> str:
    return _TEXT


def work_in_a_thread() -> str:
    return _TEXT


async def _rate(lane, lanes, count):
    began = time.perf_counter()
    await asyncio.gather(*(lane(count // lanes) for _ in range(lanes)))
    return count / (time.perf_counter() - began)


async def _ours(location, function, retry, lanes, count):
    async with open_store(location) as store, Session.open(store, next(_names)) as session:

        async def lane(steps):
            for _ in range(steps):
                assert await session.step(next(_names), function, retry=retry) == _TEXT

        return await _rate(lane, lanes, count)


@DBOS.step()
async def _their_step():
    return _TEXT


@DBOS.workflow()
async def _their_lane(steps):
    for _ in range(steps):
        assert await _their_step() == _TEXT


@DBOS.step()
def _their_blocking_step():
    return _TEXT


@DBOS.workflow()
def _their_blocking_lane(steps):
    for _ in range(steps):
        assert _their_blocking_step() == _TEXT


def _their_blocking_rate(lanes, count):
    began = time.perf_counter()
    with ThreadPoolExecutor(lanes) as threads:
        list(threads.map(_their_blocking_lane, [count // lanes] * lanes))
    return count / (time.perf_counter() - began)


def _compare_steps(directory, run):
    location = f"sqlite:{directory}/rlmlog.db"
    for label, lanes, target in (("in sequence", 1, 4), ("64 at once", 64, 20)):
        contenders = {
            "DBOS, async": lambda lanes=lanes: run(_rate(_their_lane, lanes, 640)),
            "DBOS, blocking": lambda lanes=lanes: _their_blocking_rate(lanes, 640),
            "retry=True": lambda lanes=lanes: run(_ours(location, work, True, lanes, 6400)),
            "at most once": lambda lanes=lanes: run(_ours(location, work, False, lanes, 6400)),
            "retry=True, in a thread": lambda lanes=lanes: run(_ours(location, work_in_a_thread, True, lanes, 6400)),
        }
        rates = medians(contenders, 5)
        for name, rate in rates.items():
            ratio = rate / max(rates["DBOS, async"], rates["DBOS, blocking"])
            goal = f"; {target}x: {verdict(ratio >= target)}" if name == "retry=True" else ""
            report(f"{label}, {name}", f"{rate:,.0f} a second", f"{ratio:.1f}x{goal}")


async def _calls(location, url, mode, name):
    """The seconds a call in a conversation of 200 turns."""
    async with open_store(location) as store, Session.open(store, name) as session:
        http = None if mode == "bare" else session.http_client(replay=mode == "replayed")
        async with AsyncOpenAI(base_url=url, api_key="unused", http_client=http) as client:
            history, began = [], time.perf_counter()
            for turn in range(200):
                history.append({"role": "user", "content": f"{turn} {_TEXT}"})
                reply = await client.chat.completions.create(model="gpt-4.1-mini", messages=history)
                history.append({"role": "assistant", "content": reply.choices[0].message.content})
            return (time.perf_counter() - began) / 200


def _compare_calls(directory, run):
    ours, theirs = multiprocessing.Pipe()
    (server := multiprocessing.Process(target=serve, args=(theirs, 0, ""), daemon=True)).start()
    url, location = f"http://127.0.0.1:{ours.recv()}/v1", f"sqlite:{directory}/rlmlog.db"
    run(_calls(location, url, "recorded", "first"))
    contenders = {
        "bare": lambda: run(_calls(location, url, "bare", next(_names))),
        "recorded": lambda: run(_calls(location, url, "recorded", next(_names))),
        "replayed": lambda: run(_calls(location, url, "replayed", "first")),
    }
    for name, seconds in medians(contenders, 3).items():
        report(f"a call of the OpenAI SDK, {name}", f"{seconds * 1000:.1f} ms")
    server.kill()


with scratch() as directory, asyncio.Runner() as runner:
    print("Recording at the wire")
    _compare_calls(directory, runner.run)
    print("Durable steps")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{directory}/dbos.db", "log_level": "ERROR"})
    DBOS.launch()
    with closing(sqlite3.connect(directory / "dbos.db")) as database:
        report("DBOS's journal mode", database.execute("PRAGMA journal_mode").fetchone()[0])
    _compare_steps(directory, runner.run)
    DBOS.destroy()
