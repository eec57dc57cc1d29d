"""Every command with every flag, as real processes. A new flag fails here until a line below uses it.

A line is a command, and then what its output must hold. With --json, all of that output must be JSON.
"""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest

from rlmlog.adapters import cli
from support import postgres
from support.commands import COMMAND, clean_environment, rlmlog
from support.plays import MODEL, cell, staged

server, url = postgres.server, postgres.url
ROOT = Path(__file__).parents[3]
FROZEN = ROOT / "tests/format/frozen"
FILTERS = "--label team=a --since 2020-01-01 --until 2099-01-01 --tz Asia/Tokyo"
LEAK = "ghp_" + "R4nd0mT0k3nV4lu3Th4tL00ksR34l9xYz8Qw"
SETTINGS = f"""--config settings.toml --model {MODEL} --models openai/gpt-5-mini --max-depth 2
    --append-to-system-prompt Root. --subagent-append-to-system-prompt Child. --leaf-append-to-system-prompt Leaf.
    --skills skills --disabled-skills loud --skill-mode on --child-capabilities spawn,message
    --child-models {MODEL} --max-agents 9 --max-spawns 8 --max-concurrent-calls 7 --max-total-tokens 900000
    --max-cost-usd 6 --compact-at-tokens 50000 --idle-seconds 55 --max-live-kernels 4 --max-retries 3
    --stall-seconds 44 --cell-timeout-seconds 33 --cwd work --sandbox off --writable work --readable skills
    --network true --api chat --agents-md false --no-approve --allow-git true --base-url $MODEL
    --headers '{{"X-Team": "a"}}' --pass-env HOME --mcp-servers '{{}}'"""
NEW = "--context notes.txt --label team=a --json"
RECORDED = '"max_spawns":8'

READING = [
    ("import sources --label team=a --restore --verbose --prices prices.toml --json", '"s1"'),
    ("catalogue --rebuild --json", "catalogue"),
    (f"ls {FILTERS} --sort events --reverse --limit 1 --offset 1 --spent --json", '"team":"a"'),
    ("ls --status done --model openai/gpt-5 --title RUN --incomplete", "run"),
    ("ls --live --json", "[]"),
    ("tree run --at 9 --json", '"running"'),
    ("tree embedded --follow", "root"),
    ("replay run --agent root --type model_called --from 2 --at 20 --limit 1 --all --json", '"seq":9'),
    ("replay run --around 9 --text gpt", ""),
    ("replay run --follow --limit 2", "session started"),
    ("explain run --limit 1 --json", '"cache_misses"'),
    ("explain run --all", "Dearest calls"),
    ("request run 9 --json", '"messages"'),
    (f"usage --by week --by model {FILTERS} --sort cost --limit 1 --json", '"rows"'),
    ("usage --by agent --csv", "cost_usd"),
    (f"search . --regex --case-sensitive --in calls --tool bash --session s1 {FILTERS} --limit 1 --json", '"seq"'),
    ("view run --output page.html --no-open", "page.html"),
    ("export run --format otlp --with-text --output /dev/stdout", "resourceSpans"),
    ("verify run --head $HEAD --json", '"ok":true'),
    ("seal --key key --output seal.json --json", "seal.json"),
    ("verify --all --seal seal.json --signer key.pub --json", '"ok":true'),
]
CHANGING = [
    ("import sources --label team=a", "s1"),
    ("reprice run --prices prices.toml --dry-run --json", "run"),
    ("fork run --at 20 --as branch --json", "branch"),
    ("copy run --to other.db --as moved --salvage --json", "moved"),
    ("copy --all --to all.db --json", "embedded"),
    (f"send branch {LEAK} --to root --key k --wait 1 --json", "seq"),
    ("cancel branch root --reason enough --key c --wait 1 --json", "seq"),
    (f"secrets {FILTERS} --json", '"secrets":[]'),
    ("redact --all --secret $SECRET --yes --json", "branch"),
    ("redact embedded --seq 2 --dry-run --json", "events"),
    ("redact branch --text enough --json", "events"),
    ("rm branch --yes", ""),
    (f"prune --before 2099-01-01 {FILTERS} --dry-run --json", '"s1"'),
    ("prune --before 2099-01-01 --keep-spend --yes --json", '"run"'),
]
RUNNING = [
    (f"run main --session a {NEW} {SETTINGS}", "the notes"),
    ("replay a --type session_started --json", RECORDED),
    (f"resume a more --to root --label team=b --json {SETTINGS}", "the notes"),
    (f"chat --session b {NEW} {SETTINGS}", "the notes"),
    (f"acp {SETTINGS}", ""),
]
QUEUEING = [
    (f"submit main --session q {NEW} {SETTINGS}", '"q"'),
    (f"worker --concurrency 1 --drain-seconds 1 --until-empty {SETTINGS}", ""),
    ("replay q --type session_started,message --json", RECORDED),
    ("tree q --json", '"done"'),
]
DECIDING = [
    ("approvals asks --json", "print(context)"),
    ("deny asks $ASKED --reason no --by me --key d --wait 20 --json", "seq"),
    ("approve asks $ASKED --reason yes --by me --key a --wait 20 --json", "seq"),
]
FUZZING = [
    ("fuzz --seed 1 --runs 2 --jobs 2 --invariant checks:holds --json", '"violation'),
    ("""fuzz --plan '{"seed": 1}' --json""", '"violation'),
    ("fuzz --app payment_agent:checkout --crash after:3 --json", "crash"),
]
# These end only when they are stopped, or take seconds. Their own tests run them.
ELSEWHERE = {
    "demo --store": "adapters/cli/test_running.py",
    "serve --store --port --no-open": "adapters/web/test_server.py",
    "import --watch": "adapters/importers/test_watching.py",
    "fuzz --store --factory": "testkit/test_fuzz_command.py",
}


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(FROZEN / "format-1/jsonl", tmp_path / "store")
    shutil.copytree(FROZEN / "untold-0.1.0/sources", tmp_path / "sources")
    shutil.copy(ROOT / "examples/payment_agent.py", tmp_path)
    files = {
        "prices.toml": f'[models."{MODEL}"]\ninput_price = 1\noutput_price = 2',
        "settings.toml": "max_depth = 1",
        "notes.txt": "the notes",
        "skills/loud/SKILL.md": "---\nname: loud\ndescription: Shout.\n---\nShout.",
        "work/readme": "",
        "checks.py": "def holds(*seen):\n    assert seen",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def follow(lines, folder, store="store", **values):
    """Each of `values` gives what its $NAME stands for."""
    for line, wanted in lines:
        words = [values[word[1:]]() if word.startswith("$") else word for word in shlex.split(line)]
        done = rlmlog(
            *words, *["--store", store] * (words[0] != "fuzz"), cwd=folder, input="main\n" * ("chat" in words[:1])
        )
        assert wanted in done.stdout, (line, done.stdout, done.stderr)
        assert "--json" not in words or [*map(json.loads, done.stdout.splitlines())], line


def answer(folder, *words, status=0):
    return json.loads(rlmlog(*words, "--json", "--store", "store", cwd=folder, status=status).stdout)


def test_the_lines_have_every_flag_of_every_command():
    used = {}
    for line in (*(line for line, _ in (*READING, *CHANGING, *RUNNING, *QUEUEING, *DECIDING, *FUZZING)), *ELSEWHERE):
        used.setdefault(line.split()[0], {"--store"}).update(line.split())
    context = click.Context(cli.rlmlog)
    for name in cli.rlmlog.list_commands(context):
        options = [one for one in cli.rlmlog.get_command(context, name).params if isinstance(one, click.Option)]
        assert [one.opts for one in options if not used[name] & {*one.opts, *one.secondary_opts}] == [], name
    for line, test in ELSEWHERE.items():
        assert all(f'"{flag}"' in (ROOT / "tests" / test).read_text() for flag in line.split()[1:]), line


def test_reading(folder):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    follow(READING, folder, HEAD=lambda: answer(folder, "verify", "run")["head"])


def test_changing(folder):
    follow(CHANGING, folder, SECRET=lambda: answer(folder, "secrets")["secrets"][0]["id"])


def test_fuzzing(folder):
    follow(FUZZING, folder)


@pytest.mark.parametrize("lines", [RUNNING, QUEUEING], ids=["running", "queueing"])
def test_agents(folder, url, lines):
    def tell(seen):
        return next(message.text for message in seen.messages if message.role == "tool")

    with staged({"main": [cell("print(context)"), tell]}, folder) as stage:
        follow(lines, folder, url if lines is QUEUEING else "store", MODEL=lambda: stage.model.base_url)
    prompts = {(seen.system.count("Root."), "Shout." in seen.system) for seen in stage.model.requests}
    assert (prompts, {seen.headers["x-team"] for seen in stage.model.requests}) == ({(1, False)}, {"a"})


def test_deciding(folder):
    def asked():
        while True:
            assert host.poll() is None
            if (folder / "store/asks/events.jsonl").exists() and (waiting := answer(folder, "approvals", "asks")):
                return str(waiting[0]["seq"])

    with staged({"main": [cell("print(context)"), cell("print(2)"), "over"]}, folder) as stage:
        command = [*COMMAND, "run", "main", "--session", "asks", "--approve", "--model", MODEL, *stage.flags]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=folder, env=clean_environment(), **streams) as host:
            try:
                asked()
                follow(DECIDING, folder, ASKED=asked)
                assert host.communicate(timeout=60)[0] == b"over\n"
            finally:
                host.kill()
