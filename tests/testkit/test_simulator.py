from collections import Counter

import pytest
from hypothesis import given, settings

from rlmlog import errors
from rlmlog.runtime.agents import host_calls
from rlmlog.testkit import strategies
from rlmlog.testkit.plans import Crash, Plan, plan_for
from rlmlog.testkit.simulator import simulate


def kind_of(event):
    details = (getattr(event, name, None) for name in ("status", "outcome", "cause", "kind", "purpose"))
    return {event.type, *(f"{event.type} {detail}" for detail in details if detail)}


def test_a_seeded_slice_breaks_nothing_and_reaches_every_part_of_a_life():
    seen, depths = Counter(), set()
    for seed in range(250):
        plan = plan_for(seed)
        crashes, violation, history = simulate(plan)
        assert violation is None, f"rlmlog fuzz --seed {seed} --runs 1"
        assert 1 <= crashes == len(plan.crashes) <= 10
        if plan.workload == "run":
            seen.update(kind for event in history.events for kind in kind_of(event))
            seen.update("torn" for event in history.events if getattr(event, "torn_bytes", 0))
            seen.update(f"command {event.type}" for event in history.events if event.key)
            recoveries = [event.seq for event in history.events if event.type == "recovered"]
            allowed = [event for event in history.events if getattr(event, "outcome", None) == "allowed"]
            seen.update(
                "a wait that outlasts a crash" for e in allowed for seq in recoveries if e.request < seq < e.seq
            )
            depths.update(agent.depth for agent in history.state.agents.values())
    wanted = {"torn", "compacted", "passivated", "hydrated", "tombstone", "resumed", "message_undeliverable"}
    wanted |= {f"mcp_returned {outcome}" for outcome in ("ok", "error", "unknown")}
    wanted |= {f"paused {cause}" for cause in ("budget", "quota", "outage", "key")}
    wanted |= {f"message_sent {kind}" for kind in ("message", "completed", "failed", "cancelled", "undeliverable")}
    wanted |= {f"call_ended {end}" for end in ("failed", "interrupted", "cancelled", "model_call", "llm_query")}
    wanted |= {f"tool_result {outcome}" for outcome in ("ok", "error", "timeout", "unknown", "cancelled")}
    wanted |= {f"approval_decided {outcome}" for outcome in ("allowed", "denied", "withdrawn")}
    wanted |= {"command message_sent", "command approval_decided", "a wait that outlasts a crash"}
    assert (wanted - seen.keys(), depths) == (set(), {0, 1, 2, 3})


@pytest.mark.parametrize("workload", ["run", "embedded"])
@pytest.mark.parametrize("fault", ["kill", "power", "ENOSPC", "EIO"])
def test_a_fault_at_each_disk_operation_in_turn_breaks_nothing(workload, fault):
    for at in range(70):
        crash = Crash(at, fault == "power") if fault.islower() else Crash(at + 20, True, fault, error_at=at)
        plan = Plan(3, workload, size=5, crashes=(crash,))
        assert simulate(plan).violation is None, plan.as_text()


def test_a_crash_at_each_operation_of_a_recovery_breaks_nothing():
    for first in range(20, 28):
        for second in range(14):
            plan = Plan(5, size=3, crashes=(Crash(first, power=first % 3 == 0), Crash(second, power=True)))
            assert simulate(plan).violation is None, plan.as_text()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(strategies.plans())
def test_any_plan_replays_to_the_same_log(plan):
    first, again = simulate(plan), simulate(Plan.from_text(plan.as_text()))
    assert first.violation is None
    assert first.history == again.history


def test_a_users_invariant_is_checked_after_each_crash_and_named_when_it_fails():
    lengths = []

    def nothing_is_recovered(history):
        assert all(event.type != "recovered" for event in history.events), "a recovery"

    plan = Plan(1, crashes=(Crash(30), Crash(30), Crash(31)))
    assert simulate(plan, [lambda history: lengths.append(len(history.events))]).violation is None
    assert len(set(lengths)) == 4
    assert str(simulate(plan, [nothing_is_recovered]).violation).startswith("nothing_is_recovered: AssertionError: a r")


@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
def test_a_spawn_whose_write_fails_raises_in_the_cell_and_starts_no_child(error, monkeypatch):
    real, refusals = host_calls.HostCalls.__call__, []

    async def fail_the_first_spawn(host, method, arguments):
        if method != "spawn" or refusals:
            return await real(host, method, arguments)
        await host._journal.sync()
        disk = host._journal.store.disk
        disk.crash = Crash(disk.operations + 60, error=error, error_at=disk.operations + 1)
        refusals.append(None)
        try:
            return await real(host, method, {**arguments, "options": {"name": "unborn"}})
        except errors.StoreError as refusal:
            refusals[0] = refusal
            raise

    monkeypatch.setattr(host_calls.HostCalls, "__call__", fail_the_first_spawn)
    _, violation, history = simulate(Plan(1, size=8, crashes=(Crash(5000),)))
    assert violation is None and "cannot write" in str(refusals[0])
    assert "unborn" not in [agent.name for agent in history.state.agents.values()]
