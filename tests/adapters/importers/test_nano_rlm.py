from decimal import Decimal
from itertools import permutations

import pytest

from support.transcripts import write

pytestmark = pytest.mark.anyio
CALL = {"type": "assistant", "turn": 0, "tool_calls": [{"name": "ipython", "args": {"code": "rlm()"}}]}
RESULT = {"type": "tool_result", "turn": 0, "content": "result"}


def agent(folder, start, tokens, *lines):
    usage = {"usage": {"prompt_tokens": tokens, "completion_tokens": 1}} if tokens else {}
    meta = {"session_id": folder.name, "model": "openai/gpt-5-mini", "depth": 0, "prompt_preview": "task", **usage}
    write(folder / "meta.json", {**meta, "start_time": 1.78e9 + start, "status": "done" if tokens else "running"})
    lines = (*lines, *([{"type": "done", **usage}] if tokens else []))
    write(folder / "messages.jsonl", *({**line, "timestamp": 1.78e9 + start + n} for n, line in enumerate(lines, 1)))


async def test_the_folders_give_the_tree_and_each_total_counts_once(auditor, tmp_path):
    compaction = {"type": "compaction", "summary": "so far", "usage": {"prompt_tokens": 40}}
    agent(tmp_path / "abc", 0, 100, CALL, RESULT, compaction)
    agent(tmp_path / "abc/sub-1", 1.5, 20, CALL)
    agent(tmp_path / "abc/sub-1/sub-1", 3, 3)
    tree = await auditor.load(tmp_path / "abc/sub-1/messages.jsonl")
    assert (tree.own.input, tree.children[0].total.input, tree.status) == (100, 23, "done")
    assert auditor.missing == {"unpriced_term:uncached input": 3}
    assert tree.total.cost_usd == (123 * Decimal("0.025") + 3 * 2) / 10**6
    assert (await auditor.events("spawned"))[0].tool_call == (await auditor.events("tool_result"))[0].tool_call
    assert "lower bound" in auditor.remarks[0]


async def test_an_agent_without_a_total_is_unknown_until_it_writes_one(auditor, tmp_path):
    lines = CALL, RESULT, {"type": "prompt_rollback", "reason": "error"}, CALL, RESULT
    agent(tmp_path / "abc", 0, None, *lines)
    assert (await auditor.load(tmp_path)).total.cost_usd is None
    agent(tmp_path / "abc", 0, 100, *lines)
    tree = await auditor.load(tmp_path)
    assert (tree.total.input, len(await auditor.events("tool_result"))) == (100, 2)
    assert auditor.missing == {"unpriced_term:uncached input": 1}


async def test_a_child_whose_folder_is_gone_is_a_gap(auditor, tmp_path):
    agent(tmp_path / "abc", 0, 100, CALL, RESULT, {"type": "sub_spawn", "child_dir": "sub-9"})
    assert not (await auditor.load(tmp_path)).children[0].total.complete
    assert "messages.jsonl:3: the files of sub-9" in auditor.gaps[0]


@pytest.mark.parametrize("order", list(permutations(["abc", "apart", "further"])))
async def test_children_that_are_also_imported_alone_are_counted_in_their_root(auditor, tmp_path, order):
    agent(tmp_path / "abc", 0, 100, CALL, RESULT)
    for folder in ("abc", "apart"):
        agent(tmp_path / folder / "sub-1", 1.5, 20, CALL)
    for folder in ("abc/sub-1", "apart/sub-1", "further"):
        agent(tmp_path / folder / "sub-2", 3, 3)
    for folder in order:
        await auditor.load(tmp_path / folder)
    assert auditor.inputs == {"abc": 123, "sub-1": 0, "sub-2": 0}
