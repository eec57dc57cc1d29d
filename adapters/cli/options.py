"""The settings as flags, for the commands that start or carry on work."""

import functools
from collections.abc import Callable
from typing import Any

import click

from rlmlog.adapters.config.sources import KEYS, LIST_KEYS, configure
from rlmlog.adapters.config.text_files import read_text
from rlmlog.core.text import MAX_TEXT

_HELP = {
    "model": "provider/id: openai/... for any Chat Completions server, or anthropic/...",
    "base_url": "The server, if not the provider's own. Its key is RLMLOG_API_KEY.",
    "models": "Further models that children may ask for.",
    "max_depth": "Levels of children. [1]",
    "append_to_system_prompt": "For the root, and for the other tiers unless they have their own.",
    "subagent_append_to_system_prompt": "For children.",
    "leaf_append_to_system_prompt": "For children at the depth limit.",
    "skills": "NAME/SKILL.md folders, in every request.",
    "disabled_skills": "Skills to leave out, by name.",
    "skill_mode": "on or off. [on]",
    "child_capabilities": "What children keep of spawn, message, model_call, llm_query. [all]",
    "child_models": "The models that children may use. [all]",
    "max_agents": "Unfinished agents at once. [100]",
    "max_spawns": "Spawns in all. [1000]",
    "max_concurrent_calls": "Model calls in flight. [8]",
    "max_total_tokens": "Uncached input plus output, for the whole tree. [2000000]",
    "max_cost_usd": "Dollars for the whole tree.",
    "compact_at_tokens": "Context size that starts a compaction. [from the model's window]",
    "idle_seconds": "Idle time before a child is passivated. [600]",
    "max_live_kernels": "Kernels before idle children are passivated. [16]",
    "max_retries": "Retries of a model call before the session pauses. [5]",
    "stall_seconds": "Longest wait for content from a model. [300]",
    "cell_timeout_seconds": "Longest run of a cell. [300]",
    "cwd": "Where cells run. [here]",
    "pass_env": "Variables that kernels get although they look like secrets.",
    "mcp_servers": "MCP servers by name, as JSON.",
}

context_option = click.option(
    "--context",
    metavar="FILE",
    callback=lambda _, __, path: None if path is None else read_text(path, "the context file", MAX_TEXT),
    help="Put this file's text in the root kernel's `context` variable.",
)


def settings_options(body: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --config and a flag for each setting, and passes them all as one `config`."""

    @functools.wraps(body)
    def configured(*args: Any, config: str | None, **arguments: Any) -> Any:
        flags = {key: arguments.pop(key) for key in KEYS}
        stated = {
            key: ",".join(value) if key in LIST_KEYS else value
            for key, value in flags.items()
            if value not in (None, ())
        }
        return body(*args, config=configure(stated, config), **arguments)

    for key in reversed(_HELP):
        kind = (
            "LIST"
            if key in LIST_KEYS
            else "N"
            if key.startswith("max_") or key.endswith(("tokens", "seconds"))
            else "TEXT"
        )
        click.option(f"--{key.replace('_', '-')}", metavar=kind, multiple=key in LIST_KEYS, help=_HELP[key])(configured)
    return click.option("--config", metavar="FILE", help="A TOML file of settings.")(configured)
