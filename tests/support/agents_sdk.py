"""Running the OpenAI Agents SDK on the conversation `chat`, and reading what it left."""

import ssl

from agents import Runner
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from rlmlog import Session, verify
from rlmlog.adapters.openai_agents import Sessions


def client_of(base_url):
    # An empty context, as loading the certificates takes longer than most tests.
    http = DefaultAsyncHttpxClient(trust_env=False, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0, http_client=http)


async def run(store, agent, given, *, streamed=False, wrap=lambda session: session, **options):
    async with Sessions(store) as opened:
        session = opened.session("chat")
        options = {"session": wrap(session), "hooks": session.hooks, **options}
        if not streamed:
            return await Runner.run(agent, given, **options)
        result = Runner.run_streamed(agent, given, **options)
        async for _ in result.stream_events():
            pass
        return result


async def billed(store, provider):
    tree, bill = (await verify(store, "chat")).state.tree, provider.bill()
    assert (tree.total.input, tree.total.output, tree.total.cache_read) == (bill.input, bill.output, bill.cache_read)
    return tree


async def transcript(store, agent="root"):
    async with Session.open(store, "chat", recover=False) as session:
        return [(turn.role, turn.text) for turn in await session.context(agent) if not turn.text.startswith("[notice")]
