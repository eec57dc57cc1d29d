"""Gemini, and the requests that are no conversation. Replies are built from the official SDKs' types."""

import gzip
import json
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest
from google import genai
from google.genai import types

import rlmlog
from rlmlog import Session, Usage
from rlmlog.adapters.recording.streams import EventSplitter, packed, unpacked

pytestmark = pytest.mark.anyio
COUNTS = {"prompt_token_count": 1000, "cached_content_token_count": 400, "candidates_token_count": 10}


def gemini(part, is_last):
    usage = types.GenerateContentResponseUsageMetadata(**COUNTS, thoughts_token_count=90, total_token_count=1100)
    candidate = types.Candidate(content=types.ModelContent([part]), finish_reason="STOP" if is_last else None)
    reply = types.GenerateContentResponse(
        candidates=[candidate], usage_metadata=usage, model_version="gemini-3.5-flash"
    )
    return reply.model_dump_json(by_alias=True, exclude_none=True)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body, kind = self.rfile.read(int(self.headers["content-length"])), "application/json"
        self.server.paths.append(self.path)
        parts = [types.Part(text="It is "), types.Part(text="lost.")]
        if b"functionDeclarations" in body and b"functionResponse" not in body:
            parts = [types.Part.from_function_call(name="track", args={"order": 7})]
        if "streamGenerate" in self.path:
            kind = "text/event-stream"
            reply = "".join(f"data: {gemini(part, part is parts[-1])}\r\n\r\n" for part in parts)
        elif "generateContent" in self.path:
            reply = gemini(parts[-1], True)
        elif "embeddings" in self.path:
            usage = {"prompt_tokens": 5000, "total_tokens": 5000}
            data = [{"embedding": [0.5], "index": 0, "object": "embedding"}]
            reply = openai.types.CreateEmbeddingResponse(data=data, model="m", object="list", usage=usage).to_json()
        else:
            reply = json.dumps({"id": "x", "text": "heard"})
        self.send_response(200)
        self.send_header("content-type", kind)
        self.send_header("content-encoding", "gzip")
        self.end_headers()
        self.wfile.write(gzip.compress(reply.encode()))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def by_way_of(server):
    """Every request goes to the mock, whatever address it has."""

    async def divert(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)

    return httpx2.AsyncClient(event_hooks={"request": [divert]}, trust_env=False)


def track(order: int) -> str:
    return "in transit"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_gemini_chat_with_a_tool(server, stream):
    store = rlmlog.open_store("memory:")
    for _ in range(2):
        async with Session.open(store, "s") as session:
            options = types.HttpOptions(base_url=server.url, httpx_async_client=session.http_client(replay=True))
            client = genai.Client(api_key="AIzaPlanted7c1e94b2d6f8a035", http_options=options)
            chat = client.aio.chats.create(model="gemini-3.5-flash", config={"tools": [track]})
            for question in ("Where?", "And now?"):
                if stream:
                    assert (
                        "".join([one.text or "" async for one in await chat.send_message_stream(question)])
                        == "It is lost."
                    )
                else:
                    assert (await chat.send_message(question)).text == "lost."
    roles = [turn.role for turn in await rlmlog.context(store, "s")]
    assert (roles, len(server.paths)) == (["user", "assistant", "tool", "assistant", "user", "assistant"], 3)
    state = (await rlmlog.verify(store, "s")).state
    assert state.total == Usage(1800, 300, 1200, 0, 3 * Decimal("0.00186")) and not state.root.open_tools
    assert b"AIza" not in b"".join(store.logs["s"])


async def test_embeddings_are_billed_uploads_are_not_recorded_and_other_paid_work_marks_the_total(server):
    store = rlmlog.open_store("memory:")
    async with Session.open(store, "s") as session:
        client = openai.AsyncOpenAI(
            base_url="https://api.openai.com/v1", api_key="none", http_client=session.http_client(via=by_way_of(server))
        )
        await client.embeddings.create(model="text-embedding-3-small", input="a")
        assert (await client.files.create(file=b"a private file", purpose="batch")).id == "x"
        assert (await session.tree()).total == Usage(5000, cost_usd=Decimal("0.0001"))
        assert (await client.audio.transcriptions.create(file=b"\xff\x00", model="whisper-1")).text == "heard"
        await client.batches.create(completion_window="24h", endpoint="/v1/responses", input_file_id="x")
        assert (await session.tree()).total.missing == (("no_usage", 2),)
        assert await session.context("root") == []
    calls = [event async for event in rlmlog.events(store, "s") if event.type == "model_called"]
    assert [call.purpose for call in calls] == ["embeddings", "transcriptions", "batches"]
    assert b"\xff\x00" in await rlmlog.request(store, "s", calls[1].seq)
    assert b"private" not in b"".join(store.logs["s"])
    async with Session.open(store, "s") as session:
        offline = client.with_options(http_client=session.http_client(offline=True))
        assert (await offline.audio.transcriptions.create(file=b"\xff\x00", model="whisper-1")).text == "heard"


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_packed_stream_has_each_text_whole_and_gives_the_same_events(size):
    deltas = [
        {"index": n % 2, "arguments": text} for n, text in enumerate(['{"a', '{"b', '":\\"\ud83d', '":2}', "\ude00"])
    ]
    sent = [{"created": n, "delta": delta, "note": '"text":"x"'} for n, delta in enumerate(deltas)]
    wire, splitter = "".join(f"data: {json.dumps(one)}\r\n\r\n" for one in sent).encode(), EventSplitter()
    events = [event for start in range(0, len(wire), size) for event in splitter.feed(wire[start : start + size])]
    frames, _, texts = stored = packed(events)
    assert (len(frames), texts[1]) == (2, '{"b":2}')
    assert b"".join(unpacked(stored)) == wire
