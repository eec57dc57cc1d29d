import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from rlmlog.adapters.providers.scripted import Answer, ScriptedModel

USER = {"role": "user", "content": "Go."}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "ipython", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": "ok"}
FORGED = [{"type": "thinking", "thinking": "Hm.", "signature": "forged"}, {"type": "text", "text": "So."}]


def post(model, path, messages):
    body = json.dumps({"model": "m", "max_tokens": 9, "messages": messages})
    url = urlsplit(model.base_url)
    with closing(HTTPConnection(url.netloc)) as connection:
        connection.request("POST", url.path + path, body)
        return connection.getresponse().status


@pytest.mark.parametrize(
    ("path", "messages", "reason"),
    [
        ("/chat/completions", [USER, CALL, USER], "no result"),
        ("/chat/completions", [USER, RESULT], "no tool call"),
        ("/chat/completions", [USER, CALL, RESULT, CALL, RESULT], "repeated"),
        ("/chat/completions", [{"role": "user", "content": "\ud800"}], "surrogates"),
        ("/messages", [{"role": "user", "content": " "}], "non-whitespace"),
        ("/messages", [USER, {"role": "assistant", "content": FORGED}, USER], "signature"),
    ],
)
def test_an_invalid_history_is_refused_and_noted(path, messages, reason):
    with ScriptedModel(lambda seen: Answer("Hi.")) as model:
        assert post(model, path, messages) == 400
    assert reason in model.invalid[0] and not model.requests


def test_an_error_in_the_script_is_raised_on_exit():
    with pytest.raises(ZeroDivisionError), ScriptedModel(lambda seen: 1 / 0) as model:
        post(model, "/messages", [USER])
