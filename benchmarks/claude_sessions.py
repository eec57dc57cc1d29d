"""Times the Claude Agent SDK's session store: one more turn, in a short session and in a long one."""

import asyncio
import statistics
import tempfile
import time
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from uuid import uuid4

from rlmlog import open_store
from rlmlog.adapters.claude_agent_sdk import SessionStore

TURNS_TIMED, TURNS_A_CHILD, OTHER_SESSIONS = 40, 50, 1000
numbers = count(1)


def line(kind, message, **fields):
    at = datetime.now(UTC).isoformat()
    return {"type": kind, "uuid": str(uuid4()), "timestamp": at, "message": message, **fields}


def turn(block=None, **fields):
    n = next(numbers)
    reply = {
        "id": f"msg_{n}",
        "model": "claude-sonnet-4-6",
        "content": [block or {"type": "text", "text": "An answer. " * 50}],
        "stop_reason": "tool_use" if block else "end_turn",
        "usage": {"input_tokens": n, "output_tokens": 100},
    }
    asked = line("user", {"role": "user", "content": "A question. " * 50}, **fields)
    return [asked, line("assistant", reply, requestId=f"req_{n}", **fields)]


async def fill(sessions, key, entries):
    for _ in range(entries // (2 * TURNS_A_CHILD)):
        child = f"a{next(numbers)}"
        call = {"type": "tool_use", "id": f"t{child}", "name": "Agent", "input": {"prompt": child}}
        result = {"content": [{"type": "tool_result", "tool_use_id": f"t{child}", "content": "done"}]}
        await sessions.append(key, [*turn(call), line("user", result, toolUseResult={"agentId": child})])
        await sessions.append({**key, "subpath": f"subagents/agent-{child}"}, turn(isSidechain=True, agentId=child))
        stated = {"type": "cost-state", "totalCostUSD": 0.001}
        await sessions.append(key, [*(one for _ in range(TURNS_A_CHILD - 3) for one in turn()), stated])


async def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    await work
    return 1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)


async def log_bytes(store, session):
    return sum([len(one) async for lines in store.read(session) for one in lines])


async def measure(kind, folder):
    async with open_store(f"{kind}:{folder / kind}") as store:
        for entries in (100, 10_000):
            key = {"project_key": "p", "session_id": str(uuid4())}
            async with SessionStore(store) as sessions:
                await fill(sessions, key, entries)
                before = await log_bytes(store, sessions.log_id(key))
                times = [await timed(sessions.append(key, turn())) for _ in range(TURNS_TIMED)]
                grown = (await log_bytes(store, sessions.log_id(key)) - before) // TURNS_TIMED
            async with SessionStore(store) as sessions:
                cold, _ = await timed(sessions.append(key, turn()))
            wall, cpu = map(statistics.median, zip(*times, strict=True))
            print(f"{kind}, {entries:,} entries: {wall:.2f} ms ({cpu:.2f} of CPU), {grown:,} bytes; cold {cold:.0f} ms")
        async with SessionStore(store) as sessions:
            for number in range(OTHER_SESSIONS):
                await sessions.append({"project_key": "p", "session_id": str(number)}, [{"type": "x"}])
        async with SessionStore(store) as sessions:
            listing, _ = await timed(sessions.list_sessions("p"))
            first, _ = await timed(sessions.append({"project_key": "p", "session_id": "new"}, turn()))
        print(f"{kind}, {OTHER_SESSIONS:,} sessions: list_sessions {listing:.0f} ms, a first call {first:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for kind in ("sqlite", "jsonl"):
            asyncio.run(measure(kind, Path(name)))
