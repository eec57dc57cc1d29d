import asyncio
import base64

import pytest
from acp import RequestError, schema

from rlmlog.adapters.acp import contract
from rlmlog.adapters.acp.updates import BROKEN_OFF
from rlmlog.adapters.config.secrets import secrets_of
from rlmlog.adapters.config.sources import configure
from rlmlog.adapters.providers.endpoints import endpoints_for
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.core.events import StatusChanged
from rlmlog.core.usage import Usage

pytestmark = pytest.mark.anyio


async def test_cells_and_children_stream_and_a_load_tells_the_same_story(editor):
    session = await editor.new()
    assert await editor.ask(session, "run x = 20; print('```')") == "heard ```"
    assert len(editor.of_kind(session, "agent_message_chunk")) > 1
    assert "42" in await editor.ask(session, "run await rlm('run print(42)', name='kid'); None")
    assert await editor.ask(session, "run print(x + 1)") == "heard 21"
    first, _, child, _ = calls = editor.tool_calls(session)
    assert (first["kind"], first["status"], first["raw_output"].strip()) == ("execute", "completed", "```")
    assert first["content"][0]["content"]["text"] == "``````\n```\n``````"
    assert (child["title"], child["status"], child["raw_output"]) == ("kid: run print(42)", "completed", "heard 42")
    messages, usage = editor.messages(session), editor.of_kind(session, "usage_update")[-1]

    await editor.agent.close_session(session_id=session)
    with pytest.raises(RequestError, match="is not open"):
        await editor.prompt(session, "hello")
    await editor.load(session)
    assert (editor.messages(session), editor.tool_calls(session)) == (messages, calls)
    assert editor.of_kind(session, "usage_update") == [usage]
    assert editor.messages(session, "user_message_chunk")[-1] == "run print(x + 1)"
    assert (await editor.ask(session, "run print(x)")).endswith("\n20")


async def test_usage_is_the_whole_bill_and_the_roots_context(editor):
    editor.answers["count"] = [Answer("ok", usage=Usage(input=900, output=40, cache_read=100))]
    response = await editor.prompt(session := await editor.new(), "count")
    (usage,) = editor.of_kind(session, "usage_update")
    total = response.field_meta["rlmlog"]["total"]
    assert (usage.used, usage.cumulative_usage.input_tokens, usage.cumulative_usage.output_tokens) == (1040, 1000, 40)
    assert (total["input"], total["cache_read"], float(total["cost_usd"])) == (900, 100, usage.cost.amount)


async def test_resources_reach_the_model_and_what_cannot_is_refused(editor):
    def embedded(resource):
        return schema.EmbeddedResourceContentBlock(resource=resource)

    def blob(data):
        return embedded(schema.BlobResourceContents(uri="file:///b", blob=base64.b64encode(data).decode()))

    session = await editor.new()
    link = schema.ResourceContentBlock(name="c", uri="file:///c")
    text = embedded(schema.TextResourceContents(uri="file:///a", text="one"))
    assert await editor.ask(session, "see", text, blob("twó".encode()), link) == (
        'heard see\n\n<resource uri="file:///a">\none\n</resource>\n\n'
        '<resource uri="file:///b">\ntwó\n</resource>\n\n[c](file:///c)'
    )
    image = schema.ImageContentBlock(data="", mime_type="image/png")
    for block, words in [(image, "image"), (blob(b"\xff"), "not UTF-8"), (" ", "empty")]:
        with pytest.raises(RequestError, match=words):
            await editor.prompt(session, block)
    await editor.agent.resume_session(cwd=str(editor.directory), session_id=session, mcp_servers=[])
    assert len(editor.messages(session)) == 1


async def test_a_retried_reply_is_a_message_of_its_own(editor):
    editor.answers["flaky"] = [Answer("first try", fault="drop"), Answer("second try")]
    await editor.ask(session := await editor.new(), "flaky")
    assert editor.messages(session) == ["firs" + BROKEN_OFF, "second try"]
    await editor.load(session)
    assert editor.messages(session) == ["second try"]


async def test_cancel_stops_the_subtree_and_no_other_session(editor):
    session, other = await asyncio.gather(editor.new(), editor.new())
    editor.answers["slow"] = [Answer("late", delay=60)]
    turn = asyncio.create_task(editor.prompt(session, "run await rlm('slow'); await asyncio.sleep(60)"))
    await editor.until(lambda: not editor.answers["slow"])
    assert await editor.ask(other, "meanwhile") == "heard meanwhile"
    with pytest.raises(RequestError, match="at work on a prompt"):
        await editor.prompt(session, "too soon")
    await editor.agent.cancel(session_id=session)
    following = asyncio.create_task(editor.ask(session, "again"))
    assert (await turn).stop_reason == "cancelled"
    assert await following == "heard again"
    assert [call["status"] for call in editor.tool_calls(session)] == ["failed", "failed"]
    statuses = [event.status for event in await editor.events(session) if isinstance(event, StatusChanged)]
    assert statuses.count("cancelled") == 2


@pytest.mark.parametrize("how", ["at once", "request", "close"])
async def test_every_way_to_give_up_a_prompt_cancels_it(editor, how):
    session = await editor.new()
    editor.answers[how] = [Answer("late", delay=60)]
    turn = asyncio.create_task(editor.prompt(session, how))
    await (asyncio.sleep(0) if how == "at once" else editor.until(lambda: not editor.answers[how]))
    if how == "request":
        turn.cancel()
    else:
        await (editor.agent.close_session if how == "close" else editor.agent.cancel)(session_id=session)
        assert (await turn).stop_reason == "cancelled"
    await editor.until(lambda: '"cancelled"' in editor.log(session))


async def test_each_ending_has_its_stop_reason_or_error_and_the_next_prompt_works(editor):
    session = await editor.new({"provider": {"max_retries": 0}})
    filtered = {"choices": [{"index": 0, "delta": {}, "finish_reason": "content_filter"}]}
    editor.answers |= {
        "filtered": [Answer(events=[filtered, b"data: [DONE]\n\n"])],
        "bad": [Answer(status=400, error="no such parameter")],
        "down": [Answer(status=503)],
        "long": [Answer("x", cut_off=True)],
        "[host] Your reply was cut off at the output limit. Give it again, shorter.": [Answer("x", cut_off=True)] * 2,
    }
    assert (await editor.prompt(session, "filtered")).stop_reason == "refusal"
    assert (await editor.prompt(session, "long")).stop_reason == "max_tokens"
    with pytest.raises(RequestError, match="no such parameter"):
        await editor.prompt(session, "bad")
    with pytest.raises(RequestError, match="paused") as raised:
        await editor.prompt(session, "down")
    assert raised.value.data == {"paused": "outage"}
    assert await editor.ask(session, "up") == "heard up"


async def test_a_spent_budget_is_max_tokens_until_a_load_raises_it(editor):
    session = await editor.new({"policy": {"max_total_tokens": 1}})
    await editor.ask(session, "one")
    response = await editor.prompt(session, "two")
    assert response.stop_reason == "max_tokens"
    assert response.field_meta["ai.prime.rlm/session-v1"]["last_stop_reason"] == "max_total_tokens"
    raised = {"ai.prime.rlm/runtime-v1": {"policy": {"max_total_tokens": None}}}
    await editor.agent.load_session(cwd=str(editor.directory), session_id=session, mcp_servers=[], **raised)
    assert await editor.ask(session, "three") == "heard three"


async def test_the_runtime_contract_is_honoured_and_its_secrets_stay_off_the_log(editor):
    assert editor.hello.field_meta == {"ai.prime.rlm/contract-v1": True}
    with ScriptedModel(editor.model.script) as gateway:
        provider = {"base_url": gateway.base_url, "api_key": "planted-key", "headers": {"X-Token": "planted-header"}}
        runtime = {
            "session_id": "rollout:1",
            "model": "anthropic/any",
            "provider": provider,
            "policy": {"max_depth": 2, "exec_timeout": 77, "compaction": True, "max_tokens": None, "allow_git": False},
            "system_prompt_path": None,
            "append_to_system_prompt": "ROOT TIER",
            "subagent_append_to_system_prompt": "NODE TIER",
            "leaf_append_to_system_prompt": "LEAF TIER",
            "skills": [],
            "kernel_env": {"TASK": "seven", "TASK_TOKEN": "planted-variable"},
            "search_api_key": None,
        }
        session = await editor.new(runtime)
        await editor.ask(session, "run import os; print(dict(os.environ)); await rlm('''run await rlm('hi')''')")
        snapshot = (await editor.agent.close_session(session_id=session)).field_meta["ai.prime.rlm/session-v1"]
        assert (snapshot["session_id"], snapshot["metrics"]["subagents"]) == ("rollout:1", 2)
        assert (snapshot["limits"]["exec_timeout"], snapshot["limits"]["max_total_tokens"]) == (77, 1_000_000)
        sent = {(seen.model, seen.headers["authorization"], seen.headers["x-token"]) for seen in gateway.requests}
        assert sent == {("anthropic/any", "Bearer planted-key", "planted-header")}
        tiers = {tuple(word for word in ("ROOT", "NODE", "LEAF") if word in seen.system) for seen in gateway.requests}
        assert tiers == {("ROOT",), ("NODE",), ("LEAF",)}
        log = editor.log(session)
        assert "'TASK': 'seven'" in log
        assert "planted" not in log and "RLMLOG_API_KEY" not in log
        with pytest.raises(RequestError, match="exists"):
            await editor.new(runtime)
        assert editor.log(session) == log

        keyless = await editor.new({"provider": {"base_url": gateway.base_url}})
        await editor.ask(keyless, "the-servers-own-key")
        assert "authorization" not in gateway.requests[-1].headers
        assert "the-servers-own-key" not in editor.log(keyless)


@pytest.mark.parametrize(("address", "is_sent"), [("http://127.0.0.1:1/v1", True), ("http://127.0.0.1:2/v1", False)])
def test_the_servers_headers_go_only_to_the_servers_address_and_stay_masked(address, is_sent):
    own = configure({"base_url": "http://127.0.0.1:1/v1", "headers": {"X-Api-Key": "planted-header"}}, environ={})
    asked = {contract.RUNTIME: {"provider": {"base_url": address, "headers": {"X-Task": "7"}}}}
    config = contract.configured(own, contract.read_runtime(asked))
    headers = endpoints_for(["openai/any"], config, {})["openai/any"].headers
    assert headers == {"x-task": "7"} | ({"x-api-key": "planted-header"} if is_sent else {})
    assert "planted-header" in secrets_of(config)


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        ({"skills": ["bash"], "policy": {"max_total_turns": 3}}, "skills, policy.max_total_turns"),
        ({"system_prompt_path": "/p"}, "system_prompt_path"),
        ({"policy": {"compaction": False}}, "policy.compaction"),
        ({"policy": {"max_depth": "2"}}, "policy.max_depth"),
        ({"policy": {"max_depth": 999}}, "max_depth"),
        ({"policy": {"novel": 1}}, "novel"),
        ({"provider": {"headers": {"X-A": "b\nc"}}}, "X-A"),
        ({"provider": {"base_url": "nowhere"}}, "base_url"),
        ({"kernel_env": {"A=B": ""}}, "A=B"),
        ({"session_id": "../up"}, "not a session id"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(editor, runtime, name):
    with pytest.raises(RequestError, match=name) as raised:
        await editor.new(runtime)
    assert raised.value.code == RequestError.invalid_params().code


async def test_a_session_that_cannot_start_leaves_nothing_and_others_are_listed_by_cwd(editor, tmp_path):
    missing = schema.McpServerStdio(name="gone", command="/no/such/program", args=[], env=[])
    with pytest.raises(RequestError, match="'gone'"):
        await editor.new({"session_id": "retried"}, [missing])
    with pytest.raises(RequestError, match="no session retried"):
        await editor.load("retried")
    for cwd, words in [("relative", "absolute"), (str(tmp_path / "none"), "not a directory")]:
        with pytest.raises(RequestError, match=words):
            await editor.agent.new_session(cwd=cwd, mcp_servers=[])
    session = (await editor.agent.new_session(cwd=str(tmp_path), mcp_servers=[])).session_id
    await editor.ask(session, "A title")
    (listed,) = (await editor.agent.list_sessions(cwd=str(tmp_path))).sessions
    assert (listed.session_id, listed.title) == (session, "A title")
