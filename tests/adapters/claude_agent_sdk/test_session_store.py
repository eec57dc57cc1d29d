import asyncio
import json
import signal
import subprocess
import sys
from contextlib import AsyncExitStack
from itertools import count
from uuid import uuid4

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance

import rlmlog
from rlmlog.adapters.claude_agent_sdk import SessionStore, session_store
from rlmlog.adapters.importers.formats import claude_code
from rlmlog.core.errors import InvalidInput, SessionClosed
from rlmlog.stores.memory import MemoryStore
from support import commands, postgres
from support.transcripts import Claude, write

server = postgres.server
pytestmark = pytest.mark.anyio
KEY = {"project_key": "-home-me-shop", "session_id": "s1"}
CHILD = {**KEY, "subpath": "subagents/agent-a1"}
ID = SessionStore.log_id(KEY)
main, child = Claude(), Claude(isSidechain=True, agentId="a1")


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
async def sessions(store):
    async with SessionStore(store) as opened:
        yield opened


def turn(n, text="go on"):
    return [main.user(2 * n, text), main.reply(2 * n + 1, requestId=f"req_{n}")]


async def delegate(sessions, prompt="look"):
    await sessions.append(KEY, [main.user(1, "hi"), main.spawn(2, "t1", prompt)])
    await sessions.append(CHILD, [child.user(3, prompt), child.reply(4, tokens=7)])
    await sessions.append(KEY, [main.result(5, "t1", agentId="a1"), main.reply(6)])


async def total(store):
    return (await rlmlog.verify(store, ID)).state.total


@pytest.mark.parametrize("kind", ["jsonl", "sqlite", "memory", "postgres"])
async def test_the_sdks_conformance_suite(kind, tmp_path, request):
    numbers = count()

    def location():
        if kind == "postgres":
            return request.getfixturevalue("server").url(postgres.new_schema())
        return "memory:" if kind == "memory" else f"{kind}:{tmp_path}/{next(numbers)}"

    async with AsyncExitStack() as stack:
        await run_session_store_conformance(lambda: stack.enter_async_context(SessionStore(location())))


async def test_the_commands_work_on_a_conversation(tmp_path):
    with SessionStore(where := f"sqlite:{tmp_path}/a.db") as sessions:
        await delegate(sessions, "the code is swordfish")
    with pytest.raises(SessionClosed):
        await sessions.list_sessions("p")

    def run(*arguments):
        return commands.rlmlog(*arguments, "--store", where).stdout

    assert "helper" in run("tree", "s1")
    assert json.loads(run("usage", "--json"))["total"]["input"] == 207
    assert run("replay", "s1").count("swordfish") == 2
    run("redact", ID, "--text", "swordfish")
    run("verify", "s1")
    run("export", "s1", "--format", "html", "-o", tmp_path / "s1.html")
    assert b"swordfish" not in b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_odd_entries_and_keys_come_back_as_they_were(store):
    deep = json.loads("[" * 150 + "]" * 150)
    texts = ["\ud83d", "\ud83d" + "\ude00", "😀\0\u2028\\u0041\\\ud800", "\ufeff"]
    entries = [main.user(n, text, **{text: text}) for n, text in enumerate(texts)]
    entries += [{"type": "x", "n": [2**80, -0.0, 1.0, 1e300, None]}, {"type": "x", "deep": deep}, {}]
    names = ["", "A", "a", "../x", "\ud800", "a" * 500, "a@b", "İ" * 70]
    keys = [{"project_key": one, "session_id": other, "subpath": "é/\ud800"} for one in names[:5] for other in names]
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, entries)
        assert (await total(store)).missing == (("unreadable_lines", 1),)  # The last two.
        for key in keys:
            await sessions.append(key, [{"type": "x", **key}])
            await sessions.append({**key, "subpath": None}, [{"type": "x"}])
    async with SessionStore(store) as sessions:
        assert await sessions.load(KEY) == entries
        assert [await sessions.load(key) for key in keys] == [[{"type": "x", **key}] for key in keys]
        assert sorted(one["session_id"] for one in await sessions.list_sessions("../x")) == sorted(names)


@pytest.mark.parametrize(
    ("key", "entry"), [(KEY, "text"), (KEY, {"x": object()}), ({**KEY, "subpath": ""}, {}), ({"session_id": "s"}, {})]
)
async def test_bad_input_is_refused_and_stores_nothing(sessions, store, key, entry):
    with pytest.raises(InvalidInput):
        await sessions.append(key, [main.user(1, "hi"), entry])
    assert await store.sessions() == {}


async def test_a_retried_batch_is_stored_and_billed_once(sessions, store):
    tag = {"type": "tag", "tag": "x"}
    for batch in ([tag, *turn(1)], [tag, *turn(1)], [*turn(1), *turn(2), *turn(2)], [tag], [tag]):
        await sessions.append(KEY, batch)
    assert await sessions.load(KEY) == [tag, *turn(1), *turn(2), tag, tag]
    assert (await total(store)).input == 200


async def test_appends_that_are_not_awaited_in_turn_keep_their_order(sessions):
    await asyncio.gather(*(sessions.append(KEY, turn(n)) for n in range(20)))
    assert await sessions.load(KEY) == [line for n in range(20) for line in turn(n)]


async def test_a_reply_that_grows_across_batches_is_a_lower_bound_until_it_ends(sessions, store):
    await sessions.append(KEY, [main.user(1, "hi"), main.reply(2, "first", id="msg_1", out=1, stop=None)])
    assert (await total(store)).missing == (("provisional", 1),)
    await sessions.append(KEY, [main.reply(3, "second", id="msg_1", out=50)])
    bill = await total(store)
    assert (bill.input, bill.output, bill.complete) == (100, 50, True)


async def test_a_child_that_starts_before_its_parents_batch_is_still_named(sessions, store):
    await sessions.append(CHILD, [{"type": "agent_metadata", "toolUseId": "t1", "model": "claude-sonnet-4-6"}])
    await sessions.append(CHILD, [child.user(3, "look")])
    assert not (await total(store)).complete
    await delegate(sessions)
    (node,) = (await rlmlog.replay(store, ID)).tree.children
    assert (node.name, node.model, node.status, node.own.input) == ("helper", "claude-sonnet-4-6", "done", 7)


async def test_entries_that_cannot_be_translated_are_kept_and_marked(store, monkeypatch):
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, turn(1))
        with monkeypatch.context() as patch:
            patch.setattr(claude_code.Reader, "finish", lambda _: int("no"))
            await sessions.append(KEY, turn(2))
    assert not (await total(store)).complete
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, turn(3))
    assert ((await total(store)).input, (await total(store)).complete) == (300, True)


async def test_erased_text_leaves_the_entries_the_transcript_and_the_summary(tmp_path):
    secret = "hunter2 is\nthe password"
    async with rlmlog.open_store(tmp_path) as store:
        async with SessionStore(store) as sessions:
            await sessions.append(KEY, turn(0, "x" * 190 + secret))
            await delegate(sessions, secret)
        await rlmlog.redact(store, ID, text=secret)
        with pytest.raises(InvalidInput, match="needs that text"):
            await rlmlog.redact(store, ID, text="parentUuid")
        async with SessionStore(store) as sessions:
            await sessions.append(KEY, turn(9))
            assert (await sessions.load(CHILD))[0] == child.user(3, "[redacted]")
            (summary,) = await sessions.list_session_summaries(KEY["project_key"])
        assert summary["data"]["first_prompt"] == "x" * 190 + "[redacted]"
        assert ((await total(store)).input, (await total(store)).complete) == (407, True)
    assert b"hunter2" not in b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_erasing_a_whole_entry_keeps_its_spend_and_its_gap(store):
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, [*turn(1), main.user(4, "so far", isCompactSummary=True)])
    entries = [event.seq async for event in rlmlog.events(store, ID) if "uuid" in (event.body.data or ())]
    await rlmlog.redact(store, ID, seq=entries[1:])
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, turn(3))
        assert await sessions.load(KEY) == [turn(1)[0], *turn(3)]
    assert ((await total(store)).input, (await total(store)).missing) == (200, (("compaction", 1),))


async def test_deleting_a_subpath_keeps_its_spend_and_deleting_the_session_does_not(sessions, store):
    await delegate(sessions)
    await sessions.delete(CHILD)
    await sessions.append(KEY, turn(4))
    assert (await sessions.load(CHILD), await sessions.list_subkeys(KEY)) == (None, [])
    await sessions.append(CHILD, [child.reply(4, tokens=7)])
    assert (len(await sessions.load(CHILD)), (await total(store)).input) == (1, 307)
    await sessions.delete(KEY)
    assert await store.sessions() == {}


@pytest.mark.parametrize("fields", [{"requestId": "req_1"}, {}])
@pytest.mark.parametrize("up_to", [None, 1])
async def test_the_sdks_fork_leaves_the_bill_with_its_source(sessions, store, tmp_path, fields, up_to):
    key = {"project_key": sdk.project_key_for_directory(tmp_path), "session_id": "f" * 8 + str(uuid4())[8:]}
    lines = [main.user(1, "hi"), main.reply(2, **fields), main.user(3, "more"), main.reply(4, tokens=5, **fields)]
    await sessions.append(key, lines := [{**line, "uuid": str(uuid4())} for line in lines])
    fork = await sdk.fork_session_via_store(sessions, key["session_id"], str(tmp_path), up_to and lines[up_to]["uuid"])
    fork = await sdk.fork_session_via_store(sessions, fork.session_id, str(tmp_path))
    await sessions.append({**key, "session_id": fork.session_id}, turn(9))
    bill = (await rlmlog.usage(store)).total
    assert (bill.input, bill.complete) == (205, True)
    assert (await rlmlog.replay(store, sessions.log_id(key))).total.input == 105
    assert len(await sdk.list_sessions_from_store(sessions, str(tmp_path))) == 3


async def test_an_import_beside_a_running_conversation_needs_none_of_its_locks(sessions, store, tmp_path):
    await sessions.append(KEY, turn(1))
    (outcome,) = (await rlmlog.import_transcripts(store, write(tmp_path / "s1.jsonl", *turn(1), *turn(2)))).sessions
    assert (outcome.error, outcome.total.input) == (None, 100)
    await sessions.append(KEY, [*turn(2), *turn(3)])
    assert (await rlmlog.usage(store)).total.input == 300


async def test_a_fork_that_is_stopped_before_it_is_settled_is_left_out_until_its_next_append(store, monkeypatch):
    fork = {**KEY, "session_id": "fork"}
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, turn(1))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(session_store, "read_index", lambda *_: 1 / 0)
            await sessions.append(fork, [*turn(1), *turn(2)])
    bill = (await rlmlog.usage(store)).total
    assert (bill.input, bill.complete) == (100, False)
    async with SessionStore(store) as sessions:
        await sessions.append(fork, turn(2))
    bill = (await rlmlog.usage(store)).total
    assert (bill.input, bill.complete) == (200, True)


async def test_a_log_that_is_cut_anywhere_has_the_bill_of_its_entries(tmp_path, no_live_writer):
    async with SessionStore(tmp_path / "whole") as sessions:
        for n in range(3):
            await sessions.append(KEY, turn(n))
    (path,) = (tmp_path / "whole").rglob("*.jsonl")
    lines = path.read_bytes().splitlines(keepends=True)
    for cut in range(2, len(lines)):
        copy = tmp_path / str(cut) / path.relative_to(tmp_path / "whole")
        copy.parent.mkdir(parents=True)
        copy.write_bytes(b"".join(lines[:cut]) + lines[cut][:30])
        async with rlmlog.open_store(tmp_path / str(cut)) as store, SessionStore(store) as sessions:
            assert (await rlmlog.replay(store, ID)).total.input == 50 * len(await sessions.load(KEY) or ())
            for n in range(3):
                await sessions.append(KEY, turn(n))
            assert ((await total(store)).input, (await total(store)).complete) == (300, True)


WRITER = """
import asyncio, json, sys
from rlmlog.adapters.claude_agent_sdk import SessionStore
with SessionStore(sys.argv[1]) as sessions:
    for line in sys.stdin:
        asyncio.run(sessions.append(*json.loads(line)))
        print(flush=True)
"""


async def test_two_processes_take_turns_and_a_kill_loses_nothing_acknowledged(tmp_path):
    where = f"sqlite:{tmp_path}/a.db"
    lines = [
        main.user(1, "hi"),
        *(main.reply(n, id="msg_1", out=n, stop=None) for n in (2, 3)),
        main.reply(4, id="msg_1"),
    ]
    with subprocess.Popen([sys.executable, "-c", WRITER, where], stdin=-1, stdout=-1, text=True) as other:
        async with rlmlog.open_store(where) as store, SessionStore(store) as sessions:
            for theirs, ours in (lines[:2], lines[2:]):
                print(json.dumps([KEY, [theirs]]), file=other.stdin, flush=True)
                assert await asyncio.to_thread(other.stdout.readline) == "\n"
                if ours is lines[-1]:
                    other.send_signal(signal.SIGKILL)
                await sessions.append(KEY, [ours])
            assert await sessions.load(KEY) == lines
            bill = await total(store)
    assert (bill.input, bill.output, bill.complete) == (100, 10, True)


class CountingStore(MemoryStore):
    lines_read = 0

    async def read(self, session, start=1):
        async for lines in super().read(session, start):
            for line in lines:
                self.lines_read += 1
                yield [line]


async def test_appending_and_listing_do_not_go_through_the_session(monkeypatch):
    store, title = CountingStore(), {"type": "custom-title", "customTitle": "A title"}
    history = [title, *(line for n in range(400) for line in turn(n))]
    async with SessionStore(store) as sessions:
        await sessions.append(KEY, history)
        taken, take = [], claude_code.Reader._take
        monkeypatch.setattr(claude_code.Reader, "_take", lambda *given: taken.append(take(*given)))
        store.lines_read = 0
        await sessions.append(KEY, turn(500))
        assert len(await sessions.list_sessions(KEY["project_key"])) == 1
        assert (len(taken), store.lines_read) == (2, 0)
    async with SessionStore(store) as sessions:
        (summary,) = await sessions.list_session_summaries(KEY["project_key"])
    assert summary["data"] == sdk.fold_session_summary(None, KEY, history)["data"]
    assert store.lines_read < len(history)
    store.lines_read = 0
    async with SessionStore(store) as sessions:
        assert await sessions.list_sessions(KEY["project_key"]) == [{"session_id": "s1", "mtime": summary["mtime"]}]
    assert store.lines_read == 0


async def test_long_forks_that_are_appended_at_once_are_billed_once(tmp_path):
    history = [line for n in range(120) for line in turn(n)]

    async def fill(sessions, name):
        for batch in (history[:10], history[10:], turn(200 + name)):
            await sessions.append({**KEY, "session_id": str(name)}, batch)

    async with rlmlog.open_store(f"sqlite:{tmp_path}/a.db") as store, SessionStore(store) as sessions:
        await asyncio.gather(*(fill(sessions, name) for name in range(3)))
        bill = (await rlmlog.usage(store)).total
    assert (bill.input, bill.complete) == (12_300, True)
