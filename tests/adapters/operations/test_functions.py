"""Each operation does from Python, with or without `await`, all that its command does."""

import csv
import io
import json
import os
import pty
import subprocess
import sys
from datetime import UTC, date, datetime

import pytest

import rlmlog
from rlmlog import Session, Usage, blocking, errors, open_store
from rlmlog.adapters.providers.scripted import Answer
from support import commands
from support.plays import MODEL, cell, staged
from support.transcripts import Claude, write

pytestmark = pytest.mark.anyio
WORK = "import os; code = 'sword' + 'fish'; open(os.environ['RLM_SESSION_DIR'] + '/notes.txt', 'w').write('kept')"


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "plain") as store:
        for name, tokens in (("a", 900), ("b", 100)):
            async with Session.open(store, name, model=MODEL) as session:
                await session.record("root", "user", "my card is 4111 1111")
                await session.record("root", "assistant", "Noted.", usage=Usage(tokens, 0, 9000, 1000))
        yield store


async def test_copy_carries_files_and_variables_and_remove_takes_only_the_sources(tmp_path):
    with staged({"main": [cell(WORK), "done", cell("code"), "done"]}, tmp_path) as stage:
        await stage.run()
        async with open_store(stage.store) as source, open_store(tmp_path / "copy.db") as target:
            await rlmlog.copy(source, "s", target)
            await rlmlog.remove(source, "s")
            assert (await rlmlog.sessions(source), source.directory("s").exists()) == ([], False)
            assert (target.directory("s") / "notes.txt").read_text() == "kept"
        stage.store = tmp_path / "copy.db"
        await stage.resume("again")
        assert "swordfish" in (await stage.results())[-1]


async def test_redact_deletes_saved_variables_and_says_where_the_text_stays(tmp_path):
    with staged({"main": [cell(WORK), "done"]}, tmp_path) as stage:
        await stage.run()
    async with open_store(stage.store) as store:
        files = store.directory("s")
        assert any(b"swordfish" in file.read_bytes() for file in files.iterdir())
        await rlmlog.redact(store, "s", text="swordfish")
        assert not any(b"swordfish" in file.read_bytes() for file in files.iterdir())
        (files / "more.txt").write_text("notes.txt")
        with pytest.raises(errors.TextRemains, match=r"more\.txt") as raised:
            await rlmlog.redact(store, "s", text="notes.txt")
        assert raised.value.redaction.in_files == [files / "more.txt", files / "notes.txt"]  # By its name.
        assert b"notes.txt" not in (files.parent / "events.jsonl").read_bytes()


async def test_redact_takes_one_text_or_several_and_can_be_repeated(store):
    await rlmlog.fork(store, "a", "branch")
    assert (await rlmlog.redact(store, "a", text="4111 1111", dry_run=True)).events == [2]
    found = await rlmlog.redact(store, "a", text=["4111 1111", "Noted"])
    assert (found.events, found.relatives, "4111 1111" in repr(found)) == ([2, 3], ["branch"], False)
    assert (await rlmlog.redact(store, "a", text="4111 1111")).events == []
    assert (await rlmlog.redact(store, "b", seq=2)).events == [2]


async def test_a_dry_run_needs_no_lock_and_changes_no_byte_even_of_a_cut_log(store):
    log = store.directory("a").parent / "events.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    before = {file: file.read_bytes() for file in log.parent.iterdir()}
    assert (await rlmlog.redact(store, "a", text="4111 1111", dry_run=True)).events == [2]
    assert {file: file.read_bytes() for file in log.parent.iterdir()} == before
    async with Session.open(store, "b"):
        assert (await rlmlog.redact(store, "b", text="4111 1111", dry_run=True)).events == [2]


@pytest.mark.parametrize("command", [("rm", "--yes"), ("redact", "--text", "4111 1111")])
async def test_a_destructive_command_takes_a_prefix_only_from_a_person_who_confirms_it(store, command):
    await rlmlog.fork(store, "a", "job-17")
    arguments, log = (*command, "job-1", "--store", store.path), store.directory("job-17").parent / "events.jsonl"
    assert "job-17 starts with it" in commands.rlmlog(*arguments, status=2, input="y\n").stderr
    keyboard, terminal = pty.openpty()
    for typed, status in ((b"n\n", 1), (b"y\n", 0)):
        assert b"4111 1111" in log.read_bytes()
        os.write(keyboard, typed)
        assert "session job-17" in commands.rlmlog(*arguments, status=status, input=None, stdin=terminal).stderr
    assert not log.exists() or b"4111 1111" not in log.read_bytes()
    os.close(keyboard), os.close(terminal)


async def test_redact_keeps_the_keys_of_a_models_prices(store):
    async with Session.open(store, "priced", models={"m": {"input_price": 1}}):
        pass
    with pytest.raises(errors.InvalidInput, match="needs that text"):
        await rlmlog.redact(store, "priced", text="input_price")


async def test_usage_is_what_the_command_prints(store):
    report = await rlmlog.usage(store, by="model", since=date(2020, 1, 1))
    assert [(row.group, row.usage.input) for row in report.rows] == [({"model": MODEL}, 1000)]
    assert commands.rlmlog_json("usage", "--store", store.path)["total"] == report.total.as_json()
    assert (await rlmlog.usage(store, until="2020-01-01")).rows == []


async def test_a_call_has_the_same_words_in_replay_and_in_the_viewer(store):
    words = "900 in, 0 out, 9,000 cache read, 1,000 cache write"
    assert words in commands.rlmlog("replay", "a", "--store", store.path).stdout
    assert words in (await rlmlog.export(store, "a", "html")).content.decode()


async def test_export_writes_what_it_returns_and_refuses_a_damaged_log_unless_asked(store, tmp_path):
    exported = await rlmlog.export(store, "a", "csv", output=tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_bytes() == exported.content
    assert [row["input"] for row in csv.DictReader(io.StringIO(exported.content.decode()))] == ["", "", "900"]
    log = store.directory("a").parent / "events.jsonl"
    log.write_bytes(log.read_bytes().replace(b"my card", b"my cart"))
    for form, partial in (("html", False), ("csv", True)):
        with pytest.raises(errors.DamagedLog):
            await rlmlog.export(store, "a", form, up_to_damage=partial)
    assert (await rlmlog.export(store, "a", "html", up_to_damage=True)).damage.seq == 2
    copies = [(one.session, type(one.error)) async for one in rlmlog.copy_all(store, open_store("memory:"))]
    assert copies == [("a", errors.DamagedLog), ("b", type(None))]
    await rlmlog.remove(store, "a")
    assert [one.session for one in await rlmlog.sessions(store)] == ["b"]


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (errors.SessionNotFound, lambda store: rlmlog.remove(store, "c")),
        (errors.SessionNotFound, lambda store: rlmlog.redact(store, "c", text="4111")),
        (errors.InvalidInput, lambda store: rlmlog.remove(store, "../a")),
        (errors.InvalidInput, lambda store: rlmlog.remove(store.path, "a")),
        (errors.InvalidInput, lambda store: rlmlog.replay(store.path, "a")),
        (errors.InvalidInput, lambda store: rlmlog.usage(store.path)),
        (errors.InvalidInput, lambda store: rlmlog.copy(store, "a", "memory:")),
        (errors.InvalidInput, lambda store: rlmlog.copy(store, "a", open_store("memory:"), "../c")),
        (errors.InvalidInput, lambda store: rlmlog.redact(store, "a")),
        (errors.InvalidInput, lambda store: rlmlog.redact(store, "a", text=4111)),
        (errors.InvalidInput, lambda store: rlmlog.redact(store, "a", seq=True)),
        (errors.InvalidInput, lambda store: rlmlog.usage(store, by="colour")),
        (errors.InvalidInput, lambda store: rlmlog.usage(store, since=datetime.now(UTC))),
        (errors.InvalidInput, lambda store: rlmlog.export(store, "a", "pdf")),
        (errors.InvalidInput, lambda store: rlmlog.export(store, "a", "csv", output=99)),
        (errors.InvalidInput, lambda store: rlmlog.import_transcripts(store, None)),
        (errors.InvalidInput, lambda store: rlmlog.import_transcripts(store, b"logs")),
        (errors.InvalidInput, lambda store: rlmlog.resume("a", store="host=db password=hunter2")),
        (errors.InvalidInput, lambda store: rlmlog.request(store, "a", "3")),
        (errors.InvalidInput, lambda store: rlmlog.verify(store, "a", head="1")),
        (errors.InvalidInput, lambda store: rlmlog.submit("task", store=store, model=MODEL)),
    ],
)
async def test_a_wrong_call_is_refused_and_changes_nothing(store, error, call):
    before = {file: file.read_bytes() for file in store.directory("a").parents[1].rglob("*.*")}
    with pytest.raises(error):
        await call(store)
    assert sorted(os.listdir(store.path)) == ["a", "b"]
    assert {file: file.read_bytes() for file in before} == before


async def test_a_raw_line_break_in_arguments_means_the_same_everywhere(tmp_path):
    call = ("ipython", '{"code": "x = 6\nx * 7"}')
    with staged({"main": [Answer(tool_calls=(call,)), "done"]}, tmp_path) as stage:
        await stage.run()
    assert (await stage.results())[0].strip() == "42"
    sent_back = stage.model.requests[-1].body["messages"][-2]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(sent_back) == {"code": "x = 6\nx * 7"}
    async with open_store(stage.store) as store:
        steps = json.loads((await rlmlog.export(store, "s", "atif")).content)["steps"]
        assert [call["arguments"] for step in steps for call in step.get("tool_calls", ())] == [json.loads(sent_back)]
        last = (await stage.events("model_called"))[-1]
        assert json.loads(await rlmlog.request(store, "s", last.seq)) == stage.model.requests[-1].body


def test_every_operation_works_without_await(tmp_path):
    transcript = write(tmp_path / "chat.jsonl", Claude().user(1, "hunter2222"), Claude().reply(2))
    with (
        staged({"main": "done"}, tmp_path) as stage,
        blocking.open_store(stage.store) as store,
        blocking.open_store("memory:") as other,
    ):
        options = {"store": store, "base_url": stage.model.base_url}
        assert blocking.run("main", session="s", model=MODEL, **options) == blocking.resume("s", "more", **options)
        call = next(event for event in blocking.events(store, "s") if event.type == "model_called")
        assert json.loads(blocking.request(store, "s", call.seq)) == stage.model.requests[0].body
        with pytest.raises(errors.InvalidInput, match="wait for itself"):
            blocking.import_transcripts(store, transcript, progress=lambda *_: blocking.sessions(store))
        (imported,) = blocking.import_transcripts(store, transcript).sessions
        assert blocking.redact(store, imported.session, text="hunter2222").events
        assert b"hunter" not in blocking.export(store, imported.session, "csv").content
        assert blocking.copy(store, "s", target=other).head == blocking.replay(store, "s").head
        assert len(list(blocking.copy_all(store, other))) == 3  # With the ledger.
        blocking.fork(other, "s", "branch")
        blocking.remove(other, imported.session)
        assert blocking.usage(other).total == blocking.replay(store, "s").tree.total
        with pytest.raises(errors.InvalidInput, match=r"blocking\.open_store"):
            blocking.copy(store, "s", open_store("memory:"))


def test_a_large_import_from_a_script_without_a_main_guard_runs_the_script_once(tmp_path):
    for number in range(3):
        chat = Claude(sessionId=f"s{number}")
        write(tmp_path / f"logs/{number}.jsonl", chat.user(1, "x" * 12 * 2**20), chat.reply(2, id=f"m{number}"))
    (tmp_path / "script.py").write_text(
        "from rlmlog import blocking\n"
        "print('once')\n"
        "with blocking.open_store('store') as store:\n"
        "    print(*(one.result for one in blocking.import_transcripts(store, 'logs').sessions))\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "once\nnew new new\n"
