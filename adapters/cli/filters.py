"""The options that choose sessions, for the commands that look at the whole store."""

import functools
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypedDict, TypeVar

import click

from rlmlog.adapters.cli.common import label_option

F = TypeVar("F", bound=Callable[..., Any])
DAY = click.DateTime(["%Y-%m-%d", "%Y%m%d"])
SCREENFUL = 50
"""How many rows a terminal gets unless it is asked for more. A pipe gets all."""


class Filters(TypedDict):
    labels: dict[str, str]
    since: str | None
    until: str | None
    tz: str | None


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets them as one argument, `filters`."""

    @label_option
    @click.option("--since", type=DAY, metavar="YYYY-MM-DD", help="The first day to look at.")
    @click.option("--until", type=DAY, metavar="YYYY-MM-DD", help="The last day to look at.")
    @click.option("--tz", metavar="ZONE", help="The time zone of days and times, such as UTC. Default: your own.")
    @functools.wraps(command)
    def with_filters(
        *store: Any, labels: dict[str, str], since: datetime | None, until: datetime | None, tz: str | None, **rest: Any
    ) -> Any:
        first, last = (day.date().isoformat() if day else None for day in (since, until))
        return command(*store, filters=Filters(labels=labels, since=first, until=last, tz=tz), **rest)

    return with_filters


def limit_option(what: str) -> Callable[[F], F]:
    help = f"Show at most N {what}; 0 is all. Default: {SCREENFUL} in a table at a terminal, else all."
    return click.option("--limit", "-n", type=click.IntRange(0), metavar="N", help=help)


def page_size(limit: int | None, *, is_a_table: bool) -> int | None:
    return (SCREENFUL if is_a_table and sys.stdout.isatty() else None) if limit is None else limit or None


def is_filtered(filters: Filters) -> bool:
    return bool(filters["labels"] or filters["since"] or filters["until"])
