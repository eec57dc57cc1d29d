"""Bills a model call only once when several imported sessions contain it.

A forked or resumed session repeats the calls of its original. Each session is first imported in full, and the copies
are then corrected to zero usage. That step reads only the store, so it depends neither on the order of the imports nor
on the original's files.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from msgspec import Struct

from rlmlog.adapters.importers.call_identities import Held, MadeIn, has_source, identities
from rlmlog.adapters.importers.import_index import (
    COPY,
    FROM_COPY,
    MISSING,
    UNSETTLED,
    ImportedReply,
    ImportIndex,
    gap_key,
    read_index,
)
from rlmlog.adapters.importers.reconciling import fullness, prompt_counts
from rlmlog.adapters.importers.session_links import SessionLinks
from rlmlog.adapters.importers.steps import FORK_GAP
from rlmlog.core import missing
from rlmlog.core.events import ROOT, Gap
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import NOTHING
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.corrections import Bill, corrections


class Settlement(Struct):
    """What changes in one session. The calls `copies` are paid for by `payers`, and it pays for those in `taken`."""

    copies: set[int] = set()
    payers: set[str] = set()
    taken: dict[int, Bill] = {}
    closed: list[str] = []
    """The keys of the gaps that are filled."""


async def settle(store: Store, family: set[str], session_links: SessionLinks) -> dict[str, Settlement]:
    """Take each shared call off all bills but one. Returns what changed in each session."""
    held = {session: await read_index(store, session) for session in sorted(family)}
    settled = plan(held, session_links)
    for session, settlement in settled.items():
        await record(store, session, held[session], settlement)
    return settled


def plan(held: Held, session_links: SessionLinks) -> dict[str, Settlement]:
    """What must change in each session, in the order in which to record it."""
    settled: defaultdict[str, Settlement] = defaultdict(Settlement)
    _match_parts(held, session_links, settled)
    _match_calls(held, session_links, settled)
    _close_gaps(held, session_links, settled)
    # Those that only give up calls go first, so that a kill leaves no total too high.
    return dict(sorted(settled.items(), key=lambda item: bool(item[1].taken)))


def _close_gaps(held: Held, session_links: SessionLinks, settled: Mapping[str, Settlement]) -> None:
    """A fork's source, or an agent that is missing from one session, may be in another."""
    found = {
        agent for index in held.values() for agent in index.heard_from if gap_key(agent, MISSING) not in index.gaps
    }
    for session, index in held.items():
        copies = {reply.seq for reply in index.replies.values() if reply.copy}
        # A part whose calls are all in its whole lacks nothing that the whole does not say itself.
        pays = any(not reply.copy and reply.usage and reply.usage.total_tokens for reply in index.replies.values())
        is_absorbed = session in session_links.wholes and not pays
        for key, gap in index.gaps.items():
            name = key.removeprefix(gap_key(gap.agent, ""))
            if is_absorbed:
                is_filled = gap.reason != missing.UNSETTLED
            elif name == MISSING:
                is_filled = (session if gap.agent == ROOT else gap.agent) in found
            elif name == FORK_GAP:
                is_filled = has_source(held, session_links, session) if gap.agent == ROOT else session in found
            else:  # The gap of a tool call whose child is unknown. The session that pays for the call has it too.
                is_filled = gap.reason == missing.AGENT and index.tool_calls.get((gap.agent, name)) in copies
            if is_filled:
                settled[session].closed.append(key)


def _match_calls(held: Held, session_links: SessionLinks, settled: Mapping[str, Settlement]) -> None:
    calls = identities(held, session_links)
    holders = Counter(identity for replies in calls.values() for identity in {identity for identity, _ in replies})

    has_live = not session_links.live.isdisjoint(held)

    def precedence(session: str) -> tuple[bool, int, str, str, str]:
        """The first to sort pays: a whole, a fork's source, the first to start, the first to diverge."""
        copied_until = max((reply.at for _, reply in calls[session] if reply.is_forked), default="")
        start = min((reply.at for _, reply in calls[session]), default="")
        parting = min((reply.at for identity, reply in calls[session] if holders[identity] == 1), default="")
        generation = len(session_links.ancestors(session)) + bool(session_links.links[session])
        return session in session_links.wholes, generation, copied_until, start, parting

    def arrival(session: str) -> tuple[bool, str]:
        """Beside a live session, whichever had a call first keeps it: the other's writer may hold its lock for long.

        Two that settle at once must agree, or both would give the call up. So those go by their ids.
        """
        is_new = has_live and UNSETTLED in held[session].gaps
        return is_new, session if is_new and session in session_links.live else ""

    payers: dict[Hashable, tuple[str, ImportedReply]] = {}
    for session in sorted(held, key=lambda session: (arrival(session), precedence(session))):
        may_repeat = session_links.links[session] or session in session_links.wholes
        for identity, reply in calls[session]:
            if reply.copy and isinstance(identity, MadeIn) and identity.session == session:
                payers[identity] = (session, reply)
                settled[session].taken[reply.seq] = reply.own
            elif (
                not reply.copy and (payer := payers.setdefault(identity, (session, reply))[0]) != session and may_repeat
            ):
                settled[session].copies.add(reply.seq)
                settled[session].payers.add(payer)
                reply.copy = True
    for session, replies in calls.items():
        for identity, reply in replies:
            payer, paid = payers.get(identity, (session, reply))
            # A fork's copy of a call can have its children's usage folded in, so only the output may be higher.
            is_comparable = payer != session and prompt_counts(paid.usage) in (
                prompt_counts(reply.own.usage),
                (0, 0, 0),
            )
            if is_comparable and fullness(reply.own.usage) > fullness(paid.usage):
                settled[payer].taken[paid.seq], paid.usage = reply.own, reply.own.usage


def _match_parts(held: Held, session_links: SessionLinks, settled: Mapping[str, Settlement]) -> None:
    """Take a child's calls off its own session's bill where an import of its parent has them too.

    Calls without ids of their own have different keys in the two sessions, so they are matched by their token counts.
    """
    wholes = session_links.wholes
    for part in held.keys() & wholes.keys():
        # If the containing session is itself contained in another, only the outermost one pays.
        payers = {whole for whole in wholes[part] if whole in held and whole not in wholes}
        paid = Counter(_counts(reply) for payer in payers for reply in held[payer].replies.values())
        for reply in held[part].replies.values():
            if reply.call == reply.key and (counts := _counts(reply)) and paid[counts]:
                paid[counts] -= 1
                if not reply.copy:
                    reply.copy = True
                    settled[part].copies.add(reply.seq)
                    settled[part].payers |= payers


def _counts(reply: ImportedReply) -> tuple[int, int] | None:
    usage = reply.own.usage
    return (usage.total_tokens, usage.output) if usage and usage.total_tokens else None


async def record(store: Store, session: str, held: ImportIndex, settlement: Settlement) -> None:
    async with await Journal.open(store, session) as journal:
        at, copies = journal.state.updated_at, settlement.copies
        rules = await corrections(journal, dict.fromkeys(sorted(copies), Bill(NOTHING)) | settlement.taken)
        for key in settlement.closed:
            journal.stage((Gap(agent=held.gaps[key].agent, closes=held.gaps[key].seq),), key=key, at=at)
        for seq, rule in rules.items():
            journal.stage(rule, key=COPY if seq in copies else FROM_COPY, at=at)
        await journal.sync()
