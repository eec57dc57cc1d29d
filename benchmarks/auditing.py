"""An auditor's commands as whole processes.

    python benchmarks/auditing.py                    ls and usage over 100,000 sessions
    python benchmarks/auditing.py --projects DIR     import, usage and search beside agentsview, on Claude Code's logs

agentsview must be on the PATH. DIR is a folder such as ~/.claude/projects. It is measured as it is, and ten times over.
"""

import argparse
import asyncio
import os
import random
import re
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

from measure import RLMLOG, STORES, medians, process_seconds, report, scratch, verdict

from rlmlog import Session, Usage, open_store
from rlmlog.runtime.log.clock import Clock, timestamp

QUERIES = ("rm -rf", ".env", "race condition", "no session has these words")
_ID_ENDS = re.compile(rb"(?<=-[0-9a-f]{4}-)[0-9a-f]{12}\b|(?<=\"msg_)\w{8}|(?<=\"req_)\w{8}|(?<=\"toolu_)\w{8}")


class YearOfWork(Clock):
    moment = datetime(2026, 1, 1, tzinfo=UTC)

    def now(self):
        self.moment += timedelta(seconds=40)
        return timestamp(self.moment)


async def fill(location, count):
    dice, clock = random.Random(1), YearOfWork()

    async def one(store):
        labels = {"project": f"p{dice.randrange(30)}", "user": f"u{dice.randrange(2000)}"}
        async with Session.open(
            store, str(uuid.UUID(int=dice.getrandbits(128))), labels=labels, clock=clock
        ) as session:
            calls = [Usage(dice.randrange(9999), 40, cost_usd=Decimal(dice.randrange(9999)) / 10**6) for _ in range(3)]
            replies = (session.record("root", "assistant", "An answer.", model="m", usage=usage) for usage in calls)
            await asyncio.gather(session.record("root", "user", "A small question."), *replies)

    async with open_store(location) as store:
        for _ in range(count // 50):
            await asyncio.gather(*(one(store) for _ in range(50)))


def many_sessions(count):
    print(f"{count:,} sessions of three calls")
    for kind in STORES:
        with scratch() as directory:
            asyncio.run(fill(location := f"{kind}:{directory}/store", count))
            report(f"{kind}: the catalogue, from nothing", f"{rlmlog(location, 'catalogue'):.1f} s")
            commands = ("ls -n 50", "ls -n 50 --label user=u7", "usage --by day", "usage --by project", "ls", "usage")
            for command, taken in medians(
                {one: partial(rlmlog, location, *one.split()) for one in commands}, 5
            ).items():
                report(f"{kind}: {command}", f"{taken:.2f} s", f"target 0.5: {verdict(taken < 0.5)}")


def rlmlog(location, *arguments):
    return process_seconds(RLMLOG, arguments[0], "--store", location, *arguments[1:])


def multiply(projects, target, times):
    """Each copy has ids of its own, so that no call is taken for a repeat."""
    for copy in range(times):

        def renamed(data, copy=copy):
            return _ID_ENDS.sub(lambda found: b"%x" % copy + found[0][1:], data)

        for path in projects.rglob("*.jsonl"):
            new = target / os.fsdecode(renamed(os.fsencode(path.relative_to(projects))))
            new.parent.mkdir(parents=True, exist_ok=True)
            new.write_bytes(renamed(path.read_bytes()))
    os.sync()


@contextmanager
def agentsview_server(log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["agentsview", "serve", "--no-browser", "--no-update-check", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as server:
        try:
            while f":{port}" not in log.read_text() and server.poll() is None:
                time.sleep(0.1)
            time.sleep(10)  # It goes on working for a while after it has begun to listen.
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def point_agentsview_at(projects, home):
    os.environ.update(AGENTSVIEW_TELEMETRY_ENABLED="0", AGENTSVIEW_DISABLE_UPDATE_CHECK="1")
    os.environ.update(HOME=str(home), AGENTSVIEW_DATA_DIR=f"{home}/data", CLAUDE_PROJECTS_DIR=str(projects))


def beside_agentsview(projects, directory, rounds, search_target):
    home, store = directory / "home", directory / "store"
    point_agentsview_at(projects, home)

    def compare(what, ours, theirs, target, rounds=7):
        own, peer = medians({"rlmlog": ours, "agentsview": theirs}, rounds).values()
        note = f"{peer / own:.1f}x, target {target}: {verdict(peer / own >= target)}"
        report(what, f"{own:.2f} s, {peer:.2f} s", note)

    def from_nothing(folder, *command):
        shutil.rmtree(folder, ignore_errors=True)
        home.mkdir(exist_ok=True)
        os.sync()
        return process_seconds(*command)

    print(f"{sum(path.stat().st_size for path in projects.rglob('*.jsonl')) / 1e6:,.0f} MB: rlmlog, agentsview")
    ours = partial(from_nothing, store, RLMLOG, "import", projects, "--store", store)
    theirs = partial(from_nothing, home, "env", "AGENTSVIEW_NO_DAEMON=1", "agentsview", "sync")
    compare("first import, with the catalogue", ours, theirs, 4, rounds)
    with agentsview_server(directory / "agentsview.log"):
        theirs = partial(process_seconds, "agentsview", "usage", "daily", "--all", "--offline", "--no-sync", "--json")
        compare("usage by day", partial(rlmlog, store, "usage", "--by", "day", "--json"), theirs, 2)
        everywhere = ("--include-children", "--include-one-shot", "--include-automated")
        for query in QUERIES:
            ours = partial(rlmlog, store, "search", "--json", "-n", "50", query)
            theirs = partial(process_seconds, "agentsview", "session", "search", "--json", *everywhere, query)
            compare(f"search, the first 50: {query}", ours, theirs, search_target)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--projects", type=Path)
    parser.add_argument("--times", type=int, default=10, choices=range(1, 17))
    parser.add_argument("--sessions", type=int, default=100_000)
    options = parser.parse_args()
    if not options.projects:
        many_sessions(options.sessions)
        return
    with scratch() as directory:
        beside_agentsview(options.projects.absolute(), directory, 3, 1)
        if options.times > 1:
            multiply(options.projects, directory / "more", options.times)
            beside_agentsview(directory / "more", directory, 1, 2)


if __name__ == "__main__":
    main()
