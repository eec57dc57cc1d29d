"""An agent that uses another as a tool. The model is scripted. Give a store, or it uses agents.db."""

import asyncio
import sys

from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from rlmlog import Usage, open_store, replay
from rlmlog.adapters.openai_agents import Sessions
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel, Seen


def script(seen: Seen) -> Answer:
    if seen.has_tools and seen.messages[-1].role == "user":
        return Answer(tool_calls=[("audit", {"input": "Review the auth flow"})], usage=Usage(1000, 50))
    return Answer("Two findings.", usage=Usage(1000, 50))


async def main(location: str, base_url: str) -> None:
    client = AsyncOpenAI(base_url=base_url, api_key="none", http_client=DefaultAsyncHttpxClient(trust_env=False))
    model = OpenAIChatCompletionsModel("gpt-6.2-sol", client)
    lead = Agent("lead", model=model, tools=[Agent("auditor", model=model).as_tool("audit", "Audits one part.")])

    async with open_store(location) as store, Sessions(store) as sessions:
        session = sessions.session("review-19")
        print((await Runner.run(lead, "Review this service.", session=session, hooks=session.hooks)).final_output)
        tree = (await replay(store, "review-19")).tree
    print(f"own ${tree.own.cost_usd:.4f}, with children ${tree.total.cost_usd:.4f}")
    print(f"See it with: rlmlog tree review-19 --store {location}")


set_tracing_disabled(True)
with ScriptedModel(script) as provider:
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "sqlite:agents.db", provider.base_url))
