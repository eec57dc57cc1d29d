import asyncio

import pytest

from rlmlog.adapters.kernel.names import identifier
from rlmlog.core.errors import DepthLimit
from rlmlog.core.ports.kernels import ExternalTool

pytestmark = pytest.mark.anyio
HANDLE = {"rlm_child_id": "c1", "name": "auth", "session_dir": "/agents/c1", "model": "openai/small"}
ROW = {"rlm_child_id": "c1", "session_name": "auth", "session_dir": "/agents/c1", "status": "done"}


async def echo(prompt, model):
    return {"text": prompt, "cut_off": False}


def replies(*texts):
    async def answer(repairs, **_):
        text = texts[len(repairs)]
        return {"text": text.removesuffix("..."), "cut_off": text.endswith("...")}

    return answer


@pytest.mark.parametrize("bench", ["fork", "cold"], indirect=True)
async def test_children_are_spawned_listed_messaged_and_deleted(bench, kernel, run):
    receipt = {"id": "m1", "receiver": "c1", "deliveryStatus": "queued"}
    bench.host.answers.update(spawn=HANDLE, list_subagents=[ROW], delete_subagent=ROW, send=receipt)
    code = """
handle = await rlm("Review", name="auth", odd=1)
[row] = await rlm.list_subagents()
for target in handle, row, "auth":
    await rlm.delete_subagent(target)
await agent_message.send("up")
sent = await agent_message.send("down", receiver_role="child", receiver_name=handle)
print(handle.session_dir.name, handle["name"], row.status, row["status"], sent.deliveryStatus, len({handle}))
"""
    assert await run(kernel, code) == "c1 auth done done queued 1"
    assert bench.host.calls == [
        ("spawn", {"prompt": "Review", "options": {"name": "auth", "odd": 1}}),
        ("list_subagents", {}),
        *[("delete_subagent", {"target": target}) for target in ("c1", "c1", "auth")],
        ("send", {"text": "up", "receiver_role": "parent", "receiver_name": None}),
        ("send", {"text": "down", "receiver_role": "child", "receiver_name": "c1"}),
    ]
    assert "cannot be changed" in (await kernel.execute("handle.name = 'other'", 60)).text
    assert "TypeError: prompt must be a str" in (await kernel.execute("await rlm.run(['a'])", 60)).text


async def test_the_other_calls_carry_their_arguments(bench, kernel, run):
    async def page(start):
        return {"entries": [{"seq": start}], "next": start + 5 if start < 10 else None}

    bench.host.answers.update(
        history=page,
        find_models=[{"selector": "openai/small"}],
        list_agents={"current": {"name": "root"}, "entries": [{"name": "auth"}]},
        compact_status={"percent": 5},
        compact_run={"scheduled": True},
    )
    code = """
print([entry.seq for entry in await history()], (await rlm.find_models("sm"))[0].selector)
print((await agent_message.list_agents()).entries[0].name, await compact.status(), await compact.run("keep ids"))
"""
    assert await run(kernel, code) == "[0, 5, 10] openai/small\nauth {'percent': 5} {'scheduled': True}"
    assert ("find_models", {"query": "sm", "limit": 8}) in bench.host.calls
    assert ("compact_run", {"instructions": "keep ids"}) in bench.host.calls


async def test_calls_work_from_gather_threads_and_background_tasks(bench, kernel, run, eventually):
    bench.host.answers["llm_query"] = echo
    prompts = [str(number) for number in range(2000)]
    assert await run(kernel, f"await asyncio.gather(*map(llm_query, {prompts})) == {prompts}") == "True"
    assert [arguments["prompt"] for _, arguments in bench.host.calls] == prompts
    threads = """
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(4).map(lambda prompt: asyncio.run(llm_query(prompt)), "abcd")), asyncio.run(llm_query("e"))
"""
    assert await run(kernel, threads) == "(['a', 'b', 'c', 'd'], 'e')"
    await run(kernel, "async def later():\n    await asyncio.sleep(0.1)\n    return await llm_query('late')")
    await run(kernel, "task = asyncio.create_task(later())")
    await eventually(lambda: bench.host.calls[-1][1]["prompt"] == "late")
    assert await run(kernel, "await task") == "'late'"


async def test_each_kernel_reaches_only_its_own_host_and_calls_run_side_by_side(bench, run):
    together = asyncio.Barrier(4)

    def host(name):
        async def answer(method, arguments):
            await together.wait()
            return {"text": name, "cut_off": False}

        return answer

    kernels = [await bench.start(host(name)) for name in "ab"]
    code = "await asyncio.gather(llm_query('x'), llm_query('y'))"
    assert await asyncio.gather(*(run(kernel, code) for kernel in kernels)) == ["['a', 'a']", "['b', 'b']"]


async def test_every_failure_in_the_host_is_raised_in_the_cell(bench, kernel):
    async def fail(prompt, model):
        if prompt == "unsendable":
            return object()
        raise {"refused": DepthLimit("too deep"), "bug": KeyError("k"), "cancelled": asyncio.CancelledError()}[prompt]

    bench.host.answers["llm_query"] = fail
    for prompt, shown in {
        "refused": "RuntimeError: too deep",
        "bug": "RuntimeError: the call failed in the host: KeyError",
        "cancelled": "RuntimeError: the call was cancelled",
        "unsendable": "RuntimeError: the call failed in the host: TypeError",
    }.items():
        result = await kernel.execute(f"await llm_query({prompt!r})", 60)
        assert (result.outcome, shown in result.text) == ("error", True), result.text


async def test_odd_arguments_are_mended_or_refused(bench, kernel, run):
    bench.host.answers["llm_query"] = echo
    assert await run(kernel, r"await llm_query('a\ud800')") == "'a\ufffd'"
    assert await run(kernel, "len(await llm_query('x' * 5_000_000))") == "5000000"
    assert "the limit is" in (await kernel.execute("await llm_query('x' * 2**26)", 60)).text
    assert "TypeError" in (await kernel.execute("await rlm('x', name=object())", 60)).text
    assert len(bench.host.calls) == 2


async def test_malformed_frames_harm_no_other_kernel(bench, kernel, run):
    bench.host.answers["llm_query"] = echo
    other = await bench.start()
    code = r"""
from rlmlog.adapters.kernel import bridge, wire
for at, body in enumerate([b"", b"{", b"\xff", b"[]", b'{"method": 1}', b'{"x":' + b"[" * 100_000]):
    bridge._outbox.put(wire.HEADER.pack(len(body), 1000 + at) + body)
await llm_query("still here")
"""
    assert await run(kernel, code) == "'still here'"
    oversized = await kernel.execute("bridge._outbox.put(wire.HEADER.pack(2**31, 1)); await llm_query('x')", 60)
    assert (oversized.outcome, oversized.kernel_lost) == ("error", True)
    assert await run(other, "await llm_query('fine')") == "'fine'"


async def test_pending_calls_are_cancelled_with_whatever_waited_for_them(bench, kernel, run, eventually):
    waiting = set()

    async def never(query, limit):
        waiting.add(query)
        try:
            await asyncio.Event().wait()
        finally:
            waiting.remove(query)

    bench.host.answers["find_models"] = never
    await run(kernel, "earlier = asyncio.create_task(rlm.find_models('earlier'))")
    await eventually(lambda: waiting)
    assert (await kernel.execute("await asyncio.wait_for(rlm.find_models('impatient'), 0.05)", 60)).outcome == "error"
    in_thread = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as threads:
    threads.submit(asyncio.run, rlm.find_models("thread")).result()
"""
    for code in "await rlm.find_models('cell')", in_thread:
        result = await kernel.execute(code, 0.3)
        assert (result.outcome, result.kernel_lost) == ("timeout", False)
    await eventually(lambda: waiting == {"earlier"})
    await kernel.close()
    assert waiting == set()


async def test_a_typed_call_is_repaired_until_it_is_valid(bench, kernel, run):
    bench.host.answers["model_call"] = replies('{"n": "many"}', '{"n": 1}...', 'Here:\n```json\n{"n": 3}\n```')
    await run(kernel, "from pydantic import BaseModel\nclass Count(BaseModel):\n    n: int")
    assert await run(kernel, "await model_call('count', returns=Count)") == "Count(n=3)"
    last = bench.host.calls[-1][1]
    assert last["schema"]["required"] == ["n"]
    assert [repair["reply"] for repair in last["repairs"]] == ['{"n": "many"}', '{"n": 1}']
    assert last["repairs"][0]["problem"].startswith("n: ")
    assert "cut off" in last["repairs"][1]["problem"]
    failed = await kernel.execute("await model_call('count', returns=list[int], attempts=2)", 60)
    assert ("ValueError: no valid reply in 2 attempts" in failed.text, len(bench.host.calls)) == (True, 5)
    assert "from 1 to 10" in (await kernel.execute("await model_call('count', attempts=11)", 60)).text
    assert await run(kernel, "print(await model_call('count'))") == '{"n": "many"}'
    assert bench.host.calls[-1][1] == {"prompt": "count", "model": None, "schema": None, "repairs": []}


async def test_tools_are_async_functions_of_their_servers(bench, run):
    names = [("my-files", "read.file"), ("my-files", "read_file"), ("rlm", "import")]
    kernel = await bench.start(tools=tuple(ExternalTool(*name, "Reads.", {"required": ["name"]}) for name in names))
    bench.host.answers["mcp_call"] = {"size": 3}
    code = "(await my_files.read_file(name='a', method='b')).size, await my_files.read_file_(), await rlm_.import_()"
    assert await run(kernel, code) == "(3, {'size': 3}, {'size': 3})"
    assert [(arguments["server"], arguments["name"]) for _, arguments in bench.host.calls] == names
    assert bench.host.calls[0][1]["arguments"] == {"name": "a", "method": "b"}
    assert await run(kernel, "'Reads.' in rlm_.import_.__doc__, callable(rlm)") == "(True, True)"


def test_identifiers_are_valid_and_hide_nothing():
    names = ["git", "my-files", "3d", "", "__class__", "class", "print", "history", "é"]
    expected = ["git", "my_files", "mcp_3d", "mcp_", "mcp___class__", "class_", "print_", "history_", "mcp__"]
    assert [identifier(name) for name in names] == expected
