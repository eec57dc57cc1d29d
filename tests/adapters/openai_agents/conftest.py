import json

import pytest
from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, set_tracing_disabled

from rlmlog import Usage, open_store
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from support.agents_sdk import client_of

set_tracing_disabled(True)


def script(seen):
    """An agent's instructions are JSON: the tool calls that it makes before it answers."""
    last, calls = seen.messages[-1], json.loads(seen.system or "[]")
    if last.text == "fail":
        return Answer(status=400, error="refused")
    if last.text == "bad gateway":
        return Answer(status=502)
    if last.text == "hang up":
        return Answer(fault="hang_up")
    if calls and last.role == "user":
        return Answer("Delegating.", tool_calls=calls, usage=Usage(900, 40, cache_read=100))
    return Answer(f"An answer of some length to: {last.text}", fault="no_usage" if last.text == "unmetered" else None)


@pytest.fixture
def provider():
    with ScriptedModel(script) as provider:
        yield provider
    assert provider.invalid == []


@pytest.fixture
def client(provider):
    return client_of(provider.base_url)


@pytest.fixture
def agent(client):
    def make(name, *calls, model="gpt-5", api=OpenAIChatCompletionsModel, **options):
        options.setdefault("model_settings", ModelSettings(include_usage=True, store=False))
        return Agent(name, instructions=json.dumps(calls), model=api(model, client), **options)

    return make


@pytest.fixture
def location(tmp_path):
    return f"jsonl:{tmp_path / 'store'}"


@pytest.fixture
async def store(location):
    async with open_store(location) as store:
        yield store
