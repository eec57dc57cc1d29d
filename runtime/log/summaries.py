"""A few lines on a session. Its writer saves them on closing, which spares the catalogue a replay."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from rlmlog.core import missing
from rlmlog.core.events import Event
from rlmlog.core.ports.store import Store
from rlmlog.core.text import valid_unicode
from rlmlog.core.usage import UNKNOWN, Usage
from rlmlog.projections.state import LabelHistory, State
from rlmlog.projections.transcript import REDACTED
from rlmlog.runtime.log.caches import CacheCodec
from rlmlog.runtime.log.reading import fetch

TITLE_LENGTH = 100


class SpendRow(Struct, frozen=True, array_like=True, gc=False):
    """What one agent spent on one model on one UTC day. Variables that release 0.1.0 saved name this class."""

    agent: str
    name: str
    model: str | None
    day: str
    usage: Usage


class Doubt(Struct, frozen=True, array_like=True, gc=False):
    """Why an agent's spend is not all known, other than for its calls that have ended. It holds since event `seq`."""

    seq: int
    agent: str
    model: str | None
    reason: str
    times: int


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
    saved_rows: list[SpendRow] = []
    """Empty, but in a summary among the saved variables of release 0.1.0, which are restored by position."""
    forked_at: int = 0
    labels: dict[str, str] = {}
    label_history: LabelHistory = {}
    head: str = ""
    doubts: list[Doubt] = []
    """Other than those that a fork inherited."""
    is_unsettled: bool = False
    """An import that may repeat other sessions' calls. Until those are found, its spend is left out of totals."""
    live: bool = False
    """A process is writing it. Only a listing sets this."""


SUMMARIES = CacheCodec(Summary, version=6)


@asynccontextmanager
async def forgetting(store: Store, session: str) -> AsyncIterator[None]:
    """Around an erasure or a removal. The session's rows leave the catalogue, also if the change fails half-way."""
    try:
        yield
    finally:
        if catalogue := store.catalogue():
            await catalogue.forget([session])


async def summarise(store: Store, session: str, state: State, first_prompt: Event | None = None) -> Summary:
    if first_prompt is None and state.first_prompt:
        first_prompt = (await fetch(store, session, [state.first_prompt]))[state.first_prompt]
    text = first_prompt.text if first_prompt else ""
    title = " ".join(valid_unicode(text[: 4 * TITLE_LENGTH]).split())[:TITLE_LENGTH]
    if first_prompt and first_prompt.erased and title and REDACTED not in title:
        title = f"{REDACTED} {title}"[:TITLE_LENGTH]  # No hash covers it any more.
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
        [],
        state.forked_at,
        state.settings.labels,
        state.label_history,
        state.head,
        [
            Doubt(seq, agent.id, agent.model, reason, times)
            for agent in state.agents.values()
            if (reasons := state.doubt_reasons(agent))
            for (seq, reason), times in Counter(reasons).items()
            if seq > state.forked_at or seq not in agent.gaps
        ],
        missing.UNSETTLED in state.gap_reasons.values(),
    )
