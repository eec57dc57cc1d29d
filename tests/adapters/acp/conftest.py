import asyncio
import contextlib
import json
import threading
from collections import defaultdict

import pytest
from acp import PROTOCOL_VERSION, spawn_agent_process
from acp.schema import TextContentBlock

from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.runtime.log import reading
from rlmlog.stores import open_store
from support.commands import COMMAND, clean_environment


class Script:
    """The last message says what to do: `run CODE`, or a key of `answers`. Anything else is echoed."""

    def __init__(self):
        self.answers = {}
        self.lock = threading.Lock()

    def __call__(self, seen):
        last = seen.messages[-1]
        text = last.text.removeprefix("[task from parent]\n\n")
        with self.lock:
            if answers := self.answers.get(text):
                return answers.pop(0)
        if last.role == "user" and text.startswith("run "):
            return Answer(code=text[4:])
        return Answer(f"heard {text.strip()}")


class Editor:
    """The SDK's client, attached to the real command."""

    def __init__(self, directory, model):
        self.directory, self.model, self.answers = directory, model, model.script.answers
        self.store = f"jsonl:{directory}/store"
        self.updates = defaultdict(list)

    @contextlib.asynccontextmanager
    async def serving(self, *more):
        flags = ["acp", "--store", self.store, "--model", "openai/gpt-5", "--base-url", self.model.base_url]
        env = clean_environment(RLMLOG_API_KEY="the-servers-own-key")
        self.updates.clear()
        with open(self.directory / "stderr", "w+") as stderr:
            options = {"stderr": stderr.fileno(), "shutdown_timeout": 20}
            async with spawn_agent_process(self, *COMMAND, *flags, *more, env=env, transport_kwargs=options) as started:
                self.agent, self.process = started
                self.hello = await self.agent.initialize(PROTOCOL_VERSION)
                yield self
            stderr.seek(0)
            assert stderr.read() == ""

    async def session_update(self, session_id, update, **_):
        self.updates[session_id].append(update)

    async def new(self, runtime=None, servers=()):
        meta = {} if runtime is None else {"ai.prime.rlm/runtime-v1": runtime}
        return (await self.agent.new_session(cwd=str(self.directory), mcp_servers=list(servers), **meta)).session_id

    async def load(self, session):
        self.updates.pop(session, None)
        await self.agent.load_session(cwd=str(self.directory), session_id=session, mcp_servers=[])

    async def prompt(self, session, *blocks):
        prompt = [TextContentBlock(text=block) if isinstance(block, str) else block for block in blocks]
        return await self.agent.prompt(session_id=session, prompt=prompt)

    async def ask(self, session, *blocks):
        assert (await self.prompt(session, *blocks)).stop_reason == "end_turn"
        return self.messages(session)[-1]

    def of_kind(self, session, kind):
        return [update for update in self.updates[session] if update.session_update == kind]

    def messages(self, session, kind="agent_message_chunk"):
        texts = defaultdict(str)
        for chunk in self.of_kind(session, kind):
            texts[chunk.message_id] += chunk.content.text
        return list(texts.values())

    def tool_calls(self, session):
        """Each call as the editor would show it now."""
        calls = {}
        for update in self.updates[session]:
            if update.session_update == "tool_call":
                assert update.tool_call_id not in calls
                calls[update.tool_call_id] = {}
            if update.session_update.startswith("tool_call"):
                calls[update.tool_call_id] |= update.model_dump(exclude_none=True, exclude={"session_update"})
        return list(calls.values())

    async def until(self, holds):
        async with asyncio.timeout(30):
            while not holds():
                await asyncio.sleep(0.01)

    async def events(self, session):
        async with open_store(self.store) as store:
            return [event async for event in reading.events(store, session)]

    def log(self, session):
        text = (self.directory / "store" / session / "events.jsonl").read_text()
        assert all(map(json.loads, text.splitlines()))
        return text


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def own_editor(tmp_path):
    with ScriptedModel(Script()) as model:
        yield Editor(tmp_path, model)


@pytest.fixture(scope="module")
async def editor(tmp_path_factory):
    """One server for a whole module, so every test also runs beside other open sessions."""
    with ScriptedModel(Script()) as model:
        async with Editor(tmp_path_factory.mktemp("acp"), model).serving() as editor:
            yield editor
        assert editor.process.returncode == 0
