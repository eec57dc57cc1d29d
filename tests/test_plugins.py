"""Stores, providers and importers of other packages, found by their real entry points."""

import json
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest

from support import commands
from support.plays import cell, staged

EXAMPLE = Path(__file__).parents[1] / "examples/plugin"


@pytest.fixture(scope="module")
def example_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", site, EXAMPLE], check=True)
    with zipfile.ZipFile(next(site.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site


@pytest.fixture
def rlmlog(example_site, tmp_path):
    """The command, with the example and whatever `install` adds."""
    environment = {
        "PYTHONPATH": f"{example_site}:{tmp_path}",
        "XDG_DATA_HOME": str(tmp_path / "data"),
        "MY_KEY": "k" * 9,
    }
    return partial(commands.rlmlog, env={**environment, "RLMLOG_STORE": f"segments:{tmp_path}/store"}, cwd=tmp_path)


@pytest.fixture
def install(tmp_path):
    def install(group, name, code, module="mine"):
        (tmp_path / f"{module}.py").write_text(code)
        (info := tmp_path / f"{module}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[rlmlog.{group}]\n{name} = {module}:IT\n")

    return install


def test_the_examples_store_provider_and_importer_work_from_every_command(rlmlog, tmp_path):
    with staged({"main": [cell("6 * 7"), "It is 42."]}, tmp_path) as stage:
        url = ("--base-url", stage.model.base_url)
        assert rlmlog("run", "main", "--session", "s", "--model", "ollama/qwen3", *url).stdout == "It is 42.\n"
        assert rlmlog("resume", "s", "Again", *url).stdout == "It is 42.\n"
    call = json.loads(rlmlog("replay", "s", "--type", "model_called", "--json").stdout.splitlines()[0])
    assert json.loads(rlmlog("request", "s", call["seq"]).stdout) == stage.model.requests[0].body
    for result in ("new", "unchanged"):
        (imported,) = json.loads(rlmlog("import", EXAMPLE, "--json").stdout)["sessions"]
        assert (imported["format"], imported["result"], imported["total"]["cost_usd"]) == (
            "chatlog",
            result,
            "0.001525",
        )
    assert "$0.0015" in rlmlog("tree", "c1").stdout
    assert "openai/gpt-5" in rlmlog("usage", "--by", "model").stdout
    rlmlog("redact", "c1", "--text", "order 7")
    assert "Where is [redacted]?" in rlmlog("export", "c1", "--format", "csv").stdout
    assert Path(rlmlog("view", "c1", "--no-open").stdout.strip()).exists()
    rlmlog("fork", "s", "--as", "branch")
    rlmlog("copy", "--all", "--to", "segments:other")
    rlmlog("rm", "s", "--yes")
    assert sorted(row["session"] for row in json.loads(rlmlog("ls", "--json").stdout)) == ["branch", "c1"]
    assert ": ok" in rlmlog("verify", "s", "--store", "segments:other").stdout
    assert "The log verifies" in rlmlog("demo").stdout
    assert json.loads(rlmlog("fuzz", "--store", "segments:fuzzed", "--runs", 1, "--json").stdout)["violations"] == 0


def test_two_stores_with_no_place_for_files_do_not_share_one(rlmlog, install, tmp_path):
    install("stores", "my-store", "from custom_store import *\nclass IT(SegmentStore): directory = Store.directory")
    with staged({"main": [cell("x, key = 42, 'hunter2'"), "done", cell("x"), "done"]}, tmp_path) as stage:
        url = ("--base-url", stage.model.base_url)
        rlmlog("run", "main", "--session", "s", "--model", "openai/gpt-5", "--store", "my-store:a", *url)
        rlmlog("copy", "s", "--store", "my-store:a", "--to", "my-store:b")
        respelt = rlmlog("redact", "s", "--text", "hunter2", "--store", "my-store:./a", status=1)
        assert "kernel-state.pickle" in respelt.stderr
        rlmlog("rm", "s", "--yes", "--store", "my-store:a")
        rlmlog("resume", "s", "Again", "--store", "my-store:b", *url)
    assert stage.model.requests[-1].messages[-1].text.strip().endswith("42")


def test_a_provider_gets_its_own_address_and_key_which_no_cell_sees(rlmlog, install, tmp_path):
    with staged({"main": [cell("import os; os.environ.get('MY_KEY', 'hidden')"), "done"]}, tmp_path) as stage:
        code = f"from rlmlog.plugins import *\nIT = chat_completions({stage.model.base_url!r}, 'MY_KEY')"
        install("providers", "acme", code)
        rlmlog("run", "main", "--model", "acme/m1")
    last = stage.model.requests[-1]
    assert (last.body["model"], last.headers["authorization"]) == ("m1", "Bearer kkkkkkkkk")
    assert "hidden" in last.messages[-1].text


@pytest.mark.parametrize(
    ("group", "name", "code", "command", "message"),
    [
        ("stores", "odd", "import nothing_there", "ls --store odd:x", "'odd' (mine:IT) cannot be loaded"),
        ("stores", "odd", "IT = str", "ls --store odd:x", "must return an rlmlog.Store"),
        ("stores", "segments", "IT = str", "ls", "has the same name as"),
        ("providers", "odd", "IT = 1", "run task --model odd/m", "is not an rlmlog.plugins.ProviderSpec"),
        ("importers", "odd", "", "import .", "cannot be loaded"),
    ],
)
def test_a_broken_plugin_is_named(rlmlog, install, group, name, code, command, message):
    install(group, name, code)
    assert message in rlmlog(*command.split(), status=1).stderr


def test_a_plugin_cannot_take_one_of_our_names(rlmlog, install):
    install("providers", "openai", "raise SystemExit(9)")
    assert "OPENAI_API_KEY" in rlmlog("run", "task", "--model", "openai/gpt-5", status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[900, 40]", "[-900, 40]", "token counts must be whole numbers"),
        ("[900, 40]", '["900", 40]', "token counts must be whole numbers"),
        ("2027-01-31T14:30:02Z", "yesterday", "not an ISO time"),
        ('"It ships today."', "null", "must be a str"),
    ],
)
def test_a_bad_step_from_an_importer_is_named_and_nothing_is_written(rlmlog, tmp_path, old, new, message):
    log = Path(shutil.copy(EXAMPLE / "chat.jsonl", tmp_path))
    log.write_text(log.read_text().replace(old, new))
    assert message in rlmlog("import", log, status=1).stderr
    assert rlmlog("ls", "--json").stdout.strip() == "[]"


IMPORTER = """
from rlmlog.plugins import *
IT = Importer(
    title="mine",
    recognise=lambda path, record: SourceFile(path, record["mine"]) if "mine" in record else None,
    read=lambda source: Transcript([SourceAgent(steps=[{steps}])]),
)"""


def test_a_reply_that_an_importer_gives_no_usage_is_not_free(rlmlog, install, tmp_path):
    install("importers", "mine", IMPORTER.format(steps='ReplyStep("1", "", [Content("Hi")])'))
    (tmp_path / "log.jsonl").write_text('{"mine": "m"}')
    assert json.loads(rlmlog("import", "log.jsonl", "--json").stdout)["total"]["complete"] is False


@pytest.mark.parametrize(
    ("id", "steps", "message"),
    [
        (7, "", "must give SourceFile(path, id: str)"),
        ("m", 'EndStep("1", "", "deleted")', "only a child can be deleted"),
        ("m", '*[ReplyStep("1", "", [])] * 2', "the key '1' twice"),
        ("m", "1 / 0", "raised ZeroDivisionError"),
    ],
)
def test_one_importers_mistake_does_not_stop_the_other_files(rlmlog, install, tmp_path, id, steps, message):
    install("importers", "mine", IMPORTER.format(steps=steps))
    (tmp_path / "log.jsonl").write_text(json.dumps({"mine": id}))
    assert message in rlmlog("import", "log.jsonl", EXAMPLE, status=1).stderr
    assert [row["session"] for row in json.loads(rlmlog("ls", "--json").stdout)] == ["c1"]
