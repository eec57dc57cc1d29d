"""Replies that servers really send, and that the APIs do not promise."""

import json

import pytest

from rlmlog.adapters.providers.event_stream import EventStream
from rlmlog.adapters.providers.failures import classify
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.ports.provider import Turn

pytestmark = pytest.mark.anyio
WHOLE = json.dumps({"code": "print({1: 2})"})


def stream(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return Answer(events=[*chunks, {"choices": [{"delta": {}, "finish_reason": "stop"}]}, b"data: [DONE]\n\n"])


def piece(arguments, index=0, id=None, name=None):
    return {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("pieces", "count"),
    [
        ([piece(WHOLE[:9], id="a", name="ipython"), piece(WHOLE[:20]), piece(WHOLE)], 1),
        ([piece(WHOLE[:16], id="a", name="ipython"), piece(WHOLE[16:]), piece(WHOLE)], 1),
        ([piece(WHOLE[:9], id="a", name="ipython"), piece(WHOLE[9:]), piece(WHOLE, id="a", name="ipython")], 1),
        ([piece(WHOLE, id="a", name="ipython"), piece(WHOLE.replace(": ", ":", 1), 1, "a", "ipython")], 1),
        ([piece(WHOLE, id="a", name="ipython<|channel|>commentary")], 1),
        ([piece(WHOLE, id="a", name="functions.ipython")], 1),
        ([piece(WHOLE, id="a", name="ipython"), piece(WHOLE, 1, "b", "ipython")], 2),
    ],
)
async def test_a_call_is_read_once_however_it_is_sent(openai, pieces, count):
    reply = await openai.ask(stream(*pieces))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("ipython", WHOLE)] * count


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        ("<think>\nhmm\n</think>\n\nSeven", "Seven"),
        ("hmm\n</think>\n\nSeven", "Seven"),
        ("<think>hmm", ""),
        ("Write <think>, then\n</think>\nto end.", None),
    ],
)
async def test_thinking_that_is_left_in_the_text_is_kept_apart(openai, sent, text):
    reply = await openai.ask(stream({"content": sent}))
    assert (reply.text, reply.data) == ((sent, None) if text is None else (text, {"thinking": "hmm"}))


async def test_roles_alternate(openai):
    turns = [*openai.after(await openai.ask(Answer(code="1"))), Turn("user", "one"), Turn("user", "two")]
    await openai.ask(turns=turns, alternating=True)
    assert [one["role"] for one in openai.seen.body["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert [turn.text for turn in openai.seen.messages[-3:]] == ["ok", "one", "two"]


@pytest.mark.parametrize(
    ("message", "failure"),
    [
        ("Please reduce the length of the messages or completion", "overflow"),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens)", "overflow"),
        ("prompt token count of 9000 exceeds the limit of 8192", "overflow"),
        ("tokens to keep from the initial prompt is greater than the context length", "overflow"),
        ("invalid params, context window exceeds limit", "overflow"),
        ("Your request exceeded model token limit: 8192", "overflow"),
        ("Prompt contains 9000 tokens, too large for model with 8192 maximum context length", "overflow"),
        ("model_context_window_exceeded", "overflow"),
        ("", "overflow"),
        ("Throttling error: Too many tokens, please wait", "refused"),
        ("messages.1: image exceeds 5 MB", "refused"),
        ("max_tokens: 999999 > 64000, which is the maximum allowed", "refused"),
        ('{"error": {"code": "tool_use_failed"}}', "transient"),
    ],
)
def test_what_a_400_means(message, failure):
    assert classify(400, message) == failure


async def test_a_prompt_that_fills_the_window_is_paid_for_at_the_tier_that_served_it(openai):
    choice = {"delta": {}, "finish_reason": "model_context_window_exceeded"}
    last = {"choices": [choice], "service_tier": "priority", "usage": {"prompt_tokens": 9, "completion_tokens": 0}}
    error = await openai.failure(Answer(events=[last, b"data: [DONE]\n\n"]))
    assert (error.failure, error.usage.input, error.terms) == ("overflow", 9, {"service_tier": "priority"})


async def test_a_reply_that_must_be_discarded_is_paid_for_and_asked_again(anthropic):
    usage = {"input_tokens": 5, "output_tokens": 7}
    error = await anthropic.failure(
        Answer(events=[{"type": "message", "stop_reason": "schema_enforcement_failed", "content": [], "usage": usage}])
    )
    assert (error.failure, error.usage.output, error.usage.complete) == ("transient", 7, True)


@pytest.mark.parametrize(
    "opened", [[], [{"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}}]]
)
@pytest.mark.parametrize(("pings", "ends"), [(12, True), (400, False)])
async def test_pings_during_hidden_thinking_are_no_stall_up_to_a_limit(anthropic, opened, pings, ends):
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}
    answer = Answer(
        events=[{"type": "message_start", "message": {}}, *opened, *[{"type": "ping"}] * pings, *end], pace=0.05
    )
    outcome = await (anthropic.ask if ends else anthropic.failure)(answer, stall_seconds=0.3)
    assert outcome.text == "" if ends else "sent no content" in str(outcome)


async def test_silent_reasoning_is_no_stall_and_goes_back_encrypted(responses):
    answer = Answer(code="1", thinking="hmm")
    first = await responses.ask(answer)
    await responses.ask(
        turns=responses.after(first), extra_body={"reasoning_effort": "low", "max_tokens": 50, "store": True}
    )
    body = responses.seen.body
    assert [item.get("type") for item in body["input"]] == [None, "reasoning", "function_call", "function_call_output"]
    assert (body["store"], body["reasoning"], body["max_output_tokens"]) == (False, {"effort": "low"}, 50)

    def events():
        yield {"type": "response.output_item.added", "item": {"type": "reasoning"}}
        responses.server.closing.wait(0.8)
        yield {"type": "response.output_text.delta", "delta": "Seven"}
        yield {"type": "response.completed", "response": {"status": "completed", "output": []}}

    assert (await responses.ask(Answer(events=events()), stall_seconds=0.3)).text == "Seven"


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("server_error", "transient"),
        ("context_length_exceeded", "overflow"),
        ("invalid_image", "refused"),
        ("bio_policy", "withheld"),
    ],
)
async def test_a_response_that_failed(responses, code, failure):
    failed = {"type": "response.failed", "response": {"status": "failed", "error": {"code": code, "message": "No."}}}
    assert (await responses.failure(Answer(events=[failed]))).failure == failure


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 2, 7, 999])
def test_events_are_read_however_they_are_cut(end, size):
    sent = "\ufeffdata: é\u2028\n\n: ping\n\nevent: x\ndata:a\ndata: b\n\ndata: cut".encode().replace(b"\n", end)
    stream = EventStream()
    assert [one for at in range(0, len(sent), size) for one in stream.feed(sent[at : at + size])] == ["é\u2028", "a\nb"]


async def test_a_thought_in_the_text_is_no_part_of_the_reply_on_any_api(chat):
    reply = await chat.ask(Answer("<think>hm</think>7"))
    assert (reply.text, reply.data["thinking"]) == ("7", "hm")
    assert (await chat.ask(turns=[*chat.after(reply), Turn("user", "More.")])).text == "Done."
