"""`tree`."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from rlmlog.adapters.cli import tree_table
from rlmlog.adapters.cli.common import at_option, json_option, report_oddities, session_argument, store_command
from rlmlog.adapters.cli.hints import next_command
from rlmlog.adapters.cli.terminal import show, show_json
from rlmlog.adapters.presentation.amounts import lower_bound_note
from rlmlog.adapters.presentation.plain_text import safe, table
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.lifecycle import needs_turn
from rlmlog.projections.state import State
from rlmlog.runtime.agents.steering import catch_up
from rlmlog.runtime.log.replay import Point, replay

_LOOK_SECONDS = 0.2


@store_command("tree")
@session_argument
@at_option
@click.option("--follow", "-f", is_flag=True, help="Keep showing it as it changes, for as long as it is live.")
@json_option
async def tree(store: Store, session: str, at: Point, follow: bool, as_json: bool) -> None:
    """Show a session's agents, each with its own spend and the total of its subtree, and whether it is live."""
    if follow and at is not None:
        raise click.UsageError("--follow shows the present, so it takes no --at")
    if follow:
        await _follow(store, session, as_json)
    live = bool(await store.live([session]))
    state = await replay(store, session, at=at)
    report_oddities(state)
    _show(session, state, live, as_json)


def _show(session: str, state: State, live: bool, as_json: bool) -> None:
    if as_json:
        show_json({**state.tree.as_json(), "live": live})
    else:
        show(_picture(session, state, live))


def tree_words(session: str, state: State) -> str:
    root = state.tree
    bill = root.total
    lines = [
        table(tree_table.HEADER, [tree_table.row(*entry) for entry in tree_table.walk(root)], tree_table.ALIGN),
        f"\n{session}: {state.status} at event {state.seq:,}. Input {bill.input:,}, output {bill.output:,}, "
        f"cache read {bill.cache_read:,}, cache write {bill.cache_write:,}.",
    ]
    if not bill.complete:
        lines.append(lower_bound_note(bill))
    if state.forked_from:
        lines.append(f"Spend before event {state.forked_at} was inherited from {state.forked_from}.")
    return "\n".join(lines)


def _picture(session: str, state: State, live: bool) -> str:
    lines, resume = [tree_words(session, state)], next_command("resume", session)
    if live:
        lines.append("It is live: a process holds it.")
    elif _has_not_begun(state) and not state.goes_on:
        lines.append(f"It has not begun. Unless a worker is to take it, start it with: {resume}")
    elif state.mode == "run" and state.agents_at_work and state.first_prompt and not state.goes_on:
        lines.append(f"It is not live, and its work is unfinished. Carry on with: {resume}")
    if state.approvals:
        lines.append(
            f"Waiting for approval: {len(state.approvals):,}. See them with: {next_command('approvals', session)}"
        )
    return "\n".join(lines)


async def _follow(store: Store, session: str, as_json: bool) -> None:
    """Until no process holds the session. One that is still queued for its first host is waited for."""
    state, shown = await replay(store, session), None
    with _screen(sys.stdout.isatty() and not as_json) as redraw:
        while (live := bool(await store.live([session]))) or _has_not_begun(state):
            await catch_up(store, session, state)
            if shown != (shown := (state.seq, live)):
                if redraw:
                    redraw(_picture(session, state, live))
                else:
                    _show(session, state, live, as_json)
            await asyncio.sleep(_LOOK_SECONDS)


def _has_not_begun(state: State) -> bool:
    return state.mode == "run" and state.place is None and needs_turn(state.root)


@contextlib.contextmanager
def _screen(is_terminal: bool) -> Iterator[Callable[[str], None] | None]:
    if not is_terminal:
        yield None
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False) as live:
        yield lambda picture: live.update(Text(safe(picture), no_wrap=True, overflow="ellipsis"), refresh=True)
