"""What the subcommands share."""

import asyncio
import functools
import gc
import inspect
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click

from rlmlog.adapters.cli.terminal import progress_line, say
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.runtime.catalogue import refreshing
from rlmlog.runtime.catalogue.listing import find_session
from rlmlog.runtime.log.replay import Point
from rlmlog.stores import open_store
from rlmlog.stores.threads import owns_the_loop

session_argument = click.argument("session", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
prices_option = click.option(
    "--prices", metavar="FILE", help='Your own prices, in TOML tables such as [models."openai/local"].'
)


def _default_store() -> str:
    from rlmlog.adapters.config.locations import default_store

    return default_store()


def store_command(
    name: str, *, only_asks: bool = False
) -> Callable[[Callable[..., Coroutine[Any, Any, None]]], click.Command]:
    """Makes a command of a coroutine whose first parameter is the open store.

    A `session` parameter gets the whole id that the user's id or prefix stands for, or else the latest session's.
    A command that `only_asks` the catalogue does so without threads, and Ctrl-C may stop it anywhere.
    """

    def decorate(body: Callable[..., Coroutine[Any, Any, None]]) -> click.Command:
        @click.command(name)
        @click.option(
            "--store",
            metavar="STORE",
            help="jsonl:DIR, sqlite:FILE, postgresql://..., memory: or a plug-in's. "
            "Default: RLMLOG_STORE, or your data directory.",
        )
        @functools.wraps(body)
        def command(store: str | None, **arguments: Any) -> None:
            async def run() -> None:
                refreshing.progress.set(progress_line("Reading sessions"))
                if only_asks:
                    owns_the_loop.set(True)
                    gc.disable()  # Its rows have no cycles, and collecting among many would take a third of its time.
                    signal.signal(signal.SIGINT, signal.default_int_handler)
                async with open_store(_default_store() if store is None else store) as opened:
                    click.get_current_context().obj = opened
                    if "session" in inspect.signature(body).parameters:
                        arguments["session"] = await find_session(opened, arguments["session"])
                    await body(opened, **arguments)

            try:
                asyncio.run(run())
            except KeyboardInterrupt:
                raise click.exceptions.Exit(128 + signal.SIGINT) from None

        return command

    return decorate


@contextmanager
def interruptible() -> Iterator[None]:
    """For a step that blocks: asyncio would hold Ctrl-C back until the next await."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def confirm_session(question: str, given: str | None, session: str, *, always: bool = False) -> None:
    """A prefix is never taken on trust: once job-1 is removed, the same command would match job-17."""
    is_prefix = given not in (None, session)
    if is_prefix and not sys.stdin.isatty():
        raise InvalidInput(f"no session has the id {given}, though {session} starts with it: give the whole id")
    if is_prefix or always or (given is None and sys.stdin.isatty()):
        confirm(question)


def confirm(question: str) -> bool:
    """Anything but a yes ends the command."""
    with interruptible():
        return click.confirm(question, abort=True, err=True)


def _point(ctx: click.Context, param: click.Parameter, text: str | None) -> Point:
    try:
        return None if text is None else int(text) if text.isdecimal() else datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is neither a seq nor a time such as 2027-01-31T14:30:00Z") from None


at_option = click.option(
    "--at", metavar="SEQ|TIME", callback=_point, help="Stop at this event, or this ISO time (local if it has no zone)."
)


async def or_no_sessions(store: Store, nothing_found: str) -> str:
    """Finding nothing in a mistyped store must not pass for an answer."""
    return nothing_found if await store.sessions() else "This store has no sessions: check --store."


def report_oddities(state: State) -> None:
    if state.tail:
        say(f"note: {state.tail}")
    for kind, count in state.unknown_types.items():
        say(
            f"note: {count:,} events of the unknown type {kind!r} are kept but not counted: upgrade rlmlog to read them"
        )


def parse_labels(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [one.partition("=") for one in given]
    if not all(key and value for key, _, value in pairs) or len({key for key, _, _ in pairs}) < len(pairs):
        raise click.BadParameter("give KEY=VALUE, with each key once")
    return {key: value for key, _, value in pairs}


label_option = click.option(
    "--label", "labels", multiple=True, metavar="KEY=VALUE", callback=parse_labels, help="Only what has this label."
)
