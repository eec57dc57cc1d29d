"""The settings as flags, for the commands that start or carry on work."""

import functools
from collections.abc import Callable
from typing import Any

import click

from rlmlog.adapters.config.options import OPTIONS
from rlmlog.adapters.config.sources import configure
from rlmlog.adapters.config.text_files import read_text
from rlmlog.core.text import MAX_TEXT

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
        flags = {key: arguments.pop(key) for key in OPTIONS}
        stated = {
            key: ",".join(value) if OPTIONS[key].is_list else value
            for key, value in flags.items()
            if value not in (None, ())
        }
        return body(*args, config=configure(stated, config), **arguments)

    for key, option in reversed(OPTIONS.items()):
        kind = "LIST" if option.is_list else "N" if option.is_number else "PATH" if option.is_path else "TEXT"
        click.option(f"--{key.replace('_', '-')}", metavar=kind, multiple=option.is_list, help=option.help)(configured)
    return click.option("--config", metavar="FILE", help="A TOML file of settings.")(configured)
