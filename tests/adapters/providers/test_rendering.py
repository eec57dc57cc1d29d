import json
import random
from hashlib import sha256

import pytest
from msgspec.structs import replace

from rlmlog.adapters.providers.rendering import render
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.adapters.providers.scripted.requests import DIALECTS, read_request
from rlmlog.core.errors import BadSettings
from rlmlog.core.events import Body, ToolCall
from rlmlog.core.format.lines import decode_body, encode_tail
from rlmlog.core.ports.provider import Request, Tool, Turn

pytestmark = pytest.mark.anyio

TEXTS = ["", " \n", "words", "nul\x00\u2028\x85", "lone \ud800", "😀"]
IDS = ["", "a", "b", "call_1", "functions.ipython:0", "x" * 99, "\udc00"]
ARGUMENTS = ["", "{}", '{"code": "1"}', '{"code": "cut', "[1]", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 2000]
DATA = [None, "own", {"openai": 1, "anthropic": {"blocks": 2}}, {"openai": {"message": {"reasoning_content": "hm"}}}]


def any_request(model, seed):
    numbers = random.Random(seed)

    def pick(options):
        return options[int(numbers.random() * len(options))]  # Only random() is stable across Python versions.

    turns = []
    for _ in range(pick(range(9))):
        role = pick(["system", "user", "assistant", "assistant", "tool", "tool"])
        calls = [ToolCall(pick(IDS), pick(["ipython", "", "a.b"]), pick(ARGUMENTS)) for _ in range(pick(range(3)))]
        turns.append(Turn(role, pick(TEXTS), tuple(calls), pick(IDS), pick([True, False]), pick(DATA)))
    return Request(
        model=model,
        system=pick([None, *TEXTS]),
        turns=turns,
        tool=pick([None, Tool("ipython", "Runs code.", {"type": "object"})]),
        may_call_tool=pick([True, False]),
        max_output_tokens=pick([None, 100]),
        extra_body=pick([{}, {"thinking": {"type": "enabled", "budget_tokens": 2000}}]),
    )


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=lambda dialect: dialect.NAME)
def test_any_context_renders_to_valid_unicode_that_the_api_accepts(dialect):
    for seed in range(500):
        request = any_request("anthropic/m" if dialect.NAME == "anthropic" else "openai/m", seed)
        request = replace(request, api=dialect.NAME, alternating=seed % 2 == 0)
        seen = read_request(dialect, render(request), {})
        given = [request.system, *(turn.text for turn in request.turns)]
        assert seen.raw.count(b"words") == given.count("words")
        assert seen.has_tools == (request.tool is not None and request.may_call_tool)


@pytest.mark.parametrize(("model", "digest"), [("openai/m", "4a103e719e95a98b"), ("anthropic/m", "81927a6c32f00d46")])
def test_recorded_requests_still_render_to_the_same_bytes(model, digest):
    assert sha256(b"".join(render(any_request(model, seed)) for seed in range(200))).hexdigest()[:16] == digest


def test_past_arguments_go_back_as_they_are_only_if_they_are_valid_json_and_unicode():
    def sent(arguments):
        turns = [Turn("assistant", "", (ToolCall("a", "ipython", arguments),))]
        messages = json.loads(render(Request(model="openai/m", system=None, turns=turns)))["messages"]
        return messages[1]["tool_calls"][0]["function"]["arguments"]

    for kept in (' { "a" : "é\\ud83d\\ude00\\u0000" }\n', '{"a": "1", "a": "2"}', '{"a": [1]}'):
        assert sent(kept) == kept
    for lone in ("\\ud83d", "\\ude00", "\ud83d"):
        assert sent(f'{{"a": "{lone}"}}') == '{"a":"\ufffd"}'
    for invalid in ('{"a": "\t"}', '{"a": "1",}', '{"a": "1"} x', '\ufeff{"a": "1"}', '{"a": "\\x"}'):
        assert json.loads(sent(invalid)) == {"invalid_json": invalid}


async def test_mail_stays_in_order_and_after_the_results(chat):
    calls = (ToolCall("a", "ipython"), ToolCall("b", "ipython"))
    turns = [Turn("user", "summary"), Turn("assistant", "both", calls), Turn("tool", "A", tool_call="a")]
    turns += [Turn("user", "early"), Turn("tool", "B", tool_call="b"), Turn("user", "late")]
    await chat.ask(turns=turns)
    assert [turn.text for turn in chat.seen.messages] == ["summary", "both", "A", "B", "early", "late"]


async def test_an_empty_reply_can_be_sent_back(chat):
    reply = await chat.ask(Answer())
    assert (reply.text, reply.tool_calls, reply.usage.complete) == ("", (), True)
    await chat.ask(turns=[*chat.after(reply), Turn("user", "Well?")])
    assert [turn.text for turn in chat.seen.messages] == ["Go.", "[empty]", "Well?"]


async def test_extra_body_adds_fields_but_replaces_no_part_of_the_conversation(chat):
    plain = json.loads(render(chat.request(may_call_tool=False)))
    fixed = dict.fromkeys(["model", "messages", "system", "tools", "stream", "tool_choice"], "mine")
    request = chat.request(may_call_tool=False, extra_body={**fixed, "temperature": 0})
    assert json.loads(render(request)) == {**plain, "temperature": 0}
    with pytest.raises(BadSettings, match="extra_body"):
        render(chat.request(extra_body={"temperature": float("nan")}))


async def test_the_request_after_a_restart_is_the_same_with_its_reasoning(chat):
    reply = await chat.ask(Answer("So.", code="1", thinking=" Hm…\r\n\u2028\x00 "))
    stored = decode_body(encode_tail(Body(reply.text, "", reply.tool_calls, reply.data), lambda: "salt"))
    await chat.ask(turns=chat.after(stored))
    assert chat.seen.raw == render(chat.request(chat.after(reply)))
    assert json.dumps(" Hm…\r\n\u2028\x00 ") in json.dumps(chat.seen.body)
    assert "So." not in json.dumps(reply.data)


@pytest.mark.parametrize("other", ["openai/other", "anthropic/other"])
async def test_reasoning_goes_to_no_other_model(chat, other):
    reply = await chat.ask(Answer("So.", code="1", thinking="Private."))
    assert b"Private." not in render(chat.request(chat.after(reply), model=other))
