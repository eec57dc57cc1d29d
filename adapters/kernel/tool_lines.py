"""How the prompt describes the tools that cells can call."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rlmlog.adapters.kernel import api
from rlmlog.adapters.presentation.plain_text import one_line
from rlmlog.core.ports.kernels import ExternalTool

_DESCRIPTION_LENGTH, _MOST_CHOICES = 200, 10


def prompt_lines(tools: Sequence[ExternalTool]) -> list[str]:
    """A line for each tool, under the name that kernels give it."""
    calls = api.add_tools({}, msgspec.to_builtins(tools))
    return [
        f"`await {call}({_parameters(tool)})` {_summary(tool)}".strip() for call, tool in zip(calls, tools, strict=True)
    ]


def _parameters(tool: ExternalTool) -> str:
    properties, required = tool.parameters.get("properties"), tool.parameters.get("required")
    words = []
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        optional = "" if isinstance(required, list) and name in required else "optional "
        words.append(f"{name}=<{optional}{_kind(schema)}>")
    return ", ".join(words)


def _kind(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "value"
    if isinstance(choices := schema.get("enum"), list) and 0 < len(choices) <= _MOST_CHOICES:
        return one_line(" or ".join(map(repr, choices)), _DESCRIPTION_LENGTH)
    if isinstance(kinds := schema.get("anyOf"), list) and 0 < len(kinds) <= _MOST_CHOICES:
        return " or ".join(map(_kind, kinds))
    return kind if isinstance(kind := schema.get("type"), str) else "value"


def _summary(tool: ExternalTool) -> str:
    return one_line(tool.description.strip().partition("\n\n")[0], _DESCRIPTION_LENGTH)
