import json

import agents
import pytest
from agents import GuardrailFunctionOutput, Runner, function_tool
from agents.extensions.memory.encrypt_session import EncryptedSession
from openai import APIError

from rlmlog import replay
from rlmlog.adapters.openai_agents import Sessions
from rlmlog.adapters.providers.scripted import Answer
from support.agents_sdk import billed, run

pytestmark = pytest.mark.anyio


def encrypted(session):
    return EncryptedSession("chat", session, "a made-up passphrase")


class Masking(agents.SessionABC):
    """A wrapper that rlmlog knows nothing of, and whose items stay readable."""

    def __init__(self, inner):
        self.session_id, self._inner = inner.session_id, inner

    async def add_items(self, items):
        await self._inner.add_items(json.loads(json.dumps(items).replace("SECRET", "***")))

    async def get_items(self, limit=None):
        return await self._inner.get_items(limit)

    async def pop_item(self):
        return await self._inner.pop_item()

    async def clear_session(self):
        await self._inner.clear_session()


def stored(store):
    return b"".join(path.read_bytes() for path in store.directory("chat").parent.iterdir() if path.is_file())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("wrap", [encrypted, Masking])
async def test_only_what_the_wrapper_stores_reaches_the_log(store, provider, agent, wrap, streamed):
    script = provider.script
    provider.script = lambda seen: (
        Answer(status=400, error="SECRET error") if seen.messages[-1].text == "SECRET failure" else script(seen)
    )

    @function_tool
    def look_up(key: str) -> str:
        return "SECRET result"

    async def check(context, _, given):
        await Runner.run(agent("guard"), "SECRET check")
        return GuardrailFunctionOutput(None, False)

    aide = agent("aide", ("look_up", {"key": "SECRET key"}), tools=[look_up])
    main = agent(
        "main",
        ("ask", {"input": "SECRET task"}),
        ("try", {"input": "SECRET failure"}),
        tools=[aide.as_tool("ask", ""), agent("broken").as_tool("try", "")],
        input_guardrails=[agents.input_guardrail(check, run_in_parallel=False)],
    )
    await run(store, main, "SECRET question", wrap=wrap, streamed=streamed)
    tree = await billed(store, provider)
    assert (tree.status, tree.total.complete) == ("done", True)
    assert {child.name: child.status for child in tree.children} == {
        "guard": "done",
        "aide": "done",
        "broken": "failed",
    }
    with pytest.raises(APIError):
        await run(store, agent("main"), "SECRET failure", wrap=wrap, streamed=streamed)
    assert b"SECRET" not in stored(store)


async def test_an_encrypted_conversation_keeps_its_limit_and_stays_private_without_its_session(store, agent):
    for given in ("SECRET one", "SECRET two"):
        result = await run(store, agent("main"), given, wrap=encrypted)
    await run(store, agent("main"), "SECRET three", session=None)
    async with Sessions(store) as opened:
        assert await encrypted(opened.session("chat")).get_items(3) == result.to_input_list()[-3:]
    assert b"SECRET" not in stored(store)


async def test_an_encrypted_run_without_hooks_is_a_lower_bound(store, agent):
    await run(store, agent("main"), "Go", wrap=encrypted, hooks=None)
    assert [one.code for one in (await replay(store, "chat")).total.missing] == ["no_usage"]
