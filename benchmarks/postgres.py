"""The PostgreSQL store and its workers, on a throw-away server: python benchmarks/postgres.py [PART ...]"""

import argparse
import asyncio
import contextlib
import os
import platform
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from eventsourcing.persistence import StoredEvent
from eventsourcing.postgres import PostgresAggregateRecorder, PostgresApplicationRecorder, PostgresDatastore

from rlmlog import Session, open_store
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.runtime.audit.verification import verify

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.commands import COMMAND
from support.fleet import Fleet, chaos, wait_for
from support.postgres import PASSWORD, Server, new_schema

WRITERS, EVENTS_EACH, ROUNDS = 64, 200, 5
TEXT = "Two findings in the login flow. " * 8


async def our_rate(server):
    """Whole calls of `Session.record`: checked, encoded, hashed, folded and durable."""
    async with open_store(server.url(new_schema())) as store, Session.open(store, "s") as session:
        agents = [await session.spawn("root", "task") for _ in range(WRITERS)]

        async def write(agent):
            for _ in range(EVENTS_EACH):
                last = await session.record(agent.id, "user", TEXT)
            return last

        began = time.perf_counter()
        last = max(await asyncio.gather(*map(write, agents)))
        seconds = time.perf_counter() - began
        assert (await verify(store, "s")).state.seq == last > WRITERS * EVENTS_EACH
    return WRITERS * EVENTS_EACH / seconds


def peer_rate(server, kind, connections):
    """Bare inserts of bytes that are already encoded, an aggregate a thread, so that no writer conflicts."""
    server.sql(f"CREATE SCHEMA {(schema := new_schema())}")
    address = ("postgres", "127.0.0.1", server.port, "rlmlog", PASSWORD)
    with contextlib.closing(PostgresDatastore(*address, pool_size=connections, schema=schema)) as datastore:
        recorder, state = kind(datastore), TEXT.encode()
        recorder.create_table()
        datastore.pool.wait()

        def write(aggregate):
            for version in range(EVENTS_EACH):
                recorder.insert_events([StoredEvent(aggregate, version, "message", state)])

        with ThreadPoolExecutor(WRITERS) as threads:
            began = time.perf_counter()
            list(threads.map(write, [uuid.uuid4() for _ in range(WRITERS)]))
            seconds = time.perf_counter() - began
    assert server.sql(f"SELECT count(*) FROM {schema}.stored_events") == [(WRITERS * EVENTS_EACH,)]
    return WRITERS * EVENTS_EACH / seconds


def writers(server, _):
    contenders = {"rlmlog": lambda: asyncio.run(our_rate(server))}
    for kind in (PostgresApplicationRecorder, PostgresAggregateRecorder):
        for connections in (8, WRITERS):
            name = f"eventsourcing {kind.__name__}, {connections} connections"
            contenders[name] = lambda kind=kind, connections=connections: peer_rate(server, kind, connections)
    rounds = [{name: rate() for name, rate in contenders.items()} for _ in range(ROUNDS)]
    ours = statistics.median(one["rlmlog"] for one in rounds)
    print(f"{WRITERS} writers, each waiting for every commit; events a second, median of {ROUNDS} (least to most)")
    for name in contenders:
        rates = [one[name] for one in rounds]
        rate = statistics.median(rates)
        print(f"  {name:62}{rate:8,.0f} ({min(rates):,.0f} to {max(rates):,.0f})  rlmlog is {ours / rate:.1f}x")


def cpu_seconds(process):
    """With its children, running or ended."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


def sessions(server, _, count=10_000, commits_each=5):
    async def measure():
        async with open_store(server.url(new_schema())) as store:
            opened = await asyncio.gather(*(Session.open(store, f"s{number}") for number in range(count)))

            async def write(session):
                for _ in range(commits_each):
                    await session.record("root", "user", TEXT)

            postmaster = psutil.Process(server.process.pid)
            [(wal,)] = server.sql("SELECT pg_current_wal_lsn()::text")
            began, used, own = time.perf_counter(), cpu_seconds(postmaster), time.process_time()
            await asyncio.gather(*map(write, opened))
            seconds, used, own = time.perf_counter() - began, cpu_seconds(postmaster) - used, time.process_time() - own
            [(wal,)] = server.sql("SELECT pg_current_wal_lsn() - %s::pg_lsn", wal)
            [(connections,)] = server.sql("SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE 'rlmlog%'")
            await asyncio.gather(*(session.close() for session in opened))
        commits = count * commits_each
        print(f"{count:,} open sessions in one process, on {connections} connections, one event a commit")
        print(f"  {commits / seconds:,.0f} commits a second, and {wal / commits:,.0f} bytes of WAL for each")
        print(f"  CPU for each: {1000 * used / commits:.2f} ms in the server, {1000 * own / commits:.2f} ms in rlmlog")

    asyncio.run(measure())


def memory(server, directory, count=24):
    def script(seen):
        return Answer("late", delay=600) if seen.messages[-1].role == "tool" else Answer(code="x = 1")

    def megabytes(worker):
        family = [process := psutil.Process(worker.pid), *process.children(recursive=True)]
        sizes = (member.memory_full_info() for member in family)
        return sum(getattr(size, "pss", size.uss) for size in sizes) / 2**20

    with Fleet(server, directory, script, COMMAND) as fleet:
        worker, sizes = fleet.start("--concurrency", count + 1), []
        for names in (["first"], [f"s{number}" for number in range(count)]):
            fleet.submit(*names)
            wait_for(lambda: len(fleet.model.requests) == 2 * len(fleet.jobs()), 600)
            sizes.append(megabytes(worker))
        began, used = time.perf_counter(), cpu_seconds(postmaster := psutil.Process(server.process.pid))
        time.sleep(20)
        share = (cpu_seconds(postmaster) - used) / (time.perf_counter() - began)
    print(f"A worker with {count + 1} sessions, each with one small kernel and waiting for its model")
    print(f"  {sizes[0]:.0f} MiB with the first, and {(sizes[1] - sizes[0]) / count:.0f} MiB for each one more")
    print(f"  its heartbeats, pings and polls take {100 * share:.1f}% of a server core")


def faults(server, directory, count=200):
    struck = ["kill"] * 5 + ["pause"] * 3 + ["restart"] * 2
    counted = chaos(server, directory, sessions=count, faults=struck, seed=1)
    print(
        f"3 workers finished {count} sessions in {counted.pop('seconds'):.0f} s, through {struck.count('kill')} kills,"
    )
    print(f"{struck.count('pause')} pauses and {struck.count('restart')} crashes of the server.")
    print("  Every log verifies, and every answer was delivered once.")
    for fault, times in counted.pop("takeovers").items():
        print(
            f"  seconds from a {fault} until all its sessions were taken over: {', '.join(f'{t:.1f}' for t in times)}"
        )
    print("  " + ", ".join(f"{number:,} {name}" for name, number in counted.items()))


def main():
    parts = {part.__name__: part for part in (writers, sessions, memory, faults)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all if none is given")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with contextlib.closing(Server()) as server:
        [(version, fsync)] = server.sql("SELECT current_setting('server_version'), current_setting('fsync')")
        print(f"PostgreSQL {version}, fsync {fsync}, Python {platform.python_version()}, {os.cpu_count()} cores")
        for name in chosen:
            with tempfile.TemporaryDirectory() as directory:
                print(f"\n[{name}] load average {os.getloadavg()[0]:.1f}")
                parts[name](server, Path(directory))


if __name__ == "__main__":
    main()
