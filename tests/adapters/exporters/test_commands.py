import asyncio
import json
import os
import resource
import stat
import time

import pytest

from support.audited import alter, review
from support.commands import rlmlog, rlmlog_json


@pytest.fixture
def store(tmp_path):
    asyncio.run(review(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def opener(tmp_path):
    """An environment whose desktop opener notes its argument, and the file that it notes it in."""
    (programs := tmp_path / "bin").mkdir()
    for name in ("open", "xdg-open"):
        (programs / name).write_text(f'#!/bin/sh\necho "$1" > "{tmp_path}/draft"\n/bin/mv "{tmp_path}/draft" "$NOTE"\n')
        (programs / name).chmod(0o700)
    note = tmp_path / "opened"
    return {"PATH": str(programs), "NOTE": str(note), "DISPLAY": "", "WAYLAND_DISPLAY": ""}, note


def test_a_file_is_private_and_equals_what_stdout_gets(store, tmp_path):
    file = tmp_path / "out.json"
    file.write_text("an earlier export")
    rlmlog("export", "--store", store, "--format", "atif", "-o", file, umask=0o022)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert json.loads(file.read_text())["session_id"] == "review"
    assert rlmlog("export", "rev", "--store", store, "--format", "atif").stdout == file.read_text()


@pytest.mark.parametrize("crash", [False, True])
def test_each_agents_spend_survives_an_atif_round_trip(tmp_path, crash):
    def spend(node):
        own = node["own"]
        return own | {"cost_usd": float(own["cost_usd"])}, [(child["name"], spend(child)) for child in node["children"]]

    record = asyncio.run(review(tmp_path / "store", crash=crash))
    rlmlog("export", "--store", tmp_path / "store", "--format", "atif", "-o", tmp_path / "trajectory.json")
    rlmlog("import", tmp_path / "trajectory.json", "--store", tmp_path / "again")
    assert spend(rlmlog_json("tree", "--store", tmp_path / "again")) == spend(record.tree.as_json())


def test_a_failed_write_leaves_the_old_file_and_no_other(store, tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    file = tmp_path / "out.csv"
    file.write_text("an earlier export")
    command = ("export", "--store", store, "--format", "csv", "-o", file)
    failed = rlmlog(*command, status=1, preexec_fn=small_files, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert "cannot write" in failed.stderr
    assert (file.read_text(), sorted(os.listdir(tmp_path))) == ("an earlier export", ["out.csv", "store"])


def test_an_export_never_replaces_a_log(store):
    log = store / "review/events.jsonl"
    before = log.read_bytes()
    rlmlog("export", "--store", store, "--format", "csv", "-o", log, status=2)
    assert log.read_bytes() == before


def test_a_damaged_log_exports_only_as_a_page(store, tmp_path):
    seq = alter(store / "review/events.jsonl", "Looking.", "Cooking.")
    refused = rlmlog("export", "--store", store, "--format", "otlp", status=1)
    assert (refused.stdout, f"damaged at event {seq}" in refused.stderr) == ("", True)
    viewed = rlmlog("view", "--store", store, "--no-open", status=1, cwd=tmp_path)
    assert f"damaged at event {seq}" in viewed.stderr
    assert "Delegating." in (tmp_path / "rlmlog-review.html").read_text()


def test_view_prints_the_path_and_opens_it_on_a_desktop(store, tmp_path, opener):
    environment, note = opener
    viewed = rlmlog("view", "--store", store, cwd=tmp_path, env=environment | {"DISPLAY": ":9"})
    deadline = time.monotonic() + 10
    while not note.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert note.read_text() == viewed.stdout == f"{tmp_path / 'rlmlog-review.html'}\n"


@pytest.mark.skipif(os.uname().sysname == "Darwin", reason="macOS always has a desktop")
def test_view_starts_nothing_without_a_display(store, tmp_path, opener):
    environment, note = opener
    assert "no desktop" in rlmlog("view", "--store", store, cwd=tmp_path, env=environment).stderr
    assert not note.exists()
