"""All that release 0.2.0 stored beside its logs must open in every later one. Never regenerate these files.

In the session "saved", a root and its child "helper" ran cells on Python 3.11. The log has their code.
"""

import os
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import pytest

import rlmlog
from rlmlog.adapters.kernel.pickling import CellUnpickler
from rlmlog.adapters.providers.scripted import Answer
from support.plays import cell, staged

pytestmark = pytest.mark.anyio

FROZEN = Path(__file__).parent / "frozen/release-0.2.0"
SAME_BYTECODE = sys.version_info[:2] == (3, 11)

ROOT = f"""
assert data == {{"text": "café", "numbers": [1, 2.5, None], "bytes": b"\\xff", "price": decimal.Decimal("0.10")}}
assert numbers is data["numbers"] and usage == rlmlog.Usage(input=900, output=40)
assert (label, order.status, handle.name) == ("fine", "lost", "helper")
assert not {SAME_BYTECODE} or (isinstance(point, Point) and point.x == Point(3).x)
await agent_message.send("Check yours", "child", handle)
print(pathlib.Path(os.environ["RLM_SESSION_DIR"], "notes.txt").read_text())
"""
CHILD = f"""
assert findings == ["Look", 42] and (not {SAME_BYTECODE} or double(21) == 42)
print(pathlib.Path(os.environ["RLM_SESSION_DIR"], "report.txt").read_text())
"""


@pytest.fixture(params=["jsonl", "sqlite.db"])
def location(request, tmp_path):
    """As if in place: caches count only while the log has the time that they noted, which a checkout loses."""
    frozen = shutil.copytree(FROZEN, tmp_path / "frozen")
    for summary in frozen.glob("jsonl/*/summary.cache"):
        written = int(summary.read_bytes().split()[1])
        os.utime(summary.with_name("events.jsonl"), ns=(written, written))
    return frozen / request.param


async def test_the_caches_and_the_catalogue_agree_with_the_logs(location):
    async with rlmlog.open_store(location) as store:
        listed = await rlmlog.sessions(store)
        assert {one.session for one in listed} == {"saved", "paused", "embedded", "forked", "imported"}
        for one in listed:
            state = (await rlmlog.verify(store, one.session)).state
            assert (one.total, one.events, await rlmlog.replay(store, one.session)) == (state.total, state.seq, state)
        assert [one.session for one in await rlmlog.sessions(store, labels={"team": "audit"})] == ["saved"]
        assert (await rlmlog.usage(store)).total.cost_usd == Decimal("0.03489825")


async def test_the_ledger_keeps_a_removed_session_from_being_imported_again(location):
    async with rlmlog.open_store(location) as store:
        await rlmlog.import_transcripts(store, location.parent / "sources")
        assert "gone" not in await store.sessions()
        await rlmlog.import_transcripts(store, location.parent / "sources", restore=True)
        assert "gone" in await store.sessions()


async def test_every_variable_and_file_comes_back_on_resume(location, tmp_path):
    def script(seen):
        if seen.messages[-1].role != "user" or "Check yours" not in seen.messages[-1].text:
            return Answer("Checked.")
        return cell(CHILD if "child task" in seen.messages[0].text else ROOT)

    async with rlmlog.open_store(location) as store:
        before = (await rlmlog.replay(store, "saved")).seq
        with staged(script, tmp_path) as stage:
            options = {"base_url": stage.model.base_url, "cwd": str(tmp_path), "approve": lambda _: True}
            await rlmlog.resume("saved", "Check yours", store=store, **options)
        new = [event async for event in rlmlog.events(store, "saved", after=before)]
    results = [event.text.splitlines()[-1] for event in new if event.type == "tool_result"]
    assert sorted(results) == ["the child's report", "the root's notes"]


async def test_what_the_python_api_gave_out_unpickles_as_what_it_gives_now(location):
    with (FROZEN.parent / "api-values-0.2.0.pickle").open("rb") as file:
        verified, listed, events = CellUnpickler(file).load()
    async with rlmlog.open_store(location) as store:
        assert (verified, listed) == (await rlmlog.verify(store, "saved"), await rlmlog.sessions(store))
        assert events == [event for one in listed async for event in rlmlog.events(store, one.session)]
