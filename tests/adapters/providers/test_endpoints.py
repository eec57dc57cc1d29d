import subprocess
import sys

import pytest
from rich.pretty import pretty_repr

from rlmlog.adapters.config.secrets import in_variables
from rlmlog.adapters.providers.endpoints import Endpoint, resolve_endpoint
from rlmlog.core.errors import BadSettings

KEYS = {"OPENAI_API_KEY": "sk-openai", "ANTHROPIC_API_KEY": "sk-ant", "OPENAI_ORG_ID": "org"}


@pytest.mark.parametrize("model", ["openai/m", "anthropic/m"])
def test_a_providers_own_key_never_goes_to_base_url(model):
    url = "http://localhost:1/v1"
    assert resolve_endpoint(model, url, KEYS) == Endpoint(url, None, {}, stated=True)
    assert resolve_endpoint(model, url, {**KEYS, "RLMLOG_API_KEY": " mine\r\n"}).key == "mine"
    assert resolve_endpoint(model, url, {"RLMLOG_API_KEY": "mine"}, api_key="given").key == "given"


def test_without_base_url_the_usual_variables_apply():
    environ = {**KEYS, "RLMLOG_API_KEY": "mine", "ANTHROPIC_BASE_URL": "https://gateway.test", "OPENAI_BASE_URL": ""}
    home = Endpoint("https://api.openai.com/v1", "sk-openai", {"openai-organization": "org"})
    assert resolve_endpoint("openai/m", None, environ) == home
    assert resolve_endpoint("anthropic/m", None, environ) == Endpoint("https://gateway.test/v1", "sk-ant", stated=True)
    assert resolve_endpoint("anthropic/m", None, {"ANTHROPIC_AUTH_TOKEN": "t"}).headers == {"authorization": "Bearer t"}


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/ ", "/v1/messages", "/v1/chat/completions"])
def test_an_address_is_the_same_however_it_is_typed(path):
    assert resolve_endpoint("anthropic/m", f"http://Host:80{path}", {}).address == "http://host:80/v1"


@pytest.mark.parametrize(
    ("model", "url", "environ", "advice"),
    [
        ("gpt-5", None, KEYS, "openai/ID"),
        ("google/gemini", None, KEYS, "openai/ID"),
        ("openai/", None, KEYS, "openai/ID"),
        ("anthropic/m", None, {"RLMLOG_API_KEY": "planted"}, "set ANTHROPIC_API_KEY"),
        ("openai/m", None, {"OPENAI_API_KEY": "planted\u200b"}, "OPENAI_API_KEY holds"),
        ("openai/m", None, {"OPENAI_BASE_URL": "ftp://me:planted@host"}, "OPENAI_BASE_URL is not"),
        *[
            ("openai/m", url, {}, "base_url is not")
            for url in ("", "localhost:80", "http://h:x", "http://[", "http://")
        ],
    ],
)
def test_bad_settings_name_the_next_step_and_no_secret(model, url, environ, advice):
    with pytest.raises(BadSettings, match=advice) as caught:
        resolve_endpoint(model, url, environ)
    assert "planted" not in str(caught.value)


def test_an_endpoint_knows_its_secrets_and_does_not_show_them():
    endpoint = resolve_endpoint("openai/m", "https://me:p%40ss@host/v1?api-version=3&api-key=query", {}, "sk-1")
    assert set(endpoint.secrets) == {"sk-1", "p%40ss", "p@ss", "query"}
    assert repr(endpoint) == pretty_repr(endpoint) == "Endpoint('https://host/v1')"


def test_keys_and_like_variables_are_secret():
    secret = ["RLMLOG_API_KEY", "OPENAI_API_KEY_2", "ANTHROPIC_AUTH_TOKEN", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY"]
    public = ["PATH", "SORT_KEY", "RLMLOG_MAX_TOTAL_TOKENS", "TOKENIZERS_PARALLELISM", "ANTHROPIC_BASE_URL"]
    environ = {name: name.title() for name in secret + public} | {"OPENAI_BASE_URL": "https://me:pw@host"}
    assert set(in_variables(environ, inherited=True)) == {*map(str.title, secret), "pw"}


def test_endpoints_and_rendering_load_no_http_client():
    code = "import sys, rlmlog.adapters.providers.rendering; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
