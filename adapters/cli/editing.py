"""`fork`, `copy`, `redact` and `rm`."""

import sys
from pathlib import Path

import click

from rlmlog.adapters.cli.common import at_option, interruptible, json_option, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.operations import agent_files
from rlmlog.adapters.presentation.event_words import counted
from rlmlog.core.errors import DamagedLog, InvalidInput, StoreError
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit import copying, redaction
from rlmlog.runtime.audit.shared_spend import relatives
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
    chosen = sorted(await store.sessions()) if everything else [await find_session(store, reference)]
    target = store if to is None else open_store(to)
    copies = []
    try:
        for session in chosen:
            try:
                state = await copying.copy(store, session, target, name or session, salvage=salvage)
            except (DamagedLog, InvalidInput) as error:
                if not everything:
                    raise
                say(f"rlmlog: {session} was not copied: {error}")
                continue
            agent_files.copy_files(store, session, target, name or session)
            copies.append({"session": name or session, "events": state.seq, "head": state.head})
            if not as_json:
                show(f"{name or session}: {state.seq:,} events, head {state.head}")
    finally:
        if target is not store:
            await target.close()
    if as_json:
        show_json(copies if everything else copies[0])
    if len(copies) < len(chosen):
        raise click.exceptions.Exit(1)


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
    with interruptible():
        wanted = [sys.stdin.read().strip("\ufeff\r\n") if text == "-" else text for text in texts]
    left: list[Path] = []
    found = await redaction.redact(
        store,
        session,
        texts=wanted,
        seqs=seqs,
        dry_run=dry_run,
        purge=lambda found: left.extend(agent_files.purge_snapshots(store, session, found)),
    )
    if as_json:
        show_json({"session": session, "events": found.events, "requests": found.requests, "dry_run": dry_run})
    elif found.events:
        verb = "Would erase" if dry_run else "Erased"
        show(f"{verb} text in {counted(len(found.events), 'event')} of {session}: {_some(found.events)}.")
    if found.events and not dry_run:
        say("Copies, exports and imported source files are separate: erase it there too.")
        if others := await relatives(store, session):
            say(f"So are these sessions of this store, which share its history: {', '.join(others)}")
    remains = {
        "the text stays in the ids, models or keys of these events, which only rlmlog rm removes": found.in_facts,
        "the text stays as a number or in base64 in these events, so erase each with --seq": found.in_data,
    }
    problems = [f"{problem}: {_some(places)}" for problem, places in remains.items() if places]
    if any(text in session for text in wanted):
        problems.append("the text stays in the session's id: copy it --as another, and rm this one")
    if left:
        problems.append(
            f"files that the agents wrote still hold the text, so edit or delete them: {', '.join(map(str, left))}"
        )
    if problems:
        raise StoreError("\n".join(problems))
    if not found.events:
        raise InvalidInput(f"no event of session {session} holds that text: check its spelling and its case")


def _some(seqs: list[int]) -> str:
    return ", ".join(map(str, seqs[:20])) + (", ..." if len(seqs) > 20 else "")


@store_command("rm")
@click.argument("session")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
async def rm(store: Store, session: str, yes: bool) -> None:
    """Remove a session with its log, its spend and its agents' files. It asks first."""
    async with await store.writer(session) as writer:
        if not yes:
            with interruptible():
                click.confirm(f"Remove session {session} and its files for good?", abort=True, err=True)
        await writer.remove()
        agent_files.remove_files(store, session)
    say(f"Removed {session}.")
