"""What each agent is told about itself. The prompts are short, so that a weak model can follow them."""

import json
from collections.abc import Sequence
from typing import Any

from rlmlog.core.ports.provider import Tool
from rlmlog.core.rules.capabilities import may
from rlmlog.core.state import Agent, RuleState

TOOL = Tool(
    "ipython",
    "Run Python code in your persistent IPython kernel and get its output.",
    {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The code to run."}},
        "required": ["code"],
    },
)

_ROOT_ROLE = "You are an agent that does the user's task by running Python code."
_CHILD_ROLE = (
    "You are a sub-agent that was given one task by a caller who sees none of your work. "
    "Do that task and do not widen it. Your final answer is all that the caller receives, "
    "so make it stand alone and include your evidence."
)
_KERNEL = """\
Call the `ipython` tool to run code. Variables last between calls, and `await` works at the top level. \
Print only what you need to see. Install a package with `%pip install NAME`. \
Keep scratch files in your session directory: {directory}
When you are finished, reply with your final answer and no tool call."""
_CONTEXT = "The user's input is in the variable `context`, a str. Look at it with code instead of printing it whole."
_DELEGATION = """\
To delegate a separate piece of work, run `child = await rlm("task", name="short-name")`. \
The child knows only that task, so put in all it needs. `rlm()` returns a handle at once, never the answer. \
Spawn the children you need, then end your turn: reply with no tool call. Do not sleep or poll. \
Each child's result wakes you as a message.
Also: `await rlm.list_subagents()`, `await rlm.delete_subagent(child)`, `await rlm.find_models()`."""
_MESSAGES = "Send a message with `await agent_message.send(text, receiver_role={roles}, receiver_name=...)`."
_MODEL_CALL = "`await model_call(prompt, returns=SomeType)` asks a model one question, with no tools."
_LLM_QUERY = "`await llm_query(prompt)` sends a bare prompt to a model and gives its reply."
_HISTORY = "`await history()` gives your whole transcript, even after it has been summarised."

SUMMARISE = """\
Stop working, and write a summary that will replace the conversation above. Include the task word for word if it is \
short, what has been found and done, the variables and files that matter, and what remains. Call no tool."""
MOVED = (
    "[host] This session has moved to another machine or directory. "
    "Your variables are lost, and files that you made earlier may not be here."
)
# A small model that has repeated a cell once goes on repeating it, unless the result says one of these in turn.
REPEATED = (
    "If this answers the task, do not run it again. Tell me the answer in a sentence.",
    "If this answers the task, explain it in one English sentence.",
)
CUT_OFF = "[host] Your reply was cut off at the output limit. Give it again, shorter."


def system_prompt(state: RuleState, agent: Agent, directory: str, tools: Sequence[str] = ()) -> str:
    """Without the skills block, which is added to each request. `tools` has a line for each MCP function."""
    max_depth = state.max_depth(agent)
    at_limit = max_depth is not None and agent.depth >= max_depth
    delegates = not at_limit and may(state, agent, "spawn")
    roles = (['"parent"', '"sibling"'] if agent.parent else []) + (['"child"'] if delegates else [])
    helpers = [
        _MESSAGES.format(roles=" or ".join(roles)) if roles and may(state, agent, "message") else "",
        _MODEL_CALL if may(state, agent, "model_call") else "",
        _LLM_QUERY if may(state, agent, "llm_query") else "",
        _HISTORY,
    ]
    parts = [
        _CHILD_ROLE if agent.parent else _ROOT_ROLE,
        _KERNEL.format(directory=directory),
        _CONTEXT if state.attached_context and not agent.parent else "",
        _DELEGATION if delegates else "",
        "\n".join(filter(None, helpers)),
        "\n".join(["These functions are in your kernel too; help() tells more:", *tools]) if tools else "",
        _append(state, agent, at_limit),
    ]
    return "\n\n".join(filter(None, parts))


def _append(state: RuleState, agent: Agent, at_limit: bool) -> str | None:
    """A tier whose text is unset takes that of the tier above. An empty text means that it gets none."""
    settings = state.settings
    tiers = [
        settings.leaf_append_to_system_prompt if agent.parent and at_limit else None,
        settings.subagent_append_to_system_prompt if agent.parent else None,
        settings.append_to_system_prompt,
    ]
    return next((append for append in tiers if append is not None), None)


def structured(prompt: str, schema: Any) -> str:
    return f"{prompt}\n\nReply with only a JSON value that fits this JSON Schema:\n{json.dumps(schema)}"


def repair(problem: str) -> str:
    return f"That reply does not fit: {problem}\nReply again with only the corrected JSON value."
