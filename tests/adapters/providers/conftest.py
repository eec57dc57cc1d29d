from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from rlmlog.adapters.providers.endpoints import resolve_endpoint
from rlmlog.adapters.providers.router import Router
from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from rlmlog.core.ports.provider import ProviderError, Request, Tool, Turn


class Chat:
    """A router for one model, and the scripted server behind it."""

    def __init__(self, dialect, server):
        self.dialect, self.server, self.model = (
            dialect,
            server,
            f"{'openai' if dialect == 'responses' else dialect}/vendor/m",
        )
        self.api = "responses" if dialect == "responses" else None
        self.streamed = []
        self.connect(server.base_url)

    def connect(self, base_url, key="sk-planted-key"):
        self.router = Router({self.model: replace(resolve_endpoint(self.model, base_url, {}, key), api=self.api)})

    @property
    def seen(self):
        return self.server.requests[-1]

    def request(self, turns=None, **fields):
        tool = Tool("ipython", "Runs code.", {"type": "object"})
        fields = {"model": self.model, "system": "Be brief.", "tool": tool, "api": self.api, **fields}
        return Request(turns=[Turn("user", "Go.")] if turns is None else turns, **fields)

    async def ask(self, answer=None, turns=None, stall_seconds=20, **fields):
        self.server.script = lambda seen: answer or Answer("Done.")
        body = self.router.render(self.request(turns, **fields))
        return await self.router.send(self.model, body, stall_seconds=stall_seconds, on_text=self.streamed.append)

    async def failure(self, answer=None, **options):
        with pytest.raises(ProviderError) as caught:
            await self.ask(answer, **options)
        return caught.value

    def after(self, reply):
        """The context once the reply's calls have their results."""
        said = Turn("assistant", reply.text, reply.tool_calls, data=reply.data, model=self.model)
        return [Turn("user", "Go."), said, *(Turn("tool", "ok", tool_call=call.id) for call in reply.tool_calls)]


@pytest.fixture
async def chat_in(anyio_backend):
    async with AsyncExitStack() as stack:

        def start(dialect):
            chat = Chat(dialect, stack.enter_context(ScriptedModel(None)))
            stack.push_async_callback(lambda: chat.router.__aexit__())
            return chat

        yield start


@pytest.fixture(params=["openai", "anthropic", "responses"])
def chat(request, chat_in):
    return chat_in(request.param)


@pytest.fixture
def openai(chat_in):
    return chat_in("openai")


@pytest.fixture
def anthropic(chat_in):
    return chat_in("anthropic")


@pytest.fixture
def responses(chat_in):
    return chat_in("responses")
