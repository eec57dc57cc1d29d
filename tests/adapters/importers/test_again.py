"""Importing again: grown, moved, interrupted, redacted and forked sources."""

import asyncio
import itertools
import os
import shutil

import pytest

from rlmlog.adapters.operations.importing import import_transcripts
from rlmlog.runtime.log import reading
from rlmlog.stores.memory import MemoryStore
from support.transcripts import Claude, Codex, Prime, write

pytestmark = pytest.mark.anyio
main, side = Claude(), Claude(isSidechain=True)
LINES = (
    main.user(1, "go"),
    main.reply(2, "first", id="m", out=1, stop=None),
    main.spawn(3, "t1", "look", id="m", out=40),
    side.user(4, "look", parentUuid=None),
    side.reply(5, "found", tokens=7, out=1, stop=None),
    main.result(6, "t1", usage={"input_tokens": 7, "output_tokens": 9}),
    main.reply(7, "last"),
)


def figures(tree):
    return tree.total, tree.status, [(node.own, node.status) for node in tree.children]


async def test_a_source_that_grows_in_torn_steps_ends_as_one_read_whole(auditor, tmp_path):
    path = write(tmp_path / "s.jsonl", *LINES)
    data, whole = path.read_bytes(), figures(await auditor.load(path))
    auditor.store = MemoryStore()
    for size in (*range(data.index(b"\n") + 1, len(data), 97), len(data)):
        path.write_bytes(data[:size])
        tree = await auditor.load(path)
    assert figures(tree) == whole
    assert (tree.total.output, tree.total.complete) == (59, True)
    assert [one.text for one in await auditor.events("message") if one.text] == ["go", "first", "found", "last"]


async def test_an_unchanged_touched_or_moved_source_adds_nothing(auditor, tmp_path):
    path = write(tmp_path / "a/s.jsonl", *LINES, "not json")
    before = path.read_bytes(), path.stat().st_mtime_ns
    await auditor.load(path)
    head = auditor.states["s1"].head
    await auditor.load(path)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    os.utime(moved := shutil.move(path, tmp_path / "other.jsonl"), (1, 1))
    await auditor.load(moved)
    assert (auditor.states["s1"].head, auditor.report.sessions[0].result) == (head, "unchanged")


async def test_an_older_copy_takes_nothing_back(auditor, tmp_path):
    whole = await auditor.load(write(tmp_path / "a/s.jsonl", *LINES))
    older = await auditor.load(write(tmp_path / "b/s.jsonl", *LINES[:2]))
    assert older.total.total_tokens == whole.total.total_tokens


async def test_an_import_that_stopped_after_any_commit_is_finished_by_the_next(auditor, tmp_path):
    path = write(tmp_path / "s.jsonl", *LINES)
    whole, events = figures(await auditor.load(path)), await auditor.events()
    lines = [line async for _, batch in reading.batches(auditor.store, "s1") for line in batch]
    for last in (event.seq for event in events if not event.more):
        auditor.store = MemoryStore()
        async with await auditor.store.writer("s1") as writer:
            await writer.append(1, lines[:last])
        assert figures(await auditor.load(path)) == whole
        assert len(await auditor.events()) == len(events)


def claude_family(copied):
    def lines(session):
        return [Claude(session).reply(n, tokens=10**n) for n in (1, 2)]

    return (
        lines("z"),
        [*lines("f")[copied], Claude("f").reply(3, tokens=1)],
        [*lines("g")[copied], Claude("g").reply(4, tokens=2)],
    )


def codex_family():
    def fork(id, source, n, *own):
        return *Codex.start(n, id, forked_from_id=source), Codex.count(n, 10, 10), Codex.count(n + 1, 110, 100), *own

    return fork("z", None, 1), fork("f", "z", 5, Codex.count(7, 111, 1)), fork("g", "z", 8, Codex.count(10, 112, 2))


def prime_family():
    shared, first = (Prime.reply(1, 10), Prime.reply(2, 100)), Prime.reply(6, 1)
    return (
        (Prime.header(0, "z"), *shared),
        (Prime.header(5, "f", parentSession="/old/z.jsonl", rlmDepth=0), *shared, first),
        (Prime.header(7, "g", parentSession="/old/f.jsonl"), *shared, first, Prime.reply(8, 2)),
    )


FAMILIES = {
    "claude": claude_family(slice(None)),
    "claude-from-the-middle": claude_family(slice(1, None)),
    "codex": codex_family(),
    "prime": prime_family(),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("order", [*map(" ".join, itertools.permutations("zfg")), "zfg", "fg z"])
async def test_forks_are_counted_once_and_credited_to_the_original_in_any_order(auditor, tmp_path, family, order):
    sources = dict(zip("zfg", FAMILIES[family], strict=True))
    for together in order.split():
        await auditor.load(*(write(tmp_path / name / "log.jsonl", *sources[name]) for name in together))
        for name in together:
            shutil.rmtree(tmp_path / name)
    await auditor.load(write(tmp_path / "log.jsonl", *sources["f"], ""))
    assert auditor.inputs == {"z": 110, "f": 1, "g": 2}
    assert all(state.tree.total.complete for state in auditor.states.values())


@pytest.mark.parametrize("family", ["codex", "prime"])
async def test_a_fork_without_its_source_flags_the_doubt(auditor, tmp_path, family):
    tree = await auditor.load(write(tmp_path / "f.jsonl", *FAMILIES[family][1]))
    assert (tree.total.input, tree.total.complete) == (111, False)
    assert "it is a fork of z" in auditor.gaps[0]


async def test_a_fork_does_not_miss_the_children_of_its_original(auditor, tmp_path):
    def lines(session):
        return Claude(session).spawn(1, "t1", "look"), Claude(session).result(4, "t1", agentId="a1")

    write(tmp_path / "z.jsonl", *lines("z"))
    write(tmp_path / "z/subagents/agent-a1.jsonl", Claude("z", isSidechain=True, agentId="a1").reply(3, tokens=5))
    for more in ((), (Claude("f").user(7, "more"),)):
        write(tmp_path / "f.jsonl", *lines("f"), Claude("f").reply(6, tokens=1), *more)
        await auditor.load(tmp_path)
        assert (auditor.inputs, auditor.gaps) == ({"z": 105, "f": 1}, [])
        assert auditor.states["f"].tree.total.complete


async def test_two_imports_at_once_both_succeed(auditor, tmp_path):
    for session in ("first", "resumed"):
        claude = Claude(session)
        write(tmp_path / f"in/{session}.jsonl", claude.user(1, "go"), claude.reply(2, tokens=100))
    reports = await asyncio.gather(*(import_transcripts(auditor.store, [tmp_path / "in"]) for _ in range(2)))
    assert [one.error for report in reports for one in report.sessions] == [None] * 4
    assert [(report.total.input, report.total.complete) for report in reports] == [(100, True)] * 2


async def test_a_session_that_another_writer_has_fails_and_is_imported_next_time(auditor, tmp_path):
    path = write(tmp_path / "s.jsonl", *LINES)
    async with await auditor.store.writer("s1"):
        (outcome,) = (await import_transcripts(auditor.store, [path])).sessions
    assert outcome.result == "failed" and "open in another writer" in outcome.error
    assert (await auditor.load(path)).total.input == 207
