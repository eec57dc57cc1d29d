"""`rlmlog.start`, the caller's tools, typed answers, labels and the git guard."""

import functools
import subprocess
import threading
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel

import rlmlog
from rlmlog import blocking, errors
from rlmlog.adapters.operations.functions import FunctionToolbox
from rlmlog.adapters.providers.scripted import Answer
from support import commands
from support.plays import MODEL, cell, heard, staged, wire_text

pytestmark = pytest.mark.anyio


class Report(BaseModel):
    faults: int


def options(stage):
    return {"store": stage.store, "session": "s", "model": MODEL, "base_url": stage.model.base_url}


async def test_events_and_deltas_end_with_each_stretch_of_work(tmp_path):
    script = {"main": [cell("x = 6"), "Six is stored now.", cell("await final_answer({'x': x * 7})")]}
    with staged(script, tmp_path) as stage:
        async with rlmlog.start("main", **options(stage)) as run:
            first = [item async for item in run.events()]
            assert await run.result() == "Six is stored now."
            receipt = await run.send("Go on.")
            second = [item async for item in run.events(deltas=False)]
        assert (await run.result()).value == {"x": 42}
        with pytest.raises(errors.SessionClosed):
            await run.send("Too late.")
    deltas = [item for item in first if isinstance(item, rlmlog.TextDelta)]
    seqs = [item.seq for item in first + second if item not in deltas]
    assert "".join(delta.text for delta in deltas) == "Six is stored now." and second[0].seq == receipt.seq
    assert seqs == list(range(1, len(seqs) + 1))


async def test_leaving_early_loses_nothing_and_a_cancel_fails_the_result(tmp_path):
    with staged(lambda seen: Answer("again", delay=0 if "Again" in heard(seen) else 600), tmp_path) as stage:
        async with rlmlog.start("main", **options(stage)) as run:
            pass
        with pytest.raises(errors.SessionClosed):
            await run.result()
        async with rlmlog.start(resume=True, **options(stage)) as run:
            assert run.working and (await run.cancel(reason="enough")).seq
            with pytest.raises(errors.RunFailed, match="enough"):
                await run.result()
            await run.send("Again")
            assert await run.result() == "again"


def test_the_handle_without_async(tmp_path):
    with staged({"main": ["one", "two"]}, tmp_path) as stage, blocking.start("main", **options(stage)) as run:
        assert "message" in [item.type for item in run.events()] and run.result() == "one"
        run.send("More.")
        assert run.result() == "two" and run.cancel().seq is None


async def test_the_callers_functions_run_in_the_host_and_are_recorded(tmp_path):
    threads = []

    def lookup(user: str, order: int, /, since: date | None = None, *, schema: str = "short") -> Report:
        """Find an order.

        More than the prompt needs."""
        threads.append(threading.current_thread())
        return Report(faults=order + (since.day if since else 0) + len(user))

    async def broken():
        raise KeyError("gone")

    calls = ["(await lookup(7, since='2027-01-02')).faults", "await lookup('x')", "await broken()", "await odd()"]
    tools = {"lookup": functools.partial(lookup, "u"), "broken": broken, "odd": lambda: object()}
    with staged({"main": [*map(cell, calls), "done"]}, tmp_path) as stage:
        await stage.run(tools=tools)
    good, invalid, failed, odd = await stage.results()
    assert good.strip() == "10" and "order: Input should be" in invalid and "KeyError: 'gone'" in failed
    assert "odd ran, but" in odd and len(threads) == 1 and threads[0] is not threading.current_thread()
    prompt = wire_text(stage.model.requests[0])
    assert "`await lookup(order=<integer>, since=<optional string or null>" in prompt and "Find an order." in prompt
    assert (await stage.events("mcp_called"))[0].body.data == {"order": 7, "since": "2027-01-02"}
    assert [event.outcome for event in await stage.events("mcp_returned")] == ["ok", "error", "error", "unknown"]


async def test_what_a_partial_has_bound_is_not_the_models_to_change():
    def orders(user: str, **filters):
        return [user, filters]

    toolbox = FunctionToolbox([functools.partial(orders, user="u1")])
    assert await toolbox.call("", "orders", {"year": 2027}) == ["u1", {"year": 2027}]
    with pytest.raises(errors.InvalidInput, match="takes no user"):
        await toolbox.call("", "orders", {"user": "u2"})


def takes_a_thread(thread: threading.Thread): ...


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"tools": [lambda: 1]}, "plain name"),
        ({"tools": ["lookup"]}, "must be a function"),
        ({"tools": heard}, "a list of functions"),
        ({"tools": [heard, heard]}, "two tools"),
        ({"tools": [takes_a_thread]}, "cannot be given as JSON"),
        ({"returns": threading.Thread}, "pydantic"),
        ({"approve": "yes"}, "approve must be"),
        ({"labels": {"user": 7}}, "label user"),
    ],
)
async def test_a_bad_argument_is_refused_before_anything_is_written(tmp_path, given, problem):
    with pytest.raises(errors.InvalidInput, match=problem):
        await rlmlog.run("main", store=tmp_path / "store", model=MODEL, **given)
    assert not (tmp_path / "store").exists()


async def test_an_answer_is_repaired_until_it_has_the_type(tmp_path):
    script = {"main": ["Three faults.", cell("await final_answer({'faults': 'many'})"), '```json\n{"faults": 3}\n```']}
    with staged(script, tmp_path) as stage:
        assert (await stage.run(returns=Report)).value == Report(faults=3)
        assert (await stage.resume(returns=Report)).value == Report(faults=3)
        with pytest.raises(errors.RunFailed, match="does not fit"):
            await stage.resume(returns=Literal["yes"])
    last = stage.model.requests[-1]
    assert heard(last).count("does not fit") == 2 and "JSON Schema" in wire_text(last)


async def test_repair_is_bounded_and_a_word_needs_no_quotes(tmp_path):
    with staged({"main": ["perhaps"] * 3 + ["yes"]}, tmp_path) as stage:
        with pytest.raises(errors.RunFailed) as failure:
            await stage.run(returns=Literal["yes", "no"])
        assert (failure.value.cause, len(stage.model.requests)) == ("invalid", 3)
        assert (await stage.resume("Try again.", returns=Literal["yes", "no"])).value == "yes"


@pytest.fixture
def git(tmp_path):
    def run(*words):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        subprocess.run(["git", *identity, *words], cwd=tmp_path / "shop", check=True, capture_output=True)

    (tmp_path / "shop").mkdir()
    run("init", "-b", "trunk")
    run("commit", "--allow-empty", "-m", "the start")
    return run


async def test_runs_are_labelled_and_no_label_reaches_a_model(tmp_path, git):
    git("worktree", "add", "-b", "fix/refunds", "../linked")
    with staged({}, tmp_path) as stage:
        own = {"source": "rlmlog", "project": "shop", "branch": "fix/refunds", "user": "user-31"}
        assert (await stage.run(cwd=tmp_path / "linked", labels={"user": "user-31"})).state.settings.labels == own
        git("-C", "../linked", "switch", "-c", "next-step")
        assert (await stage.resume("More.")).state.settings.labels == own | {"branch": "next-step"}
        commands.rlmlog("redact", "s", "--text", "next-step", "--store", stage.store)
        assert (await stage.resume("More.")).state.settings.labels == own | {"branch": "[redacted]"}
        git("-C", "../linked", "switch", "--detach")
        assert "branch" not in (await stage.resume("More.")).state.settings.labels
        commands.rlmlog("resume", "s", "--label", "branch=my-own", "--store", stage.store)
        git("-C", "../linked", "switch", "fix/refunds")
        assert (await stage.resume("More.")).state.settings.labels == own | {"branch": "my-own"}
    sent = "".join(map(wire_text, stage.model.requests))
    assert [value for value in ("shop", "fix/refunds", "user-31", "my-own", "next-step") if value in sent] == []


async def test_without_allow_git_cells_see_only_the_current_branch(tmp_path, git):
    git("switch", "-c", "solved")
    git("commit", "--allow-empty", "-m", "the solution")
    git("switch", "trunk")
    refused = ["log --all", "-C . show solved", "log trunk..solved", "branch -a", "reflog", "clone . /tmp/none"]
    git("config", "alias.everything", "log --all")
    git("branch", "--set-upstream-to", "solved")
    refused += ["everything", "merge", "restore -ssolved .", "log --stdin", "grep word solved"]
    allowed = ["log --format=%s HEAD", "status -sb", "grep solved", "log --grep solved", "log --author=solved"]
    code = "\n".join(f"!git {words}" for words in [*refused, *allowed])
    with staged({"main": [cell(code), "done"]}, tmp_path) as stage:
        await stage.run(cwd=tmp_path / "shop", allow_git=False)
    (output,) = await stage.results()
    assert output.count("is not allowed") == len(refused) and "the solution" not in output
    assert "the start" in output and "## trunk" in output
