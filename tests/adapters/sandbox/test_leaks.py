"""Secrets stay out of kernels and logs, and ordinary words stay as they are."""

import ast

import pytest

from rlmlog.adapters.providers.scripted import Answer, ScriptedModel

SECRETS = {
    "DATABASE_URL": "postgres://app:planted-pw-0001@db/x",
    "STRIPE_KEY": "planted-pw-0002",
    "DB_PASS": "planted-pw-0003",
    "GITHUB_PAT": "planted-pw-0004",
    "npm_config_//npm.invalid/:_authToken": "planted-pw-0005",
    "CONDA_CHANNELS": "https://conda.invalid/t/planted-7a1f03c9/channel",
    "UV_PUBLISH_TOKEN": "planted-pw-0006",
}


@pytest.fixture
def desk(any_desk):
    any_desk.env["RLMLOG_SANDBOX"] = "off"
    return any_desk


def test_kernels_get_only_allowed_variables_and_known_secrets_are_masked_wherever_a_cell_finds_them(desk):
    desk.env |= SECRETS | {"ANYTHING_ELSE": "x", "WANTED": "y", "LC_TIME": "C", "https_proxy": "http://proxy.invalid"}
    (desk.project / "notes").write_text(" ".join(SECRETS.values()))
    names, notes = desk.run("import os; print([*os.environ])", "!cat notes", flags=("--pass-env", "WANTED"))
    assert {*ast.literal_eval(names)} & desk.env.keys() >= {"WANTED", "LC_TIME", "https_proxy", "HOME"}
    assert {*ast.literal_eval(names)} & {*SECRETS, "ANYTHING_ELSE", "RLMLOG_API_KEY"} == set()
    assert notes.count("[masked]") == len(SECRETS) and "planted" not in notes


def test_no_part_of_a_key_gets_through_a_cut_or_a_colour(desk):
    (desk.project / "key").write_text(desk.key)
    cells = ["key = open('key').read(); print(key[:9] + '\\x1b[31m' + key[9:])"]
    for middle in (20_000, 200_000):
        for inside in (1, 12, len(desk.key) - 1):
            cells.append(f"print('y' * {10_000 - inside} + key + 'z' * {middle} + key + 'y' * {9_999 - inside})")
    coloured, *cut = desk.run(*cells)
    assert coloured == "[masked]"
    for result in cut:
        head, notice, tail = result.splitlines()[:3]
        assert (set(head), "characters cut" in notice, set(tail)) == ({"y"}, True, {"y"})


@pytest.mark.parametrize("word", ["postgres", "admin123", "change-me", "Development"])
def test_a_password_that_is_an_ordinary_word_changes_no_task_code_or_answer(desk, word):
    desk.env["POSTGRES_PASSWORD"] = word
    line = f"POSTGRES_PASSWORD={word}"

    def script(seen):
        code = f"open('db.env', 'w').write({line!r})\n!cat db.env"
        return Answer(f"Set {line}") if seen.messages[-1].role == "tool" else Answer(code=code)

    with ScriptedModel(script) as model:
        done = desk.command("run", f"Write {line}", "--model", "openai/gpt-5", "--base-url", model.base_url)
    assert (model.requests[0].messages[0].text, done.stdout) == (f"Write {line}", f"Set {line}\n")
    assert (desk.project / "db.env").read_text() == line
    assert model.requests[1].messages[-1].text == "POSTGRES_PASSWORD=[masked]"


def test_an_index_keeps_its_address_without_its_password_and_a_key_that_is_a_name_is_no_secret(desk):
    desk.env |= {"PIP_INDEX_URL": "https://me:pw@a.invalid/x", "UV_INDEX_URL": "https://ghp_a81f03c7@b.invalid/x"}
    desk.env |= {"S3_KEY": "data/2024/report.csv", "CACHE_KEY": "user_profile_v2"}
    shown = desk.run("!echo $PIP_INDEX_URL $UV_INDEX_URL data/2024/report.csv user_profile_v2")
    assert shown == ["https://a.invalid/x https://b.invalid/x data/2024/report.csv user_profile_v2"]
