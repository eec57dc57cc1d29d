"""Long texts move through variables, and the model is told what it needs to plan."""

import base64
import json
import re
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import rlmlog
from rlmlog.adapters.config.context_files import read_context
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import RunFailed
from support.commands import rlmlog as command
from support.commands import rlmlog_json
from support.plays import cell, heard, staged, wire_text

pytestmark = pytest.mark.anyio
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
SHOW = f"from IPython.display import Image; display(Image({base64.b64decode(PIXEL)!r}))"


async def test_long_tasks_messages_and_answers_stay_out_of_prompts(tmp_path):
    fetch = "[row] = await rlm.results(); mail = [one.text for one in await history() if 'mmm' in one.text]"
    facts = "[row.name, row.status, len(row.answer), len(row.value[0]), mail[-1].count('m') > 50_000]"
    parts = {
        "main": [
            cell("await rlm('echo\\n' + 'x' * 300_000, name='a')"),
            lambda seen: cell(f"{fetch}; await final_answer({facts})") if "notice" in heard(seen) else "waiting",
        ],
        "echo": cell("await agent_message.send('m' * 50_000); await final_answer([context])"),
    }
    with staged(parts, tmp_path) as stage:
        assert json.loads(await stage.run()) == ["a", "done", 300_010, 300_005, True]
    assert max(len(seen.raw) for seen in stage.model.requests) < 20_000
    assert "of 300,005 characters. Your variable `context`" in heard(stage.requests("echo")[0])
    assert (await stage.state()).status == "done"


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("await final_answer('early'); 1/0", "was not taken"),
        ("await rlm('child'); await final_answer('early')", "still at work"),
        ("await final_answer(object())", "cannot be an answer"),
    ],
)
async def test_a_final_answer_that_cannot_stand_says_why(tmp_path, code, told):
    with staged({"main": [cell(code), "later"], "child": Answer("ok", delay=0.5)}, tmp_path) as stage:
        assert await stage.run() == "later"
    assert told in (await stage.results())[0]


async def test_children_that_end_together_wake_their_parent_once(tmp_path):
    children = {f"c{n}": Answer("ok", delay=0.6 + n / 10) for n in range(5)}
    with staged({"main": [cell("for n in range(5): await rlm(f'c{n}')"), "rest"], **children}, tmp_path) as stage:
        await stage.run()
    assert [heard(seen).count("[notice: completed, ") for seen in stage.requests("main")] == [0, 0, 5]
    assert {mail.kind for mail in await stage.events("message_sent")} == {"message", "task", "completed_without_reply"}


async def test_an_empty_reply_is_asked_for_again_and_a_child_passes_on_its_last_words(tmp_path):
    parts = {"main": [cell("await rlm('child')"), "", heard], "child": [Answer("It is 42.", code="1", delay=0.3), ""]}
    with staged(parts, tmp_path) as stage:
        assert (await stage.run()).endswith("It is 42.")
        stage.model.script = lambda _: Answer("")
        with pytest.raises(RunFailed) as failure:
            await stage.resume("more")
    assert failure.value.cause == "empty"


async def test_context_and_the_api_come_back(tmp_path):
    codes = "for context in 'ab': pass", "del context", "context", "%reset -f", "context, callable(llm_query)"
    with staged({"main": [*map(cell, codes), "done"]}, tmp_path) as stage:
        await stage.run(context="input")
    told, _, back, _, after_reset = await stage.results()
    assert ("`del context`" in told, back, after_reset) == (True, "'input'\n", "('input', True)\n")


def test_context_takes_several_files_a_folder_and_stdin(tmp_path):
    for name, data in {"a.txt": b"A", "docs/b.md": b"B\r\n", "docs/.env": b"KEY", "docs/c.bin": b"\0\1"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with staged({"main": cell("await final_answer(context)")}, tmp_path) as stage:
        flags = "--model", "openai/m", *stage.flags, "--context", "a.txt", "--context", "docs", "--context", "-"
        done = command("run", "main", *flags, "--json", cwd=tmp_path, input="piped ✓")
    assert json.loads(done.stdout)["answer"] == "==> a.txt <==\nA\n==> docs/b.md <==\nB\n\n==> stdin <==\npiped ✓"
    assert "c.bin" in done.stderr and "58 characters: 3 files" in stage.model.requests[0].system
    assert rlmlog_json("resume", "--store", stage.store)["answer"].endswith("✓")


async def test_the_prompt_has_the_limits_and_the_projects_notes_and_never_changes(tmp_path):
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    with staged({"main": [cell("!echo Use spaces. > AGENTS.md"), "done"]}, tmp_path) as stage:
        await stage.run(models=["anthropic/claude-haiku-4-5"], cell_timeout_seconds=77)
        await stage.resume("more")
    (prompt,) = {seen.system for seen in stage.model.requests}
    facts = (
        "77 seconds",
        "2,000,000 tokens",
        "window 400,000",
        "claude-haiku-4-5 (window 200,000 tokens, $1 in",
        "Use tabs.",
    )
    assert [fact for fact in (*facts, str(tmp_path)) if fact not in prompt] == []


async def test_notes_are_not_read_through_a_link_that_leaves_the_project(tmp_path):
    (tmp_path / "secret.md").write_text("private")
    (project := tmp_path / "project").mkdir()
    (project / "AGENTS.md").symlink_to(tmp_path / "secret.md")
    with staged({}, project) as stage:
        await stage.run()
    assert "private" not in stage.model.requests[0].system


async def test_work_in_a_repository(tmp_path):
    (tmp_path / "sums.py").write_text("def add(a, b): return a - b\n")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/pyvenv.cfg").touch()
    (tmp_path / ".venv/bin/pytest").write_text("#!/bin/sh\necho the project\\'s own; exit 3\n")
    (tmp_path / ".venv/bin/pytest").chmod(0o700)
    edit = "from sums import add; open('sums.py', 'w').write('def add(a, b): return a + b\\n'); add(2, 1)"
    codes = (
        "!pytest",
        "lines = !pytest",
        edit,
        "add(2, 1)",
        "!sleep 50 &",
        "job = asyncio.create_task(asyncio.sleep(50))",
    )
    with staged({"main": [*map(cell, codes), "done"]}, tmp_path) as stage:
        assert await stage.run() == "done"
    assert (await stage.results())[:4] == ["the project's own\n[exit status 3]\n", "[exit status 3]\n", "1\n", "3\n"]
    told = stage.model.requests[-1].messages[-1].text
    assert (
        re.search(r"tasks of sleep \(1\); process \d+ \(sleep 50\)", told)
        and len(stage.model.requests) == len(codes) + 2
    )


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-6.2-sol", "anthropic/m"])
@pytest.mark.parametrize("sees", [True, False])
async def test_an_image_reaches_a_model_that_can_see(tmp_path, model, sees):
    def look(seen):
        return Answer(status=400) if PIXEL in wire_text(seen) and not sees else f"{PIXEL in wire_text(seen)}"

    with staged({"main": [cell(SHOW), look]}, tmp_path) as stage:
        assert await stage.run(model=model) == str(sees)
    (result,) = await stage.events("tool_result")
    assert (result.text, result.body.data["images"][0]["data"]) == ("[image 1]\n", PIXEL)
    async with rlmlog.open_store(stage.store) as store:
        sent = [await rlmlog.request(store, "s", call.seq) for call in await stage.events("model_called")]
    assert sent == [seen.raw for seen in stage.model.requests]


async def test_a_plot_is_displayed_when_it_is_shown(tmp_path):
    pytest.importorskip("matplotlib")
    codes = "import matplotlib.pyplot as plt; plt.plot([1, 2]); None", "plt.show()"
    with staged({"main": [*map(cell, codes), "done"]}, tmp_path) as stage:
        await stage.run()
    assert [len((one.body.data or {}).get("images", ())) for one in await stage.events("tool_result")] == [0, 1]


RECIPES = re.findall(
    r"### (\w+)\n\n```toml\n(.*?)```", (Path(__file__).parents[3] / "docs/providers.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("name", ["OpenRouter", "Gemini", "Azure", "Ollama", "vLLM"])
def test_each_recipe_in_the_docs_runs_a_task(tmp_path, name):
    (spec,) = tomllib.loads(recipe := dict(RECIPES)[name])["models"].values()
    address = urlsplit(spec["base_url"])
    with staged({"main": [cell("6 * 7"), heard]}, tmp_path) as stage:
        here = stage.model.base_url.removesuffix("/v1")
        (tmp_path / "c.toml").write_text(recipe.replace(f"{address.scheme}://{address.netloc}", here))
        keys = {spec["api_key_env"]: "a-made-up-key"} if "api_key_env" in spec else {}
        assert (
            "42" in command("run", "main", "--config", "c.toml", "--store", stage.store, env=keys, cwd=tmp_path).stdout
        )
    seen = stage.model.requests[-1]
    assert seen.path == address.path + ("/responses" if spec.get("api") == "responses" else "/chat/completions")
    expected = {name.lower(): value for name, value in spec.get("headers", {}).items()}
    assert expected.items() <= seen.headers.items()
    assert seen.headers.get("authorization") == ("Bearer a-made-up-key" if keys else None)


async def test_modules_that_import_from_an_edited_one_are_reloaded(tmp_path):
    (tmp_path / "rates.py").write_text("VAT = 2.0")
    (tmp_path / "cart.py").write_text("from rates import VAT\ndef total(): return 10 * VAT")
    edit = "from cart import total; from rates import VAT; open('rates.py', 'w').write('VAT = 0.25')"
    with staged({"main": [cell(edit), cell("total()"), "over"]}, tmp_path) as stage:
        await stage.run()
    note, *_, value = (await stage.results())[1].splitlines()
    assert (note, value) == ("[host] rates was reloaded. Import these from it again: VAT", "2.5")


async def test_a_folder_as_context_leaves_out_sessions(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with staged(
        {"main": [cell("import os; open(os.environ['RLM_SESSION_DIR'] + '/x', 'w').write('its')"), "over"]}, tmp_path
    ) as stage:
        await stage.run()
    assert read_context([str(tmp_path)], len) == f"==> {tmp_path}/notes.txt <==\nmine"


async def test_erasing_part_of_the_context_spares_requests_for_slices_before_it(tmp_path):
    code = "await llm_query(context[:2000]); await llm_query(context[-2000:])"
    with staged({"main": [cell(code), "over"]}, tmp_path) as stage:
        await stage.run(context="".join(f"line {n}\n" for n in range(900)) + "a secret")
    before, over = (call.seq for call in await stage.events("model_called") if call.purpose == "llm_query")
    async with rlmlog.open_store(stage.store) as store:
        assert (await rlmlog.redact(store, "s", text="secret")).requests == [over]
        assert await rlmlog.request(store, "s", before) == stage.model.requests[1].raw
