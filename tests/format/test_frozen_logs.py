"""What a release wrote must open, whole, in every later one. Never regenerate these files."""

import json
import re
import shutil
import subprocess
import sys
from decimal import Decimal
from hashlib import sha256
from pathlib import Path

import pytest

from rlmlog import Session, approvals, events, open_store, replay, request, verify
from rlmlog.adapters.providers.rendering import render
from rlmlog.core.events import EVENT_TYPES
from rlmlog.runtime.agents.requests import rebuild

pytestmark = pytest.mark.anyio

HERE = Path(__file__).parent
LATER = HERE / "frozen/after-0.1.0"  # Written between releases 0.1.0 and 0.2.0.
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(HERE.glob("frozen/*/expected.json"))}
each_session = pytest.mark.parametrize(
    ("release", "session"), [(release, session) for release, sessions in EXPECTED.items() for session in sessions]
)


@pytest.fixture
def release():
    return "format-1"


@pytest.fixture(params=["jsonl", "sqlite.db"])
def location(request, release, tmp_path):
    return shutil.copytree(HERE / "frozen" / release, tmp_path / "frozen") / request.param


def outline(state):
    contexts = {agent.id: agent.context for agent in state.agents.values()}
    bills = {str(seq): state.message(seq).usage.as_json() for seq in state.attributions}
    return figures({"head": state.head, "tree": state.tree.as_json(), "contexts": contexts, "bills": bills})


def figures(found):
    """Without the reasons in words, which are no part of the format."""
    return json.loads(json.dumps(found), object_hook=lambda one: {key: one[key] for key in one.keys() - {"missing"}})


def read_independently(location, session):
    source = [location, session] if location.is_file() else [location / session / "events.jsonl"]
    # -I -S: nothing but the standard library can be imported.
    return subprocess.run([sys.executable, "-I", "-S", HERE / "independent_reader.py", *source], capture_output=True)


@each_session
async def test_a_frozen_log_folds_to_the_same_state_and_takes_new_events(location, release, session):
    expected = EXPECTED[release][session]
    async with open_store(location) as store:
        state = (await verify(store, session)).state
        assert (outline(state), state.unknown_types) == (expected, {})
        assert outline(await replay(store, session)) == expected
        async with Session.open(store, session) as reopened:
            await reopened.emit("root", "later")
        assert (await verify(store, session, head=state.head)).noted_at == state.seq


@pytest.mark.parametrize(("release", "runs"), [("format-1", ["run"]), ("release-0.2.0", ["saved", "paused"])])
async def test_every_frozen_request_is_rebuilt_to_its_recorded_hash(location, runs):
    async with open_store(location) as store:
        found = [(run, event) for run in runs async for event in events(store, run)]
        calls = [(run, event) for run, event in found if event.type == "model_called" and not event.erased]
        models = {json.loads(await rebuild(store, run, call.seq, render))["model"] for run, call in calls}
    assert models == {"gpt-5", "claude-sonnet-4-5"}
    assert {call.purpose for _, call in calls} == {"turn", "compaction", "model_call", "llm_query"}


async def test_frozen_requests_that_quote_their_context_are_rebuilt(tmp_path):
    async with open_store(shutil.copytree(LATER, tmp_path / "later")) as store:
        state = (await verify(store, "reused")).state
        body = json.loads(await rebuild(store, "reused", 12, render))
    assert body["messages"][0]["content"] == "Label this: " + "".join(f"line {n}\n" for n in range(200))[100:1100]
    assert (state.unknown_types, state.total.input, state.total.complete) == ({}, 725 + 312 + 908, True)


async def test_a_frozen_recording_gives_its_requests_replies_and_steps_again(tmp_path):
    location = shutil.copytree(LATER, tmp_path / "later")
    async with open_store(location) as store, Session.open(store, "wire") as session:
        body = await request(store, "wire", 12)
        assert sha256(body).hexdigest() == "a6d8b954b8c00221b41e410b4adbe63b0e7cff37fa6c8e60d56e9219ddfc2601"
        client, headers = session.http_client(offline=True), {"content-type": "application/json"}
        reply = await client.post("http://offline.invalid/v1/chat/completions", content=body, headers=headers)
        assert "".join(re.findall('"content": "(.*?)"', reply.text)) == "Paid."
        assert await session.step("charge", pytest.fail, returns=dict) == {"scan": b"\xff\x00"}
        context = [turn.seq for turn in await session.context("root")]
    assert (
        context
        == json.loads(read_independently(location, "wire").stdout)["agents"]["root"]["context"]
        == [2, 5, 11, 14]
    )


async def test_frozen_approvals_say_who_allowed_what_and_what_still_waits(tmp_path):
    async with open_store(shutil.copytree(LATER, tmp_path / "later")) as store:
        await verify(store, "approved")
        decided = [event async for event in events(store, "approved") if event.type == "approval_decided"]
        assert [(one.outcome, one.body.name) for one in decided] == [("allowed", "ann")] * 2 + [("denied", "ann")]
        assert [request.code for request in await approvals(store, "approved")] == ["print('again')"]


def test_every_event_type_is_in_a_frozen_store():
    def types(pattern):
        logs = HERE.glob(f"frozen/{pattern}/**/events.jsonl")
        return {json.loads(line)["type"] for log in logs for line in log.read_bytes().splitlines()}

    assert types("*") == EVENT_TYPES.keys()
    assert types("release-0.2.0") >= types("format-1") | types("after-0.1.0")


def test_the_format_page_has_every_event_type_and_field():
    page = (HERE.parents[1] / "docs/log-format.md").read_text()
    named = set(re.findall(r"`(?:body\.)?(\w+)`", page))
    fields = {field for kind in EVENT_TYPES.values() for field in kind.__struct_fields__}
    assert (EVENT_TYPES.keys() | fields) - named == {"hash"}  # The page shows it in place.


@each_session
async def test_the_format_page_is_enough_to_write_a_reader(location, session):
    await assert_read_alike(location, session)


@pytest.mark.parametrize("log", sorted(HERE.glob("frozen/*-0.1.0/**/events.jsonl")), ids=lambda log: log.parent.name)
async def test_that_reader_agrees_on_every_other_frozen_log(log):
    await assert_read_alike(log.parents[1], log.parent.name)


async def assert_read_alike(location, session):
    found = json.loads(read_independently(location, session).stdout)
    async with open_store(location) as store:
        state = await replay(store, session)
        assert found["texts"] == [ascii(event.text) async for event in events(store, session)]
    assert found["head"] == state.head
    nodes = [state.tree]
    for node in nodes:
        nodes.extend(node.children)
        agent = found["agents"][node.id]
        assert (agent["status"], agent["context"]) == (node.status, state.agents[node.id].context)
        assert Decimal(agent["total"]["cost_usd"]) == (node.total.cost_usd or 0)
        assert {**agent["total"], "cost_usd": None} == {**figures(node.total.as_json()), "cost_usd": None}
    assert len(nodes) == len(found["agents"])


@pytest.mark.parametrize("release", ["release-0.2.0"])
@pytest.mark.parametrize("location", ["jsonl"], indirect=True)
async def test_that_reader_knows_an_import_that_was_cut_short(location):
    lines = (log := location / "imported/events.jsonl").read_bytes().splitlines(keepends=True)
    call = next(seq for seq, line in enumerate(lines, 1) if b'"usage":' in line)
    log.write_bytes(b"".join(lines[:call]))
    for cache in log.parent.glob("*.cache"):
        cache.unlink()
    assert not json.loads(read_independently(location, "imported").stdout)["agents"]["root"]["total"]["complete"]
    await assert_read_alike(location, "imported")


@pytest.mark.parametrize("location", ["jsonl"], indirect=True)
@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [(b'"input":', b'"input":1', b"damaged"), (b"You are", b"You were", b"damaged"), (b"[redacted]", b"x", b"erased")],
)
def test_the_independent_reader_finds_an_edit(location, old, new, verdict):
    log = location / "run/events.jsonl"
    log.write_bytes(log.read_bytes().replace(old, new, 1))
    assert verdict in read_independently(location, "run").stderr
