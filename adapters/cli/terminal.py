"""Printing to stdout and stderr."""

import sys
import time

import click
import msgspec

from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core.progress import Progress
from rlmlog.core.text import valid_unicode

_QUIET_SECONDS = 0.4


def show(text: str) -> None:
    """Data, on stdout."""
    click.echo(safe(text))


def show_answer(text: str) -> None:
    """A pipe gets the text as it is."""
    print(safe(text) if sys.stdout.isatty() else valid_unicode(text))


def say(text: str) -> None:
    """Progress and errors, on stderr."""
    click.echo(safe(text), err=True)


def progress_line(what: str) -> Progress:
    """Takes how much is done and due. At a terminal it shows that, once the work proves long, and then clears it."""
    due_at, is_shown = None, False

    def progress(done: int, due: int) -> None:
        nonlocal due_at, is_shown
        now = time.monotonic()
        if done == due:
            click.echo("\r\x1b[K" * is_shown, nl=False, err=True)
            due_at, is_shown = None, False
        elif now > (due_at := due_at or now + _QUIET_SECONDS) and sys.stderr.isatty():
            click.echo(f"\r{what}: {done:,} of {due:,}", nl=False, err=True)
            due_at, is_shown = now + _QUIET_SECONDS / 2, True

    return progress


def show_json(data: object) -> None:
    encoded = msgspec.json.encode(data)
    click.echo(msgspec.json.format(encoded) if sys.stdout.isatty() else encoded)
