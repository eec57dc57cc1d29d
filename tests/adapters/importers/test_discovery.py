import os

import pytest

from rlmlog.adapters.importers import source_files
from support.transcripts import Claude, Codex, write

pytestmark = pytest.mark.anyio
main = Claude()


async def test_a_transcript_is_found_behind_any_number_of_bookkeeping_lines(auditor, tmp_path):
    write(tmp_path / "s1.jsonl", *[{"type": "file-history-snapshot"}] * 300, main.reply(1))
    write(tmp_path / "s2.jsonl", *[{"type": "summary"}] * 300, Claude("s2").reply(1), Claude("s2").reply(2))
    await auditor.load(tmp_path)
    assert auditor.inputs == {"s1": 100, "s2": 100}


async def test_a_session_that_went_on_in_another_folder_has_the_calls_of_both_files(auditor, tmp_path):
    write(tmp_path / "one/s1.jsonl", main.reply(1), main.reply(2, tokens=20))
    write(tmp_path / "two/s1.jsonl", main.reply(1), main.reply(3, tokens=3))
    await auditor.load(tmp_path)
    assert auditor.inputs == {"s1": 123}


async def test_a_file_that_differs_from_another_with_its_id_is_reported(auditor, tmp_path):
    write(tmp_path / "long.jsonl", *Codex.start(0, "t"), Codex.count(1, 100, 100))
    write(tmp_path / "early.jsonl", *Codex.start(0, "t"))
    rival = write(tmp_path / "rival.jsonl", *Codex.start(0, "t"), Codex.count(1, 7, 7))
    await auditor.load(tmp_path)
    assert (auditor.inputs, [*auditor.report.unreadable]) == ({"t": 100}, [str(rival)])


async def test_input_past_the_size_limits_is_named(auditor, tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "MAX_LINE", 2**20)
    os.truncate(write(tmp_path / "s1.jsonl", main.reply(1)), 2**31)
    os.truncate(write(tmp_path / "t.json", '{"schema_version": "ATIF-v1.7",'), 2**33)
    tree = await auditor.load(tmp_path)
    assert (tree.total.input, tree.total.complete) == (100, False)
    assert "s1.jsonl:2: this line is over the limit" in auditor.gaps[0]
    assert "over the limit of 1,024 MiB" in auditor.report.unreadable[str(tmp_path / "t.json")]


async def test_models_without_a_price_are_named(auditor, tmp_path):
    await auditor.load(write(tmp_path / "s1.jsonl", main.reply(1), main.reply(2, model="home-made")))
    assert auditor.report.unpriced == ["home-made"]
