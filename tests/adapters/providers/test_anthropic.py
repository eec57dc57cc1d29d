import pytest

from rlmlog.adapters.providers.rendering import render
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.ports.provider import Turn
from rlmlog.core.text import map_strings
from rlmlog.core.usage import Usage

pytestmark = pytest.mark.anyio

START = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 30}
REDACTED = {"type": "redacted_thinking", "data": "ZW5j"}


def stream(blocks, stop="end_turn", start=START, **usage):
    events = [{"type": "message_start", "message": {"usage": start}}]
    for index, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 20, **usage}})
    return Answer(events=[*events, {"type": "a_later_kind"}, {"type": "message_stop"}])


def text(words):
    return {"type": "text", "text": words}


async def test_the_last_running_counts_win_and_the_hour_cache_is_split_off(anthropic):
    start = {**START, "cache_creation": {"ephemeral_5m_input_tokens": 5, "ephemeral_1h_input_tokens": 25}}
    reply = await anthropic.ask(stream([text("Hi.")], start=start, input_tokens=12, cache_read_input_tokens=None))
    assert (reply.usage, reply.terms) == (Usage(12, 20, 70, 30), {"cache_write_1h_tokens": 25})
    assert reply.raw_usage == {**start, "input_tokens": 12, "output_tokens": 20}


async def test_blocks_go_back_in_their_exact_order(anthropic):
    use = {"type": "tool_use", "id": "toolu_1", "name": "ipython", "input": {"z": 1, "code": "é"}}
    blocks = [REDACTED, text("One 😀."), use, {**REDACTED, "data": "Mg=="}, text("Two."), {**use, "id": "toolu_2"}]
    reply = await anthropic.ask(stream(blocks, "tool_use"))
    await anthropic.ask(turns=anthropic.after(reply))
    assert anthropic.seen.body["messages"][1]["content"] == blocks


@pytest.mark.parametrize(
    ("block", "sent"),
    [({"type": "thinking", "thinking": "Unsigned", "signature": ""}, []), (REDACTED, [REDACTED])],
)
async def test_a_reply_cut_off_in_its_thinking_can_be_sent_back(anthropic, block, sent):
    reply = await anthropic.ask(stream([block], "max_tokens"))
    await anthropic.ask(turns=anthropic.after(reply))
    assert reply.cut_off and anthropic.seen.body["messages"][1]["content"] == [*sent, text("[empty]")]


async def test_thinking_is_kept_over_many_turns(anthropic):
    turns = [Turn("user", "Go.")]
    for step in range(4):
        turns += anthropic.after(await anthropic.ask(Answer(code="1", thinking=f"Step {step}"), turns=turns))[1:]
    await anthropic.ask(turns=[*turns, Turn("user", "Sum up.")], may_call_tool=False)
    assert anthropic.seen.raw.count(b'"signature"') == 4


async def test_thinking_that_the_api_would_refuse_is_left_out(anthropic):
    first, said, result = anthropic.after(await anthropic.ask(Answer("So.", code="1", thinking="A secret.")))
    masked = map_strings(said.data, lambda words: words.replace("secret", "[erased]"))
    compacted = [Turn("user", "A summary."), said, result]
    for turns in (compacted, [first, Turn("assistant", said.text, said.tool_calls, data=masked), result]):
        await anthropic.ask(turns=turns)
        assert [block["type"] for block in anthropic.seen.body["messages"][1]["content"]] == ["text", "tool_use"]
    assert b"A secret." not in render(anthropic.request([first, said, result], system="Another prompt."))
    assert b"A secret." in render(anthropic.request(compacted, extra_body={"thinking": {"budget_tokens": 1024}}))


async def test_the_system_prompt_and_the_last_two_user_messages_are_cached(anthropic):
    turns = [Turn(role, "Words.") for role in ["user", "assistant"] * 3 + ["user"]]
    hour = {"type": "ephemeral", "ttl": "1h"}
    await anthropic.ask(turns=turns, extra_body={"cache_control": hour})
    body = anthropic.seen.body
    marks = [message["content"][-1].get("cache_control") for message in body["messages"]]
    assert marks == [None] * 4 + [hour, None, hour]
    assert body["system"][-1]["cache_control"] == hour and "cache_control" not in body
    assert b"cache_control" not in render(anthropic.request(system=None, tool=None))


async def test_max_tokens_leaves_room_beyond_a_thinking_budget(anthropic):
    await anthropic.ask(max_output_tokens=1000, extra_body={"thinking": {"type": "enabled", "budget_tokens": 2000}})
    assert anthropic.seen.body["max_tokens"] == 3000


async def test_a_withheld_reply_is_an_error_with_its_cost(anthropic):
    error = await anthropic.failure(stream([text("Half")], "refusal"))
    assert (error.failure, error.usage) == ("withheld", Usage(10, 20, 70, 30))


@pytest.mark.parametrize(
    ("final", "usage"),
    [
        ({"input_tokens": 0, "output_tokens": 40}, Usage(500, 40)),
        ({"input_tokens": 0, "cache_read_input_tokens": 500, "output_tokens": 40}, Usage(0, 40, 500)),
        ({"output_tokens": 0}, Usage(500, 1, complete=False)),
    ],
)
async def test_a_gateways_zeros_do_not_replace_counts(anthropic, final, usage):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 500, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hi."}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": final},
        {"type": "message_stop"},
    ]
    assert (await anthropic.ask(Answer(events=events))).usage == usage
