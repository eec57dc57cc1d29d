"""Printing to stdout and stderr."""

import sys

import click
import msgspec

from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core.text import valid_unicode


def show(text: str) -> None:
    """Data, on stdout."""
    click.echo(safe(text))


def show_answer(text: str) -> None:
    """A pipe gets the text as it is."""
    print(safe(text) if sys.stdout.isatty() else valid_unicode(text))


def say(text: str) -> None:
    """Progress and errors, on stderr."""
    click.echo(safe(text), err=True)


def show_json(data: object) -> None:
    encoded = msgspec.json.encode(data)
    click.echo(msgspec.json.format(encoded) if sys.stdout.isatty() else encoded)
