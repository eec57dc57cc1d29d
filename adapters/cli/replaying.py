"""`replay` and `request`."""

import sys
from contextlib import aclosing, suppress

import click

from rlmlog.adapters.cli.common import at_option, json_option, report_oddities, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show
from rlmlog.adapters.frameworks import data_shapes
from rlmlog.adapters.presentation.event_words import content, describe_with_cost, erasure_mark, name_of, thinking_of
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core import events as kinds
from rlmlog.core.errors import DamagedLog, InvalidInput, SessionNotFound, UnknownAgent
from rlmlog.core.events import EVENT_TYPES, Event
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import Usage
from rlmlog.projections.state import State
from rlmlog.projections.transcript import text_of
from rlmlog.runtime.catalogue.listing import find_session
from rlmlog.runtime.log import reading, tails
from rlmlog.runtime.log.replay import Point, fold_checked, replay, up_to

_AROUND = 10


@store_command("replay")
@session_argument
@click.option("--agent", metavar="AGENT", help="Only what this agent did, sent or was sent; an id or a name.")
@click.option("--type", "types", metavar="TYPE", multiple=True, help="Only events of these types.")
@click.option("--text", "--grep", metavar="TEXT", help="Only events that hold this text, in any case.")
@click.option("--from", "start", type=click.IntRange(1), metavar="SEQ", help="Start at this event.")
@at_option
@click.option("--around", type=click.IntRange(1), metavar="SEQ", help=f"This event, and {_AROUND} on either side.")
@click.option("--limit", "-n", type=click.IntRange(1), metavar="N", help="Stop after showing N events.")
@click.option("--all", "everything", is_flag=True, help="Also show bookkeeping events, prompts and attached context.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events until interrupted.")
@json_option
async def replay_command(
    store: Store,
    session: str,
    agent: str | None,
    types: tuple[str, ...],
    text: str | None,
    start: int | None,
    at: Point,
    around: int | None,
    limit: int | None,
    everything: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """Show a session as it happened. With --json, each event is printed as it is stored."""
    if around and (start or at is not None):
        raise InvalidInput("--around says where to start and stop: leave out --from and --at")
    if start and isinstance(at, int) and start > at:
        raise InvalidInput(f"--from {start} is after --at {at}: swap them")
    wanted_types = {name.strip() for given in types for name in given.split(",")}
    if agent is not None or wanted_types - EVENT_TYPES.keys() or (at is not None and not follow):
        known = await replay(store, session, at=None if follow or agent is not None else at)
        if strange := wanted_types - EVENT_TYPES.keys() - known.unknown_types.keys():
            raise InvalidInput(f"{strange.pop()!r} is not an event type: they are {', '.join(EVENT_TYPES)}")
        try:
            agent = agent and known.agent(agent).id
        except UnknownAgent:
            if not follow:
                raise
    corrections = {} if as_json else await _corrections(store, session)
    target = start or around or 0
    first, at = (around - _AROUND, around + _AROUND) if around else (target, at)
    if target and not follow and not await reading.head_at(store, session, target):
        await replay(store, session, at=target)  # It says where the log ends.
    everything = everything or as_json or bool(wanted_types or text)
    state, day = State(), ""

    def selected(event: Event) -> bool:
        involved = (event.agent, getattr(event, "sender", None), getattr(event, "parent", None))
        return (
            event.seq >= first
            and (everything or event.seq == target or not _is_bookkeeping(event, state))
            and (not wanted_types or event.type in wanted_types)
            and (agent is None or any(id and agent in (id, name_of(id, state)) for id in involved))
        )

    scan = reading.Scan(store, session, bodies=text is not None or not as_json)
    async with aclosing(reading.batches(store, session, follow=True) if follow else scan.batches()) as batches:
        async for events, lines in batches:
            wanted = up_to(events, at)
            await fold_checked(store, session, state, wanted)
            chosen = list(filter(selected, wanted))
            texts = await _texts(store, session, chosen, events) if text is not None or not as_json else {}
            if text is not None:
                chosen = [one for one in chosen if text.casefold() in f"{one.body.name}\n{texts[one.seq]}".casefold()]
            if limit is not None:
                chosen = chosen[:limit]
                limit -= len(chosen)
            if as_json:
                _write(b"".join(lines[event.seq - events[0].seq] + b"\n" for event in chosen))
            elif chosen:
                shown = []
                for event in chosen:
                    if event.at[:10] != day:
                        shown.append(f"{'':>7}{(day := event.at[:10])} UTC")
                    is_whole = everything or event.seq == target
                    shown.append(_readable(event, texts[event.seq], state, corrections.get(event.seq), is_whole))
                show("\n".join(shown))
            if len(wanted) < len(events) or state.seq == at or limit == 0:
                break
        else:
            state.tail = await tails.judge(store, session, state.seq, scan.tail, await store.snapshot(session))
    report_oddities(state)


async def _corrections(store: Store, session: str) -> dict[int, Usage]:
    """They come after their calls, so they are read ahead. Damage is reported once what precedes it has been shown."""
    try:
        return (await replay(store, session)).corrections
    except DamagedLog as damage:
        with suppress(DamagedLog, InvalidInput):
            return (await replay(store, session, at=damage.seq - 1)).corrections
    except SessionNotFound:  # --follow waits for its first event.
        pass
    return {}


def _is_bookkeeping(event: Event, state: State) -> bool:
    if isinstance(event, kinds.Custom):
        return data_shapes.is_minor(event, state.mode)
    return event.traits.prominence == "bookkeeping"


async def _texts(store: Store, session: str, chosen: list[Event], batch: list[Event]) -> dict[int, str]:
    """By seq. A notice has the text that it quotes."""
    quotes = {event.seq: event.quotes for event in chosen if isinstance(event, kinds.MessageSent) and event.quotes}
    known = {event.seq: event for event in batch}
    known |= await reading.fetch(store, session, set(quotes.values()) - known.keys())
    quoted = {seq: text_of(known[source]) + erasure_mark(known[source]) for seq, source in quotes.items()}
    return {one.seq: quoted[one.seq] if one.seq in quoted else _all_text(one) for one in chosen}


def _all_text(event: Event) -> str:
    thinking = thinking_of(event) if event.body.data else ""
    return (thinking and f"thinking> {thinking}\n") + content(event)


def _readable(event: Event, text: str, state: State, corrected: Usage | None, is_whole: bool) -> str:
    words = describe_with_cost(event, state, corrected)
    heading = f"{event.seq:>5}  {event.at[11:23]}  {name_of(event.agent, state)}: {words}"
    text = text.rstrip()
    if event.traits.prominence == "reference" and not is_whole:
        return f"{heading} ({len(text):,} characters)"
    # Every line of text is marked, so none can pass for an event.
    return "\n".join([heading.replace("\n", " "), *(f"{'':>7}│ {line}" for line in safe(text).splitlines())])


def _write(json: bytes) -> None:
    if sys.stdout.isatty():
        sys.stdout.write(safe(json.decode(errors="replace")))
    else:
        sys.stdout.buffer.write(json)
    sys.stdout.flush()


@store_command("request")
@click.argument("place", nargs=-1, required=True, metavar="[SESSION] SEQ")
@json_option
async def request(store: Store, place: tuple[str, ...], as_json: bool) -> None:
    """Print the exact body that was sent for the model call at SEQ, checked against the hash recorded with it.

    SEQ is a model_called event, or the event that ended the call. The body is JSON with or without --json.
    """
    from rlmlog.adapters.operations import requests

    if len(place) > 2 or not place[-1].isdecimal():
        raise click.UsageError("give a session and the seq of a model call, as in: rlmlog request SESSION 12")
    session = await find_session(store, place[0] if len(place) == 2 else None)
    _write(await requests.request(store, session, int(place[-1])))
    say("\nThis matches the hash that was recorded when it was sent.")
