"""`verify` and `seal`."""

import click

from rlmlog.adapters.cli.common import json_option, report_oddities, store_command
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.adapters.presentation.amounts import counted, first_few
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core.errors import DamagedLog, ErasedSince, HeadMissing, InvalidInput, SealBroken
from rlmlog.core.format.lines import NOT_COVERED
from rlmlog.core.ports.store import Store
from rlmlog.runtime.audit import verification
from rlmlog.runtime.audit.verification import Verified
from rlmlog.runtime.catalogue.listing import find_session


@store_command("verify")
@click.argument("reference", metavar="[SESSION]", required=False)
@click.option("--head", metavar="HASH", help="A head hash noted earlier. Fails unless the log has only grown since.")
@click.option("--all", "everything", is_flag=True, help="Check every session.")
@click.option("--seal", metavar="FILE", help="With --all: fails unless each sealed session has only grown since.")
@click.option("--signer", metavar="KEY.pub", help="The public key that must have signed the seal.")
@json_option
async def verify(
    store: Store,
    reference: str | None,
    head: str | None,
    everything: bool,
    seal: str | None,
    signer: str | None,
    as_json: bool,
) -> None:
    """Check the hash chain, the rules and the accounts of a whole log, and print its head hash."""
    if everything and (reference, head) != (None, None):
        raise click.UsageError("--all takes no SESSION and no --head")
    if not everything and (seal, signer) != (None, None):
        raise click.UsageError("a seal is of the whole store: give --all")
    if everything:
        await _verify_all(store, seal, signer, as_json)
    else:
        await _verify_one(store, await find_session(store, reference), head, as_json)


async def _verify_one(store: Store, session: str, head: str | None, as_json: bool) -> None:
    try:
        result = await verification.verify(store, session, head=head)
    except (DamagedLog, HeadMissing) as error:
        if as_json:
            place = error.seq if isinstance(error, DamagedLog) else None
            show_json(_failure(session, str(error), place, error.events if isinstance(error, ErasedSince) else []))
        raise
    report_oddities(result.state)
    if as_json:
        show_json(_success(session, result))
        return
    noted = f" The noted head is event {result.noted_at:,}." if result.noted_at else ""
    show(f"{session}: ok. Chain, rules and accounts hold over {counted(result.state.seq, 'event')}.{noted}")
    for caveat in _caveats(result):
        show(caveat)
    show(f"head {result.state.head}")


async def _verify_all(store: Store, seal: str | None, signer: str | None, as_json: bool) -> None:
    from rlmlog.adapters.operations.sealing import verify_all

    rows: list[dict[str, object]] = []
    try:
        async for verdict in verify_all(store, seal=seal, signer=signer):
            session, result = verdict.session, verdict.verified
            if result:
                rows.append(_success(session, result))
                since = f", {result.state.seq - result.noted_at:,} since the seal" if result.noted_at else ""
                size = f"{counted(result.state.seq, 'event')}{since or (', not in the seal' if seal else '')}"
                line = " ".join([f"{session}: ok, {size}.", *_caveats(result)])
            else:
                place = next(iter(verdict.events), None) if verdict.problem == "damaged" else None
                erased = verdict.events if verdict.problem == "erased" else []
                rows.append(_failure(session, verdict.error, place, erased) | {"problem": verdict.problem})
                line = f"{session}: {verdict.problem}: {verdict.error}"
            if not as_json:
                show(line)
    except SealBroken as error:
        if as_json:
            show_json([_failure(None, str(error), None, []) | {"problem": "seal"}])
        raise
    if not rows:
        raise InvalidInput("this store has no sessions to verify: check --store")
    if as_json:
        show_json(rows)
    failed = sum(not row["ok"] for row in rows)
    say(f"{counted(len(rows), 'session')} checked, and {failed or 'none'} failed.")
    if failed:
        raise click.exceptions.Exit(1)


def _caveats(result: Verified) -> list[str]:
    erased = f"{counted(result.erased, 'event')} was erased on record ({first_few(sorted(result.remains))})"
    caveats = {
        f"The text of {erased}: {NOT_COVERED}.": result.erased,
        f"Part of the record is missing, as these events say: {first_few(_gaps(result))}.": _gaps(result),
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _gaps(result: Verified) -> list[int]:
    return sorted(seq for agent in result.state.agents.values() for seq in agent.gaps)


def _success(session: str, result: Verified) -> dict[str, object]:
    state = result.state
    return {
        "session": session,
        "ok": True,
        "events": state.seq,
        "agents": len(state.agents),
        "head": state.head,
        "erased": result.erased,
        "not_covered": sorted(result.remains),
        "gaps": _gaps(result),
        "noted_at": result.noted_at,
        "unfinished_tail_bytes": state.tail.size if state.tail else 0,
        "unknown_types": state.unknown_types,
    }


def _failure(session: str | None, error: str, damaged_at: int | None, erased_since: list[int]) -> dict[str, object]:
    return {
        "session": session,
        "ok": False,
        "damaged_at": damaged_at,
        "erased_since": erased_since,
        "error": safe(error),
    }


@store_command("seal")
@click.option("--key", metavar="KEY", required=True, help="A private SSH key, or a public one that ssh-agent holds.")
@click.option("--output", "-o", metavar="FILE", required=True, help="The seal. Its signature is FILE.sig.")
@json_option
async def seal(store: Store, key: str, output: str, as_json: bool) -> None:
    """Sign every session's head, and what has been erased so far. Check later with verify --all --seal."""
    from rlmlog.adapters.operations import sealing

    made = await sealing.seal(store, key=key, output=output)
    if as_json:
        show_json(
            {"seal": output, "signature": f"{output}.sig", "sessions": len(made.sessions), "left_out": made.left_out}
        )
    else:
        show(f"Sealed {counted(len(made.sessions), 'session')} in {output}. Keep it and its .sig away from the store.")
    for session, reason in made.left_out.items():
        say(f"rlmlog: {session} is left out: {reason}")
    if made.left_out:
        raise click.exceptions.Exit(1)
