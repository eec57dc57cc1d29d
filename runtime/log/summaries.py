"""A few lines on each session, for listing and for spend across sessions."""

import asyncio
from operator import attrgetter

from msgspec import Struct

from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput, RlmlogError, SessionNotFound
from rlmlog.core.events import Event
from rlmlog.core.ports.store import Store, check_store
from rlmlog.core.text import is_session_id, valid_unicode
from rlmlog.core.usage import UNKNOWN, Usage, total
from rlmlog.projections.state import State
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.log.caches import CacheCodec
from rlmlog.runtime.log.reading import fetch, head_at, not_found
from rlmlog.runtime.log.replay import replay

_TITLE_LENGTH = 100
_NO_EVENTS = "it has no events: a fork, copy or rm was stopped half-way, or its log was deleted. rm removes the rest"
_SESSIONS_A_TURN = 250
"""How many summaries are decoded before other tasks get the event loop."""


class SpendRow(Struct, frozen=True, array_like=True, gc=False):
    """What one agent spent on one model on one UTC day. Spend that a fork inherited has no row."""

    agent: str
    name: str
    model: str | None
    day: str
    usage: Usage
    since: str = ""
    """For what is missing: it may be of any day from this one to `day`."""


class Summary(Struct, array_like=True, gc=False):
    """A session that cannot be read has the status `damaged`, with the error as its title."""

    session: str
    status: str
    title: str = ""
    events: int = 0
    agents: int = 0
    total: Usage = UNKNOWN.lacking(missing.DAMAGED)
    started_at: str = ""
    updated_at: str = ""
    mode: str = ""
    forked_from: str | None = None
    fingerprint: str | None = None
    spend: list[SpendRow] = []
    forked_at: int = 0


SUMMARIES = CacheCodec(Summary, version=5)


async def summarise(store: Store, session: str, state: State, first_prompt: Event | None = None) -> Summary:
    if first_prompt is None and state.first_prompt:
        first_prompt = (await fetch(store, session, [state.first_prompt]))[state.first_prompt]
    text = first_prompt.text if first_prompt else ""
    title = " ".join(valid_unicode(text[: 4 * _TITLE_LENGTH]).split())[:_TITLE_LENGTH]
    if first_prompt and first_prompt.erased and title and REDACTED not in title:
        title = f"{REDACTED} {title}"[:_TITLE_LENGTH]  # No hash covers it any more.
    return Summary(
        session,
        state.status,
        title,
        state.seq,
        len(state.agents),
        state.total,
        state.started_at,
        state.updated_at,
        state.mode,
        state.forked_from,
        state.fingerprint,
        spend_rows(state),
        state.forked_at,
    )


def spend_rows(state: State) -> list[SpendRow]:
    # Until its repeats are found, counting such an import could take a total over the truth.
    is_unsettled = missing.UNSETTLED in state.gap_reasons.values()
    rows, first_day = [], state.started_at[:10]
    for agent in state.agents.values():
        own = (spend for spend in agent.spend if not spend.inherited and not is_unsettled)
        rows += [SpendRow(agent.id, agent.name, spend.model, spend.day, spend.usage()) for spend in own]
        if unknown := state.doubts(agent, after=state.forked_at):
            last_day = max([state.updated_at[:10], *(spend.day for spend in agent.spend)])
            rows.append(SpendRow(agent.id, agent.name, agent.model, last_day, total(unknown), first_day))
    return rows


async def sessions(store: Store) -> list[Summary]:
    """Every session, the most recently written first."""
    summaries, without_events = [], set()
    for count, (session, cached) in enumerate((await check_store(store).sessions()).items(), 1):
        if not count % _SESSIONS_A_TURN:
            await asyncio.sleep(0)
        try:
            summary = SUMMARIES.unpack(cached) or await summarise(store, session, await replay(store, session))
        except SessionNotFound:
            without_events.add(session)
            continue
        except RlmlogError as error:
            summary = Summary(session, "damaged", str(error).partition("\n")[0])
        summary.session = session
        summaries.append(summary)
    if without_events:  # Those that are no longer listed were removed meanwhile.
        summaries += [Summary(session, "damaged", _NO_EVENTS) for session in without_events & {*await store.sessions()}]
    return sorted(summaries, key=attrgetter("updated_at", "session"), reverse=True)


async def find_session(store: Store, reference: str | None) -> str:
    """The session with that id or unique prefix, or else the latest."""
    if reference is None:
        listed = await sessions(store)
        if not listed:
            raise SessionNotFound("this store has no sessions: start one with rlmlog run, or name another --store")
        return listed[0].session
    if not reference:
        raise InvalidInput("the session's id is empty: rlmlog ls lists them")
    if is_session_id(reference) and await head_at(store, reference, 1):
        return reference
    matches = sorted(session for session in await store.sessions() if session.startswith(reference))
    if reference in matches or len(matches) == 1:
        return matches[0]
    if matches:
        raise InvalidInput(
            f"{len(matches)} sessions start with {reference!r}: pick one, such as {', '.join(matches[:3])}"
        )
    raise not_found(reference)
