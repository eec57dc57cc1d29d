import ast
import inspect
import re
import runpy
import sqlite3
import sys
import types
from contextlib import closing
from pathlib import Path

import pytest

import rlmlog
from rlmlog import blocking
from support import audited

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


async def run_page(page, **names):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    scope = vars(types.ModuleType("__main__")) | names
    for block in blocks:
        result = eval(compile(block, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope)
        if inspect.isawaitable(result):
            await result
    return scope


@pytest.mark.anyio
async def test_the_api_references_examples_run(capsys):
    await run_page("api.md")
    assert "already have a child" in capsys.readouterr().out


@pytest.mark.anyio
async def test_the_steering_pages_examples_run(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    assert (await run_page("steering.md"))["replies"] == []
    assert capsys.readouterr().out == "Here is a first draft."


@pytest.mark.anyio
async def test_the_plugin_pages_examples_run():
    assert (await run_page("plugins.md"))["answer"].state.tree.total.input == 3


@pytest.mark.anyio
async def test_the_agents_sdk_pages_examples_run():
    from agents import Agent, OpenAIChatCompletionsModel, set_tracing_disabled

    from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
    from support.agents_sdk import client_of

    set_tracing_disabled(True)
    with ScriptedModel(lambda seen: Answer("Hi", usage=rlmlog.Usage(7, 1))) as provider:
        model = OpenAIChatCompletionsModel("gpt-5", client_of(provider.base_url))
        await run_page("openai-agents.md", agent=Agent("bot", model=model), key="a made-up passphrase")
    with blocking.open_store("agents.db") as store:
        assert {row.session: row.total.input for row in blocking.sessions(store)} == {"chat-2": 7, "chat-3": 7}


@pytest.mark.anyio
async def test_the_langgraph_pages_examples_run(capsys):
    from support.graphs import chat

    await run_page("langgraph.md", builder=chat(None).builder)
    assert float(capsys.readouterr().out) > 0
    with blocking.open_store("agents.db") as store:
        assert blocking.verify(store, "chat-1").erased


def test_every_source_path_in_the_docs_exists():
    folders = "core|projections|stores|runtime|testkit|adapters|tests|benchmarks|examples"
    pages = (page.read_text() for page in (ROOT / "docs").glob("*.md"))
    paths = {path for page in pages for path in re.findall(rf"`((?:{folders})/[\w/.-]*)", page)}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_reference_names_every_call():
    page = (ROOT / "docs/api.md").read_text()
    calls = [name for name in dir(rlmlog.Session) if not name.startswith("_") and name not in ("recording", "labels")]
    assert [name for name in calls if f"{name}(" not in page] == []


@pytest.mark.anyio
async def test_the_embedding_pages_examples_run(monkeypatch, capsys):
    from rlmlog.adapters.providers.scripted import Answer, ScriptedModel

    with ScriptedModel(lambda seen: Answer("Hi", usage=rlmlog.Usage(7, 1))) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        store = (await run_page("embedding.md"))["store"]
    paid = {row.session: row.total.input for row in await rlmlog.sessions(store) if row.total.input}
    await store.close()
    assert paid == {"chat-7": 7, "chat-8": 7, "chat-10": 7}
    assert capsys.readouterr().out in (ROOT / "docs/embedding.md").read_text()


@pytest.mark.parametrize(
    ("example", "costs"),
    [
        ("embed", "own $0.0022, with children $0.0192"),
        ("payment_agent", "Paid: receipt 1"),
        ("langgraph_agent", "own $0.0050, with children $0.0075"),
        ("openai_agents_runner", "own $0.0050, with children $0.0075"),
    ],
)
def test_the_example_runs_without_a_key(example, costs, capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(sys, "argv", [example])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert costs in capsys.readouterr().out


@pytest.mark.anyio
async def test_the_catalogue_has_the_tables_and_columns_of_its_page_and_its_query_runs():
    await audited.review("store")
    page = (ROOT / "docs/catalogue.md").read_text()
    async with rlmlog.open_store("store") as store:
        async with rlmlog.Session.open(store, "review", labels={"project": "shop"}):
            pass
        location = await rlmlog.build_catalogue(store)
    with closing(sqlite3.connect(location)) as database:
        rows = re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page, re.MULTILINE)
        for table, columns in rows:
            assert database.execute(f"SELECT {', '.join(re.findall('`(.*?)`', columns))} FROM {table}").description
        [query] = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
        assert (len(rows), database.execute(query).fetchall()) == (6, [("shop", 6, pytest.approx(0.61))])
