"""What a client sends, in rlmlog's terms."""

import base64
import json
import os
from collections.abc import Sequence
from typing import Any

import msgspec
from acp import schema

from rlmlog.adapters.config.sources import Config
from rlmlog.core.errors import BadSettings, InvalidInput


def prompt_text(blocks: Sequence[Any]) -> str:
    return "\n\n".join(map(_text, blocks))


def _text(block: Any) -> str:
    if isinstance(block, schema.TextContentBlock):
        return block.text
    if isinstance(block, schema.ResourceContentBlock):
        return f"[{block.name}]({block.uri})"
    if not isinstance(block, schema.EmbeddedResourceContentBlock):
        raise InvalidInput(f"a prompt cannot hold {block.type} content: save it as a file, and send a link to that")
    resource = block.resource
    if isinstance(resource, schema.TextResourceContents):
        text = resource.text
    else:
        try:
            text = base64.b64decode(resource.blob).decode("utf-8-sig")
        except ValueError:
            raise InvalidInput(f"resource {resource.uri!r:.200} is not UTF-8 text: send a link to it") from None
    return f"<resource uri={json.dumps(resource.uri, ensure_ascii=False)}>\n{text}\n</resource>"


def with_workspace(config: Config, cwd: str, mcp_servers: Sequence[Any]) -> Config:
    """The client's directory and MCP servers replace the settings' directory, and servers of the same name."""
    if not os.path.isabs(cwd):
        raise BadSettings(f"cwd is {cwd!r:.200}: give an absolute path")
    servers = {server.name: _server(server) for server in mcp_servers}
    if len(servers) < len(mcp_servers):
        raise BadSettings("two of mcpServers have the same name: give each its own")
    given = config.given | {"cwd": os.path.normpath(cwd)}
    return msgspec.structs.replace(config, given=given, mcp_servers=config.mcp_servers | servers)


def _server(server: Any) -> dict[str, Any]:
    if isinstance(server, schema.McpServerStdio):
        return {"command": server.command, "args": server.args, "env": {each.name: each.value for each in server.env}}
    if isinstance(server, schema.HttpMcpServer | schema.SseMcpServer):
        return {"type": server.type, "url": server.url, "headers": {each.name: each.value for each in server.headers}}
    raise BadSettings(f"MCP server {server.name!r:.80} has the type {server.type}: use stdio, http or sse")
