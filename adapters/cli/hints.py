"""Commands that are printed for the user to give next."""

import shlex

import click

from rlmlog.core.ports.store import Store


def next_command(store: Store, *words: str) -> str:
    """With the `--store` that this command was given, and no password."""
    location = click.get_current_context().params["store"]
    return shlex.join(["rlmlog", *words, *(["--store", "STORE" if store.secrets else location] if location else [])])
