"""Sessions and hooks for the OpenAI Agents SDK, on any rlmlog store."""

from importlib.util import find_spec

from rlmlog.core.errors import MissingExtra

if find_spec("agents") is None:
    raise MissingExtra("openai-agents")

from rlmlog.adapters.openai_agents import patches
from rlmlog.adapters.openai_agents.sessions import RunnerSession, Sessions

patches.install()

__all__ = ["RunnerSession", "Sessions"]
