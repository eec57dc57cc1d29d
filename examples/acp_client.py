"""An ACP client of `rlmlog acp`: prompt, restart the server, load the session. The model is scripted: no key needed."""

import asyncio
import os
import sys
import tempfile

from acp import PROTOCOL_VERSION, spawn_agent_process
from acp.schema import TextContentBlock

from rlmlog.adapters.providers.scripted import Answer, ScriptedModel


def script(seen):
    last = seen.messages[-1]
    return Answer(f"The sum is {last.text.strip()}.") if last.role == "tool" else Answer(code="print(sum(range(101)))")


class Printer:
    async def session_update(self, session_id, update, **_):
        if update.session_update.endswith("message_chunk"):
            print(f"  {update.session_update}: {update.content.text}")
        elif update.session_update.startswith("tool_call"):
            print(f"  {update.session_update}: {update.title or update.status}")


async def main(directory, base_url):
    command = [sys.executable, "-m", "rlmlog.adapters.cli", "acp", "--store", f"jsonl:{directory}/store"]
    command += ["--model", "openai/scripted", "--base-url", base_url]

    print("A new session:")
    async with spawn_agent_process(Printer(), *command, env=os.environ) as (agent, _):
        await agent.initialize(PROTOCOL_VERSION)
        session = (await agent.new_session(cwd=directory, mcp_servers=[])).session_id
        response = await agent.prompt(session_id=session, prompt=[TextContentBlock(text="Add up 1 to 100.")])
        print(f"  stop reason: {response.stop_reason}")
        await agent.close_session(session_id=session)

    print("Loaded from the log by a new server:")
    async with spawn_agent_process(Printer(), *command, env=os.environ) as (agent, _):
        await agent.initialize(PROTOCOL_VERSION)
        await agent.load_session(cwd=directory, session_id=session, mcp_servers=[])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ScriptedModel(script) as model:
        asyncio.run(main(directory, model.base_url))
