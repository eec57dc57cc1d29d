"""`run` and `resume`."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click

from rlmlog.adapters.cli.common import json_option, session_argument, store_command
from rlmlog.adapters.cli.hints import next_command
from rlmlog.adapters.cli.options import context_option, labels_option, settings_options
from rlmlog.adapters.cli.progress import Progress, note
from rlmlog.adapters.cli.questions import StdinLines, TerminalApprover
from rlmlog.adapters.cli.terminal import show_answer, show_json
from rlmlog.adapters.config.options import OPTIONS
from rlmlog.adapters.config.secrets import secrets_of_url
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.core.errors import RunFailed, RunPaused, SessionClosed
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store
from rlmlog.core.text import valid_unicode

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_BEFORE_RESUMING = {"key": "Fix the key, then", "quota": "When the quota allows,", "outage": "When the server is back,"}


@store_command("run")
@click.argument("task")
@click.option("--session", "name", metavar="ID", help="An id for the new session.")
@context_option
@labels_option
@json_option
@settings_options
async def run(
    store: Store,
    task: str,
    name: str | None,
    context: str | None,
    labels: dict[str, str],
    as_json: bool,
    config: Config,
) -> None:
    """Run TASK to its end. Progress goes to stderr and the final answer to stdout."""
    session = running.new_session_id() if name is None else name
    work = running.run(
        task, store=store, session=session, context=context, config=config, labels=labels, frontend=_frontend()
    )
    await _finish(work, session, config, as_json)


@store_command("resume")
@session_argument
@click.argument("message", required=False)
@click.option("--to", default=ROOT, metavar="AGENT", help="Who gets MESSAGE, by id or name. [root]")
@labels_option
@json_option
@settings_options
async def resume(
    store: Store, session: str, message: str | None, to: str, labels: dict[str, str], as_json: bool, config: Config
) -> None:
    """Carry on a session's unfinished work, after sending it MESSAGE, and print the root's latest answer."""
    if message is None and to != ROOT:
        raise click.UsageError("--to needs a MESSAGE to send")
    work = running.resume(session, message, store=store, to=to, config=config, labels=labels, frontend=_frontend())
    await _finish(work, session, config, as_json)


def _frontend() -> running.Frontend:
    progress = Progress()
    return running.Frontend(progress.watching, TerminalApprover(StdinLines(), progress.hidden))


def on_stop_signals(stop: Callable[[int], None]) -> None:
    for number in _STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # Respects nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop, number)


def answer_json(answer: running.FinalAnswer) -> dict[str, Any]:
    return {"session": answer.session, "answer": valid_unicode(str(answer)), "total": answer.state.total.as_json()}


async def _finish(work: Awaitable[running.FinalAnswer], session: str, config: Config, as_json: bool) -> None:
    task = asyncio.ensure_future(work)
    caught: list[int] = []

    def stop(number: int) -> None:
        caught.append(number)
        task.cancel()

    on_stop_signals(stop)
    command = carry_on_command("resume", session, config)
    try:
        answer = await task
    except asyncio.CancelledError:
        note(f"Stopped, with nothing lost. Carry on with: {command}")
        sys.exit(128 + caught[0])
    except RunPaused as pause:
        higher = f" --{pause.limit.replace('_', '-')} HIGHER" if pause.limit else ""
        pause.args = (f"{pause}\n{_BEFORE_RESUMING.get(pause.cause, 'You can')} carry on with: {command}{higher}",)
        raise
    except RunFailed as failure:
        failure.args = (f'{failure}\nRestart it with a message: {command} "try again"',)
        raise
    except SessionClosed as error:
        error.args = (f"{error}\nThen carry on with: {command}",)
        raise
    if as_json:
        show_json(answer_json(answer))
    else:
        show_answer(answer)


def carry_on_command(command: str, session: str, config: Config) -> str:
    """With the flags that the log cannot supply or that the file or environment would undo, and no password."""
    flags = click.get_current_context().params
    words: list[str] = []
    if flags["config"]:
        words += ["--config", flags["config"]]
    if flags["base_url"] and config.base_url:
        words += ["--base-url", "URL" if secrets_of_url(config.base_url) else config.base_url]
    for key in ("headers", "mcp_servers"):
        words += [f"--{key.replace('_', '-')}", "JSON"] if flags[key] else []
    for key in ("pass_env", *(key for key in config.overridden if key in config.given)):
        if key == "approve":
            words.append("--approve" if flags[key] else "--no-approve")
            continue
        for value in flags[key] if OPTIONS[key].is_list else [flags[key]]:
            words += [f"--{key.replace('_', '-')}", value]
    return " ".join([next_command(command, session), *map(shlex.quote, words)])
