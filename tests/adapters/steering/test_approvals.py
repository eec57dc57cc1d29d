"""Cells and tool calls that wait for a yes or no."""

import asyncio
import subprocess

import pytest

import rlmlog
from rlmlog import Decision, errors, open_store
from rlmlog.adapters.kernel import call_server
from rlmlog.adapters.kernel.call_server import CallServer
from support import commands
from support.plays import MODEL, cell, staged
from support.steering import hosted, logged, until

pytestmark = pytest.mark.anyio


async def decisions(stage):
    return [(event.outcome, event.body.name) for event in await stage.events("approval_decided")]


async def test_each_cell_and_tool_call_waits_and_the_wait_is_off_the_cells_clock(tmp_path, monkeypatch):
    refunds, asked, servers, own_time = [], [], [], CallServer.own_time
    monkeypatch.setattr(CallServer, "own_time", lambda server: servers.append(server) or own_time(server))

    def refund(amount: int):
        refunds.append(amount)

    async def approve(request):
        asked.append(request.code or (request.tool, request.arguments))
        if request.tool:
            before = own_time(servers[-1])
            await asyncio.sleep(0.001)
            assert own_time(servers[-1]) == before
        is_fine = "evil" not in (request.code or "") and request.arguments != {"amount": 900}
        return Decision(is_fine, "too risky", by="ann")

    cells = ["open('evil', 'w')", "await refund(5); await refund('900')"]
    with staged({"main": [*map(cell, cells), "done"]}, tmp_path) as stage:
        await stage.run(tools=[refund], approve=approve)
    assert asked == [*cells, ("refund", {"amount": 5}), ("refund", {"amount": 900})]
    assert refunds == [5] and not (tmp_path / "evil").exists()
    assert all("did not allow it: too risky" in result for result in await stage.results())
    assert await decisions(stage) == [(outcome, "ann") for outcome in ("denied", "allowed", "allowed", "denied")]
    assert (await stage.events("mcp_called"))[0].approval == (await stage.events("approval_requested"))[2].seq


async def test_a_wait_in_the_background_does_not_stop_the_clock_of_a_cell_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(call_server, "PROBE_SECONDS", 0.05)

    async def approve(request):
        if request.tool:
            await (asyncio.Event().wait() if request.arguments["amount"] else asyncio.sleep(1.2))
        return True

    def refund(amount: int):
        return "refunded"

    start = "task = asyncio.create_task(refund({})); await asyncio.sleep(0.01)\n"
    cells = [start.format(0), "print(await task)", start.format(1) + "import time; time.sleep(999)"]
    with staged({"main": [*map(cell, cells), cell(start.format(2)), "done", "done"]}, tmp_path) as stage:
        await stage.run(tools=[refund], approve=approve, cell_timeout_seconds=0.8)
    assert [event.outcome for event in await stage.events("tool_result")] == ["ok", "ok", "timeout", "ok"]
    assert "asyncio tasks of refund (1)" in stage.model.requests[-1].messages[-1].text


async def test_an_approver_that_fails_allows_nothing_and_the_request_goes_on_waiting(tmp_path):
    with staged({"main": [cell("print('ran')"), "done"]}, tmp_path) as stage:
        with pytest.raises(errors.InvalidInput, match="must return True"):
            await stage.run(approve=lambda _: "no")
        with pytest.raises(ZeroDivisionError):
            await stage.resume(approve=lambda _: 1 / 0)
        assert await stage.results() == [] and await decisions(stage) == []
        assert await stage.resume(approve=False) == "done"
    assert len(await stage.events("approval_requested")) == 1 and await decisions(stage) == [("withdrawn", "")]


async def test_a_cancel_withdraws_the_question(tmp_path):
    asked, dropped = asyncio.Event(), asyncio.Event()

    async def undecided(_):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            dropped.set()

    with staged({"main": cell("1")}, tmp_path) as stage:
        options = {"store": stage.store, "session": "s", "model": MODEL, "base_url": stage.model.base_url}
        async with rlmlog.start("main", approve=undecided, **options) as run:
            await asked.wait()
            (request,) = await run.approvals()
            await run.cancel()
            await dropped.wait()
            with pytest.raises(errors.NotAllowed, match="does not wait"):
                await run.decide(request.seq, True)
    assert await decisions(stage) == [("withdrawn", "")] and await stage.events("cell_started") == []


async def test_a_wait_survives_a_kill_and_is_decided_from_another_process(tmp_path):
    with staged(
        {"main": [cell("print('one')"), cell("print('two')"), cell("print('three')"), "done"]}, tmp_path
    ) as stage:
        with hosted(stage, "run", "main", "--session", "s", "--approve"):
            until(lambda: logged(stage, "approval_requested"))
        async with open_store(stage.store) as store:
            (first,) = await rlmlog.approvals(store, "s")
            assert first.code == "print('one')"
            done = commands.rlmlog("approve", "s", first.seq, "--by", "ann", "--store", stage.store)
            assert f"rlmlog resume s --store {stage.store}" in done.stderr
            with hosted(stage, "resume", "s", stdin=subprocess.PIPE) as host:
                until(lambda: len(logged(stage, "approval_requested")) == 2)
                (second,) = await rlmlog.approvals(store, "s")
                assert (await rlmlog.decide(store, "s", second.seq, False, by="bob")).live
                until(lambda: len(logged(stage, "approval_requested")) == 3)
                assert host.communicate("yes, but\nn not now\n")[0] == "done\n"
    one, two, three = await stage.results()
    assert one.strip() == "one" and two.startswith("Not run") and three.endswith("not now")
    assert (await decisions(stage))[:2] == [("allowed", "ann"), ("denied", "bob")]


async def test_a_yes_is_not_for_a_fork_or_for_erased_code_and_no_variable_lifts_approvals(tmp_path, monkeypatch):
    with staged({"main": [cell("print('acme')"), "done"]}, tmp_path) as stage:
        with pytest.raises(ZeroDivisionError):
            await stage.run(approve=lambda _: 1 / 0)
        async with open_store(stage.store) as store:
            (request,) = await rlmlog.approvals(store, "s")
            await rlmlog.decide(store, "s", request.seq, True)
            assert [tool.approval for tool in (await rlmlog.fork(store, "s", "f")).root.open_tools.values()] == [0]
            await rlmlog.redact(store, "s", text="acme")
            monkeypatch.setenv("RLMLOG_APPROVE", "false")
            async with rlmlog.start(store=store, session="s", resume=True, base_url=stage.model.base_url) as run:
                asked = await anext(
                    one async for one in run.events() if one.type in ("approval_requested", "cell_started")
                )
                assert (asked.type, (await run.approvals())[0].code) == ("approval_requested", "print('[redacted]')")
