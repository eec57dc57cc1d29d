"""Fuzzing a user's own program."""

import asyncio
import contextlib
import itertools
import json
import shlex
import sys
import uuid
from pathlib import Path

import pytest

from rlmlog import Session, ToolCall, Usage, errors
from rlmlog.testkit.apps import assert_recovers, fuzz_app
from support.commands import rlmlog as command

pytestmark = pytest.mark.anyio
EXAMPLE = (Path(__file__).parents[2] / "examples/payment_agent.py").read_text()
STEP = 'await session.step(f"charge {call.id}", charge, session_id, cents)'


def fuzz(directory, source, *arguments, status):
    (directory / "shop.py").write_text(source)
    return command("fuzz", "--app", "shop:checkout", "--json", *arguments, cwd=directory, status=status)


def test_the_payment_agent_passes_with_its_step(tmp_path):
    report = json.loads(fuzz(tmp_path, EXAMPLE, status=0).stdout)
    assert (report["crashes"], report["violations"], len(report["stopped"]), report["unsteady"]) == (14, 0, 1, [])


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [(STEP, "charge(session_id, cents)", "receipt 2"), ("replay=True", "", "repeats work: 3 paid calls")],
)
def test_it_fails_without_its_step_or_its_replay_and_the_command_reproduces_that(tmp_path, old, new, problem):
    assert old in EXAMPLE
    failures = json.loads(fuzz(tmp_path, EXAMPLE.replace(old, new), status=1).stdout)["failures"]
    failure = next(one for one in failures if problem in one["problem"])
    again = command(*shlex.split(failure["reproduce"])[1:], cwd=tmp_path, status=1)
    assert failure["problem"] in again.stderr and "crashes 1," in again.stdout


def keyed_script(key):
    async def app(store, session_id):
        async with Session.open(store, session_id) as session:
            await session.record("root", "user", f"Refund {session_id}", key=key("ask"))
            calls = [ToolCall("c1", "delegate")]
            await session.record("root", "assistant", "", tool_calls=calls, usage=Usage(9, 1), key=key("plan"))
            for round in "12":
                child = await session.spawn("root", "Refund it", name="clerk", tool_call="c1", key=key(f"spawn{round}"))
                await session.finish(child.id, "Done", key=key(f"finish{round}"))
                await session.passivate(child.id, key=key(f"rest{round}"))
                await session.delete("clerk", key=key(f"delete{round}"))
            await session.tool_result("root", "c1", "Refunded", key=key("result"))
            await session.receive("root", key=key("mail"))
            await session.compact("root", "It was refunded.", keep=3, key=key("compact"))
            await session.finish("root", "Refunded.", key=key("end"))
            return (await session.tree()).total

    return app


async def test_a_script_with_a_key_on_every_call_survives_every_crash():
    report = await assert_recovers(keyed_script(str))
    assert (report.crashes, report.stopped, report.unsteady) == (30, [], [])


async def test_one_without_keys_does_not():
    with pytest.raises(AssertionError, match=r'(?s)crash after commit 3 \(message\): it repeats work.*crash="after:3"'):
        await assert_recovers(keyed_script(lambda _: None))


async def test_random_words_are_not_compared_but_a_step_with_a_random_name_is_caught():
    def app(name):
        async def run(store, session_id):
            async with Session.open(store, session_id) as session:
                receipt = await session.step(name(), lambda: uuid.uuid4().hex, retry=True)
                await session.record("root", "user", receipt, key=receipt)
                return receipt

        return run

    report = await fuzz_app(app(lambda: "pay"))
    assert (report.failures, report.unsteady) == ([], ["the result", "some words of root"])
    assert "2 steps" in (await fuzz_app(app(lambda: uuid.uuid4().hex))).failures[0].problem


async def test_an_app_that_cannot_be_fuzzed_is_told_why():
    async def idle(store, session_id):
        pass

    for app, crash, why in [
        (idle, None, "wrote nothing"),
        (len, None, "without any crash"),
        (keyed_script(str), "after:99", "no commit 99"),
    ]:
        with pytest.raises(errors.InvalidInput, match=why):
            await fuzz_app(app, crash=crash)


async def mails_twice(session, is_new):
    await session.send(None, "root", "Hello")


async def skips_its_spend(session, is_new):
    if is_new:
        await session.spend("root", Usage(5))


async def skips_its_end(session, is_new):
    if is_new:
        await session.finish("root")


async def exits(session, is_new):
    if not is_new:
        sys.exit(0)


async def is_cancelled(session, is_new):
    if not is_new:
        raise asyncio.CancelledError


async def returns_a_shared_list(session, is_new, shared=[]):  # noqa: B006
    shared[:] = [is_new]
    return shared


@pytest.mark.parametrize(
    ("rest", "problem"),
    [
        (mails_twice, "the unread mail of root"),
        (skips_its_spend, "it skips work: 0 paid calls"),
        (skips_its_end, "root ends as running, where a clean run leaves it done"),
        (exits, f"raised SystemExit(0) at {__file__}:"),
        (is_cancelled, "raised CancelledError() at"),
        (returns_a_shared_list, "its result is [False], where a clean run gives [True]"),
    ],
)
async def test_a_fault_that_no_transcript_shows_is_reported(rest, problem):
    async def app(store, session_id):
        async with Session.open(store, session_id) as session:
            is_new = not await session.context("root")
            await session.record("root", "user", "Go", key="go")
            return await rest(session, is_new)

    assert problem in (await fuzz_app(app)).failures[0].problem


async def test_an_app_may_settle_a_step_that_was_cut_off_itself():
    async def app(store, session_id):
        async with Session.open(store, session_id) as session:
            with contextlib.suppress(errors.OutcomeUnknown):
                await session.step("pay", int)

    assert (await assert_recovers(app)).crashes == 6


@pytest.mark.parametrize(("later", "why"), [(int, "ended before their crash"), ({}.popitem, "without any crash")])
async def test_an_app_that_never_gets_to_a_crash_does_not_pass(later, why):
    runs = itertools.count()

    async def app(store, session_id):
        if next(runs) >= 2:
            return later()
        async with Session.open(store, session_id):
            return 0

    with pytest.raises(errors.InvalidInput, match=why):
        await fuzz_app(app)


@pytest.mark.parametrize("ending", ["sys.exit()", "async def checkout(*_): await asyncio.create_task(leave())"])
def test_an_exit_of_the_app_is_not_taken_for_a_pass(tmp_path, ending):
    source = f"import asyncio, sys\nasync def leave(): sys.exit()\n{ending}"
    assert "exit" in fuzz(tmp_path, source, status=2).stderr.lower()
