"""Real workers on a throw-away server, and the chaos run that the tests and the benchmark share."""

import asyncio
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import time

from rlmlog import open_store
from rlmlog.adapters.config.sources import configure
from rlmlog.adapters.operations.submitting import submit
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import events
from support.commands import COMMAND, clean_environment
from support.postgres import new_schema

MODEL = "openai/scripted"
# The real command with shorter waits, so that a takeover takes a second or two.
HURRIED = [
    sys.executable,
    "-c",
    """if True:
    from rlmlog.adapters.cli import main
    from rlmlog.adapters.workers import attempts, worker
    from rlmlog.stores.postgres import PostgresStore
    worker.HEARTBEAT_SECONDS, worker.STALLED_SECONDS, worker.SWEEP_SECONDS, worker.POLL_SECONDS = 0.1, 0.6, 0.15, 0.05
    PostgresStore.__init__.__kwdefaults__["lease"] = 3
    attempts._AFTER_PAUSE["outage"] = 0
    main()""",
]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


class Fleet(contextlib.ExitStack):
    """Each worker has a data directory of its own, as it would on a host of its own."""

    def __init__(self, server, directory, script, command=HURRIED):
        super().__init__()
        self.server, self.directory, self.command = server, directory, command
        self.schema = new_schema()
        self.url = server.url(self.schema)
        self.model = self.enter_context(ScriptedModel(script))
        self.workers = []

    def start(self, *options, **variables):
        home = self.directory / f"host-{len(self.workers)}"
        home.mkdir()
        environment = clean_environment(RLMLOG_STORE=self.url, HOME=str(home), XDG_DATA_HOME=str(home), **variables)
        command = [*self.command, "worker", "--base-url", self.model.base_url, *map(str, options)]
        with open(home / "log", "w") as log:
            worker = subprocess.Popen(command, env=environment, cwd=home, stdout=log, stderr=log)
        worker.log = (home / "log").read_text
        self.workers.append(worker)
        self.callback(worker.wait)
        self.callback(worker.kill)
        return worker

    def with_store(self, work):
        async def main():
            async with open_store(self.url) as store:
                return await work(store)

        return asyncio.run(main())

    def submit(self, *sessions, **settings):
        """Each session's task is its id."""
        config = configure({"model": MODEL, "cwd": self.directory, **settings}, environ=clean_environment())

        async def work(store):
            for session in sessions:
                await submit(session, store=store, session=session, config=config)

        self.with_store(work)

    def jobs(self):
        query = f"SELECT args ->> 'session', status::text, priority, attempts FROM {self.schema}.procrastinate_jobs"
        return {session: tuple(rest) for session, *rest in self.server.sql(query)}

    def verified(self, session):
        """The session's state and events."""

        async def work(store):
            return (await verify(store, session)).state, [event async for event in events(store, session)]

        return self.with_store(work)

    def answers(self, session, agent="root"):
        _, log = self.verified(session)
        endings = [event for event in log if event.type == "status_changed" and event.status == "done"]
        return [text_of(log[event.answer - 1]) for event in endings if event.agent == agent]


def delegating(seen):
    """A root that has one child work out its answer. It asks again if a crash hid whether that happened."""
    texts = [turn.text for turn in seen.messages]
    session = re.search(r"job-\d+", texts[0])[0]
    if "[task from parent]" in texts[0]:
        return Answer(f"result of {session}", delay=0.3)
    if any(f"result of {session}" in text for text in texts):
        return Answer(f"answer of {session}")
    if any(turn.role == "tool" and re.search("admitted-ok|carry on: helper", turn.text) for turn in seen.messages):
        return Answer("Waiting.")
    return Answer(code=f"await rlm('work on {session}', name='helper')\nprint('admitted' + '-ok')")


def chaos(server, directory, *, sessions, faults, seed, command=COMMAND, concurrency=4):
    """Three workers run the sessions while the faults strike, spread over the run. Returns what was counted."""
    chance, names = random.Random(seed), [f"job-{number}" for number in range(sessions)]
    faults = chance.sample(faults, len(faults))
    takeovers = {"kill": [], "pause": []}
    with Fleet(server, directory, delegating, command) as fleet:
        fleet.submit(*names)
        began = time.monotonic()
        live = [fleet.start("--concurrency", concurrency) for _ in range(3)]

        def owned(worker):
            """The sessions that a stopped worker was writing, with their tokens."""
            latest = dict(re.findall(r"(job-\d+): (starting|taking over|done|stopped here)", worker.log()))
            begun = [session for session, word in latest.items() if word in ("starting", "taking over")]
            query = f"SELECT id, token FROM {fleet.schema}.rlmlog_sessions WHERE id = ANY(%s) AND token IS NOT NULL"
            return set(server.sql(query, begun))

        stricken = []

        def look():
            for entry in list(stricken):
                fault, worker, held, since = entry
                if not held & owned(worker):
                    stricken.remove(entry)
                    takeovers[fault].append(time.monotonic() - since)
                    worker.send_signal(signal.SIGCONT)
            return len(fleet.jobs())

        for place, fault in enumerate(faults):
            wait_for(lambda place=place: look() < sessions * (1 - 0.7 * place / len(faults)), 600)
            if fault == "restart":
                server.crash_and_restart()
                continue
            while True:
                assert look(), "the sessions ran out before the faults did"
                free = [worker for worker in live if all(worker is not entry[1] for entry in stricken)]
                if len(free) > 1 and owned(victim := chance.choice(free)):
                    os.kill(victim.pid, signal.SIGSTOP)
                    time.sleep(0.2)  # A session that it was just giving up does not count.
                    if held := owned(victim):
                        break
                    os.kill(victim.pid, signal.SIGCONT)
                time.sleep(0.05)
            stricken.append((fault, victim, held, time.monotonic()))
            if fault == "kill":
                victim.kill()
                live[live.index(victim)] = fleet.start("--concurrency", concurrency)
        wait_for(lambda: not look() and not stricken, 600)
        seconds = time.monotonic() - began

        for worker in live:
            wait_for(lambda worker=worker: "Ready" in worker.log())
            worker.terminate()
        assert [worker.wait(60) for worker in live] == [0, 0, 0], [worker.log() for worker in live]
        assert not [worker.log() for worker in fleet.workers if "Traceback" in worker.log()]
        assert not fleet.model.invalid
        counts = {"events": 0, "commits": 0, "model calls": len(fleet.model.requests), "recoveries": 0}
        for name in names:
            state, log = fleet.verified(name)
            [notice] = [event for event in log if event.type == "message_sent" and event.kind.startswith("completed")]
            assert [event.sent for event in log if event.type == "message_delivered"].count(notice.seq) == 1
            assert (state.status, len(state.agents), fleet.answers(name)) == ("done", 2, [f"answer of {name}"])
            counts["events"] += len(log)
            counts["commits"] += sum(not event.more for event in log)
            counts["recoveries"] += sum(event.type == "recovered" for event in log)
        [(counts["bytes"],)] = server.sql(f"SELECT pg_total_relation_size('{fleet.schema}.rlmlog_lines')")
    return {"seconds": seconds, **counts, "takeovers": takeovers}
