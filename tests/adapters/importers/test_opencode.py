import gzip
import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from decimal import Decimal

import pytest

from rlmlog.adapters.importers.discovery import discover
from rlmlog.adapters.importers.formats import opencode
from support.transcripts import write

pytestmark = pytest.mark.anyio
SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS session (id PRIMARY KEY, parent_id, title, directory, version, time_created, tokens_input);
CREATE TABLE IF NOT EXISTS message (id PRIMARY KEY, session_id, time_created, data);
CREATE TABLE IF NOT EXISTS part (id PRIMARY KEY, message_id, session_id, data);
CREATE TABLE IF NOT EXISTS event (aggregate_id, seq, type, data);
CREATE INDEX IF NOT EXISTS messages ON message (session_id);
CREATE INDEX IF NOT EXISTS parts ON part (session_id);
CREATE INDEX IF NOT EXISTS events ON event (aggregate_id);
"""
START, TEXT = {"type": "step-start"}, {"type": "text", "text": "ok", "time": {"end": 1}}


def ms(n):
    return 1_790_000_000_000 + n * 1000


def tokens(input, **more):
    return {"input": input, "output": 10, "reasoning": 0, "cache": {"read": 0, "write": 0}, **more}


def step(input, *parts, cost=0.01, **more):
    return [START, *(parts or [TEXT]), {"type": "step-finish", "tokens": tokens(input, **more), "cost": cost}]


def tool(name, status="completed", **metadata):
    state = {"status": status, "input": {}, "output": "out", "metadata": metadata}
    return {"type": "tool", "tool": name, "callID": f"call-{name}", "state": state}


def user(n, *parts):
    return {"role": "user", "time": {"created": ms(n)}}, list(parts) or [{"type": "text", "text": "go"}]


def reply(n, parts, **fields):
    time = {"created": ms(n), "completed": ms(n) + 500}
    return {"role": "assistant", "time": time, "providerID": "openai", "modelID": "gpt-5-mini", **fields}, parts


def session(id, *messages, n=0, **fields):
    """In the shape of an export."""
    info = {"id": f"ses_{id}", "title": "New session - 1", "directory": "/src", "version": "1.19.5"}
    info["time"] = {"created": ms(n)}
    numbered = [
        {
            "info": {"id": f"msg_{id}{m}", **message},
            "parts": [{"id": f"prt_{id}{m}{p:02}", "messageID": f"msg_{id}{m}", **one} for p, one in enumerate(parts)],
        }
        for m, (message, parts) in enumerate(messages)
    ]
    return {"info": info | fields, "messages": numbered}


def database(path, *sessions, then=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db:
        db.executescript(SCHEMA)
        for one in sessions:
            info, id = one["info"], one["info"]["id"]
            row = id, info.get("parentID"), info["title"], info["directory"], info["version"], info["time"]["created"]
            db.execute("REPLACE INTO session VALUES (?, ?, ?, ?, ?, ?, 0)", row)
            for message, parts in (message.values() for message in one["messages"]):
                row = message["id"], id, message["time"]["created"], json.dumps(message)
                db.execute("REPLACE INTO message VALUES (?, ?, ?, ?)", row)
                rows = [(part["id"], message["id"], id, json.dumps(part)) for part in parts]
                db.executemany("REPLACE INTO part VALUES (?, ?, ?, ?)", rows)
        db.executescript(then)
    return path


def storage(home, *sessions):
    for one in sessions:
        id = one["info"]["id"]
        write(home / f"storage/session/project/{id}.json", json.dumps(one["info"], indent=2))
        for message, parts in (message.values() for message in one["messages"]):
            write(home / f"storage/message/{id}/{message['id']}.json", message)
            for part in parts:
                write(home / f"storage/part/{message['id']}/{part['id']}.json", part)
    return home


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


FAMILY = (
    session(
        "a",
        user(1),
        reply(2, step(100, {"type": "reasoning", "text": "hm"}, tool("task", sessionId="ses_kid"), reasoning=5)),
        user(6, {"type": "compaction"}),
        reply(7, step(3), summary=True, parentID="msg_a2"),
    ),
    session("kid", user(3), reply(4, step(20, tool("bash", exit=3)) + step(4000)), n=3, parentID="ses_a"),
)


@pytest.mark.parametrize("layout", [storage, lambda home, *sessions: database(home / "opencode.db", *sessions)])
async def test_each_layout_gives_the_whole_story(auditor, transcript_of, tmp_path, layout):
    tree = await auditor.load(path := layout(tmp_path, *FAMILY))
    total, (child,) = tree.total, tree.children
    assert (total.input, total.output, total.cost_usd, total.complete) == (4123, 45, Decimal("0.04"), True)
    assert (child.own.input, child.status, auditor.report.skipped) == (4020, "done", {})
    assert [one.tool_call for one in await auditor.events("spawned")] == ["call-task"]
    assert sorted(one.outcome for one in await auditor.events("tool_result")) == ["error", "ok"]
    assert [one.body.text for one in await auditor.events("compacted")] == ["ok"]
    assert transcript_of(path).workplace.directory == "/src"


async def test_the_call_that_wrote_a_title_is_marked_as_missing_but_not_in_a_fork(auditor, transcript_of, tmp_path):
    shared = user(1), reply(2, step(100))
    path = write(tmp_path / "z.json", session("z", *shared, title="Cart"))
    write(tmp_path / "fork.json", session("fork", *shared, n=10, title="Cart (fork #1)"))
    await auditor.load(tmp_path)
    assert transcript_of(path).title == "Cart"
    assert {id: state.tree.total.missing for id, state in auditor.states.items()} == {
        "ses_z": (("no_usage", 1),),
        "ses_fork": (),
    }


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
async def test_migrated_and_forked_calls_count_once_in_any_order(auditor, tmp_path, order):
    shared = user(1), reply(2, step(100))
    places = [
        storage(tmp_path / "old", session("z", *shared)),
        database(tmp_path / "new/opencode.db", session("z", *shared, reply(30, step(20)))),
        write(tmp_path / "fork.json", session("fork", *shared, reply(11, step(3)), n=10)),
    ]
    for index in order:
        await auditor.load(places[index])
    await auditor.load(tmp_path)
    assert (auditor.inputs, auditor.missing) == ({"ses_z": 120, "ses_fork": 3}, {})


async def test_version_2_goes_on_from_what_it_migrated(auditor, tmp_path):
    def row(id, kind, n, **data):
        data = {"time": {"created": ms(n), "completed": ms(n)}, "model": {"id": "gpt-5-mini"}, **data}
        return f"INSERT INTO session_message VALUES ('{id}', 'ses_a', '{kind}', {n}, '{json.dumps(data)}');"

    shell = {"type": "tool", "id": "c", "name": "shell", "state": {"status": "error", "error": {"message": "no"}}}
    migration = f"""
        CREATE TABLE session_v2 AS SELECT * FROM session;
        CREATE TABLE session_message (id, session_id, type, seq, data);
        {row("msg_a1", "assistant", 2, tokens=tokens(100), cost=0.01)}
        {row("msg_x", "assistant", 3, tokens=tokens(20), cost=0.01, content=[shell])}
        {row("msg_y", "compaction", 4, tokens=tokens(3), cost=0.01, status="completed", summary="so")}
        {row("msg_z", "idle", 5, outcome="interrupted")}
    """
    path = database(tmp_path / "opencode.db", session("a", user(1), reply(2, step(100))), then=migration)
    tree = await auditor.load(path)
    assert (tree.total.input, tree.status, auditor.missing) == (123, "cancelled", {})
    assert [(one.outcome, one.body.text) for one in await auditor.events("tool_result")] == [("error", "no")]
    await auditor.load(database(path, then="UPDATE session_v2 SET tokens_input = 500"))
    assert (auditor.inputs, auditor.missing) == ({"ses_a": 123}, {"stated_total": 1})


async def test_a_message_that_version_1_wrote_to_both_tables_counts_once(auditor, tmp_path):
    twin = json.dumps({"time": {"created": ms(1) + 9}, "tokens": tokens(100)})
    both = f"""
        ALTER TABLE message ADD time_updated DEFAULT {ms(2)};
        CREATE TABLE session_message (id, session_id, type, time_created, data);
        INSERT INTO session_message VALUES ('evt_1', 'ses_a', 'assistant', {ms(1) + 9}, '{twin}');
    """
    await auditor.load(database(tmp_path / "opencode.db", session("a", reply(1, step(100))), then=both))
    assert (auditor.inputs, auditor.missing) == ({"ses_a": 100}, {})


async def test_a_reverted_turn_is_recovered_from_the_events(auditor, tmp_path):
    revert = """
        INSERT INTO event SELECT session_id, 1, 'message.updated.1', '{"info":' || data || '}' FROM message;
        INSERT INTO event SELECT session_id, 2, 'message.part.updated.1', '{"part":' || data || '}' FROM part;
        INSERT INTO event VALUES ('ses_a', 3, 'message.removed.1', '{"messageID": "msg_a2"}');
        DELETE FROM message WHERE id > 'msg_a0';
        DELETE FROM part WHERE message_id > 'msg_a0';
    """
    turns = session("a", reply(1, step(100)), user(2), reply(3, step(20)))
    await auditor.load(database(tmp_path / "opencode.db", turns, then=revert))
    assert (auditor.inputs, auditor.missing) == ({"ses_a": 120}, {})
    assert [one.kind for one in await auditor.events("custom")] == ["rewind"]


@pytest.mark.parametrize(
    ("version", "host", "total", "figures"),
    [
        ("1.19.5", "openai", 154, (100, 14, True)),
        ("1.2.27", "openai", 150, (100, 10, False)),
        ("1.1.53", "openai", None, (100, 10, False)),
        ("1.1.53", "google", None, (100, 14, True)),
        ("0.15.0", "openai", None, (60, 10, False)),
    ],
)
async def test_older_counts_overlap_and_their_cost_is_not_taken(auditor, tmp_path, version, host, total, figures):
    parts = step(100, reasoning=4, cache={"read": 40, "write": 0}, total=total)
    tree = await auditor.load(
        write(tmp_path / "s.json", session("a", reply(1, parts, providerID=host), version=version))
    )
    assert (tree.total.input, tree.total.output, tree.total.cost_usd == Decimal("0.01")) == figures
    assert auditor.missing == {}


@pytest.mark.parametrize(
    ("message", "missing"),
    [
        (reply(2, step(100, cost=0)), {}),
        (reply(2, [tool("bash")]), {}),
        (reply(2, [], error={"name": "APIError", "data": {"statusCode": 400}}), {}),
        (reply(2, [], error={"name": "APIError", "data": {"statusCode": 502}}), {"gateway": 1}),
        (reply(2, [START, TEXT], error={"name": "MessageAbortedError"}), {"cut_off": 1}),
        (reply(2, [START, TEXT, *step(100)]), {"cut_off": 1}),
        (reply(2, step(100, cost=0), providerID="ollama", modelID="qwen3"), {"no_price:qwen3": 1}),
        (reply(2, step(100, surcharge=2)), {"unknown_field:surcharge": 1}),
        (reply(2, step(100, total=900)), {"stated_total": 1}),
        (reply(2, step(100), cost=0.5), {"stated_total": 1}),
        (reply(2, step(100, tool("task", sessionId="ses_gone"))), {"missing_agent": 1}),
        (reply(2, step(100, {"type": "advice", "tokens": tokens(5)})), {"unknown_line:advice": 1}),
        (reply(2, [{"type": "tool"}]), {"unreadable_lines": 1}),
    ],
)
async def test_a_total_says_what_it_lacks(auditor, tmp_path, message, missing):
    await auditor.load(write(tmp_path / "s.json", session("a", user(1), message)))
    assert auditor.missing == missing


async def test_a_reply_that_is_still_streaming_is_completed_later(auditor, tmp_path):
    streaming = reply(1, [START, {"type": "text", "text": "o", "time": {"start": 1}}], time={"created": ms(1)})
    await auditor.load(path := database(tmp_path / "opencode.db", session("a", streaming)))
    assert auditor.missing == {"in_flight": 1}
    await auditor.load(database(path, session("a", reply(1, step(100)))))
    assert (auditor.inputs, auditor.missing) == ({"ses_a": 100}, {})
    assert [one.body.text for one in await auditor.events("message")] == ["ok"]


async def test_only_the_sessions_that_changed_are_read_again(auditor, tmp_path, monkeypatch):
    await auditor.load(path := database(tmp_path / "opencode.db", *FAMILY, session("b", reply(9, step(1)))))
    before = {file.id: file.digest for source in discover([str(path)]).sources for file in source.files}
    loaded, load = [], opencode.load
    monkeypatch.setattr(opencode, "load", lambda file, agent: loaded.append(file) or load(file, agent))
    await auditor.load(database(path, session("b", reply(9, step(1)), reply(10, step(2))), then="VACUUM"))
    assert ([file.id for file in loaded], auditor.inputs["ses_b"]) == (["ses_b"], 3)
    assert len(loaded[0].digest) == 64 and loaded[0].digest != before["ses_b"]
    assert [*contents(tmp_path)] == ["opencode.db"]


async def test_a_database_is_read_with_its_wal_and_left_as_it_is(auditor, tmp_path):
    path = database(tmp_path / "live/opencode.db", *(session(id, reply(n, step(100))) for n, id in enumerate("abc", 1)))
    script = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
db.execute("UPDATE part SET data = replace(data, '100', '700')")
db.execute("BEGIN")
db.execute("DELETE FROM part")
print(flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        before = contents(path.parent)
        await auditor.load(path.parent)
        assert (auditor.inputs["ses_a"], contents(path.parent)) == (700, before)
        writer.kill()
    copy = shutil.copytree(path.parent, tmp_path / "a copy?", ignore=shutil.ignore_patterns("*-shm"))
    for folder in (path.parent, copy):
        before, auditor.store = contents(folder), type(auditor.store)()
        await auditor.load(folder)
        assert (auditor.inputs["ses_c"], contents(folder)) == (700, before)


async def test_compressed_damaged_and_foreign_databases(auditor, tmp_path):
    whole = database(tmp_path / "opencode.db", *FAMILY).read_bytes()
    (home := tmp_path / "home").mkdir()
    (home / "backup.sqlite.gz").write_bytes(gzip.compress(whole))
    (cut := home / "cut.db").write_bytes(whole[:5000])
    kilo = database(home / "kilo.db", session("k", reply(1, step(1))))
    later = storage(home / "other", session("l", user(1), version="7.1.0"))
    await auditor.load(home)
    named = auditor.report.skipped | auditor.report.unreadable
    assert (auditor.inputs, len(named)) == ({"ses_a": 4123}, 3)
    assert "malformed" in named[str(cut)] and "fork of OpenCode" in named[str(kilo)]
    assert "7.1.0" in named[str(later / "storage/session/project/ses_l.json")]
