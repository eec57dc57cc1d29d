"""`submit` and `worker`."""

import asyncio
import contextlib
import signal

import click
from msgspec.structs import replace

from rlmlog.adapters.cli.common import json_option, store_command
from rlmlog.adapters.cli.options import context_option, labels_option, settings_options
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import submitting
from rlmlog.core.ports.store import Store
from rlmlog.runtime.catalogue.listing import find_session


@store_command("submit")
@click.argument("task", required=False)
@click.option("--session", "name", metavar="ID", help="An id for the new session. Without TASK, one to queue again.")
@context_option
@labels_option
@json_option
@settings_options
async def submit(
    store: Store,
    task: str | None,
    name: str | None,
    context: str | None,
    labels: dict[str, str],
    as_json: bool,
    config: Config,
) -> None:
    """Queue TASK for a worker and print its session's id. The worker supplies the endpoint and key."""
    if task is None and (name is None or context is not None):
        raise click.UsageError("give a TASK, or only --session ID to queue an existing session again")
    session = await find_session(submitting.with_queue(store), name) if task is None else name
    session = await submitting.submit(task, store=store, session=session, context=context, config=config, labels=labels)
    if as_json:
        show_json({"session": session})
    else:
        show(session)


@store_command("worker")
@click.option("--concurrency", type=click.IntRange(1, 10_000), default=8, metavar="N", help="Sessions at a time. [8]")
@click.option(
    "--drain-seconds",
    type=click.IntRange(0, 10**6),
    default=20,
    metavar="N",
    help="After SIGTERM, how long sessions get to finish before they go back on the queue. [20]",
)
@click.option("--until-empty", is_flag=True, help="Exit when no session is queued or running on any worker.")
@settings_options
async def worker(store: Store, concurrency: int, drain_seconds: int, until_empty: bool, config: Config) -> None:
    """Run queued sessions, and take over those of workers that have died.

    A session keeps the settings that it was submitted with, unless a flag here replaces one. The environment and
    --config supply only what a log does not record: endpoints, keys, --pass-env and MCP servers.
    """
    shared = submitting.with_queue(store)
    from rlmlog.adapters.workers.worker import Worker

    flags = click.get_current_context().params
    config = replace(config, given={key: value for key, value in config.given.items() if flags[key] not in (None, ())})
    if config.given:
        _report(f"These flags replace each session's own settings: {', '.join(sorted(config.given))}.")
    working = Worker(shared, config, _report, concurrency=concurrency, drain_seconds=drain_seconds)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, working.drain)
    await working.run(until_empty=until_empty)


def _report(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed log is no reason to stop a session.
        say(line)
