"""The settings as flags, for the commands that start or carry on work."""

import functools
from collections.abc import Callable
from typing import Any

import click

from rlmlog.adapters.cli.common import parse_labels
from rlmlog.adapters.cli.terminal import say
from rlmlog.adapters.config.context_files import read_context
from rlmlog.adapters.config.options import OPTIONS
from rlmlog.adapters.config.sources import configure

context_option = click.option(
    "--context",
    metavar="PATH",
    multiple=True,
    callback=lambda _, __, paths: read_context(paths, lambda why: say(f"note: left out of the context: {why}")),
    help="Put this file's text in the root kernel's `context` variable. Give it again, or a folder, or - for stdin.",
)
labels_option = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="KEY=VALUE",
    callback=parse_labels,
    help="Put this label on the session.",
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
        if key == "approve":
            click.option("--approve/--no-approve", default=None, help=option.help)(configured)
            continue
        kind = "LIST" if option.is_list else "N" if option.is_number else "PATH" if option.is_path else "TEXT"
        click.option(f"--{key.replace('_', '-')}", metavar=kind, multiple=option.is_list, help=option.help)(configured)
    return click.option("--config", metavar="FILE", help="A TOML file of settings.")(configured)
