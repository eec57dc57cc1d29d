"""Large sessions, large stores and odd shapes, through the commands as whole processes."""

import asyncio
import sys
import time
from itertools import count

from importing import Logs
from measure import MODEL, RLMLOG, STORES, medians, peak_megabytes, process_seconds, report, scratch, texts, verdict

from rlmlog import Session, ToolCall, Usage, open_store, replay

_SCRIPT = """import asyncio, sys, rlmlog
async def main():
    async with rlmlog.open_store(sys.argv[1]) as store:
        {}
asyncio.run(main())"""
REOPEN = _SCRIPT.format("async with rlmlog.Session.open(store, 's') as s: await s.record('root', 'user', 'more')")
REPLAY = _SCRIPT.format("await rlmlog.replay(store, 's', cache=False)")


async def fill(location, events):
    """The root and 63 children converse, with no compaction."""
    messages = texts(800)
    async with open_store(location) as store, Session.open(store, "s", model=MODEL) as session:
        await session.record("root", "assistant", "Delegating.", usage=Usage(900, 40))
        agents = ["root", *[(await session.spawn("root", "Work.")).id for _ in range(63)]]

        async def converse(agent):
            while await session.record(agent, "user", messages[0]) < events:
                await session.record(agent, "assistant", messages[1], usage=Usage(900, 200))

        await asyncio.gather(*map(converse, agents))


async def fill_with_tools(location, events):
    """The root's cells spawn a child for every 100 events. Each child runs 30 cells and ends."""
    messages, ids = texts(800), count()

    async def cell(session, agent, work=None):
        call = ToolCall(f"call_{(number := next(ids)):024}", "ipython", f'{{"code": "step({number})"}}')
        turn = await session.record(agent, "assistant", messages[1][:200], usage=Usage(900, 200), tool_calls=[call])
        child = work and await session.spawn(agent, work, caused_by=turn, tool_call=call.id)
        await session.tool_result(agent, call.id, messages[0])
        return child

    async def delegate(session):
        while session.journal.state.seq < events:
            child = await cell(session, "root", "Work.")
            for _ in range(30):
                await cell(session, child.id)
            await session.finish(child.id, "Done.")

    async with open_store(location) as store, Session.open(store, "s", model=MODEL) as session:
        await session.record("root", "user", "Delegating.")
        await asyncio.gather(*(delegate(session) for _ in range(64)))


def seconds(*command):
    return medians({"": lambda: process_seconds(*command)})[""]


def million_events():
    print("1,000,000 events, as whole processes")
    for kind in STORES:
        with scratch() as directory:
            store = f"{kind}:{directory}/store"
            asyncio.run(fill(store, 10**6))
            quick = {
                "tree": (RLMLOG, "tree", "s", "--store", store),
                "reopen and write": (sys.executable, "-c", REOPEN, store),
            }
            for name, command in quick.items():
                taken = seconds(*command)
                report(f"{kind}: {name}", f"{taken:.2f} s", f"target 0.5: {verdict(taken < 0.5)}")
            whole = {
                "replay(cache=False)": (sys.executable, "-c", REPLAY, store),
                "verify": (RLMLOG, "verify", "s", "--store", store),
            }
            for name, command in whole.items():
                report_peak(f"{kind}: {name}", command, target=300)


def report_peak(label, command, target=None):
    began, peak = time.perf_counter(), peak_megabytes(*command)
    met = f"target {target}: {verdict(peak < target)}; " if target else ""
    report(label, f"{peak:.0f} MB", f"{met}{time.perf_counter() - began:.1f} s")


def memory():
    for shape, title in ((fill, "64 agents that converse"), (fill_with_tools, "10,000 agents that run cells")):
        print(f"Peak memory at 1,000,000 events of {title}")
        for kind in STORES:
            with scratch() as directory:
                asyncio.run(shape(store := f"{kind}:{directory}/store", 10**6))
                (directory / "prices").write_text(f'[models."{MODEL}"]\ninput_price = 1\noutput_price = 2\n')
                targets = {
                    **{f"export s --format {form} -o {directory}/out": 300 for form in ("csv", "atif", "otlp")},
                    "export s --format otlp --with-text": 300,
                    f"copy s --to {kind}:{directory}/copy": None,
                    **dict.fromkeys(("replay s --json", "explain s", "catalogue", "search Delegating", "secrets")),
                    "fork s --as branch": 300,
                    "redact branch --text Delegating": None,
                    "rm branch --yes": None,
                    f"reprice --prices {directory}/prices": None,
                    "prune --before 2999-01-01 --keep-spend --yes": None,
                }
                for words, target in targets.items():
                    label = " ".join(word for word in words.split() if str(directory) not in word)
                    report_peak(f"{kind}: {label}", (RLMLOG, *words.split(), "--store", store), target)
    print("Peak memory of importing one Claude Code session, with its children")
    with scratch() as directory:
        logs = Logs(directory / "claude")
        while logs.counts["bytes"] < 1e9:
            logs.agent(logs.home / "projects/project/long", "long", None, 1500)
        importing = (RLMLOG, "import", str(logs.home), "--store", f"jsonl:{directory}/store")
        report_peak(f"1 GB, {logs.counts['lines']:,} lines", importing)
        logs.agent(logs.home / "projects/project/long", "long", None, 10)
        report_peak("again, once it has grown", importing)


async def small_sessions(store, count):
    async def one(number):
        async with Session.open(store, f"s{number}", model=MODEL) as session:
            await session.record("root", "user", "A small question.")
            await session.record("root", "assistant", "A small answer.", usage=Usage(900, 40))

    for start in range(0, count, 50):
        await asyncio.gather(*map(one, range(start, start + 50)))


async def siblings(store, count):
    async with Session.open(store, "s", model=MODEL) as session:
        turn = await session.record("root", "assistant", "Delegating.", usage=Usage(900, 40))

        async def child(number):
            spawned = await session.spawn("root", "Work.", name=f"c{number}", caused_by=turn)
            await session.record(spawned.id, "assistant", "Done.", usage=Usage(900, 40))
            await session.finish(spawned.id)

        for start in range(0, count, 50):
            await asyncio.gather(*map(child, range(start, start + 50)))
    assert len((await replay(store, "s", cache=False)).tree.children) == count


async def chain(store, depth):
    async with Session.open(store, "s", model=MODEL) as session:
        agent = "root"
        for _ in range(depth):
            await asyncio.gather(*(session.record(agent, "assistant", "On.", usage=Usage(9, 1)) for _ in range(500)))
            agent = (await session.spawn(agent, "Deeper.")).id
    assert (await replay(store, "s", cache=False)).tree.total.output == 500 * depth


async def build(location, shape, size):
    began = time.perf_counter()
    async with open_store(location) as store:
        await shape(store, size)
    return time.perf_counter() - began


def shapes():
    print("Growth: the time for ten times the size")
    cases = (("small sessions", small_sessions, 1000), ("children", siblings, 1000), ("levels of 500 calls", chain, 10))
    for kind in STORES:
        for name, shape, size in cases:
            with scratch() as directory:
                asyncio.run(build(f"{kind}:{directory}/warm", shape, size // 10))
                small = asyncio.run(build(f"{kind}:{directory}/small", shape, size))
                large = asyncio.run(build(store := f"{kind}:{directory}/large", shape, 10 * size))
                report(
                    f"{kind}: {size:,} and {10 * size:,} {name}",
                    f"{small:.2f} s, {large:.2f} s",
                    f"{large / small:.1f}x",
                )
                if shape is siblings:
                    report(f"{kind}: tree of 10,000 children", f"{seconds(RLMLOG, 'tree', '--store', store):.2f} s")


def start_up():
    print("Start-up")
    commands = {
        "rlmlog --help": (RLMLOG, "--help"),
        "import rlmlog": (sys.executable, "-c", "import rlmlog"),
        "from rlmlog import Session, open_store, replay": (
            sys.executable,
            "-c",
            "from rlmlog import Session, open_store, replay",
        ),
    }
    for name, command in commands.items():
        taken = seconds(*command)
        report(name, f"{taken:.3f} s", f"target 0.2: {verdict(taken < 0.2)}")
