"""Commands that are printed for the user to give next."""

import shlex

import click


def next_command(*words: str) -> str:
    """In a `store_command`: with the `--store` that it was given, and no password."""
    context = click.get_current_context()
    location = context.params["store"] and ("STORE" if context.obj.secrets else context.params["store"])
    return shlex.join(["rlmlog", *words, *(["--store", location] if location else [])])
