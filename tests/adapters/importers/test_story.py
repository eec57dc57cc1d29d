"""Prompts typed mid-turn, side files, failed commands, context sizes and statuses."""

import json
import shutil
from pathlib import Path

import pytest

import rlmlog
from rlmlog.adapters.importers.formats.exit_codes import shows_exception, shows_failure
from support.transcripts import Claude, Codex, Prime, write

pytestmark = pytest.mark.anyio
main = Claude()
BY_RELEASE = Path(__file__).parents[2] / "format/frozen/untold-0.1.0"


def queue(operation, **fields):
    return {"type": "queue-operation", "operation": operation, **fields}


def attachment(n, prompt):
    return main.line(n, "attachment", attachment={"type": "queued_command", "prompt": prompt})


def preview(n, name):
    text = f"<persisted-output>\nOutput too large (41KB). Full output saved to: {name}\n\nPreview (first 2KB):\nstart"
    return main.user(n, [{"type": "tool_result", "tool_use_id": "t1", "content": text}])


async def said(auditor, session=None):
    return [event.text for event in await auditor.events("message", session) if event.role == "user"]


@pytest.mark.parametrize(
    ("lines", "times"),
    [
        ([attachment(3, "also")], 1),
        ([attachment(3, [{"type": "text", "text": "also"}])], 1),
        ([queue("enqueue", content="also"), queue("remove")], 1),
        ([queue("enqueue", content="also"), queue("remove"), attachment(3, "also")], 1),
        ([queue("enqueue", content="also"), attachment(3, "also"), queue("remove", content="also")], 1),
        ([queue("enqueue", content="also"), queue("dequeue"), main.user(3, "also")], 1),
        ([queue("enqueue", content="also"), queue("popAll", content="also")], 0),
    ],
)
async def test_a_prompt_typed_during_a_turn_is_one_message_however_the_file_grows(auditor, tmp_path, lines, times):
    lines = [main.user(1, "go"), main.spawn(2, "t1", "ls", tool="Bash"), *lines, main.reply(5)]
    for count in range(2, len(lines) + 1):
        await auditor.load(write(tmp_path / "s.jsonl", *lines[:count]))
    assert await said(auditor) == ["go", *["also"] * times]


async def test_a_side_file_joins_its_result_even_if_it_comes_later(auditor, tmp_path):
    lines = main.spawn(1, "t1", "ls", tool="Bash"), preview(2, "C:\\old home\\s1\\tool-results\\b1.txt")
    await auditor.load(path := write(tmp_path / "s1.jsonl", *lines))
    write(tmp_path / "s1/tool-results/b1.txt", "start and the rest")
    await auditor.load(path)
    await auditor.load(write(path, *lines, main.reply(3)))
    (late,) = await auditor.events("late_tool_result")
    await rlmlog.remove(auditor.store, "s1")
    await auditor.load(path, restore=True)
    (result,) = await auditor.events("tool_result")
    assert result.text == late.text and result.text.endswith("\nstart and the rest\n")


@pytest.mark.parametrize("way", ["path", "dots", "linked file", "linked folder"])
async def test_no_file_outside_the_sessions_folder_is_read(auditor, tmp_path, way):
    outside, folder = write(tmp_path / "private/tool-results/b1.txt", "private"), tmp_path / "logs/s1/tool-results"
    folder.parent.mkdir(parents=True)
    folder.symlink_to(outside.parent) if way == "linked folder" else folder.mkdir()
    if way == "linked file":
        (folder / "b1.txt").symlink_to(outside)
    name = f"{folder}/../../../private/tool-results/b1.txt" if way == "dots" else outside
    await auditor.load(write(tmp_path / "logs/s1.jsonl", main.spawn(1, "t1", "ls", tool="Bash"), preview(2, name)))
    assert (await auditor.events("tool_result"))[0].text.endswith("start")


@pytest.mark.parametrize(
    ("output", "failed"),
    [
        ("Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\n", True),
        ("Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\nExit code: 1", False),
        ("Wall time: 1 seconds\nProcess running with session ID 3\nOutput:\nProcess exited with code 1\n", False),
        ("Exit code: -1\nWall time: 0 seconds\nOutput:\n", True),
        (json.dumps({"output": "no", "metadata": {"exit_code": 1, "duration_seconds": 0.1}}), True),
        (json.dumps({"output": '"metadata":{"exit_code":1}}', "metadata": {"exit_code": 0}}), False),
        ("apply_patch verification failed: no such file", True),
    ],
)
def test_only_the_agents_own_header_says_that_a_command_failed(output, failed):
    assert shows_failure(output) is failed


def test_a_cell_fails_by_its_traceback():
    assert shows_exception("1\n" + "-" * 75 + "\nNameError         Traceback (most recent call last)\nCell In[1]")
    assert not shows_exception("the log has a Traceback (most recent call last)")


async def test_failures_that_are_stated_beside_the_output_count(auditor, tmp_path):
    call = Codex.line(2, "response_item", type="function_call", call_id="c", name="shell")
    ended = Codex.line(3, "event_msg", type="exec_command_end", call_id="c", exit_code=1)
    output = Codex.line(4, "response_item", type="function_call_output", call_id="c", output="no")
    end = Codex.line(5, "event_msg", type="task_complete", error={"message": "quota"})
    write(tmp_path / "c.jsonl", *Codex.start(1, "c"), call, ended, output, end)
    result = {"role": "toolResult", "toolCallId": "c1", "content": "no", "details": {"status": "error"}}
    write(
        tmp_path / "p.jsonl",
        Prime.header(0, "p"),
        Prime.reply(1, 5, code="x"),
        Prime.entry(2, "message", message=result),
    )
    await auditor.load(tmp_path)
    assert [(await auditor.events("tool_result", session))[0].outcome for session in "cp"] == ["error", "error"]
    assert auditor.states["c"].status == "failed"


async def test_a_compaction_leaves_the_stated_size_or_else_an_estimate(auditor, tmp_path):
    boundary = main.line(2, "system", subtype="compact_boundary", compactMetadata={"postTokens": 851})
    write(tmp_path / "s.jsonl", main.reply(1), boundary, main.user(3, "so far", isCompactSummary=True))
    compacted = Codex.line(3, "compacted", message=""), Codex.count(4, 5, 0, total_tokens=5780)
    write(tmp_path / "c.jsonl", *Codex.start(1, "c"), Codex.count(2, 5, 5), *compacted)
    write(tmp_path / "p.jsonl", Prime.header(0, "p"), Prime.entry(1, "compaction", summary="word" * 100))
    await auditor.load(tmp_path)
    assert {id: state.root.context_tokens for id, state in auditor.states.items()} == {"s1": 851, "c": 5780, "p": 100}


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ([], "unknown"),
        ([main.line(3, "system", subtype="turn_duration")], "done"),
        ([main.line(3, "progress", data={"type": "hook_progress", "hookEvent": "Stop"})], "done"),
        ([main.reply(3), main.user(4, "<command-name>/exit</command-name>")], "done"),
        ([main.user(3, "[Request interrupted by user]"), main.line(4, "system", subtype="turn_duration")], "cancelled"),
        ([main.reply(3), main.user(4, "and now?")], "unknown"),
    ],
)
async def test_a_status_is_known_where_a_line_says_how_the_turn_ended(auditor, tmp_path, lines, status):
    tree = await auditor.load(write(tmp_path / "s.jsonl", main.user(1, "go"), main.reply(2, stop=None), *lines))
    assert tree.status == status


@pytest.mark.parametrize("erased", [False, True])
async def test_what_release_0_1_imported_gains_the_rest_of_its_story_once(auditor, tmp_path, erased):
    async with rlmlog.open_store(shutil.copytree(BY_RELEASE / "store", tmp_path / "store")) as auditor.store:
        if erased:
            await rlmlog.redact(auditor.store, "s1", text="orders")
        sources, word = (
            shutil.copytree(BY_RELEASE / "sources", tmp_path / "sources"),
            "[redacted]" if erased else "orders",
        )
        await auditor.load(sources)
        heads = {id: state.head for id, state in auditor.states.items()}
        assert (auditor.report.changed, auditor.states["s1"].status) == ([], "done")
        titles = {one.session: one.title for one in await rlmlog.sessions(auditor.store)}
        assert titles == {"s1": f"Tidy the {word}", "c": "Run the tests"}
        assert (await said(auditor, "s1")).count(f"Also drop {word}") == 1
        assert await auditor.by_call("project", "branch", session="s1") == [("shop", "main"), ("shop", "fix")]
        assert (await auditor.events("late_tool_result", "s1"))[0].text.endswith(f"start of the {word}\n")
        assert (await auditor.events("late_tool_result", "c"))[0].outcome == "error"
        await auditor.load(shutil.copytree(sources, tmp_path / "copy"))
        assert {id: state.head for id, state in auditor.states.items()} == heads
