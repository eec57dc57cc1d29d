"""`fork`, `copy`, `redact` and `rm`."""

import contextlib
import sys

import click

from rlmlog.adapters.cli.common import at_option, interruptible, json_option, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations.copying import Copied, copy_all
from rlmlog.adapters.operations.copying import copy as copy_session
from rlmlog.adapters.operations.removing import remove
from rlmlog.adapters.presentation.amounts import counted, first_few
from rlmlog.core.errors import InvalidInput, TextRemains
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit import copying
from rlmlog.runtime.log.clock import SYSTEM_CLOCK
from rlmlog.runtime.log.replay import Point
from rlmlog.runtime.log.summaries import find_session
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


@store_command("redact")
@session_argument
@click.option("--text", "texts", metavar="TEXT", multiple=True, help="Erase this wherever it stands; - reads stdin.")
@click.option("--seq", "seqs", metavar="SEQ", type=int, multiple=True, help="Erase all the text of this event.")
@click.option("--dry-run", is_flag=True, help="Only say what would be erased.")
@json_option
async def redact(
    store: Store, session: str, texts: tuple[str, ...], seqs: tuple[int, ...], dry_run: bool, as_json: bool
) -> None:
    """Erase text from a session's log, caches and saved variables, for good. Hashes and totals stay as they were."""
    from rlmlog.adapters.operations import redacting

    with interruptible():
        wanted = [sys.stdin.read().strip("\ufeff\r\n") if text == "-" else text for text in texts]
    if not dry_run:
        _confirm(f"Erase it from session {session} for good?", session)
    remains = None
    try:
        found = await redacting.redact(store, session, text=wanted, seq=seqs, dry_run=dry_run)
    except TextRemains as error:
        found, remains = error.redaction, error
    if as_json:
        fields = ("events", "requests", "relatives", "beyond_reach")
        show_json({"session": session, **{name: getattr(found, name) for name in fields}, "dry_run": dry_run})
    elif found.events:
        verb = "Would erase" if dry_run else "Erased"
        show(f"{verb} text in {counted(len(found.events), 'event')} of {session}: {first_few(found.events)}.")
    if found.events and not dry_run:
        say("Copies, exports and imported source files are separate: erase it there too.")
        if found.relatives:
            say(f"Erase it also in these sessions, which may share its history: {', '.join(found.relatives)}")
    if found.beyond_reach:
        say(found.beyond_reach)
    if remains:
        raise remains
    if not found.events:
        raise InvalidInput(f"no event of session {session} holds that text: check its spelling and its case")


@store_command("rm")
@click.argument("session")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, if SESSION is a whole id.")
async def rm(store: Store, session: str, yes: bool) -> None:
    """Remove a session with its log, its spend and its agents' files. It asks first."""
    _confirm(f"Remove session {session} and its files for good?", session, always=not yes)
    beyond_reach = await remove(store, session)
    say(f"Removed {session}. {beyond_reach}".rstrip())


def _confirm(question: str, session: str, *, always: bool = False) -> None:
    """A prefix is never taken on trust: once job-1 is removed, the same command would match job-17."""
    given = click.get_current_context().params["session"]
    is_prefix = given not in (None, session)
    if is_prefix and not sys.stdin.isatty():
        raise InvalidInput(f"no session has the id {given}, though {session} starts with it: give the whole id")
    if is_prefix or always or (given is None and sys.stdin.isatty()):
        with interruptible():
            click.confirm(question, abort=True, err=True)
