"""Durable execution for Pydantic AI, on an rlmlog session."""

from importlib.util import find_spec

from rlmlog.core.errors import MissingExtra

if find_spec("pydantic_ai") is None:
    raise MissingExtra("pydantic-ai")

from rlmlog.adapters.pydantic_ai.durability import Durability, durable

__all__ = ["Durability", "durable"]
