import pytest

from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.usage import UNKNOWN, Usage

pytestmark = pytest.mark.anyio

DONE = b"data: [DONE]\n\n"


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def call(arguments, **fields):
    return chunk(tool_calls=[{"function": {"name": "ipython", "arguments": arguments}, **fields}])


def counts(total, **more):
    return {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": total, **more}


@pytest.mark.parametrize(
    ("raw", "usage"),
    [
        (counts(120, prompt_tokens_details=None), Usage(100, 20)),
        (counts(120, prompt_tokens_details={"cached_tokens": 60, "cache_write_tokens": 30}), Usage(10, 20, 60, 30)),
        (counts(120, prompt_cache_hit_tokens=60), Usage(40, 20, 60)),
        (counts(120, completion_tokens_details={"reasoning_tokens": 15}), Usage(100, 20)),
        (counts(170, completion_tokens_details={"reasoning_tokens": 50}), Usage(100, 70)),
        (counts(620, prompt_tokens_details={"cached_tokens": 500}), Usage(100, 20, 500)),
        ({"prompt_tokens": 9, "completion_tokens": -1, "total_tokens": 9}, Usage(9, complete=False)),
        ({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}, UNKNOWN),
    ],
)
async def test_usage_maps_to_disjoint_buckets_that_add_up_to_the_total(openai, raw, usage):
    running = {**chunk(content="Hi."), "usage": counts(999)}
    reply = await openai.ask(Answer(events=[running, chunk("stop"), {"choices": [], "usage": raw}, DONE]))
    assert (reply.usage, reply.raw_usage) == (usage, raw)
    assert reply.usage.total_tokens == raw["total_tokens"]


@pytest.mark.parametrize("fields", [{}, {"index": 0}, {"index": 0, "id": "same"}, {"id": "bad\n" * 99}])
async def test_calls_stay_apart_with_unique_ids_however_they_are_numbered(openai, fields):
    answer = Answer(events=[call('{"code": "1"}', **fields), call('{"code": "2"}', **fields), chunk("stop"), DONE])
    first = await openai.ask(answer)
    second = await openai.ask(answer, turns=openai.after(first))
    assert [call.arguments for call in first.tool_calls] == ['{"code": "1"}', '{"code": "2"}']
    ids = {call.id for call in first.tool_calls + second.tool_calls}
    assert len(ids) == 4 and all(id.isprintable() and 0 < len(id) <= 40 for id in ids)


@pytest.mark.parametrize(
    "events",
    [[DONE], [call('{"code": "cut'), DONE], [chunk(content="Half")], [chunk("error", content="Half"), DONE]],
)
async def test_a_stream_that_is_not_whole_is_a_failed_attempt(openai, events):
    assert (await openai.failure(Answer(events=events))).failure == "transient"


async def test_opaque_fields_go_back_as_they_came(openai):
    signed = {"google": {"thought_signature": "c2ln"}}
    text, encrypted = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "ZW5j"}
    pieces = [{**text, "text": "One "}, {**text, "text": "two."}, {**text, "signature": "s"}, encrypted]
    events = [chunk(reasoning=piece.get("text"), reasoning_details=[piece]) for piece in pieces]
    reply = await openai.ask(Answer(events=[*events, call("{}", extra_content=signed), chunk("tool_calls"), DONE]))
    await openai.ask(turns=openai.after(reply))
    message = openai.seen.body["messages"][2]
    assert message["reasoning_details"] == [{**text, "text": "One two.", "signature": "s"}, encrypted]
    assert message["tool_calls"][0]["extra_content"] == signed and "reasoning" not in message


async def test_a_refusal_is_text_and_a_filtered_reply_is_an_error_with_its_cost(openai):
    assert (await openai.ask(Answer(events=[chunk("stop", refusal="No."), DONE]))).text == "No."
    error = await openai.failure(Answer(events=[{**chunk("content_filter"), "usage": counts(120)}, DONE]))
    assert (error.failure, error.usage) == ("withheld", Usage(100, 20))
