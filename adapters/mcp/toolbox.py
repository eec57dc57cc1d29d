"""MCP servers as a session's toolbox, through the official SDK."""

import asyncio
import contextlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal

import httpx2
import msgspec
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import CallToolResult, TextContent, Tool

from rlmlog.adapters.config.secrets import check_variables, secrets_of_server
from rlmlog.adapters.config.sources import check_headers
from rlmlog.adapters.mcp import monitor
from rlmlog.adapters.task_groups import concurrently
from rlmlog.core.errors import BadSettings, RlmlogError
from rlmlog.core.ports.kernels import ExternalTool, OutcomeUnknown, Toolbox
from rlmlog.core.settings import Seconds
from rlmlog.core.text import check_label
from rlmlog.stores.threads import until_done

MAX_SERVERS = 100
MAX_TOOLS = 2000

# Failures reach the user as errors. Without a handler, the SDK would also print a traceback for each stray line.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class McpError(RlmlogError):
    """An MCP server could not be started, or a call to it failed."""


class _Spec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    start_seconds: Seconds = 60
    call_seconds: Seconds = 300

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either command or url")
        if self.command and (self.headers or self.type not in (None, "stdio")):
            raise ValueError("a server with a command takes no headers, and its type is stdio")
        if self.url and (self.args or self.env or self.type == "stdio"):
            raise ValueError("a server with a url takes no args or env, and its type is http or sse")
        if self.url and not re.match(r"https?://[^/\s]\S*$", self.url):
            raise ValueError("url must start with http:// or https:// and hold no space")
        check_headers(self.headers)
        check_variables(self.env)
        if "\0" in "".join((self.command, *self.args)):
            raise ValueError("command and args cannot hold NUL")


class _Server:
    """One connection, made again at the next call if it ends. It lives in a task, as the SDK's scopes demand."""

    def __init__(self, name: str, given: Mapping[str, Any], environment: Mapping[str, str], cwd: str | None) -> None:
        self.name = check_label(name, "an MCP server's name")
        try:
            self._spec = msgspec.convert(given, _Spec)
        except msgspec.ValidationError as error:
            raise BadSettings(f"bad MCP server {name!r}: {error}. docs/acp.md lists its fields") from None
        self._environment, self._cwd = environment, cwd
        self._secrets = sorted(secrets_of_server(given), key=len, reverse=True)
        self.tools: dict[str, Tool] = {}
        self._client: Client | None = None
        self._task: asyncio.Task[None] | None = None
        self._connecting = asyncio.Lock()

    async def connect(self) -> Client:
        async with self._connecting:
            if self._client is None:
                await self.close()
                self._check_command()
                ready = asyncio.get_running_loop().create_future()
                self._task = task = asyncio.create_task(self._hold(ready))
                waited = self._spec.start_seconds
                await asyncio.wait([ready, task], timeout=waited, return_when=asyncio.FIRST_COMPLETED)
                if self._client is None:
                    error = task.exception() if task.done() else None
                    await self.close()
                    cause = self._explain(error) if error else f"it did not answer in {waited:g} s (start_seconds)"
                    hint = "its url and headers" if self._spec.url else "its command, and what it printed on stderr"
                    raise McpError(f"MCP server {self.name!r} did not start: {cause}. Check {hint}")
            return self._client

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        client = await self.connect()
        what = f"MCP tool {self.name}.{name}"
        try:
            async with asyncio.timeout(self._spec.call_seconds):
                result = await client.call_tool(name, arguments)
        except TimeoutError:
            waited = f"{self._spec.call_seconds:g} s (call_seconds)"
            raise OutcomeUnknown(f"{what} gave no result in {waited}. It may have had effects") from None
        except (ConnectionClosedError, SessionNotFoundError):
            if self._client is client:
                self._client = None
            raise OutcomeUnknown(
                f"{what} lost its server, and may have had effects. The next call connects again"
            ) from None
        except Exception as error:
            raise McpError(f"{what} failed: {self._explain(error)}") from None
        if result.is_error:
            raise McpError(f"{what} failed: {_content(result)}")
        return _value(result, self.tools.get(name))

    async def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
            await until_done(task)

    def _check_command(self) -> None:
        if command := self._spec.command:
            path = {**self._environment, **self._spec.env}.get("PATH")
            if not shutil.which(os.path.join(self._cwd or "", command) if os.sep in command else command, path=path):
                raise BadSettings(
                    f"MCP server {self.name!r} has the command {self._masked(command)!r:.200}, which is no program "
                    "here: give a program's name or path as command, and its arguments as args"
                )

    async def _hold(self, ready: asyncio.Future[None]) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                client = await stack.enter_async_context(Client(await self._transport(stack), cache=None))
                self.tools = await _list_tools(client)
                self._client = client
                ready.set_result(None)
                await asyncio.Event().wait()
        finally:
            self._client = None

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        spec = self._spec
        if spec.command:
            launch = json.dumps({"host": os.getpid(), "command": [spec.command, *spec.args], "env": spec.env})
            env = {**self._environment, monitor.LAUNCH_VARIABLE: launch}
            arguments = ["-P", "-m", monitor.__name__]
            return stdio_client(StdioServerParameters(command=sys.executable, args=arguments, env=env, cwd=self._cwd))
        headers = {name: value.strip() for name, value in spec.headers.items()}
        # The deadlines are those of `connect` and `call`. A quiet stream is no failure.
        if spec.type == "sse":
            return sse_client(spec.url, headers, spec.start_seconds, sse_read_timeout=10**9)
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
        return streamable_http_client(spec.url, http_client=http, keep_open_on_network_error=True)

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return " ".join(self._masked(str(error) or type(error).__name__).split())[:1000]

    def _masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[masked]") if len(secret) > 3 else text
        return text


async def _list_tools(client: Client) -> dict[str, Tool]:
    if client.server_capabilities.tools is None:
        return {}
    tools: dict[str, Tool] = {}
    cursor = None
    while len(tools) <= MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            return tools
    raise McpError(f"it has more than {MAX_TOOLS:,} tools")


def _content(result: CallToolResult) -> Any:
    if all(isinstance(block, TextContent) for block in result.content):
        return "\n".join(block.text for block in result.content if isinstance(block, TextContent))
    return [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]


def _value(result: CallToolResult, tool: Tool | None) -> Any:
    data = result.structured_content
    if data is None:
        return _content(result)
    # Servers wrap a value that is not an object in one, under this name.
    wrapped = tool and list((tool.output_schema or {}).get("properties", ())) == ["result"]
    return data["result"] if wrapped and isinstance(data, dict) and list(data) == ["result"] else data


class _Toolbox(Toolbox):
    def __init__(self, servers: Sequence[_Server]) -> None:
        self._servers = {server.name: server for server in servers}
        self.tools = tuple(
            ExternalTool(server.name, tool.name, tool.description or "", tool.input_schema)
            for server in servers
            for tool in server.tools.values()
        )

    async def call(self, server: str, name: str, arguments: dict[str, Any]) -> Any:
        return await self._servers[server].call(name, arguments)


@contextlib.asynccontextmanager
async def open_toolbox(
    servers: Mapping[str, Mapping[str, Any]], environment: Mapping[str, str], cwd: str | None
) -> AsyncIterator[Toolbox]:
    """Start all the servers or none. A command runs in `cwd`, with its own `env` laid over `environment`."""
    if len(servers) > MAX_SERVERS:
        raise BadSettings(f"there are {len(servers):,} MCP servers and the limit is {MAX_SERVERS}: leave some out")
    checked = [_Server(name, given, environment, cwd) for name, given in servers.items()]
    try:
        await concurrently(*(server.connect for server in checked))
        yield _Toolbox(checked)
    finally:
        await until_done(asyncio.ensure_future(concurrently(*(server.close for server in checked))))
