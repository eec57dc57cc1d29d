"""LangGraph graphs whose nodes stand in for a model. As a script, it runs the review until it is killed."""

import os
import signal
import sys

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from rlmlog.adapters.langgraph import Checkpointer


class Cipher:
    def encrypt(self, plain):
        return "xor", (key := os.urandom(1)) + bytes(byte ^ (key[0] | 1) for byte in plain)

    def decrypt(self, name, sealed):
        return bytes(byte ^ (sealed[0] | 1) for byte in sealed[1:])


def thread(name):
    return {"configurable": {"thread_id": name}}


def reply(text, prompt=100, cached=0, **fields):
    usage = {"input_tokens": prompt, "output_tokens": 10, "total_tokens": prompt + 10}
    return AIMessage(
        text,
        usage_metadata={**usage, "input_token_details": {"cache_read": cached}},
        response_metadata={"model_name": "gpt-5", "model_provider": "openai"},
        **fields,
    )


def chain(*nodes, state=MessagesState, saver=None, **named):
    graph = StateGraph(state).add_sequence([*nodes, *named.items()])
    return graph.add_edge(START, next(iter(graph.nodes))).compile(checkpointer=saver)


def chat(saver):
    return chain(saver=saver, bot=lambda state: {"messages": [reply(f"Answer to: {state['messages'][-1].text}")]})


def review(saver, ran, kill=False):
    def plan(state):
        ran.append("plan")
        return {"messages": [reply("Delegating.", 900, tool_calls=[{"id": "c1", "name": "audit", "args": {"n": 1}}])]}

    def read(state):
        ran.append("read")
        return {"messages": [reply("Reading the code.", 2000, cached=500)]}

    def judge(state):
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)
        verdict = interrupt("Ship it?")
        return {"messages": [reply(f"Verdict: {verdict}", 3000)]}

    def report(state):
        return {"messages": [ToolMessage("Audited.", tool_call_id="c1"), reply("All done.", 1000)]}

    return chain(plan, saver=saver, audit=chain(read, judge), report=report)


if __name__ == "__main__":
    with Checkpointer(sys.argv[1]) as saver:
        review(saver, [], kill=True).invoke({"messages": [("user", "Review auth")]}, thread("t"), durability="sync")
