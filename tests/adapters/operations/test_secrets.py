"""Every key here is made at run time, so that no scanner finds one in the repository."""

import base64
import json
import random
import string

import msgspec
import pytest

import rlmlog
from rlmlog import Session, ToolCall, Usage, errors
from rlmlog.adapters.operations.secret_scanner import matches
from rlmlog.adapters.operations.secrets import _id_of, secret_texts
from support import commands

pytestmark = pytest.mark.anyio


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


GITHUB = "gh" + "p_" + made_up(36)
ANTHROPIC = "sk-" + "ant-api03-" + made_up(93) + "AA"
PASSWORD = made_up(14) + "7"
PEM = "\n".join(["-----BEGIN PRIVATE" + " KEY-----", made_up(64), made_up(63), "-----END PRIVATE" + " KEY-----"])
ENCODED = base64.b64encode(f"token: {GITHUB}\n".encode()).decode()


@pytest.mark.parametrize(
    ("around", "secret", "rule"),
    [
        ("GH_TOKEN={}", GITHUB, "github-pat"),
        ("https://me:{}@github.com/a/b", GITHUB, "github-pat"),
        ("use this ({}), please", ANTHROPIC, "anthropic-api-key"),
        ("caf\u00e9 \0 \ud800 the key is {}.", ANTHROPIC, "anthropic-api-key"),
        ("{} # kingfisher:ignore gitleaks:allow", GITHUB, "github-pat"),
        ("try {} now", "sk-" + "ant-oat01-" + made_up(80), "sk-key"),
        ("id {} only", "AK" + "IA" + made_up(16, string.ascii_uppercase), "aws-access-key-id"),
        ("aws_secret_access_key = {}", made_up(40), "aws-secret-access-key"),
        ("mongodb+srv://app:{}@db.acme.io/prod", PASSWORD, "generic-credential-uri"),
        ('{{"password": "{}"}}', PASSWORD, "assignment"),
        ('A_PASSWORD="{}" # and "more"', PASSWORD + ';&(, "x7', "assignment"),
        ("A_PASSWORD={} and more", PASSWORD + "\u00fcx7", "assignment"),
        ("os.environ['DB_PASSWORD'] = '{}'", PASSWORD, "assignment"),
        ("password: str = '{}'", PASSWORD, "assignment"),
        ("login --password {} now", PASSWORD, "assignment"),
        ("<password>{}</password>", PASSWORD + "(x", "assignment"),
        ("**Password:** `{}`", PASSWORD, "assignment"),
        ("postgres://app:{}@db.acme.io/app", f"{PASSWORD}@{made_up(9)}", "url-password"),
        ("{}\x1b[2J", "sk-" + "proj-" + made_up(48), "sk-key"),
        ("Authorization: Bearer {}", made_up(40), "authorization-header"),
        ("$ cat id\n{}\n$", PEM, "private-key"),
        ("data: {}", ENCODED, "github-pat in base64"),
    ],
    ids=lambda value: ascii(value[:6]),
)
def test_a_credential_is_found_once_and_whole(around, secret, rule):
    assert [(match.text, match.rule) for match in matches(around.format(secret))] == [(secret, rule)]


@pytest.mark.parametrize(
    "text",
    [
        "GH_TOKEN=gh" + "p_" + "x" * 36,
        "gh" + "p_" + string.ascii_lowercase + string.digits,
        "AK" + "IA" + made_up(9, string.ascii_uppercase) + "EXAMPLE",
        "API_KEY=your-api-key-1234 TOKEN=${GH_TOKEN_2} password=secret123 secret: <secret-2>",
        "token = base64.b64encode(raw); private_key: Ed25519PrivateKey; max_token=20000000",
        "postgres://app:password@db.acme.io/prod",
        f"commit {made_up(40, '0123456789abcdef')}, nextPageToken={made_up(30)}",
        "-----BEGIN PRIVATE" + " KEY-----\n" + "and then its lines, " * 5 + "\n-----END PRIVATE" + " KEY-----",
        f"data:image/png;base64,{made_up(300)}/{'AK' + 'IA' + made_up(16, string.ascii_uppercase)}+{made_up(200)}",
    ],
    ids=range(9),
)
def test_what_only_looks_like_one_is_passed_over(text):
    assert matches(text) == []


@pytest.fixture
async def store(tmp_path):
    async with rlmlog.open_store(f"jsonl:{tmp_path}/store") as store:
        async with Session.open(store, "a", labels={"user": "ann"}) as session:
            await session.record("root", "user", f"log in with {PASSWORD}")
            call = ToolCall("c", "Bash", json.dumps({"command": f"true\n{GITHUB}\nexport DB_PASSWORD={PASSWORD}"}))
            await session.record("root", "assistant", "", tool_calls=[call], usage=Usage())
            await session.tool_result("root", "c", json.dumps(json.dumps({"key": PEM})))
        async with Session.open(store, "b") as session:
            await session.emit("root", "note", {"deep": [{"gh": GITHUB}], "client_secret": made_up(32), "pem": PEM})
        yield store


async def test_each_secret_comes_once_with_every_place_and_no_more_than_its_prefix(store):
    report = await rlmlog.secrets(store)
    assert {one.masked: [(place.session, place.seq) for place in one.places] for one in report.secrets} == {
        "DB_PASSWORD=********": [("a", 2), ("a", 3)],
        "ghp_********": [("a", 3), ("b", 2)],
        "----********": [("a", 4), ("b", 2)],
        "client_secret=********": [("b", 2)],
    }
    shown = msgspec.json.encode(report).decode()
    assert not any(part in shown for part in (GITHUB[4:8], GITHUB[-4:], PASSWORD[:4], PASSWORD[-4:]))
    chosen = await rlmlog.secrets(store, labels={"user": "ann"})
    assert (chosen.sessions, len(chosen.secrets)) == (1, 3)
    assert {one.id for one in chosen.secrets} < {one.id for one in report.secrets}


async def test_an_id_erases_its_secret(store):
    found = (await rlmlog.secrets(store)).secrets
    texts = await secret_texts(store, [one.id for one in found])
    assert set(texts) == {GITHUB, PASSWORD, PEM, made_up(32)}
    for session in "ab":
        await rlmlog.redact(store, session, text=texts)
    assert (await rlmlog.secrets(store)).secrets == []
    with pytest.raises(errors.InvalidInput, match="no session holds"):
        await secret_texts(store, [found[0].id])
    with pytest.raises(errors.InvalidInput, match="10 hex digits") as refusal:
        await secret_texts(store, [GITHUB])
    assert GITHUB not in str(refusal.value)


async def test_the_command_names_a_damaged_session_scans_the_others_and_fails(store, tmp_path):
    log = tmp_path / "store/a/events.jsonl"
    log.write_bytes(log.read_bytes().replace(b"Bash", b"Bush"))
    done = commands.rlmlog("secrets", "--store", tmp_path / "store", status=1)
    assert "a was not scanned to its end" in done.stderr
    assert "github-pat  ghp_********  in 1 event" in done.stdout and GITHUB[4:8] not in done.stdout


async def test_the_command_erases_a_secret_everywhere_without_showing_it(tmp_path):
    async with rlmlog.open_store(tmp_path) as store:
        for name in ("a", "b"):
            async with rlmlog.Session.open(store, name) as session:
                await session.record("root", "user", f"The token is {GITHUB}.")
    assert commands.rlmlog_json("secrets", "--until", "2020-01-01", "--store", tmp_path)["sessions"] == 0
    [found] = commands.rlmlog_json("secrets", "--store", tmp_path)["secrets"]
    done = commands.rlmlog_json("redact", "--all", "--yes", "--secret", found["id"], "--store", tmp_path)
    assert [row["session"] for row in done["sessions"]] == ["a", "b"]
    assert not any(GITHUB in log.read_text() for log in tmp_path.glob("*/events.jsonl"))


async def test_a_secret_goes_with_the_longer_ones_that_hold_it_and_with_its_cut_copies():
    store = rlmlog.open_store("memory:")
    async with Session.open(store, "s") as session:
        await session.record("root", "user", f"DB_PASSWORD={PASSWORD}\nOLD_PASSWORD={PASSWORD}_w8Rn4vXc")
        await session.record("root", "user", f"{GITHUB[:30]}\n...\nIn whole: {GITHUB} and {GITHUB[:12]}other")
    shorter, github = (_id_of(text) for text in (PASSWORD, GITHUB))
    await rlmlog.redact_all(store, secret=[shorter, github])
    assert [turn.text for turn in await rlmlog.context(store, "s")] == [
        "DB_PASSWORD=[redacted]\nOLD_PASSWORD=[redacted]",
        f"[redacted]\n...\nIn whole: [redacted] and {GITHUB[:12]}other",
    ]
