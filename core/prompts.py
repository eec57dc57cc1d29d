"""What each agent is told about itself. The prompts are short, so that a weak model can follow them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlmlog.core.events import Capability
from rlmlog.core.ports.provider import Tool
from rlmlog.core.rules.capabilities import may
from rlmlog.core.state import Agent, RuleState
from rlmlog.core.text import OUTPUT_CUT

TOOL = Tool(
    "ipython",
    "Run Python code in your persistent IPython kernel and get its output.",
    {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The code to run."}},
        "required": ["code"],
    },
)

FILE_HEADING = "==> {} <=="

_ROOT_ROLE = "You are an agent that does the user's task by running Python code."
_CHILD_ROLE = (
    "You are a sub-agent that was given one task by a caller who sees none of your work. "
    "Do that task and do not widen it. Your final answer is all that the caller receives, "
    "so make it stand alone and include your evidence. The variable `context` has your task's whole text."
)
_KERNEL = """\
Call the `ipython` tool to run code. Variables last between calls, and `await` works at the top level. \
You see the first and last {cut:,} characters of the output, and images that you `display`. \
A cell may run for {seconds:g} seconds, not counting waits for a model. `!cmd` runs a shell command, with the \
project's .venv if it has one. Your kernel has other packages, and `%pip install NAME` adds to them.
When you are finished, reply with your final answer and no tool call. \
To answer with a variable, end a cell with `await final_answer(value)`."""
_PLACES = "Your working directory is {cwd}, and all agents share its files. Keep scratch files in {directory}"
_CONTEXT = "The user's input is in the variable `context`, a str of {size:,} characters{files}. Look at it with code."
_FILES = f": {{count:,}} files, each after a line `{FILE_HEADING.format('PATH')}`"
_DELEGATION = """\
For a separate piece of work that needs tools or several steps, run `child = await rlm("task", name="short-name")`. \
The child knows only that task, so put in all it needs. `rlm()` returns a handle at once, never the answer. \
Spawn the children you need, then end your turn: reply with no tool call. Do not sleep or poll. \
Their results wake you, and `await rlm.results()` gives rows with `.name`, `.status` and the whole `.answer`.
Also: `await rlm.list_subagents()`, `await rlm.delete_subagent(child)`."""
_MESSAGES = "Send a message with `await agent_message.send(text, receiver_role={roles}, receiver_name=...)`."
_ONE_SHOTS: dict[Capability, str] = {
    "llm_query": "`await llm_query(prompt)` gives a model's reply to one prompt. It sees nothing else.",
    "model_call": "`await model_call(prompt, returns=list[int])` gives a reply as a checked value of that type.",
}
_CHUNKS = """\
Search and count with plain code. To have a long text read, split it at line ends into chunks of up to {chunk:,} \
characters, try your prompt on one, run the rest at once with `await asyncio.gather(*calls, return_exceptions=True)`, \
and combine the results in code."""
_HISTORY = "`await history()` gives your whole transcript, even after it has been summarised."
_NO_OTHER_BRANCHES = "Use git on the current branch only: no other branch, tag or remote, no reflog, clone or fetch."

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
EMPTY_REPLY = "[host] Your reply was empty. Call the tool, or give your final answer."
BUDGET_USED = "[host] {:.0%} of the budget is used."
UNFINISHED = (
    "[host] This background work was still running after your last cell, and may be stopped when you end: {}. "
    "Wait for it if it matters. Then give your whole final answer again."
)
_LARGEST_CHUNK, _SMALLEST_WINDOW = 100_000, 8000
_LISTED_MODELS = 12


class ModelFacts(NamedTuple):
    name: str
    window: int | None
    rates: str | None


def system_prompt(
    state: RuleState,
    agent: Agent,
    *,
    directory: str,
    cwd: str,
    context: str | None,
    models: Sequence[ModelFacts],
    tools: Sequence[str],
    answer: str = "",
) -> str:
    """Without the skills block, which is added to each request. Nothing in it changes from turn to turn.

    `models` start with the agent's own, and `tools` has a line for each MCP or caller's function. `answer` says
    what form the final answer must have.
    """
    max_depth = state.max_depth(agent)
    at_limit = max_depth is not None and agent.depth >= max_depth
    delegates = not at_limit and may(state, agent, "spawn")
    roles = (['"parent"', '"sibling"'] if agent.parent else []) + (['"child"'] if delegates else [])
    one_shots = [text for capability, text in _ONE_SHOTS.items() if may(state, agent, capability)]
    # Half of a window, at four characters a token.
    chunk = min(2 * (models[0].window or _SMALLEST_WINDOW), _LARGEST_CHUNK)
    helpers = [
        _MESSAGES.format(roles=" or ".join(roles)) if roles and may(state, agent, "message") else "",
        _HISTORY,
    ]
    notes = state.settings.project_notes
    parts = [
        _CHILD_ROLE if agent.parent else _ROOT_ROLE,
        _KERNEL.format(cut=OUTPUT_CUT, seconds=state.settings.cell_timeout_seconds),
        _context(context) if context is not None and not agent.parent else "",
        "\n".join([*one_shots, _CHUNKS.format(chunk=chunk)]) if one_shots else "",
        _DELEGATION if delegates else "",
        "\n".join(filter(None, helpers)),
        _limits(state, models if one_shots or delegates else models[:1]),
        "\n".join(["These functions are in your kernel too; help() tells more:", *tools]) if tools else "",
        f"The project's notes for agents:\n{notes}" if notes else "",
        _PLACES.format(cwd=cwd, directory=directory),
        "" if state.settings.allow_git else _NO_OTHER_BRANCHES,
        answer,
        _append(state, agent, at_limit),
    ]
    return "\n\n".join(filter(None, parts))


def _context(text: str) -> str:
    opening = FILE_HEADING.partition("{")[0]
    count = text.startswith(opening) and 1 + text.count(f"\n{opening}")
    return _CONTEXT.format(size=len(text), files=_FILES.format(count=count) if count else "")


def _limits(state: RuleState, models: Sequence[ModelFacts]) -> str:
    def described(model: ModelFacts) -> str:
        prices = model.rates and "${} in and ${} out a million tokens".format(*model.rates.split("/"))
        facts = ", ".join(filter(None, (f"window {model.window:,} tokens" if model.window else None, prices)))
        return f"{model.name} ({facts})" if facts else model.name

    tokens, dollars = state.settings.max_total_tokens, state.settings.max_cost_usd
    budgets = [f"{tokens:,} tokens" if tokens else "", f"${dollars}" if dollars else ""]
    others = "; ".join(map(described, models[1 : _LISTED_MODELS + 1]))
    sentences = [
        f"Your model is {described(models[0])}.",
        others and f"With `model=` you can also use: {others}.",
        f"All agents and calls together may use {' and '.join(filter(None, budgets))}." if any(budgets) else "",
    ]
    return " ".join(filter(None, sentences))


def replies_kept(count: int) -> str:
    return (
        f"[host] Model replies that are paid for are kept ({count:,}). Run the cell again, mended if need be: "
        "calls with the same prompts get them at no cost. To get another reply, change the prompt."
    )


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


def typed_answer(schema: Any) -> str:
    return (
        "Your final answer must be only a JSON value, in your reply or given to `final_answer`, "
        f"that fits this JSON Schema:\n{json.dumps(schema)}"
    )
