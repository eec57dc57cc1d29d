"""A graph with a subgraph and an interrupt. The model is a stand-in. Give a store, or it uses agents.db."""

import asyncio
import sys

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from rlmlog import open_store, replay
from rlmlog.adapters.langgraph import Checkpointer


def model(text: str) -> dict:
    usage = {"input_tokens": 1000, "output_tokens": 50, "total_tokens": 1050}
    served_by = {"model_provider": "openai", "model_name": "gpt-6.2-sol"}
    return {"messages": [AIMessage(text, usage_metadata=usage, response_metadata=served_by)]}


auditor = StateGraph(MessagesState).add_node("read", lambda state: model("Two findings.")).add_edge(START, "read")
review = StateGraph(MessagesState).add_edge(START, "plan")
review.add_sequence(
    [
        ("plan", lambda state: model("Delegating.")),
        ("auditor", auditor.compile()),
        ("report", lambda state: model(f"Published: {interrupt('Publish the findings?')}.")),
    ]
)


async def main(location: str) -> None:
    async with open_store(location) as store, Checkpointer(store) as saver:
        graph, config = review.compile(checkpointer=saver), {"configurable": {"thread_id": "review-18"}}
        await graph.ainvoke({"messages": [("user", "Review this service.")]}, config)
        print((await graph.ainvoke(Command(resume="yes"), config))["messages"][-1].text)
        tree = (await replay(store, "review-18")).tree
    print(f"own ${tree.own.cost_usd:.4f}, with children ${tree.total.cost_usd:.4f}")
    print(f"See it with: rlmlog tree review-18 --store {location}")


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "sqlite:agents.db"))
