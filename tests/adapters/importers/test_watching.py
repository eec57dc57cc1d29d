import asyncio
import json
import signal
import subprocess
from contextlib import aclosing

import pytest

import rlmlog
from rlmlog.adapters.operations import watching
from rlmlog.core.errors import InvalidInput
from support.commands import COMMAND, clean_environment
from support.transcripts import Claude, write

pytestmark = pytest.mark.anyio
main = Claude()


def watch(auditor, path):
    return aclosing(rlmlog.watch_transcripts(auditor.store, path, interval=0.001))


def results(report):
    return [(one.session, one.result, one.total.input) for one in report.sessions]


async def test_new_files_and_new_lines_come_in_and_half_a_line_is_no_gap(auditor, tmp_path, monkeypatch):
    async with watch(auditor, tmp_path) as reports:
        assert results(await anext(reports)) == []
        path = write(tmp_path / "new/s.jsonl", main.reply(1))
        assert results(await anext(reports)) == [("s1", "new", 100)]
        for n in (2, 3):
            write(path, *map(main.reply, range(1, n + 1)))
            path.write_text(path.read_text() + json.dumps(main.reply(n + 1))[:40])
            assert results(await anext(reports)) == [("s1", "updated", 100 * n)]
        assert await auditor.events("gap", "s1") == []
        monkeypatch.setattr(watching, "_PATIENCE_NS", -(10**9))
        assert not (await anext(reports)).total.complete


async def test_a_named_file_brings_the_children_that_appear_around_it(auditor, tmp_path):
    async with watch(auditor, write(tmp_path / "s1.jsonl", main.reply(1))) as reports:
        await anext(reports)
        write(tmp_path / "s1/subagents/agent-a1.jsonl", Claude(isSidechain=True, agentId="a1").reply(2, tokens=5))
        assert results(await anext(reports)) == [("s1", "updated", 105)]


async def test_a_locked_session_is_tried_again_unprompted(auditor, tmp_path):
    async with watch(auditor, write(tmp_path / "s.jsonl", main.reply(1))) as reports:
        async with await auditor.store.writer("s1"):
            assert (await anext(reports)).sessions[0].result == "failed"
        assert results(await anext(reports)) == [("s1", "new", 100)]


async def test_an_idle_watch_opens_no_transcript(auditor, tmp_path, monkeypatch):
    write(tmp_path / "s.jsonl", main.reply(1))
    (tmp_path / "up").symlink_to(tmp_path.parent)
    sleep, rests = asyncio.sleep, []

    async def rest(seconds):
        rests.extend([seconds] if seconds else [])
        if len(rests) > 10:
            raise TimeoutError
        await sleep(0)

    async with watch(auditor, tmp_path) as reports:
        await anext(reports)
        monkeypatch.setattr(watching, "discover", pytest.fail)
        monkeypatch.setattr(asyncio, "sleep", rest)
        with pytest.raises(TimeoutError):
            await anext(reports)


async def test_a_mistyped_path_is_refused(auditor, tmp_path):
    with pytest.raises(InvalidInput, match="does not exist"):
        await anext(rlmlog.watch_transcripts(auditor.store, tmp_path / "nowhere"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_prints_a_line_a_report_until_it_is_stopped(tmp_path, stop):
    path = write(tmp_path / "s.jsonl", main.reply(1))
    command = [*COMMAND, "import", path, "--watch", "--json", "--store", tmp_path / "store"]
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = json.loads(process.stdout.readline())
        process.send_signal(stop)
        assert process.communicate()[1] == b"Watching for changes. Ctrl-C stops.\n"
    assert (first["total"]["input"], process.returncode) == (100, 128 + stop)
