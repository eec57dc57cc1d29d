"""Erasing everywhere and pruning, and that no import undoes either."""

import gzip
import json
import random
import string
from pathlib import Path

import pytest

import rlmlog
from rlmlog import Session, ToolCall, Usage, errors
from rlmlog.core.events import Body, Message
from support import audited, postgres
from support.commands import rlmlog as command
from support.commands import rlmlog_json
from support.transcripts import Claude, write

pytestmark = pytest.mark.anyio
SECRET = 'made/up"canary-456'


def stored(location, tmp_path):
    """All bytes of a file store, or the rows of all tables."""
    if location.startswith("postgres"):
        schema, server = location.rpartition("=")[2], postgres.shared_server()
        tables = server.sql(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'")
        return repr([server.sql(f"SELECT * FROM {schema}.{table}") for (table,) in tables]).encode()
    return b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())


def transcript(folder, session, *more):
    claude = Claude(session)
    call = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": f"login {SECRET}"}}
    lines = [claude.user(1, f"Use {SECRET}"), claude.reply(2, call, id=f"{session}-2"), claude.result(3, "t")]
    return write(folder / f"{session}.jsonl", *lines, *(claude.user(4 + n, text) for n, text in enumerate(more)))


async def test_a_text_leaves_every_session_and_the_catalogue_and_no_import_brings_it_back(store, location, tmp_path):
    first = transcript(tmp_path / "in", "first")
    packed = tmp_path / "in/packed.jsonl.gz"
    packed.write_bytes(gzip.compress(transcript(tmp_path, "packed").read_bytes()))
    write(tmp_path / "in/clean.jsonl", Claude("clean").user(1, "Hello"))
    await rlmlog.import_transcripts(store, tmp_path / "in")
    async with Session.open(store, "own", labels={"note": SECRET}) as session:
        await session.record("root", "assistant", "", tool_calls=[ToolCall("c", "f", json.dumps(json.dumps(SECRET)))])
        await session.spawn("root", "task", name=SECRET)
    await rlmlog.fork(store, "own", "fork")
    bill = (await rlmlog.usage(store)).total
    planned = await rlmlog.redact_all(store, text=SECRET, dry_run=True)
    assert (await rlmlog.redact_all(store, text=SECRET, confirm=lambda sessions: False)).sessions == {}
    assert await rlmlog.search(store, SECRET)

    report = await rlmlog.redact_all(store, text=SECRET)
    assert [*report.sessions] == [*planned.sessions] == ["first", "fork", "own", "packed"]
    assert report.in_sources == [first, packed]
    assert b"canary" not in stored(location, tmp_path)
    assert (await rlmlog.usage(store)).total == bill
    assert [verdict.problem async for verdict in rlmlog.verify_all(store)] == [None] * 6

    transcript(tmp_path / "in", "first", f"Again: {SECRET}!")
    transcript(tmp_path / "in", "later")
    await rlmlog.import_transcripts(store, tmp_path / "in")
    assert [hit.snippet for hit in await rlmlog.search(store, "Again")] == ["Again: [redacted]!"]
    assert len(await rlmlog.sessions(store)) == 6 and await rlmlog.search(store, "canary") == []
    assert b"canary" not in stored(location, tmp_path)


async def test_a_key_that_colour_codes_split_is_found_erased_and_kept_out(store, location, tmp_path):
    rest = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=36))
    shown = f"\x1b[35m.env\x1b[m: \x1b[01;31m\x1b[Kgh\x1b[m\x1b[Kp_{rest[:9]}\x1b[1m{rest[9:]}\x1b[m end"
    source = transcript(tmp_path / "in", "first", shown, json.dumps(shown))
    await rlmlog.import_transcripts(store, source)
    hits = await rlmlog.search(store, f"p_{rest}")
    assert [hit.snippet.strip('"') for hit in hits] == [f".env: ghp_{rest} end"] * 2
    assert len(await rlmlog.search(store, r"\x1b\[35m", regex=True)) == 2
    [found] = (await rlmlog.secrets(store)).secrets
    assert [place.seq for place in found.places] == [hit.seq for hit in hits]

    assert (await rlmlog.redact_all(store, secret=found.id)).in_sources == [source]
    await rlmlog.import_transcripts(store, transcript(tmp_path / "in", "later", shown))
    assert len(await rlmlog.search(store, ".env: [redacted] end")) == 3
    assert rest[9:].encode() not in stored(location, tmp_path)


async def test_a_session_that_has_only_the_beginning_of_a_text_is_erased_too(store):
    async with Session.open(store, "cut") as session:
        await session.record("root", "user", "Use key-canary-01234…")
    assert [*(await rlmlog.redact_all(store, text="key-canary-0123456789abcdef")).sessions] == ["cut"]
    assert [hit.snippet for hit in await rlmlog.search(store, "Use")] == ["Use [redacted]…"]


async def test_a_session_that_is_in_use_is_named_and_the_others_are_erased(store):
    async with Session.open(store, "closed") as session:
        await session.record("root", "user", SECRET)
    async with Session.open(store, "posted"):
        await store.operator_channel.post("posted", "0" * 32, SECRET.encode())
    async with Session.open(store, "open") as session:
        await session.record("root", "user", SECRET)
        assert {one.session for one in await rlmlog.sessions(store) if one.live} == {"open"}
        with pytest.raises(errors.TextRemains, match="open: ") as raised:
            await rlmlog.redact_all(store, text=SECRET)
    assert [*raised.value.redaction.sessions] == ["closed"]
    assert [*(await rlmlog.redact_all(store, text=SECRET)).sessions] == ["open"]
    assert sorted(await store.sessions()) == ["closed", "open", "posted"]  # Nothing was imported, so no digest is kept.
    assert await store.operator_channel.posts("posted") == {}


async def test_text_that_only_a_saved_variable_holds_is_found(tmp_path):
    await audited.review(tmp_path)
    (variables := tmp_path / "review/agent-files/kernel-state.pickle").parent.mkdir()
    variables.write_text(SECRET)
    assert "give --yes" in command("redact", "--all", "--text", "-", "--store", tmp_path, input=SECRET, status=2).stderr
    command("redact", "--all", "--text", SECRET, "--store", tmp_path, input="n\n", status=1)
    assert variables.exists()
    done = rlmlog_json("redact", "--all", "--yes", "--text", "-", "--store", tmp_path, input=SECRET)
    assert [row["session"] for row in done["sessions"]] == ["review"] and not variables.exists()


async def test_a_removed_session_stays_removed_until_it_is_asked_for(store, location, tmp_path):
    source = transcript(tmp_path / "in", "private-name")
    await rlmlog.import_transcripts(store, source)
    await rlmlog.remove(store, "private-name")
    [outcome] = (await rlmlog.import_transcripts(store, source)).sessions
    assert (outcome.result, outcome.remarks, await rlmlog.sessions(store)) == ("removed", [], [])
    assert b"canary" not in stored(location, tmp_path)
    [ledger] = await store.sessions()
    assert "private-name" not in repr([event async for event in rlmlog.events(store, ledger)])
    transcript(tmp_path / "in", "private-name", "More")
    async with rlmlog.open_store("memory:") as copy:
        assert len([copied async for copied in rlmlog.copy_all(store, copy)]) == 1
        report = await rlmlog.import_transcripts(copy, source)
    assert "may have changed" in report.sessions[0].remarks[0] and report.total.complete
    assert (await rlmlog.import_transcripts(store, source, restore=True)).sessions[0].result == "new"
    transcript(tmp_path / "in", "private-name", "More", "And more")
    assert (await rlmlog.import_transcripts(store, source)).sessions[0].result == "updated"


@pytest.mark.parametrize("keep_spend", [False, True])
async def test_pruning_goes_by_the_last_activity_and_is_not_undone(store, location, tmp_path, keep_spend):
    source = transcript(tmp_path / "in", "old")
    await rlmlog.import_transcripts(store, source)
    await rlmlog.redact(store, "old", text="login")  # That makes it no younger.
    for name, at in (("edge", "2026-05-31T22:30:00"), ("long", "2026-01-01T00:00:00"), ("long", "2026-06-02T00:00:00")):
        prose = {"append_to_system_prompt": SECRET} if name == "edge" else {}
        async with Session.open(store, name, clock=audited.Clock(at), labels={"project": "p"}, **prose) as session:
            await session.record("root", "assistant", SECRET * (name == "edge"), usage=Usage(7, cost_usd=1))
    before = await rlmlog.usage(store, by=["project", "day"])

    async def prune(**options):
        done = await rlmlog.prune(store, before="2026-06-01", keep_spend=keep_spend, **options)
        return [one.session for one in done.sessions], done.failed

    assert await prune(tz="Europe/Paris", dry_run=True) == (["old"], {})
    assert await prune(tz="UTC", labels={"project": "p"}, dry_run=True) == (["edge"], {})
    async with await store.writer("edge"):
        pruned, failed = await prune(tz="UTC")
    assert (pruned, [*failed]) == (["old"], ["edge"])
    assert [await prune(tz="UTC"), await prune(tz="UTC")] == [(["edge"], {}), ([], {})]
    source.write_text(source.read_text() + "\n")
    await rlmlog.import_transcripts(store, source)
    assert b"canary" not in stored(location, tmp_path) and await rlmlog.search(store, "canary") == []
    after = await rlmlog.usage(store, by=["project", "day"])
    assert after.rows == before.rows if keep_spend else after.total.cost_usd == 2
    assert {verdict.problem async for verdict in rlmlog.verify_all(store)} == {None}


@pytest.mark.parametrize("keep_spend", [False, True])
async def test_a_resumed_session_does_not_bring_back_the_text_of_a_pruned_one(store, location, tmp_path, keep_spend):
    def source(session, *more, first=2):
        claude = Claude(session)
        lines = [claude.user(1, f"{SECRET} {first}"), claude.reply(first, id="same", tokens=100)]
        lines += [line for n in more for line in (claude.user(n, f"Later {n}"), claude.reply(n + 1, tokens=1))]
        return write(tmp_path / f"in/{session}.jsonl", *lines)

    await rlmlog.import_transcripts(store, source("old"))
    await rlmlog.redact(store, "old", text="claude-code")  # This must not move the end of the history.
    await rlmlog.prune(store, before="2100-01-01", keep_spend=keep_spend)
    for more in ((10,), (10, 20)):
        [outcome] = (await rlmlog.import_transcripts(store, source("resumed", *more))).sessions
        assert "was pruned" in outcome.remarks[0] and not outcome.changes
        assert len(await rlmlog.search(store, "Later")) == len(more)
        assert (await rlmlog.usage(store)).total.input == 100 + len(more)
        assert b"canary" not in stored(location, tmp_path)
    await rlmlog.import_transcripts(store, source("unrelated", first=3))
    await rlmlog.import_transcripts(store, source("wanted", 30), restore=True)
    await rlmlog.import_transcripts(store, source("wanted", 30, 40))
    assert {hit.session for hit in await rlmlog.search(store, SECRET)} == {"unrelated", "wanted"}


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("search x", 0),
        ("prune --before 20260101", 0),
        ("redact --all --text abcd", 2),
        ("copy --all --to memory:", 0),
    ],
)
def test_a_mistyped_store_does_not_pass_for_a_clean_one(tmp_path, words, status):
    assert "store has no sessions" in command(*words.split(), "--store", tmp_path / "typo", status=status).stderr


async def test_prune_asks_first_and_spares_what_changed_meanwhile_or_cannot_be_read(tmp_path):
    await audited.review(tmp_path)
    await audited.review(tmp_path, "broken")
    audited.alter(tmp_path / "broken/events.jsonl", "Looking", "Cooking")
    options = ("prune", "--before", "2028-01-01", "--store", tmp_path)
    assert "1 session with $0.61" in command(*options, input="n\n", status=1).stderr

    def resume(plan):
        command("redact", "review", "--text", "Looking", "--store", tmp_path)
        return True

    async with rlmlog.open_store(tmp_path) as store:
        assert "has changed" in (await rlmlog.prune(store, before="2028-01-01", confirm=resume)).failed["review"]
    done = rlmlog_json(*options, "--yes", status=1)
    assert (done["sessions"], [*done["failed"]]) == (["review"], ["broken"])
    assert [path.name for path in Path(tmp_path).iterdir()] == ["broken"]


async def test_a_session_whose_end_was_edited_is_searched_and_named_but_neither_erased_nor_pruned(tmp_path):
    async with rlmlog.open_store(tmp_path) as store:
        async with Session.open(store, "s", clock=audited.Clock("2026-01-01")) as session:
            await session.journal.commit(
                Message(agent="root", role="user", body=Body(text)) for text in ("one", SECRET)
            )
        audited.alter(log := tmp_path / "s/events.jsonl", '"one"', '"One"')
        edited, hits = log.read_bytes(), await rlmlog.search(store, SECRET)
        assert ([hit.seq for hit in hits], [*hits.damaged]) == ([3], ["s"])
        with pytest.raises(errors.TextRemains, match="s is damaged"):
            await rlmlog.redact_all(store, text=SECRET)
        for keep_spend in (False, True):
            assert "damaged" in (await rlmlog.prune(store, before="2027-01-01", keep_spend=keep_spend)).failed["s"]
    assert log.read_bytes() == edited


@pytest.mark.parametrize(
    "spoil", [lambda log: log[:-5], lambda log: b"", lambda log: log.replace(b"removed", b"Removed")]
)
async def test_no_import_runs_on_a_damaged_ledger(tmp_path, spoil):
    async with rlmlog.open_store(tmp_path / "store") as store:
        await rlmlog.import_transcripts(store, sources := [transcript(tmp_path, name) for name in "ab"])
        await rlmlog.remove(store, "a")
        [log] = tmp_path.glob("store/_forgotten-*/events.jsonl")
        log.write_bytes(spoil(log.read_bytes()))
        await rlmlog.remove(store, "b")  # That must not mend it.
        with pytest.raises(errors.StoreError, match=f"rlmlog rm {log.parent.name}"):
            await rlmlog.import_transcripts(store, sources)


async def test_pruning_all_text_keeps_what_is_said_later_and_a_gap_on_the_days_of_its_session(tmp_path):
    store, claude = rlmlog.open_store("memory:"), Claude("s")
    june = {"timestamp": "2026-06-10T10:00:00.000Z"}
    lines = [claude.user(1, "old"), claude.reply(2), "not json", claude.user(3, "old") | june, claude.reply(4) | june]
    await rlmlog.import_transcripts(store, source := write(tmp_path / "s.jsonl", *lines))
    before = await rlmlog.usage(store, by="month", tz="UTC")
    assert [row.usage.missing for row in before.rows] == [before.total.missing] * 2 != [()] * 2
    await rlmlog.prune(store, before="2099-01-01", keep_spend=True)
    assert (await rlmlog.usage(store, by="month", tz="UTC")).rows == before.rows
    write(source, *lines, claude.user(5, "news") | {"timestamp": "2098-01-01T00:00:00Z"})
    await rlmlog.import_transcripts(store, source)
    assert [len(await rlmlog.search(store, word, within="messages")) for word in ("old", "news")] == [0, 1]


async def test_a_source_that_was_compressed_is_named_and_one_that_was_emptied_is_reported(tmp_path):
    store = rlmlog.open_store("memory:")
    packed, moved, emptied = (transcript(tmp_path, name) for name in ("packed", "moved", "emptied"))
    await rlmlog.import_transcripts(store, tmp_path)
    Path(f"{packed}.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink(), moved.unlink(), emptied.write_text("")
    report = await rlmlog.import_transcripts(store, tmp_path)
    assert (report.changed, [*report.skipped]) == (["emptied"], [str(emptied)])
    assert [one.session for one in await rlmlog.sessions(store, labels={"source_changed": "true"})] == ["emptied"]
    erased = await rlmlog.redact_all(store, text=SECRET)
    assert (erased.in_sources, erased.sources_gone) == ([Path(f"{packed}.gz")], 1)
