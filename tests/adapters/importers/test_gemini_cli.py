import gzip
import itertools
import json

import pytest

from support.transcripts import at, write

pytestmark = pytest.mark.anyio
CHILD = "11111111-2222-4333-8444-555555555555"
ACKNOWLEDGED = "Got it. Thanks for the additional context!"


def header(id="g", n=0, **fields):
    return {"sessionId": id, "projectHash": "p", "startTime": at(n), "kind": "main", **fields}


def said(n, text, kind="user"):
    return {"id": f"m{n}", "timestamp": at(n), "type": kind, "content": [{"text": text}]}


def reply(n, tokens=100, *calls, **counts):
    counts = {"input": tokens, "output": 10, "cached": 0, "thoughts": 5, "tool": 0, "total": tokens + 15, **counts}
    fields = {"content": "" if calls else "ok", "tokens": counts, "model": "gemini-2.5-flash", "toolCalls": calls}
    return said(n, "", "gemini") | fields


def call(id, name, output="fine", status="success", **fields):
    result = [{"functionResponse": {"id": id, "name": name, "response": {"output": output}}}]
    return {"id": id, "name": name, "args": {}, "status": status, "result": result, **fields}


async def test_rewritten_and_rewound_replies_count_once(auditor, tmp_path):
    failing = call("c", "run_shell_command", "Output: no\nExit Code: 3")
    thought = {"thoughts": [{"subject": "Plan", "description": "look"}]}
    lines = [
        header(),
        said(1, "go"),
        reply(2, cached=60) | thought | {"tokens": None},
        reply(2, 100, failing, cached=60),
    ]
    lines += [reply(3, 20), {"$rewindTo": "m3"}, {"$set": {"messages": [said(1, "go"), said(2, "", "gemini")]}}]
    lines += [{"$patch": {"removeIds": ["m1"], "updates": [{"id": "m2", "content": "masked"}]}}, reply(4, 3)]
    tree = await auditor.load(write(tmp_path / "s.jsonl", *lines))
    total = tree.total
    assert (total.input, total.cache_read, total.output, total.complete, tree.status) == (63, 60, 45, True, "done")
    assert [(one.outcome, one.body.text) for one in await auditor.events("tool_result")] == [
        ("error", "Output: no\nExit Code: 3")
    ]
    assert (await auditor.events("message"))[1].body.data == {"thinking": "Plan: look"}
    assert [one.kind for one in await auditor.events("custom")] == ["rewind"]


async def test_a_chat_that_grows_line_by_line_ends_as_if_imported_whole(auditor, tmp_path):
    scheduled = call("c", "glob", status="scheduled") | {"result": None}
    lines = [header(), said(1, "go"), reply(2) | {"tokens": None}, reply(2, 100, scheduled)]
    lines += [reply(2, 100, call("c", "glob")), reply(3, 20)]
    for end in range(2, len(lines) + 1):
        tree = await auditor.load(write(tmp_path / "s.jsonl", *lines[:end]))
    assert (tree.total.input, tree.total.complete, len(await auditor.events("tool_result"))) == (120, True, 1)


async def test_the_title_and_the_folder_are_not_boilerplate(transcript_of, tmp_path):
    context = said(0, "<session_context>\n- **Workspace Directories:**\n  - /src/shop\n")
    prompt = said(2, "fix @a.py and its pasted text") | {"displayContent": "fix @a.py"}
    read = transcript_of(write(tmp_path / "s.jsonl", header(), context, said(1, "/model"), prompt))
    assert (read.title, read.workplace.directory) == ("fix @a.py", "/src/shop")
    write(tmp_path / "shop/.project_root", "/src/cart")
    read = transcript_of(write(tmp_path / "shop/chats/s.jsonl", header(), prompt, {"$set": {"summary": "Cart"}}))
    assert (read.title, read.workplace.directory) == ("Cart", "/src/cart")
    assert read.agents[0].reasons["summary"] == "no_usage"


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
async def test_a_document_its_migration_and_a_copy_count_once_in_any_order(auditor, tmp_path, order):
    old = [said(1, "go"), reply(2), reply(3, 20)]
    files = [
        write(tmp_path / "a/session-1.json", json.dumps(header(messages=old), indent=2)),
        write(tmp_path / "b/session-1.jsonl", header(), *old, reply(30, 3)),
        write(tmp_path / "c/session-2.jsonl", header("copy", 10), old[2], reply(11, 4000)),
    ]
    for index in order:
        await auditor.load(files[index])
    await auditor.load(tmp_path)
    assert (auditor.inputs, auditor.missing) == ({"g": 123, "copy": 4000}, {})


async def test_a_sub_agent_is_a_child_and_is_missed_until_it_is_found(auditor, tmp_path):
    spawn = call("c", "invoke_agent", agentId=CHILD, args={"agent_name": "scout"})
    await auditor.load(write(tmp_path / "chats/session-1.jsonl", header(), reply(1, 100, spawn)))
    assert auditor.missing == {"missing_agent": 1}
    lines = header(CHILD, 2, kind="subagent"), said(2, "look"), reply(3, 20, call("d", "complete_task"))
    tree = await auditor.load(write(tmp_path / f"chats/g/{CHILD}.jsonl", *lines))
    assert ([(one.own.input, one.status) for one in tree.children], auditor.missing) == ([(20, "done")], {})
    await auditor.load(write(tmp_path / "moved/child.jsonl", *lines))
    assert (await auditor.bill()).input == 120


async def test_an_older_sub_agent_has_its_parents_id(auditor, tmp_path):
    write(tmp_path / "session-1.json", header(messages=[reply(1, 100, call("c", "codebase_investigator"))]))
    write(tmp_path / "session-2.json", header(n=2, kind="subagent", messages=[said(2, "look"), reply(3, 20)]))
    tree = await auditor.load(tmp_path)
    assert ([(one.name, one.own.input) for one in tree.children], auditor.missing) == (
        [("codebase_investigator", 20)],
        {},
    )


@pytest.mark.parametrize(("tokens", "missing"), [(20, {"compaction": 1}), (200, {})])
async def test_an_older_chat_goes_on_in_a_new_document(auditor, tmp_path, tokens, missing):
    write(tmp_path / "session-1.json", header(messages=[reply(1)]))
    write(tmp_path / "session-2.json", header(n=2, messages=[reply(3, tokens)]))
    await auditor.load(tmp_path)
    assert (auditor.inputs, auditor.missing) == ({"g": 100 + tokens}, missing)


@pytest.mark.parametrize("is_patched", [False, True])
async def test_a_compaction_does_not_repeat_what_it_keeps(auditor, tmp_path, is_patched):
    kept = [said(5, "summary"), said(6, ACKNOWLEDGED, "gemini"), said(7, "go") | {"timestamp": at(6)}]
    updates = [{"id": "m1", "content": "summary"}, {"id": "m2", "content": ACKNOWLEDGED}]
    compaction = [{"$patch": {"updates": updates}}] if is_patched else [*kept, {"$patch": {"removeIds": ["m1"]}}]
    await auditor.load(write(tmp_path / "s.jsonl", header(), said(1, "go"), reply(2), *compaction, reply(8, 20)))
    assert [one.body.text for one in await auditor.events("compacted")] == ["summary"]
    assert [one.body.text for one in await auditor.events("message")] == ["go", "ok", "ok"]
    assert (auditor.inputs, auditor.missing) == ({"g": 120}, {"compaction": 1})


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([reply(2, surcharge=4)], "unknown_field:surcharge"),
        ([reply(2, total=900)], "stated_total"),
        ([reply(2), reply(3) | {"tokens": None}], "no_usage"),
        ([reply(2, 100, call("c", "google_web_search"))], "no_usage"),
        ([reply(2, 100, call("c", "delegate_to_agent"))], "missing_agent"),
        ([reply(2), reply(3) | {"type": "router"}], "unknown_line:router"),
        ([reply(2), '{"id": "m3", "type": "gem'], "unreadable_lines"),
        ([reply(2), said(3, "more"), said(4, "Request cancelled.", "info")], "cut_off"),
        ([reply(2), said(3, "more")], "in_flight"),
        ([reply(2), {"$set": {"messages": [said(3, "<state_snapshot>so</state_snapshot>")]}}], "compaction"),
    ],
)
async def test_what_is_not_recorded_or_understood_makes_a_lower_bound(auditor, tmp_path, lines, reason):
    await auditor.load(write(tmp_path / "s.jsonl", header(), *lines))
    assert (auditor.inputs, auditor.missing) == ({"g": 100}, {reason: 1})


async def test_a_document_is_read_however_it_was_saved_and_qwen_codes_is_named(auditor, tmp_path):
    text = json.dumps(header(messages=[reply(1)]), indent=2).replace("\n", "\r\n")
    (tmp_path / "chat.json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    qwen = write(tmp_path / "q.json", header("q", messages=[reply(1) | {"type": "qwen"}]))
    await auditor.load(tmp_path)
    assert (auditor.inputs, auditor.missing) == ({"g": 100}, {})
    assert "Qwen Code" in auditor.report.skipped[str(qwen)]
