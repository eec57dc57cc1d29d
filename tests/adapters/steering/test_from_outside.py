"""`send`, `cancel` and liveness, from another process than the host."""

import asyncio
import json
import os
import signal
import subprocess
import threading

import pytest

import rlmlog
from rlmlog import Session, errors, open_store
from rlmlog.core.rules import lifecycle
from rlmlog.core.rules.commands import CancelCommand, SendCommand
from rlmlog.runtime.agents import steering
from rlmlog.runtime.log.journal import Journal
from rlmlog.stores.memory import MemoryStore
from support import commands, postgres
from support.machines import best_sandbox
from support.plays import MODEL, Stage, cell, heard, staged
from support.steering import hosted, logged, until

pytestmark = pytest.mark.anyio
server, pooler = postgres.server, postgres.pooler


@pytest.fixture(params=["jsonl", "sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("server").url(postgres.new_schema())
    return f"{request.param}:{tmp_path}/store"


@pytest.fixture
async def store(location):
    async with open_store(location) as opened:
        async with await Journal.open(opened, "s") as journal:
            await journal.commit(journal.begin("run", {"model": MODEL}), SendCommand("main").rule(journal.state))
        yield opened


async def mail(store):
    return [event.text async for event in rlmlog.events(store, "s") if event.type == "message_sent"][1:]


async def posted(store):
    while not (posts := await store.operator_channel.posts("s")):
        await asyncio.sleep(0.01)
    return posts


async def test_another_process_mails_the_root_and_cancels_one_child(location, tmp_path):
    released = threading.Event()
    script = {
        "main": [cell("await rlm('hang', name='stuck'); await rlm('work', name='busy')"), lambda seen: heard(seen)],
        "hang": lambda _: cell("", delay=600),
        "work": lambda _: released.wait() and "worked",
    }
    with staged(script, tmp_path) as local, hosted(stage := Stage(local.model, tmp_path, location)) as host:
        until(lambda: stage.requests("hang") and stage.requests("work"))
        assert commands.rlmlog_json("tree", "s", "--store", location)["live"] is True
        async with open_store(location) as store:
            receipt = await rlmlog.send(store, "s", "Use metric units.")
            assert receipt.live and (await stage.events())[receipt.seq - 1].text == "Use metric units."
            with pytest.raises(errors.UnknownAgent):
                await rlmlog.send(store, "s", "Hello?", to="nobody")
            assert commands.rlmlog_json("cancel", "s", "stuck", "--reason", "no need", "--store", location)["live"]
            assert (await rlmlog.cancel(store, "s", "stuck")).seq is None
            released.set()
            answer = host.communicate()[0]
            assert await store.live(["s"]) == set() and await store.operator_channel.posts("s") == {}
    assert host.returncode == 0 and answer.count("Use metric units.") == 1 and "no need" in answer
    assert [child.status for child in (await stage.state()).registry("root")] == ["cancelled", "done"]


@pytest.mark.parametrize("has_committed", [False, True])
async def test_a_command_lands_once_if_the_host_goes_while_it_is_posted(store, location, has_committed):
    async with open_store(location) as hosts, await Journal.open(hosts, "s") as journal:
        sending = asyncio.create_task(rlmlog.send(store, "s", "Once."))
        (data,) = (await posted(hosts)).values()
        if has_committed:
            await journal.commit(SendCommand("Once.").rule(journal.state), key=json.loads(data)["key"])
    assert (await sending).seq and await mail(store) == ["Once."]
    assert await store.operator_channel.posts("s") == {}


async def test_many_senders_each_land_once_with_or_without_a_host(store, location):
    texts = [f"Number {number} \ud800" for number in range(8)]
    await asyncio.gather(*(rlmlog.send(store, "s", text) for text in texts[:3]))
    async with open_store(location) as hosts, await Journal.open(hosts, "s") as journal:
        stale = json.dumps({"key": "old", "command": {"type": "cancel"}}).encode()
        await hosts.operator_channel.post("s", "0" * 32, stale)
        serving = asyncio.create_task(steering.serve(journal, lambda *_: None))
        receipts = await asyncio.gather(*(rlmlog.send(store, "s", text, key=text[:8]) for text in texts[3:] * 2))
        serving.cancel()
        assert receipts[:5] == receipts[5:] and journal.state.root.working
    assert sorted(await mail(store)) == texts
    with pytest.raises(errors.InvalidInput, match="different call"):
        await rlmlog.send(store, "s", "Something else", key="Number 3")


async def test_a_host_behind_a_pooler_is_reached(pooler):
    location = pooler.url(postgres.new_schema())
    async with open_store(location) as hosts, open_store(location) as store, await Journal.open(hosts, "s") as journal:
        await journal.commit(journal.begin("run", {"model": MODEL}))
        serving = asyncio.create_task(steering.serve(journal, lambda *_: None))
        assert [(await rlmlog.send(store, "s", text)).live for text in "ab"] == [True, True]
        serving.cancel()


@pytest.mark.parametrize("erasure", ["redact", "remove"])
async def test_what_a_killed_sender_left_does_not_outlive_an_erasure(store, tmp_path, erasure):
    await store.operator_channel.post("s", "a" * 32, b"the card is 4111 1111")
    await (rlmlog.redact(store, "s", text="4111 1111") if erasure == "redact" else rlmlog.remove(store, "s"))
    assert await store.operator_channel.posts("s") == {}
    assert [file for file in tmp_path.rglob("*") if file.is_file() and b"4111" in file.read_bytes()] == []
    if hasattr(store, "schema"):
        assert await store.database.query("SELECT pg_relation_size('@.rlmlog_posts')") == [(0,)]


async def test_a_holder_that_takes_no_commands_and_bad_input_are_clear_errors(store):
    async with await store.writer("s"):
        with pytest.raises(errors.SessionLocked, match="give the key k1"):
            await rlmlog.send(store, "s", "Anyone?", key="k1", wait=0.05)
    assert await store.operator_channel.posts("s") == {} and await mail(store) == []
    await (await Session.open(store, "embedded")).close()
    for session, text, error in [("s", " ", "empty"), ("s", 7, "a str"), ("embedded", "Hi", "its own agent")]:
        with pytest.raises(errors.InvalidInput, match=error):
            await rlmlog.send(store, session, text)
    with pytest.raises(errors.SessionNotFound):
        await rlmlog.cancel(store, "absent")
    assert sorted(await store.sessions()) == ["embedded", "s"]


async def test_asking_who_is_live_turns_no_writer_away(store, location):
    many = [f"other-{number}" for number in range(100_000)]
    async with open_store(location) as other:
        async with await other.writer("s"), await other.writer("other-77"), await other.writer("unasked"):
            assert await store.live(["s", *many]) == {"s", "other-77"}
            assert await store.live(["s", "absent"]) == {"s"}

        async def ask_for_ever():
            while True:
                await store.live(["s", *many[:300]])

        asking = asyncio.create_task(ask_for_ever())
        for _ in range(30):
            await (await other.writer("s")).close()
            await asyncio.sleep(0)
        asking.cancel()
    assert await store.live(["s", *many]) == set()


def test_a_killed_host_is_not_live_and_mail_waits_for_the_resume(tmp_path):
    with staged({"main": lambda seen: "heard" if "Go on." in heard(seen) else cell("", delay=600)}, tmp_path) as stage:
        with hosted(stage) as host:
            until(lambda: stage.requests("main"))
            command = [*commands.COMMAND, "tree", "s", "--follow", "--store", stage.store]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
                assert any("It is live" in line for line in follower.stdout)
                host.send_signal(signal.SIGKILL)
                assert "It is not live" in follower.stdout.read()
        assert "rlmlog resume s" in commands.rlmlog("send", "s", "Go on.", "--store", stage.store).stderr
        assert asyncio.run(stage.resume()) == "heard"
        assert [event.type for event in logged(stage)].count("recovered") == 1


async def test_a_store_without_a_channel_is_reached_through_its_own_object(tmp_path):
    class Plain(MemoryStore):
        live = rlmlog.Store.live

    with staged({"main": ["first", "second"]}, tmp_path) as stage:
        options = {"model": MODEL, "base_url": stage.model.base_url, "sandbox": "off"}
        async with rlmlog.start("main", store=(store := Plain()), session="s", **options) as run:
            assert await run.result() == "first"
            assert (await rlmlog.send(store, "s", "More.")).live
            assert await run.result() == "second"


@pytest.mark.skipif(best_sandbox() != "namespaces", reason="needs namespaces")
@pytest.mark.parametrize(("kind", "sessions"), [("jsonl", "store"), ("sqlite", "store.files")])
async def test_no_cell_can_use_the_channel(tmp_path, kind, sessions):
    post = f"open('{tmp_path}/{sessions}/s/post-{'a' * 32}', 'w')"
    send = f"import rlmlog; await rlmlog.send(rlmlog.open_store('{kind}:{tmp_path}/store'), 's', 'From a cell')"
    with staged({"main": [cell(post), cell(send), "done"]}, tmp_path, kind) as stage:
        await stage.run()
    assert [event.outcome for event in await stage.events("tool_result")] == ["error", "error"]
    assert len(await stage.events("message_sent")) == 1


def test_a_queued_session_is_followed_until_a_host_has_ended_it(tmp_path):
    url = postgres.shared_server().url(postgres.new_schema())
    commands.rlmlog("submit", "main", "--session", "s", "--model", MODEL, "--store", url, cwd=tmp_path)
    command = [*commands.COMMAND, "tree", "s", "--follow", "--store", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert any("It has not begun" in line for line in follower.stdout)
        commands.rlmlog("cancel", "s", "--store", url)
        assert "s: cancelled" in follower.stdout.read()


async def test_a_key_is_not_reused_for_another_message_even_if_the_first_was_masked(store):
    async def send(text, to="root"):
        return await steering.deliver(store, "s", SendCommand(text, to), key="k", secrets=["sk-a81f03c7"])

    assert await send("Use sk-a81f03c7 now") == await send("Use sk-a81f03c7 now")
    for other in (["Something else"], ["Use sk-a81f03c7 now", "another"]):
        with pytest.raises(errors.InvalidInput, match="different call"):
            await send(*other)


@pytest.mark.parametrize("next_host", [False, True])
@pytest.mark.parametrize(("command", "key"), [(SendCommand("Go on."), "k"), (CancelCommand(), None)])
async def test_a_commit_that_can_be_read_and_is_then_taken_back_is_not_a_receipt(tmp_path, command, key, next_host):
    async with open_store(f"jsonl:{tmp_path}") as store:
        host, log = await Journal.open(store, "s"), tmp_path / "s" / "events.jsonl"
        await host.commit(host.begin("run", {"model": MODEL}), SendCommand("main").rule(host.state))
        await host.commit(lifecycle.take_turn(host.state, host.state.root))
        size, last = log.stat().st_size, host.durable
        written = [event.type for event in await host.commit(command.rule(host.state), key=key)]
        sending = asyncio.create_task(steering.deliver(store, "s", command, key=key))
        await asyncio.wait([sending], timeout=0.2)
        assert not sending.done()
        os.truncate(log, size)  # As a writer does when its fsync fails.
        await host.close(save_caches=False)
        if next_host:
            async with await Journal.open(store, "s") as host:
                serving = asyncio.create_task(steering.serve(host, lambda *_: None))
                await sending
                serving.cancel()
        seq = (await sending).seq
        assert seq > last
        assert [event.type async for event in rlmlog.events(store, "s", after=seq - 1)] == written
