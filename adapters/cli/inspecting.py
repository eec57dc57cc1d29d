"""`ls` and `tree`."""

import click

from rlmlog.adapters.cli import trees
from rlmlog.adapters.cli.common import (
    at_option,
    json_option,
    label_option,
    report_oddities,
    session_argument,
    store_command,
)
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.presentation.amounts import dollars, lacks, lower_bound_note
from rlmlog.adapters.presentation.plain_text import MISSING, one_line, table
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.runtime.log.replay import Point, replay
from rlmlog.runtime.log.summaries import sessions


@store_command("ls")
@click.option("--limit", "-n", type=click.IntRange(1), help="Show only the newest N.")
@label_option
@json_option
async def ls(store: Store, limit: int | None, labels: dict[str, str], as_json: bool) -> None:
    """List sessions, the most recently written first."""
    listed = await sessions(store, labels=labels, limit=limit)
    if as_json:
        fields = ("session", "status", "events", "agents", "started_at", "updated_at", "title", "labels")
        show_json([{**{key: getattr(one, key) for key in fields}, "total": one.total.as_json()} for one in listed])
    elif labels and not listed:
        say("No session has those labels.")
    elif not listed:
        say("This store has no sessions. Check --store, or try rlmlog demo, rlmlog run or rlmlog import.")
    else:
        rows = [
            (
                one.session,
                one.status,
                one.updated_at[:16].replace("T", " "),
                f"{one.events:,}",
                f"{one.agents:,}",
                f"{one.total.total_tokens:,}",
                dollars(one.total),
                lacks(one.total),
                one_line(one.title, 48),
            )
            for one in listed
        ]
        show(
            table(
                ("session", "status", "updated (UTC)", "events", "agents", "tokens", "cost", MISSING, "task"),
                rows,
                "<<<>>>><<",
            )
        )


@store_command("tree")
@session_argument
@at_option
@json_option
async def tree(store: Store, session: str, at: Point, as_json: bool) -> None:
    """Show a session's agents, each with its own spend and the total of its subtree."""
    state = await replay(store, session, at=at)
    report_oddities(state)
    if as_json:
        show_json(state.tree.as_json())
    else:
        show_tree(session, state)


def show_tree(session: str, state: State) -> None:
    root = state.tree
    show(table(trees.HEADER, [trees.row(*entry) for entry in trees.walk(root)], trees.ALIGN))
    bill = root.total
    show(
        f"\n{session}: {state.status} at event {state.seq:,}. Input {bill.input:,}, output {bill.output:,}, "
        f"cache read {bill.cache_read:,}, cache write {bill.cache_write:,}."
    )
    if not bill.complete:
        show(lower_bound_note(bill))
    if state.forked_from:
        show(f"Spend before event {state.forked_at} was inherited from {state.forked_from}.")
