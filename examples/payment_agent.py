"""An agent on the plain OpenAI SDK that takes a payment, and survives a crash at any point. It needs no key.

python examples/payment_agent.py
rlmlog fuzz --app examples.payment_agent:checkout
"""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass

from openai import AsyncOpenAI

from rlmlog import Session, Usage, open_store
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel

TOOLS = [{"type": "function", "function": {"name": "charge", "parameters": {"type": "object"}}}]
BANK = defaultdict(list)  # Stands for the world outside, which a crash does not undo.


@dataclass
class Receipt:
    number: int
    cents: int


def charge(customer: str, cents: int) -> Receipt:
    BANK[customer].append(cents)
    return Receipt(len(BANK[customer]), cents)


def script(seen):
    if seen.messages[-1].role == "tool":
        return Answer(f"Paid: {seen.messages[-1].text}", usage=Usage(1000, 50))
    return Answer(tool_calls=[("charge", {"cents": 990})], usage=Usage(1000, 50))


async def checkout(store, session_id):
    with ScriptedModel(script) as model:
        async with Session.open(store, session_id) as session:
            client = AsyncOpenAI(base_url=model.base_url, api_key="none", http_client=session.http_client(replay=True))
            messages = [{"role": "user", "content": "Buy the tea."}]
            while True:
                reply = await client.chat.completions.create(model="gpt-6.2-sol", messages=messages, tools=TOOLS)
                messages.append((message := reply.choices[0].message).to_dict())
                if not message.tool_calls:
                    return message.content
                for call in message.tool_calls:
                    cents = json.loads(call.function.arguments)["cents"]
                    receipt = await session.step(f"charge {call.id}", charge, session_id, cents)
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"receipt {receipt.number}"})


async def main():
    async with open_store("sqlite:agents.db") as store:
        print(await checkout(store, "order-7"))
    print("See it with: rlmlog replay order-7 --store sqlite:agents.db")


if __name__ == "__main__":
    asyncio.run(main())
