"""All that release 0.1.0 stored for a session must open in every later one. Never regenerate these files.

A root and its child "helper" each ran one cell on Python 3.11. The log has the code of both.
"""

import os
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from msgspec.structs import replace

import rlmlog
from rlmlog.adapters.kernel.pickling import CellUnpickler
from rlmlog.adapters.providers.scripted import Answer
from support.plays import cell, staged

pytestmark = pytest.mark.anyio

FROZEN = Path(__file__).parent / "frozen/release-0.1.0"
HEAD = "d4aa3d533ad868b5ab71b23aed8aea25078963b39a71a297b199aded4281477a"
SAME_BYTECODE = sys.version_info[:2] == (3, 11)
WITH_BYTECODE = {"scale", "ask", "Point", "point", "double"}

ROOT_DATA = """
price = decimal.Decimal("0.10")
assert data == {"text": "café", "numbers": [1, 2.5, None], "set": {3}, "bytes": b"\\xff", "price": price}
assert numbers is data["numbers"] and rate == 2
assert dataclasses.MISSING and xml.dom.minidom.parseString("<a/>")
assert (Session, Turn, open_store, replay) == (rlmlog.Session, rlmlog.Turn, rlmlog.open_store, rlmlog.replay)
assert (blocking, errors.Refused, BlockingSession) == (rlmlog.blocking, rlmlog.errors.Refused, rlmlog.blocking.Session)
assert usage == rlmlog.Usage(input=900, output=40, cost_usd=decimal.Decimal("0.25"))
assert call == rlmlog.ToolCall("call-1", "ipython", "{}")
assert turn == rlmlog.Turn("assistant", "Hello", (call,))
assert (type(projection), projection.state, projection.seq) == (rlmlog.Projection, {"seen": 4}, 7)
assert (type(error), str(error)) == (rlmlog.errors.NameTaken, "a sibling has that name")
assert (handle.name, row.session_name, row.rlm_child_id) == ("helper", "helper", handle.rlm_child_id)
await agent_message.send("Check yours", "child", handle)
print(pathlib.Path(os.environ["RLM_SESSION_DIR"], "notes.txt").read_text())
"""
ROOT_CODE = """
rate = 10
assert isinstance(point, Point) and point.scaled() == scale(3) == 30
assert ask("Why?") == rlmlog.Turn("user", "Why?")
"""
CHILD_DATA = """
assert findings == [rlmlog.Turn("user", "Look"), 42]
print(pathlib.Path(os.environ["RLM_SESSION_DIR"], "report.txt").read_text())
"""
CHILD_CODE = "assert double(21) == 42"


@pytest.fixture(params=["copied", "in place"])
def location(request, tmp_path):
    """Caches count only while the log has the time that they noted, which a copy loses."""
    store = shutil.copytree(FROZEN, tmp_path / "store")
    if request.param == "in place":
        written = int((store / "saved/summary.cache").read_bytes().split()[1])
        os.utime(store / "saved/events.jsonl", ns=(written, written))
    return store


async def test_the_session_verifies_and_is_listed_and_its_caches_agree_with_its_log(location):
    async with rlmlog.open_store(location) as store:
        [listed] = await rlmlog.sessions(store)
        replayed = await rlmlog.replay(store, "saved")
        verified = (await rlmlog.verify(store, "saved")).state
    assert (listed.session, listed.status, listed.title, listed.agents) == ("saved", "done", "root task", 2)
    assert (listed.total, listed.events) == (verified.tree.total, verified.seq)
    assert (verified.head, verified.tree.total.cost_usd) == (HEAD, Decimal("0.0073275"))
    assert replayed == verified


async def test_every_variable_and_file_comes_back_on_resume(location, tmp_path):
    async with rlmlog.open_store(location) as store:
        old = [event async for event in rlmlog.events(store, "saved")]
    child_names, root_names = (set(event.body.data["kept"]) for event in old if event.type == "variables_saved")

    def check(names, data, code):
        lost = set() if SAME_BYTECODE else names & WITH_BYTECODE
        return cell(f"assert {names} - globals().keys() == {lost}\n{data}{code if SAME_BYTECODE else ''}")

    def script(seen):
        if seen.messages[-1].role != "user" or "Check yours" not in seen.messages[-1].text:
            return Answer("Checked.")
        if "child task" in seen.messages[0].text:
            return check(child_names, CHILD_DATA, CHILD_CODE)
        return check(root_names, ROOT_DATA, ROOT_CODE)

    with staged(script, tmp_path) as stage:
        await rlmlog.resume("saved", "Check yours", store=location, base_url=stage.model.base_url, cwd=str(tmp_path))
    async with rlmlog.open_store(location) as store:
        assert (await rlmlog.verify(store, "saved", head=HEAD)).noted_at == len(old)
        new = [event async for event in rlmlog.events(store, "saved")][len(old) :]
    results = [event for event in new if event.type == "tool_result"]
    assert [event.outcome for event in results] == ["ok", "ok"], [event.text for event in results]
    assert {event.text.splitlines()[-1] for event in results} == {"the root's notes", "the child's report"}
    assert {"another version of Python" in event.text for event in results} == {not SAME_BYTECODE}


async def test_what_the_python_api_gave_out_unpickles_as_what_it_gives_now(location):
    with (FROZEN.parent / "api-values-0.1.0.pickle").open("rb") as file:
        verified, listed, events, answer, functions = CellUnpickler(file).load()
    async with rlmlog.open_store(location) as store:
        now = await rlmlog.verify(store, "saved")
        for agent in now.state.agents.values():
            agent.task = None  # 0.1.0 did not fold it.
        assert verified == now
        [old], [new] = listed, await rlmlog.sessions(store)
        assert replace(old, saved_rows=[], head=HEAD) == new
        assert [row.usage for row in old.saved_rows] == [
            row.usage for row in (await rlmlog.usage(store, by="agent")).rows
        ]
        assert events == [event async for event in rlmlog.events(store, "saved")]
    assert (answer.session, answer.state.head) == ("saved", HEAD)
    assert functions == (rlmlog.copy, rlmlog.events, rlmlog.fork, rlmlog.run, rlmlog.Store)
