"""Bills a model call only once when several imported sessions contain it.

A forked or resumed session repeats the calls of its original. Each session is first imported in full, and the copies
are then corrected to zero usage. That step reads only the store, so it depends neither on the order of the imports nor
on the original's files.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from rlmlog.adapters.importers.import_index import COPY, MISSING, ImportedReply, ImportIndex, gap_key, read_index
from rlmlog.adapters.importers.steps import CALL_LINK, FORK_GAP, ReplyStep, Source, Transcript
from rlmlog.core.events import ROOT, Gap
from rlmlog.core.ports.store import Store
from rlmlog.core.usage import NOTHING
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.log.summaries import Summary
from rlmlog.runtime.session.corrections import correction


class SessionLinks(Struct):
    """What is needed to find the imported sessions that may share calls.

    `links` has each session's link: the session that it was forked from, or else the id of its first call. `linked` is
    the reverse, from a link to its sessions. `spans` has the start and end time of earlier imports that are linked by a
    first call. `wholes` is for a child that was also imported as a session of its own: it maps that session to the
    earlier imports that contain the child.
    """

    links: dict[str, str]
    linked: dict[str, list[str]]
    spans: dict[str, tuple[str, str]]
    wholes: dict[str, set[str]]

    @classmethod
    def of(cls, stored: Iterable[Summary], sources: list[Source]) -> "SessionLinks":
        imported = [summary for summary in stored if summary.mode == "imported" and not summary.forked_from]
        links, wholes = {}, defaultdict(set)
        for summary in imported:
            links[summary.session], *parts = (summary.fingerprint or "").partition(" ")[2].split(" ")
            for part in parts:
                wholes[part].add(summary.session)
        coming = {source.session: source.link for source in sources}
        earlier = (one for one in imported if one.session not in coming and links[one.session].startswith(CALL_LINK))
        spans = {one.session: (one.started_at, one.updated_at) for one in earlier}
        linked = defaultdict(list)
        for session, link in (links := links | coming).items():
            if link:
                linked[link].append(session)
        return cls(links, dict(linked), spans, dict(wholes))

    def relatives(self, source: Source, transcript: Transcript) -> set[str]:
        """The sessions that may share calls with this one."""
        found, links = {source.session}, [source.session, source.link]
        if source.first_call:
            steps = (step for agent in transcript.agents for step in agent.steps)
            links += [CALL_LINK + step.key for step in steps if type(step) is ReplyStep]
            # A copy may start in the middle of the original. It keeps the original's timestamps, so match by time.
            at = source.first_call[1]
            found.update(session for session, (first, last) in self.spans.items() if first <= at <= last)
        for link in filter(lambda link: link in self.linked or link in self.links, links):
            for session in (*self.linked.get(link, ()), *([link] if link in self.links else ())):
                if session not in found:
                    found.add(session)
                    links += [session, self.links[session]]
        return found.union(self.wholes.get(source.session, ())) - {source.session}

    def generation(self, session: str) -> int:
        line = [session]
        while (link := self.links.get(line[-1], "")) in self.links and link not in line:
            line.append(link)
        return len(line)


class Settlement(Struct):
    """What changed in one session: how many `calls` the sessions in `payers` now pay for, and the gaps `closed`."""

    calls: int
    payers: list[str]
    closed: list[str]


def families(related: Mapping[str, set[str]]) -> list[set[str]]:
    merged: list[set[str]] = []
    for session, relatives in related.items():
        family = {session, *relatives}
        family.update(*(other for other in merged if other & family))
        merged = [*(other for other in merged if not other & family), family]
    return merged


async def settle(store: Store, family: set[str], session_links: SessionLinks) -> dict[str, Settlement]:
    """Take each shared call off all bills but one. Returns what changed in each session."""
    held = {session: await read_index(store, session) for session in sorted(family)}
    if parts := family & session_links.wholes.keys():
        return await _settle_parts(store, {part: session_links.wholes[part] & family for part in sorted(parts)}, held)
    holders = Counter(call for one in held.values() for call in {reply.call for reply in one.replies.values()})

    def precedence(session: str) -> tuple[int, str, str]:
        """The first session to sort pays: a fork's source, else the first to start, else the first to diverge."""
        replies = held[session].replies.values()
        own = (reply.at for reply in replies if holders[reply.call] == 1)
        return session_links.generation(session), min((reply.at for reply in replies), default=""), min(own, default="")

    payers: dict[str, str] = {}
    settled = {}
    for session in sorted(held, key=precedence):
        billed = [reply for reply in held[session].replies.values() if reply.usage is not None and not reply.copy]
        copies = [reply for reply in billed if payers.setdefault(reply.call, session) != session]
        source = held.get(session_links.links.get(session, ""))
        doubt_ends = bool(source and source.replies) and gap_key(ROOT, FORK_GAP) in held[session].gaps
        if copies or doubt_ends:
            closed = await _release(store, session, held[session], {reply.seq for reply in copies}, doubt_ends)
            settled[session] = Settlement(len(copies), sorted({payers[reply.call] for reply in copies}), closed)
    return settled


async def _settle_parts(
    store: Store, wholes: Mapping[str, set[str]], held: Mapping[str, ImportIndex]
) -> dict[str, Settlement]:
    """Take a child's calls off its own session's bill where an import of its parent has them too.

    The calls have different keys in the two sessions, so they are matched by their token counts.
    """
    settled = {}
    for part, holders in wholes.items():
        # If the containing session is itself contained in another, only the outermost one pays.
        payers = sorted(holders - wholes.keys())
        paid = Counter(_counts(reply) for payer in payers for reply in held[payer].replies.values())
        copies = set()
        for reply in held[part].replies.values():
            if (counts := _counts(reply)) and paid[counts]:
                paid[counts] -= 1
                copies.add(reply.seq)
        if copies:
            settled[part] = Settlement(len(copies), payers, await _release(store, part, held[part], copies, False))
    return settled


def _counts(reply: ImportedReply) -> tuple[int, int] | None:
    return (reply.usage.total_tokens, reply.usage.output) if reply.usage and reply.usage.total_tokens else None


async def _release(store: Store, session: str, held: ImportIndex, seqs: set[int], doubt_ends: bool) -> list[str]:
    async with await Journal.open(store, session) as journal:
        at = journal.state.updated_at
        # Children that a copied call spawned belong to the original, so they no longer count as missing here.
        filled = [gap_key(agent.id, MISSING) for agent in journal.state.agents.values() if agent.spawned_by in seqs]
        closed = [key for key in (*filled, *([gap_key(ROOT, FORK_GAP)] if doubt_ends else ())) if key in held.gaps]
        rules = [await correction(journal, seq, NOTHING) for seq in sorted(seqs)]
        for rule in rules:
            journal.stage(rule, key=COPY, at=at)
        for key in closed:
            journal.stage((Gap(agent=held.gaps[key].agent, closes=held.gaps[key].seq),), key=key, at=at)
        await journal.sync()
    return closed
