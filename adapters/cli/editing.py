"""`fork`, `copy` and `rm`."""

import contextlib

import click

from rlmlog.adapters.cli.common import at_option, confirm_session, json_option, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations.copying import Copied, copy_all
from rlmlog.adapters.operations.copying import copy as copy_session
from rlmlog.adapters.operations.removing import remove
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit import copying
from rlmlog.runtime.catalogue.listing import find_session
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.replay import Point
from rlmlog.stores import open_store

name_option = click.option("--as", "--session", "name", metavar="ID", help="An id for the new session.")


@store_command("fork")
@session_argument
@at_option
@name_option
@json_option
async def fork(store: Store, session: str, at: Point, name: str | None, as_json: bool) -> None:
    """Branch a session at an event, and print the new session's id. The source is left alone."""
    name = name or f"{session[:100]}-fork-{SYSTEM_CLOCK.random_hex(2)}"
    state = await copying.fork(store, session, name, at)
    if as_json:
        show_json({"session": name, "source": session, "events": state.seq, "head": state.head})
    else:
        say(f"Forked {session}. The spend before event {state.forked_at} stays on its bill alone.")
        show(name)


@store_command("copy")
@click.argument("reference", metavar="[SESSION]", required=False)
@click.option("--to", metavar="STORE", help="The store to copy into.")
@name_option
@click.option("--all", "everything", is_flag=True, help="Copy every session.")
@click.option("--salvage", is_flag=True, help="Of a damaged session, copy the whole commits before the damage.")
@json_option
async def copy(
    store: Store,
    reference: str | None,
    to: str | None,
    name: str | None,
    everything: bool,
    salvage: bool,
    as_json: bool,
) -> None:
    """Verify a session and copy it, with its agents' files, to another store. The copy has the same head hash."""
    if to is None and not (salvage and name):
        raise click.UsageError("say where to: --to STORE. To branch within a store, use rlmlog fork")
    if everything and (reference or name):
        raise click.UsageError("--all takes no SESSION and no --as")
    if everything and not await store.sessions():
        say("This store has no sessions to copy: check --store.")
    async with contextlib.nullcontext(store) if to is None else open_store(to) as target:
        if everything:
            copies = [_show_copy(one, as_json) async for one in copy_all(store, target, salvage=salvage)]
        else:
            session = await find_session(store, reference)
            state = await copy_session(store, session, target, name or None, salvage=salvage)
            copies = [_show_copy(Copied(name or session, state), as_json)]
    if as_json:
        show_json(list(filter(None, copies)) if everything else copies[0])
    if not all(copies):
        raise click.exceptions.Exit(1)


def _show_copy(copied: Copied, as_json: bool) -> dict[str, object] | None:
    """Returns its JSON row, if it was copied."""
    if (state := copied.state) is None:
        say(f"rlmlog: {copied.session} was not copied: {copied.error}")
        return None
    if not as_json:
        show(f"{copied.session}: {state.seq:,} events, head {state.head}")
    return {"session": copied.session, "events": state.seq, "head": state.head}


@store_command("rm")
@click.argument("session")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, if SESSION is a whole id.")
async def rm(store: Store, session: str, yes: bool) -> None:
    """Remove a session with its log, its spend and its agents' files. It asks first."""
    given = click.get_current_context().params["session"]
    confirm_session(f"Remove session {session} and its files for good?", given, session, always=not yes)
    beyond_reach = await remove(store, session)
    say(f"Removed {session}. {beyond_reach}".rstrip())
