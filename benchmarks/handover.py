"""What a conversation's lock costs: two processes that take alternate turns, and one process whose writes are apart.

Each turn runs an agent and a guardrail's agent, with a model that answers at once. Times are median milliseconds.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time

import agents
from frameworks import InstantModel, location, text

from rlmlog.adapters.openai_agents import Sessions


@agents.input_guardrail(run_in_parallel=False)
async def guard(context, agent, given):
    await agents.Runner.run(agents.Agent("guard", model=agent.model), "Is this fine?")
    return agents.GuardrailFunctionOutput(None, False)


AGENT = agents.Agent("bot", model=InstantModel(), input_guardrails=[guard])


async def turn(sessions, name):
    """The model is shown the last few items, so that the SDK's own work stays the same."""
    session = sessions.session(name, session_settings=agents.SessionSettings(limit=4))
    began = time.perf_counter()
    await agents.Runner.run(AGENT, text("question"), session=session, hooks=session.hooks)
    return (time.perf_counter() - began) * 1000


async def serve(store):
    async with Sessions(store) as sessions:
        while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
            print(await turn(sessions, name), flush=True)


async def measure(store, length, turns):
    name, pipe = f"c-{os.urandom(4).hex()}", asyncio.subprocess.PIPE
    worker = await asyncio.create_subprocess_exec(sys.executable, __file__, "--serve", store, stdin=pipe, stdout=pipe)

    async def their_turn(name):
        worker.stdin.write(f"{name}\n".encode())
        return float(await worker.stdout.readline())

    try:
        await their_turn(f"warm-{name}")
        async with Sessions(store) as sessions:
            for _ in range(length):
                await turn(sessions, name)
            alone, apart, alternate = [await turn(sessions, name) for _ in range(turns)], [], []
            for _ in range(turns):
                await asyncio.sleep(0.05)
                began = time.perf_counter()
                await sessions.session(name).add_items([{"role": "user", "content": text("note")}])
                apart.append((time.perf_counter() - began) * 1000)
            for _ in range(turns):
                alternate += [await their_turn(name), await turn(sessions, name)]
    finally:
        worker.stdin.close()
        await worker.wait()
    return [*map(statistics.median, (apart, alone, alternate)), alternate[0]]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--lengths", type=int, nargs="+", default=[10, 2000], help="turns before the measured ones")
    parser.add_argument("--store", help="measure this store, such as a PostgreSQL URL; it keeps the conversations")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    agents.set_tracing_disabled(True)
    if options.serve:
        await serve(options.serve)
        return
    print(
        f"{'':24}"
        + "".join(f"{name:>20}" for name in ("write after 50 ms", "turn alone", "after a move", "first move"))
    )
    with tempfile.TemporaryDirectory() as directory:
        for store in [options.store] if options.store else [location(kind, directory) for kind in ("jsonl", "sqlite")]:
            for length in options.lengths:
                figures = await measure(store, length, options.turns)
                label = f"{store.partition(':')[0]}, {length} turns"
                print(f"{label:24}" + "".join(f"{figure:20.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
