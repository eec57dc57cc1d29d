"""`tree`."""

from rlmlog.adapters.cli import trees
from rlmlog.adapters.cli.common import (
    at_option,
    json_option,
    report_oddities,
    session_argument,
    store_command,
)
from rlmlog.adapters.cli.terminal import show, show_json
from rlmlog.adapters.presentation.amounts import lower_bound_note
from rlmlog.adapters.presentation.plain_text import table
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.runtime.log.replay import Point, replay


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
