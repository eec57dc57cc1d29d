"""A log whose chain is sound can still break the rules."""

import pytest

from rlmlog import Session, Usage, copy, open_store, replay
from rlmlog.core.errors import DamagedLog, NewerFormat
from rlmlog.core.format import lines
from rlmlog.runtime.audit.verification import verify

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store():
    async with open_store("memory:") as store:
        async with Session.open(store, "s", model="openai/gpt-5") as session:
            await session.record("root", "assistant", "go", usage=Usage(900, 40))
            child = await session.spawn("root", "job", name="kid")
            await session.record(child.id, "assistant", "done", usage=Usage(5000, 700))
            await session.finish(child.id)
            await session.receive("root")
        yield store


def rewrite(store, change):
    """Apply `change` to each line's head, which may drop or repeat it, and chain the result properly."""
    previous, rewritten = lines.GENESIS, []
    for line in store.logs["s"]:
        head, _, tail = lines.split(line)
        for changed in change(head):
            old = b'"seq":%d,' % lines.seq_of(changed)
            facts = changed.replace(old, b'"seq":%d,' % (len(rewritten) + 1)).rpartition(b',"synced"')[0]
            sealed, previous = lines.seal(previous, facts, tail, more=False, synced=len(rewritten))
            rewritten.append(sealed)
    store.logs["s"] = rewritten


@pytest.mark.parametrize(
    ("kind", "change", "problem"),
    [
        (b"usage_attributed", lambda head: [head, head], "does not match the child's call"),
        (b"usage_attributed", lambda head: [], "not attributed"),
        (b"usage_attributed", lambda head: [head.replace(b"5000", b"50")], "does not match the child's call"),
        (b"completed_without_reply", lambda head: [], "without a notice"),
        (b"completed_without_reply", lambda head: [head, head], "no run has just ended"),
        (b"message_delivered", lambda head: [head, head], "breaks the rules"),
        (b'"spawned"', lambda head: [head, head], "spawned twice"),
        (b'"status":"running"', lambda head: [head.replace(b"running", b"waiting")], "cannot go from queued"),
    ],
)
async def test_a_broken_rule_is_found_under_a_sound_chain(store, kind, change, problem):
    rewrite(store, lambda head: [head])
    await verify(store, "s")
    rewrite(store, lambda head: change(head) if kind in head else [head])
    with pytest.raises(DamagedLog, match=problem):
        await verify(store, "s")


async def test_unknown_types_and_fields_are_kept_and_reported(store):
    tree = (await replay(store, "s")).tree

    def later_release(head):
        last = b'"sent":10' in head
        return [
            head.replace(b',"agent"', b',"mood":1,"agent"'),
            *([head.replace(b"message_delivered", b"telepathy")] * last),
        ]

    rewrite(store, later_release)
    async with Session.open(store, "s") as session:
        await session.emit("root", "note")
    state = (await verify(store, "s")).state
    assert (state.tree, state.unknown_types) == (tree, {"telepathy": 1})


async def test_a_newer_format_is_refused(store):
    rewrite(store, lambda head: [head.replace(b'"format":1', b'"format":2')])
    with pytest.raises(NewerFormat, match="upgrade"):
        await replay(store, "s")


async def test_salvage_keeps_what_comes_before_an_event_that_is_invalid_despite_its_hash(store):
    rewrite(store, lambda head: [head.replace(b'"status":"done"', b'"status":"dome"')])
    with pytest.raises(DamagedLog, match="not a valid event") as damage:
        await verify(store, "s")
    saved = await copy(store, "s", store, "saved", salvage=True)
    assert saved.root.gaps == [damage.value.seq] and damage.value.seq > 6 and not saved.tree.total.complete


async def test_salvage_fails_if_no_whole_commit_comes_before_the_damage(store):
    head, _, tail = lines.split(store.logs["s"][0])
    store.logs["s"][0], _ = lines.seal(lines.GENESIS, head.rpartition(b',"synced"')[0], tail, more=True, synced=0)
    with pytest.raises(DamagedLog, match="event 2"):
        await copy(store, "s", store, "saved", salvage=True)
    assert list(store.logs) == ["s"]
