"""Each bug is put into the production code alone, and the kit must name the invariant that it breaks."""

import asyncio
import contextlib

import msgspec
import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from rlmlog.core import events
from rlmlog.core.format import lines
from rlmlog.core.rules import accounting, compaction, lifecycle, messaging, recovery
from rlmlog.core.state import RuleState
from rlmlog.core.usage import NOTHING
from rlmlog.projections import context_tree, fold
from rlmlog.runtime.agents import cell_runner, steering
from rlmlog.runtime.agents.supervisor import Supervisor
from rlmlog.runtime.log import replay, tails
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.disk import Disk
from rlmlog.stores.jsonl import line_file
from rlmlog.stores.jsonl import store as jsonl_store
from rlmlog.stores.jsonl.writer import JsonlWriter
from rlmlog.testkit.machine import SessionMachine
from rlmlog.testkit.plans import Crash, Plan, plan_for
from rlmlog.testkit.simulator import shrink, simulate
from rlmlog.testkit.violations import Violation

BUGS = {}


def breaks(*invariants, plans=plan_for):
    return lambda plant: BUGS.setdefault(plant.__name__, (plant, invariants, plans))[0]


def two_early_crashes(seed):
    """For a bug that the usual plans take thousands of seeds to reach."""
    return Plan(seed, "embedded", size=1, crashes=(Crash(6 + seed % 5), Crash(5 + seed % 4, power=True)))


def rewrite(patch, module, rule, change):
    """Each event of the rule is replaced by those that `change` gives for it."""
    real = getattr(module, rule)
    patch.setattr(module, rule, lambda *args, **more: (new for old in real(*args, **more) for new in change(old)))


def without(kind):
    return lambda event: [] if isinstance(event, kind) else [event]


def doubled(kind):
    return lambda event: [event, event.__copy__()] if isinstance(event, kind) else [event]


@breaks("durable", "readable")
def no_fsync(patch):
    real = JsonlWriter._sync
    patch.setattr(JsonlWriter, "_sync", lambda writer: writer._entries_synced or real(writer))


@breaks("durable")
def no_directory_fsync(patch):
    patch.setattr(Disk, "sync_entry", lambda disk, path: None)


@breaks("durable")
def no_fsync_above_the_store(patch):
    patch.setattr(Disk, "_make_synced_directory", Disk.make_directories)


@breaks("durable")
def acknowledging_early(patch):
    async def commit(journal, *rules, key=None):
        return journal.stage(*rules, key=key)

    patch.setattr(Journal, "commit", commit)


@breaks("durable", "readable")
def a_short_write_taken_for_whole(patch):
    def write_all(disk, fd, offset, data):
        disk.truncate(fd, max(disk.stat(fd).size, offset + len(data)))
        disk.write(fd, offset, data)

    patch.setattr(Disk, "write_all", write_all)


@breaks("durable", "readable")
def trusting_the_cache_after_a_failed_fsync(patch):
    patch.setattr(JsonlWriter, "_rewrite_last_group", lambda writer: None)


@breaks("durable", "readable", plans=two_early_crashes)
def zeros_joined_to_the_last_event(patch):
    patch.setattr(line_file, "_parted", lambda found: found)


@breaks("durable", "readable")
def appending_after_a_torn_tail(patch):
    async def set_aside(writer, after):
        return "nowhere", 0

    patch.setattr(JsonlWriter, "set_aside", set_aside)


@breaks("atomic", "notices")
def a_split_commit(patch):
    real = lines.seal
    patch.setattr(lines, "seal", lambda *parts, more, synced: real(*parts, more=False, synced=synced))


@breaks("accounts")
def a_doubled_attribution(patch):
    rewrite(patch, accounting, "charge", doubled(events.UsageAttributed))


@breaks("accounts")
def an_interrupted_call_counted_as_free(patch):
    patch.setattr(recovery, "CUT_OFF", NOTHING)


@breaks("accounts")
def spend_deleted_with_its_agent(patch):
    def forget(state, event):
        state.agents[event.agent].spend = []

    patch.setitem(fold._FOLDS, events.Tombstone, (*fold._FOLDS[events.Tombstone], forget))


@breaks("notices", "ends")
def a_lost_notice(patch):
    patch.setattr(messaging, "notify", lambda *args, **more: iter(()))


@breaks("mail", "requests")
def a_message_delivered_twice(patch):
    folds = fold._FOLDS[events.MessageDelivered]
    patch.setitem(fold._FOLDS, events.MessageDelivered, (*folds, folds[-1]))


@breaks("cancel")
def a_cancel_that_misses_descendants(patch):
    patch.setattr(RuleState, "subtree", lambda facts, agent: iter([agent]))


@breaks("cancel")
def a_cancelled_agent_woken_by_mail(patch):
    patch.setattr(lifecycle, "accepts_mail", lambda agent, relation: not agent.gone)


@breaks("requests")
def a_compaction_that_parts_a_call_from_its_result(patch):
    patch.setattr(compaction, "safe_cut", lambda turns, wanted: max(wanted, 0))


@breaks("cells", "requests", "errors")
def an_interrupted_cell_run_again(patch):
    rewrite(patch, recovery, "recover", without(events.ToolResult | events.Recovered))


@breaks("idempotent")
def a_recovery_that_always_writes(patch):
    real = recovery.recover

    def recover(facts):
        yield from real(facts)
        if facts.seq:
            yield events.Recovered(agent=events.ROOT)

    patch.setattr(recovery, "recover", recover)


@breaks("snapshots")
def a_snapshot_that_forgets_a_field(patch):
    real = replay.SNAPSHOTS.unpack

    def unpack(cache):
        if state := real(cache):
            state.first_prompt = None
        return state

    patch.setattr(replay.SNAPSHOTS, "unpack", unpack)


@breaks("ends")
def children_not_resumed_after_a_crash(patch):
    real = Supervisor._consider

    def consider(supervisor, agent):
        if not (agent.parent and agent.status == "running"):
            real(supervisor, agent)

    patch.setattr(Supervisor, "_consider", consider)


@breaks("ends")
def a_close_that_waits_for_ever(patch):
    async def close(supervisor):
        await asyncio.Event().wait()

    patch.setattr(Supervisor, "close", close)


@breaks("losses")
def caches_that_are_no_evidence(patch):
    patch.setattr(tails, "unpack_any_version", lambda cache, kind: None)


@breaks("losses")
def a_loss_that_the_next_writer_forgets(patch):
    patch.setattr(tails, "record_loss", lambda state, what: iter(()))


@breaks("displaced")
def a_writer_that_never_looks_at_its_file(patch):
    patch.setattr(JsonlWriter, "_require_unchanged", lambda writer: writer._disk.stat(writer._fd))


@breaks("leftovers")
def remains_that_are_not_listed(patch):
    patch.setattr(jsonl_store, "has_remains", lambda names: False)


@breaks("readers")
def a_listing_that_tidies_up(patch):
    def summary(store, session, log):
        with contextlib.suppress(OSError):
            if not (found := real(store, session, log)) and log.size:
                store.disk.write_file(store.file(session, "snapshot.cache"), b"stale")
            return found

    real = jsonl_store.JsonlStore.summary
    patch.setattr(jsonl_store.JsonlStore, "summary", summary)


@breaks("approvals")
def a_cell_that_does_not_wait_for_approval(patch):
    async def always(*_):
        return True

    patch.setattr(cell_runner, "cell_may_run", always)


@breaks("commands")
def a_sender_that_repeats_without_looking(patch):
    async def blindly(store, session, command, key, secrets, clock):
        async with await Journal.open(store, session, clock=clock) as journal:
            await journal.commit(command.rule(journal.state), key=key)

    async def forgetful(store, session):
        return msgspec.structs.replace(await replay(store, session), keys={})

    replay = steering.replay
    patch.setattr(steering, "replay", forgetful)
    patch.setattr(steering, "_commit_here", blindly)


def first_violation(plans=plan_for):
    for plan in map(plans, range(3000)):
        if violation := simulate(plan).violation:
            return plan, violation
    pytest.fail("no seed finds the bug")


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_catches(bug, monkeypatch):
    plant, invariants, plans = BUGS[bug]
    with monkeypatch.context() as patch:
        plant(patch)
        plan, violation = first_violation(plans)
        assert violation.invariant in invariants, violation
        assert str(simulate(plan).violation) == str(violation)
    assert simulate(plan).violation is None


def test_a_failure_shrinks_to_a_plan_that_needs_the_bug(monkeypatch):
    with monkeypatch.context() as patch:
        no_directory_fsync(patch)
        plan, violation = first_violation()
        small = shrink(plan, violation.invariant)
        assert simulate(small).violation.invariant == violation.invariant
    assert (small.size, len(small.crashes) <= 1, small.mishaps) == (0, True, False)
    assert simulate(small).violation is None


def a_correction_that_is_not_folded(patch):
    folds = fold._FOLDS[events.UsageCorrected]
    patch.setitem(fold._FOLDS, events.UsageCorrected, tuple(set(folds) - {context_tree.corrected}))


@pytest.mark.parametrize("plant", [a_correction_that_is_not_folded, a_doubled_attribution, a_lost_notice, no_fsync])
def test_the_state_machine_catches(plant, monkeypatch):
    plant(monkeypatch)
    search = settings(max_examples=300, phases=[Phase.generate], derandomize=True, report_multiple_bugs=False)
    with pytest.raises(Violation):
        run_state_machine_as_test(SessionMachine, settings=settings(search, deadline=None))
