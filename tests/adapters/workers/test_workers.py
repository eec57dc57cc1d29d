import signal
import threading

import psutil
import pytest

from rlmlog.adapters.config.sources import configure
from rlmlog.adapters.operations import running
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.adapters.queue.jobs import FATAL_DEATHS, SUSPECT_DEATHS, Jobs
from rlmlog.adapters.workers import worker as workers
from rlmlog.core.errors import StoreError
from support import postgres
from support.commands import COMMAND, clean_environment, rlmlog, rlmlog_json
from support.fleet import HURRIED, MODEL, Fleet, chaos, wait_for

server, pooler = postgres.server, postgres.pooler


@pytest.fixture
def fleet(server, tmp_path):
    with Fleet(server, tmp_path, lambda seen: Answer(f"answer of {task_of(seen)}")) as started:
        yield started


def task_of(seen):
    return seen.messages[0].text.split()[-1]


def work_here(fleet, until=None, **variables):
    """Run a worker in this process, until the queue is empty or it reports the given words."""
    lines = []

    async def work(store):
        def report(line):
            lines.append(line)
            if until and until in line:
                worker.drain()

        config = configure({} if until else {"base_url": fleet.model.base_url}, environ=clean_environment() | variables)
        worker = workers.Worker(store, config, report, concurrency=2, drain_seconds=5)
        await worker.run(until_empty=True)

    fleet.with_store(work)
    return "\n".join(lines)


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(workers, "POLL_SECONDS", 0.05)
    monkeypatch.setattr("rlmlog.adapters.config.locations.data_directory", lambda: tmp_path)


def test_a_task_is_submitted_without_a_key_and_run_with_its_own_settings_behind_a_pooler(fleet, pooler):
    fleet.url, fleet.command = pooler.url(fleet.schema), COMMAND
    session = rlmlog_json("submit", "first", "--model", MODEL, "--store", fleet.url)["session"]
    worker = fleet.start("--until-empty", "--max-retries", 9, RLMLOG_MODEL="openai/other", RLMLOG_MAX_SPAWNS="1")
    assert worker.wait(90) == 0, worker.log()
    settings = fleet.verified(session)[0].settings
    assert (settings.model, settings.max_spawns, settings.max_retries) == (MODEL, 1000, 9)
    assert (fleet.answers(session), fleet.jobs()) == (["answer of first"], {})
    assert f"{session}: done" in worker.log() and postgres.PASSWORD not in worker.log()


@pytest.mark.parametrize("command", [["submit", "task", "--model", MODEL], ["worker"]])
def test_another_kind_of_store_is_refused_with_what_to_use(command, tmp_path):
    assert "--store postgresql://" in rlmlog(*command, "--store", tmp_path / "store", status=2).stderr
    assert not (tmp_path / "store").exists()


def test_a_submit_that_fails_leaves_neither_a_session_nor_a_job(fleet):
    fleet.submit("taken")
    with pytest.raises(ValueError, match="exists"):
        fleet.submit("taken")
    for table, rule in (("procrastinate_jobs", "priority < 0"), ("rlmlog_lines", "seq < 0")):
        fleet.server.sql(f"ALTER TABLE {fleet.schema}.{table} ADD CONSTRAINT refuse CHECK ({rule}) NOT VALID")
        with pytest.raises(StoreError):
            fleet.submit("refused")
        fleet.server.sql(f"ALTER TABLE {fleet.schema}.{table} DROP CONSTRAINT refuse")
    assert list(fleet.jobs()) == list(fleet.with_store(lambda store: store.sessions())) == ["taken"]


def test_the_job_of_a_removed_session_ends(fleet):
    async def remove(store):
        await (await store.writer("gone")).remove()

    fleet.submit("gone")
    fleet.with_store(remove)
    assert "no session gone" in work_here(fleet)


def test_a_job_whose_handover_was_lost_is_run_and_a_stale_attempt_cannot_end_it(fleet, monkeypatch):
    fetch, lost = Jobs.fetch_job, []

    async def losing_the_first(self, queues, worker_id):
        job = await fetch(self, queues, worker_id)
        if job and not lost:
            lost.append(self.running.pop((job.id, job.attempts)))
            return None
        if job:
            assert not await self.requeue(lost[0], 600)
        return job

    monkeypatch.setattr(Jobs, "fetch_job", losing_the_first)
    fleet.submit("a")
    assert "a: starting" in work_here(fleet)
    assert fleet.answers("a") == ["answer of a"]


def test_a_worker_without_a_key_leaves_the_session_queued_and_says_why(fleet):
    fleet.submit("a")
    assert "OPENAI_API_KEY" in work_here(fleet, until="back in the queue")
    assert fleet.jobs() == {"a": ("todo", 0, 1)}


def test_an_outage_is_tried_again_and_a_spent_budget_waits_to_be_queued_again(fleet, monkeypatch):
    monkeypatch.setattr("rlmlog.adapters.workers.attempts._AFTER_PAUSE", {"outage": 0})
    replies = [Answer("fine"), Answer("fine"), Answer(status=503)]
    fleet.model.script = lambda seen: replies.pop()
    fleet.submit("outage", max_retries=0)
    fleet.submit("budget", max_total_tokens=0)
    assert "rlmlog submit --session budget" in work_here(fleet)
    assert (fleet.answers("outage"), fleet.verified("budget")[0].paused) == (["fine"], "budget")
    rlmlog("submit", "--session", "bud", "--max-total-tokens", 10**6, "--store", fleet.url)
    work_here(fleet)
    assert fleet.answers("budget") == ["fine"]


def test_a_session_that_breaks_the_workers_code_is_set_aside_with_the_error(fleet, monkeypatch):
    async def broken(*_, **__):
        raise RecursionError("too deep for planted-key-7f3a91c4")

    monkeypatch.setattr(running, "resume", broken)
    fleet.submit("a")
    reported = work_here(fleet, RLMLOG_API_KEY="planted-key-7f3a91c4")
    state, log = fleet.verified("a")
    assert state.paused == "set_aside" and "RecursionError" in log[-1].text
    assert "7f3a91c4" not in log[-1].text + reported


def test_deaths_are_forgotten_once_a_session_has_run_for_long(fleet, monkeypatch):
    def script(seen):
        wait_for(lambda: fleet.jobs()["a"][1] == 0)
        return Answer("acquitted")

    monkeypatch.setattr(workers, "ACQUITTAL_SECONDS", 0)
    fleet.model.script = script
    fleet.submit("a")
    fleet.server.sql(f"UPDATE {fleet.schema}.procrastinate_jobs SET priority = 4, queue_name = 'suspects'")
    work_here(fleet)
    assert fleet.answers("a") == ["acquitted"]


def test_sigterm_lets_short_sessions_finish_and_hands_back_the_rest_unblamed(fleet):
    draining = threading.Event()

    def script(seen):
        draining.wait(90)
        return Answer("finished", delay=600 if task_of(seen) == "long" else 0)

    fleet.model.script = script
    fleet.submit("short", "long", "unstarted")
    worker = fleet.start("--concurrency", 2, "--drain-seconds", 600)
    wait_for(lambda: len(fleet.model.requests) == 2)
    worker.terminate()
    wait_for(lambda: "Draining" in worker.log())
    draining.set()
    wait_for(lambda: "short" not in fleet.jobs())
    worker.terminate()
    assert worker.wait(60) == 0 and "Traceback" not in worker.log()
    assert fleet.jobs() == {"long": ("todo", 0, 1), "unstarted": ("todo", 0, 0)}
    fleet.model.script = lambda seen: Answer("finished")
    work_here(fleet)
    assert [fleet.answers(session) for session in ("short", "long", "unstarted")] == [["finished"]] * 3


def test_a_paused_worker_is_replaced_and_stops_its_kernel_and_the_agent_is_told_of_the_move(fleet, tmp_path):
    marker = tmp_path / "kernel"
    cell = f"import time\nx = 1\nfile = open({str(marker)!r}, 'w')\ntime.sleep(600)"

    def script(seen):
        results = [turn.text for turn in seen.messages if turn.role == "tool"]
        told = "\n".join(turn.text for turn in seen.messages)
        return Answer(told) if results[1:] else Answer(code="print('x' in dir())" if results else cell)

    fleet.model.script = script
    fleet.submit("a")
    paused = fleet.start()
    wait_for(marker.exists)
    family = psutil.Process(paused.pid).children(recursive=True)
    [kernel] = [process for process in family if str(marker) in [file.path for file in process.open_files()]]
    paused.send_signal(signal.SIGSTOP)
    assert fleet.start("--until-empty").wait(90) == 0
    head = fleet.verified("a")[0].head
    paused.send_signal(signal.SIGCONT)
    wait_for(lambda: "a: stopped here" in paused.log() and not kernel.is_running())
    [answer] = fleet.answers("a")
    assert "outcome unknown" in answer and "variables" in answer and "another machine" in answer and "False" in answer
    assert (fleet.verified("a")[0].head, fleet.jobs(), len(fleet.model.requests)) == (head, {}, 3)


def test_a_session_that_keeps_killing_its_worker_is_set_aside_and_its_neighbours_are_not(fleet):
    def killer_is_near():
        status, deaths, _ = fleet.jobs().get("killer", (None, FATAL_DEATHS, 0))
        return status == "doing" or deaths < SUSPECT_DEATHS

    def script(seen):
        if task_of(seen) == "killer":
            fleet.workers[-1].kill()
        # A neighbour never finishes while the killer runs beside it.
        wait_for(lambda: not killer_is_near())
        return Answer("innocent")

    fleet.model.script = script
    fleet.submit("before", "killer", "after")
    while (status := fleet.start("--until-empty").wait(90)) != 0:
        assert status == -signal.SIGKILL and len(fleet.workers) <= FATAL_DEATHS
    state, log = fleet.verified("killer")
    assert (state.status, log[-1].cause, len(fleet.workers)) == ("paused", "set_aside", FATAL_DEATHS + 1)
    assert f"died or hung {FATAL_DEATHS} times" in log[-1].text
    assert fleet.answers("before") == fleet.answers("after") == ["innocent"]


def test_every_answer_comes_once_though_workers_are_killed_and_paused_and_the_server_restarts(server, tmp_path):
    faults = ["kill", "pause", "restart"]
    counted = chaos(server, tmp_path, sessions=12, faults=faults, seed=8, command=HURRIED, concurrency=1)
    assert [len(times) for times in counted["takeovers"].values()] == [1, 1]
