"""How the prompt describes the tools that cells can call."""

from collections.abc import Sequence

import msgspec

from rlmlog.adapters.kernel import api
from rlmlog.adapters.presentation.plain_text import one_line
from rlmlog.core.ports.kernels import ExternalTool

_DESCRIPTION_LENGTH = 200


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
        kind = schema.get("type") if isinstance(schema, dict) else None
        optional = "" if isinstance(required, list) and name in required else "optional "
        words.append(f"{name}=<{optional}{kind if isinstance(kind, str) else 'value'}>")
    return ", ".join(words)


def _summary(tool: ExternalTool) -> str:
    return one_line(tool.description.strip().partition("\n\n")[0], _DESCRIPTION_LENGTH)
