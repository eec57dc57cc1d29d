"""`send`, `cancel`, `approvals`, `approve` and `deny`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from rlmlog.adapters.cli.common import json_option, session_argument, store_command
from rlmlog.adapters.cli.hints import next_command
from rlmlog.adapters.cli.questions import request_words
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations import steering
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.commands import CANCELLED
from rlmlog.runtime.agents.steering import WAIT_SECONDS, Receipt


def _delivery_options(body: Callable[..., Any]) -> Callable[..., Any]:
    key = click.option("--key", metavar="KEY", help="An idempotency key: the same command with it is recorded once.")
    wait = click.option(
        "--wait",
        type=click.FloatRange(0),
        default=WAIT_SECONDS,
        metavar="SECONDS",
        help=f"How long a process that holds the session gets to take it. [{WAIT_SECONDS:g}]",
    )
    return key(wait(json_option(body)))


@store_command("send")
@click.argument("session")
@click.argument("message")
@click.option("--to", default=ROOT, metavar="AGENT", help="Who gets it, by id or name. [root]")
@_delivery_options
async def send(store: Store, session: str, message: str, to: str, as_json: bool, **options: Any) -> None:
    """Mail an agent of a session, and return once that is durable. It reads the mail at its next turn."""
    _report(session, await steering.send(store, session, message, to=to, **options), as_json, "Sent")


@store_command("cancel")
@click.argument("session")
@click.argument("agent", default=ROOT)
@click.option("--reason", default=CANCELLED, metavar="TEXT", help="What its parent is told.")
@_delivery_options
async def cancel(store: Store, session: str, agent: str, as_json: bool, **options: Any) -> None:
    """Stop AGENT and its descendants, or the whole run, and return once that is durable."""
    receipt = await steering.cancel(store, session, agent, **options)
    _report(session, receipt, as_json, "Cancelled", leaves_work=agent != ROOT)


@store_command("approvals")
@session_argument
@json_option
async def approvals(store: Store, session: str, as_json: bool) -> None:
    """Show the cells and tool calls that wait for a yes or no."""
    waiting = await steering.approvals(store, session)
    if as_json:
        show_json(waiting)
    elif waiting:
        show("\n\n".join(map(request_words, waiting)))
        yes, no = (next_command(word, session, "SEQ") for word in ("approve", "deny"))
        say(f"Decide with: {yes}, or {no}")
    else:
        say(f"Nothing in {session} waits for approval.")


def _decision_command(name: str, allow: bool, summary: str) -> click.Command:
    async def body(store: Store, session: str, seq: int, as_json: bool, **options: Any) -> None:
        receipt = await steering.decide(store, session, seq, allow, **options)
        _report(session, receipt, as_json, "Allowed" if allow else "Denied")

    body.__doc__ = summary
    decorators: list[Callable[[Any], Any]] = [
        _delivery_options,
        click.option("--by", metavar="NAME", help="Who decided, for the record. [your user name]"),
        click.option("--reason", default="", metavar="TEXT", help="Why. The model is told the reason for a no."),
        click.argument("seq", type=int),
        click.argument("session"),
    ]
    return store_command(name)(functools.reduce(lambda made, decorate: decorate(made), decorators, body))


approve = _decision_command("approve", True, "Allow the request SEQ, which `rlmlog approvals` shows.")
deny = _decision_command("deny", False, "Refuse the request SEQ, which `rlmlog approvals` shows.")


def _report(session: str, receipt: Receipt, as_json: bool, done: str, *, leaves_work: bool = True) -> None:
    if as_json:
        show_json({"session": session, **receipt._asdict()})
    elif receipt.seq is None:
        say("Nothing was at work there, so nothing is recorded.")
    elif receipt.live or not leaves_work:
        say(f"{done}, as event {receipt.seq} of {session}.")
    else:
        resume = next_command("resume", session)
        say(f"{done}, as event {receipt.seq}. The session is not live: carry it on with {resume}")
