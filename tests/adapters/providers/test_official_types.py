"""The scripted model sends what the official SDKs declare, and our requests are what they allow."""

import json
from collections.abc import Iterator

import pytest
from pydantic import TypeAdapter

from rlmlog.adapters.providers.scripted import Answer
from rlmlog.adapters.providers.scripted.requests import DIALECTS
from rlmlog.core.ports.provider import Turn

pytestmark = pytest.mark.anyio
IMAGE = {"images": [{"media_type": "image/png", "data": "iVBORw0KGgo="}]}


def declared(dialect):
    """The types of a request, an event and a whole reply."""
    if dialect == "anthropic":
        types = pytest.importorskip("anthropic.types")
        return types.message_create_params.MessageCreateParamsStreaming, types.RawMessageStreamEvent, types.Message
    if dialect == "openai":
        types = pytest.importorskip("openai.types.chat")
        return (
            types.completion_create_params.CompletionCreateParamsStreaming,
            types.ChatCompletionChunk,
            types.ChatCompletion,
        )
    types = pytest.importorskip("openai.types.responses")
    return types.response_create_params.ResponseCreateParamsStreaming, types.ResponseStreamEvent, types.Response


def drained(value):
    """pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: drained(inner) for key, inner in value.items()}
    return [drained(inner) for inner in value] if isinstance(value, list | Iterator) else value


@pytest.mark.parametrize("cut_off", [False, True])
async def test_both_sides_fit(chat, cut_off):
    request, event, whole = map(TypeAdapter, declared(chat.dialect))
    answer = Answer("Looking.", code="1", thinking=None if chat.dialect == "openai" else "hmm", cut_off=cut_off)
    task, said, result = chat.after(await chat.ask(answer))
    shown = Turn("tool", "[image 1]", tool_call=result.tool_call, data=IMAGE)
    await chat.ask(answer, [task, said, shown, Turn("user", "More.")], alternating=True, max_output_tokens=99)
    # A field that the type does not have would be dropped.
    assert drained(request.validate_python(chat.seen.body)) == chat.seen.body
    assert "iVBORw0KGgo=" in json.dumps(chat.seen.body)
    (server,) = [one for one in DIALECTS.values() if chat.dialect == one.NAME]
    events = [event.validate_python(one) for one in server.events(chat.seen, answer) if isinstance(one, dict)]
    assert len(events) > 5 and whole.validate_python(server.whole(chat.seen, answer)).usage
