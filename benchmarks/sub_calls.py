"""Fanning out model calls from one cell, on default settings, beside `rlms`. Each time is that of the gather alone."""

import asyncio
import json
import multiprocessing

from measure import medians, report, scratch, texts, verdict

import rlmlog

_USAGE = {"prompt_tokens": 500, "completion_tokens": 2, "total_tokens": 502}
_PROMPTS = "import json, time\nprompts = json.load(open({path!r}))\nbegan = time.perf_counter()\n"
_OURS = "replies = await asyncio.gather(*map(llm_query, prompts))\ntaken = time.perf_counter() - began\n"
_THEIRS = "replies = llm_query_batched(prompts)\ntaken = time.perf_counter() - began\n"
_CHECK = "assert replies == ['a label'] * len(prompts)\n"


def _reply(request, path):
    """Each program's root gets a cell in its own form, and each sub-call a label."""
    setup = _PROMPTS.format(path=path)
    if request.get("tools"):
        code = json.dumps({"code": f"{setup}{_OURS}{_CHECK}await final_answer(taken)"})
        call = {"index": 0, "id": "c", "type": "function", "function": {"name": "ipython", "arguments": code}}
        return {"role": "assistant", "tool_calls": [call]}
    code = f"```repl\n{setup}{_THEIRS}{_CHECK}answer['content'] = str(taken)\nanswer['ready'] = True\n```"
    return {"role": "assistant", "content": code if len(request["messages"]) > 1 else "a label"}


def serve(port, delay, path):
    """As little work as a server can do, so that it is the clients that are timed."""

    async def connection(reader, writer):
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                request = json.loads(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
                if delay:
                    await asyncio.sleep(delay)
                part, kind = (
                    ("delta", "text/event-stream") if request.get("stream") else ("message", "application/json")
                )
                choice = {"index": 0, part: _reply(request, path), "finish_reason": "stop"}
                body = json.dumps({"id": "c", "model": request["model"], "choices": [choice], "usage": _USAGE})
                body = f"data: {body}\n\ndata: [DONE]\n\n" if request.get("stream") else body
                writer.write(
                    f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
                )
        except (EOFError, OSError):
            writer.close()

    async def main():
        server = await asyncio.start_server(connection, "127.0.0.1", 0, backlog=4096)
        port.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())


def _compare(label, count, delay, target, rounds):
    from rlm import RLM

    with scratch() as directory:
        (path := directory / "prompts.json").write_text(json.dumps(texts(2000, count)))
        ours, theirs = multiprocessing.Pipe()
        (server := multiprocessing.Process(target=serve, args=(theirs, delay, str(path)), daemon=True)).start()
        url = f"http://127.0.0.1:{ours.recv()}/v1"
        settings = {
            "store": directory / "store",
            "model": "openai/gpt-4.1-mini",
            "base_url": url,
            "cwd": str(directory),
        }
        peer = {"model_name": "gpt-4.1-mini", "base_url": url, "api_key": "unused"}
        contenders = {
            "rlmlog": lambda: float(asyncio.run(rlmlog.run("Classify.", **settings))),
            "rlms": lambda: float(RLM(backend_kwargs=peer).completion("Classify.").response),
        }
        seconds = medians(contenders, rounds)
        server.kill()
    ratio = seconds["rlms"] / seconds["rlmlog"]
    report(
        label,
        f"{seconds['rlmlog']:.2f} s",
        f"rlms {seconds['rlms']:.2f} s, {ratio:.1f}x; {target}x: {verdict(ratio >= target)}",
    )


def sub_calls():
    print("Sub-calls of 2,000 characters")
    _compare("2,000 calls, an instant model", 2000, 0, 1.5, 5)
    _compare("400 calls of 0.5 s", 400, 0.5, 2, 3)
