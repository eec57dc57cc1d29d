import pytest

from rlmlog.core.model_traits import api_of, output_limit
from rlmlog.core.settings import ModelSpec, Settings

OPENAI, LOCAL = "https://api.openai.com/v1", "http://localhost:8000/v1"


@pytest.mark.parametrize(
    ("model", "address", "spec", "api"),
    [
        ("openai/gpt-4.1", OPENAI, {}, "responses"),
        ("openai/gpt-4.1", OPENAI, {"extra_body": {"seed": 1}}, "chat"),
        ("openai/gpt-4o-search-preview", OPENAI, {}, "chat"),
        ("openai/gpt-5", LOCAL, {}, "chat"),
        ("openai/gpt-5.6-sol", LOCAL, {}, "responses"),
        ("openai/gpt-6.2-sol", LOCAL, {}, "responses"),
        ("openai/gpt-6.2-sol", LOCAL, {"api": "chat"}, "chat"),
        ("openai/openai/gpt-6.2-sol", "https://openrouter.ai/api/v1", {}, "chat"),
        ("anthropic/claude-sonnet-5-6", LOCAL, {"api": "responses"}, None),
    ],
)
def test_the_api_follows_the_model_and_its_address(model, address, spec, api):
    assert api_of(model, Settings(addresses={model: address}, models={model: ModelSpec(**spec)})) == api


def test_an_output_limit_follows_the_model():
    names = "claude-opus-5-6 claude-sonnet-4-6 claude-haiku-4-5-20251001 claude-sonnet-4-20250514 local".split()  # noqa: SIM905
    assert [output_limit(f"anthropic/{name}") for name in names] == [128_000, 128_000, 64_000, None, None]
