import asyncio
import json
import logging
import socket
import ssl
import subprocess
import threading
import time
import traceback
from itertools import repeat

import pytest

from rlmlog.adapters.providers import reader, router, scripted
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage

pytestmark = pytest.mark.anyio


async def test_a_reply_brings_its_text_calls_and_disjoint_usage(chat):
    usage = Usage(input=11, output=7, cache_read=500, cache_write=30)
    reply = await chat.ask(Answer("Héllo\u2028😀", code="1 + 1", tool_calls=[("other", {"a": 1})], usage=usage))
    assert reply.text == "".join(chat.streamed) == "Héllo\u2028😀"
    calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    assert calls == [("ipython", {"code": "1 + 1"}), ("other", {"a": 1})]
    assert reply.usage == usage == chat.server.bill()
    assert reply.raw_usage and reply.data is None and not reply.cut_off
    assert (chat.seen.model, chat.seen.system, chat.seen.has_tools) == ("vendor/m", "Be brief.", True)


async def test_a_reply_without_usage_is_unknown_not_free(chat):
    assert (await chat.ask(Answer("Hi.", fault="no_usage"))).usage == UNKNOWN


@pytest.mark.parametrize("fault", ["stall", "keepalive", "drop", "truncate", "error", "hang_up"])
async def test_a_stream_that_stops_inside_a_tool_call_is_a_failed_attempt(chat, fault):
    stall_seconds = 0.4 if fault in ("stall", "keepalive") else 20
    error = await chat.failure(Answer(code="delete_everything()", fault=fault), stall_seconds=stall_seconds)
    assert (error.failure, error.usage.complete) == ("transient", False)
    assert error.usage.total_tokens == chat.server.bill().total_tokens
    assert len(chat.server.requests) == 1
    assert (await chat.ask()).text == "Done."


async def test_a_slow_stream_with_content_is_no_stall(openai):
    events = [*repeat({"choices": [{"delta": {"reasoning_content": "."}}]}, 16), b"data: [DONE]\n\n"]
    reply = await openai.ask(Answer(events=events, pace=0.05), stall_seconds=0.6)
    assert reply.data["openai"]["message"] == {"reasoning_content": "." * 16}


async def test_a_whole_reply_stands_though_the_server_keeps_the_stream_open(openai):
    events = [{"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}]}, b"data: [DONE]\n\n"]
    async with asyncio.timeout(10):
        assert (await openai.ask(Answer(events=events, fault="keepalive"))).text == "Hi."


async def test_a_call_cut_by_the_token_limit_is_marked_and_can_be_sent_back(chat):
    reply = await chat.ask(Answer(tool_calls=[("ipython", '{"code": "prin')], cut_off=True))
    assert reply.cut_off and reply.tool_calls[0].arguments == '{"code": "prin'
    await chat.ask(turns=chat.after(reply))
    assert json.loads(chat.seen.messages[1].tool_calls[0].arguments) == {"invalid_json": '{"code": "prin'}


async def test_a_connection_never_made_costs_nothing(chat):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        chat.connect(f"http://127.0.0.1:{unused.getsockname()[1]}/v1")
        error = await chat.failure(stall_seconds=2)
    assert (error.failure, error.usage) == ("transient", NOTHING)


async def test_a_refusal_costs_nothing_is_tried_once_and_says_when_to_retry(chat):
    error = await chat.failure(Answer(status=429, error="Slow\x1b[2J\ndown.", headers={"Retry-After": "7"}))
    assert (error.failure, error.usage, error.retry_after) == ("transient", NOTHING, 7)
    assert str(error) == f"{chat.model} at {chat.server.base_url} answered HTTP 429: Slow [2J down."
    assert len(chat.server.requests) == 1


async def test_a_quota_error_inside_a_stream_is_not_retried(chat):
    error = await chat.failure(Answer("Hi.", fault="error", error={"error": {"code": "insufficient_quota"}}))
    assert (error.failure, error.usage.complete) == ("quota", False)


async def test_a_redirect_is_not_followed(chat, chat_in):
    other = chat_in(chat.dialect).server
    error = await chat.failure(Answer(status=307, headers={"location": f"{other.base_url}/messages"}))
    assert error.failure == "refused" and "base_url" in str(error)
    assert not other.requests and not other.invalid


async def test_secrets_are_sent_but_never_shown(chat, caplog):
    caplog.set_level(logging.INFO)
    chat.connect(chat.server.base_url.replace("//", "//me:planted-password@") + "?key=planted-query")
    error = await chat.failure(Answer(status=401, error="Bad sk-planted-key, planted-password or planted-query"))
    assert error.failure == "key" and error.__context__ is None
    assert "planted" not in "".join(traceback.format_exception_only(error)) + caplog.text
    header, value = ("authorization", "Bearer ") if chat.dialect != "anthropic" else ("x-api-key", "")
    assert chat.seen.headers[header] == value + "sk-planted-key"


async def test_without_a_key_none_is_sent(chat):
    chat.connect(chat.server.base_url, key=None)
    await chat.ask()
    assert not {"authorization", "x-api-key"} & chat.seen.headers.keys()


async def test_only_remote_hosts_go_through_the_proxy(openai, chat_in, monkeypatch):
    proxy = chat_in("openai").server
    monkeypatch.setenv("http_proxy", proxy.base_url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    openai.connect(openai.server.base_url)
    assert (await openai.ask()).text == "Done."
    await openai.router.__aexit__()
    openai.connect("http://model.invalid/v1")
    assert "no such path: http://model.invalid/v1/chat/completions" in str(await openai.failure())


async def test_calls_in_flight_are_not_capped(openai):
    everyone = threading.Barrier(110, timeout=30)

    def script(seen):
        everyone.wait()
        return Answer("Hi.")

    openai.server.script = script
    body = openai.router.render(openai.request())
    calls = [openai.router.send(openai.model, body, stall_seconds=40, on_text=len) for _ in range(110)]
    assert {reply.text for reply in await asyncio.gather(*calls)} == {"Hi."}


async def test_a_server_that_closes_after_each_stream_loses_no_call(chat, monkeypatch):
    def answer_once(handler):
        handler.handle_one_request()
        time.sleep(0.1)

    monkeypatch.setattr(scripted._Handler, "handle", answer_once)
    assert [(await chat.ask()).text for _ in range(3)] == ["Done."] * 3
    await asyncio.sleep(0.3)
    assert [(await chat.ask()).text for _ in range(3)] == ["Done."] * 3


async def test_plain_connections_are_used_again_once_one_has_stayed_open(openai, monkeypatch):
    accepted = []
    monkeypatch.setattr(scripted._Server, "verify_request", lambda *request: accepted.append(request) or True)
    await openai.failure(Answer(status=400))
    await openai.ask()
    await asyncio.sleep(0.3)
    before = len(accepted)
    assert [(await openai.ask()).text for _ in range(10)] == ["Done."] * 10
    assert len(accepted) - before <= 1


async def test_tls_is_verified_and_its_connection_is_used_again(openai, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls, accepted = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(certificate, key)

    def accept(server):
        connection, address = server.socket.accept()
        accepted.append(address)
        return tls.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(scripted._Server, "get_request", accept)
    url = openai.server.base_url.replace("http:", "https:")
    openai.connect(url)
    error = await openai.failure()
    assert error.usage == NOTHING and "certificate" in str(error)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    openai.connect(url)
    assert [(await openai.ask()).text for _ in range(3)] == ["Done."] * 3
    assert len(accepted) == 2


async def test_a_cancelled_call_leaves_the_router_usable(chat):
    call = asyncio.create_task(chat.ask(Answer("Hello.", fault="stall")))
    while not chat.streamed:
        await asyncio.sleep(0.005)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert (await chat.ask()).text == "Done."


@pytest.mark.parametrize(
    "event", [b"x" * 4096, {"choices": [{"delta": {"content": "x" * 4096}}]}], ids=["line", "text"]
)
async def test_an_endless_reply_is_refused(openai, monkeypatch, event):
    monkeypatch.setattr(*(router, "MAX_STREAM_BYTES") if isinstance(event, bytes) else (reader, "MAX_TEXT"), 2**16)
    error = await openai.failure(Answer(events=repeat(event, 1000)))
    assert (error.failure, error.usage) == ("refused", UNKNOWN)


@pytest.mark.parametrize(
    "data",
    [b"<html>", b"[1]", b'{"choices": 1, "type": "message_start", "object": "response", "usage": 1}', b"[" * 9999],
    ids=len,
)
async def test_a_malformed_event_is_a_failed_attempt(chat, data):
    error = await chat.failure(Answer(events=[b"data: %b\n\n" % data]))
    assert error.failure == "transient" and "not a model's reply" in str(error) and len(str(error)) < 700


async def test_a_server_that_does_not_stream_is_understood(chat):
    chat.server.script = lambda seen: Answer("Hi.", code="1", thinking="Hm.")
    body = chat.router.render(chat.request()).replace(b'"stream":true', b'"stream":false')
    reply = await chat.router.send(chat.model, body, stall_seconds=20, on_text=chat.streamed.append)
    assert (chat.streamed, reply.usage) == (["Hi."], chat.server.bill())
    assert json.loads(reply.tool_calls[0].arguments) == {"code": "1"}
    await chat.ask(turns=chat.after(reply))
    assert b"Hm." in chat.seen.raw
