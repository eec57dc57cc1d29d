"""A session store for the Claude Agent SDK, on any rlmlog store."""

from importlib.util import find_spec

from rlmlog.core.errors import MissingExtra

if find_spec("claude_agent_sdk") is None:
    raise MissingExtra("claude-agent-sdk")

from rlmlog.adapters.claude_agent_sdk.session_store import SessionStore

__all__ = ["SessionStore"]
