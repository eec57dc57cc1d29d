"""Finds the imported sessions that may have calls in common."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import date

from msgspec import Struct

from rlmlog.adapters.importers.steps import CALL_LINK, WEAK, ReplyStep, Source, Transcript
from rlmlog.runtime.log.summaries import Summary

SPAN = "@"
"""In a fingerprint, it stands before the times of the first and the last call. Events may have come in any order."""
LIVE = "live:"
"""Starts the fingerprint of a session that its agent appends to as it runs, with no files in between."""


class SessionLinks(Struct):
    """What is needed to find the imported sessions that may share calls.

    `links` has each session's link: the session that it was forked from, or else the id of its first call. `uses`
    counts the sessions with each link. `spans` has, by day, the start and end time of earlier imports that are linked
    by a first call. `wholes` is for a child that was also imported as a session of its own: it maps that session to
    the imports that contain the child. It also maps each of `openings` to the sessions that have it.
    `live` has the sessions that are marked `LIVE`.
    """

    links: dict[str, str]
    uses: Counter[str]
    spans: dict[int, list[tuple[str, str, str]]]
    wholes: dict[str, set[str]]
    live: set[str] = set()

    @classmethod
    def of(cls, stored: Iterable[Summary], sources: list[Source]) -> "SessionLinks":
        links, wholes, spans, live = {}, defaultdict(set), defaultdict(list), set()
        coming = {source.session: source.link for source in sources}
        for one in stored:
            if one.mode != "imported" or one.forked_from:
                continue
            links[one.session], *parts = (one.fingerprint or "").partition(" ")[2].split(" ")
            if (one.fingerprint or "").startswith(LIVE):
                live.add(one.session)
            times = [one.started_at, one.updated_at]
            for part in parts:
                if part.startswith(SPAN):
                    times = part.split(SPAN)[1:]
                else:
                    wholes[part].add(one.session)
            if links[one.session].startswith(CALL_LINK):
                for day in range(_day(times[0]), _day(times[1]) + 1):
                    spans[day].append((times[0], times[1], one.session))
        for source in sources:
            for file in source.files if source.first_call else ():
                if file.parent:
                    wholes[CALL_LINK + file.id].add(source.session)
        links |= coming
        return cls(links, Counter(filter(None, links.values())), dict(spans), dict(wholes), live)

    def ties(self, source: Source, transcript: Transcript) -> set[str]:
        """The sessions and links through which this session may share calls. Empty if it stands alone."""
        session, link = source.session, source.link
        parts = (part for part in transcript.parts if part in self.links or part in self.uses)
        found = {*self.wholes.get(session, ()), *parts}
        found |= {link} if source.fork_of or self.uses[link] > 1 else set()
        for first in openings(source, transcript):
            others = self.wholes.get(first, set()) - {session}
            if source.fork_of or any(map(self.links.get, others)):
                found.add(first)
        if source.first_call:
            replies = (step for agent in transcript.agents for step in agent.steps if type(step) is ReplyStep)
            calls = (CALL_LINK + (reply.call.removesuffix(WEAK) or reply.key) for reply in replies)
            found.update(call for call in calls if call in self.uses and call != link)
            # A copy may start in the middle of the original. It keeps the original's timestamps, so match by time.
            if at := source.first_call[1]:
                found.update(other for first, last, other in self.spans.get(_day(at), ()) if first <= at <= last)
        return found - {session} | ({session} if session in self.uses else set())

    def families(self, ties: Mapping[str, set[str]]) -> Iterator[set[str]]:
        """The sessions that those with these ties are connected to, each in one family."""
        neighbours = defaultdict(set)
        links = {session: {link} for session, link in self.links.items() if link}
        for edges in (ties, links, self.wholes):
            for node, others in edges.items():
                for other in others:
                    neighbours[node].add(other)
                    neighbours[other].add(node)
        seen: set[str] = set()
        for start in ties:
            if start not in seen:
                seen.add(start)
                family = [start]
                for node in family:
                    family += (new := neighbours[node] - seen)
                    seen |= new
                yield self.links.keys() & family

    def source_of(self, session: str) -> str | None:
        """The session that has the agent which this one was forked from."""
        link = self.links[session]
        if link.startswith(CALL_LINK):
            return None
        outermost = (whole for whole in self.wholes.get(link, ()) if whole not in self.wholes)
        return min(outermost, default=link if link in self.links else None)

    def ancestors(self, session: str) -> list[str]:
        """The nearest first."""
        line = {session: None}
        while (source := self.source_of(next(reversed(line)))) and source not in line:
            line[source] = None
        return list(line)[1:]


def openings(source: Source, transcript: Transcript) -> list[str]:
    """Links that tie sessions together while the one between them is absent.

    They are the first call of each agent that can be forked or, where copies do not name their originals, each child.
    """
    if source.first_call:
        return [CALL_LINK + agent.id for agent in transcript.agents[1:]]
    links = []
    for agent in transcript.agents:
        paid = (step for step in agent.steps if type(step) is ReplyStep and step.usage and step.usage.total_tokens)
        if (first := next(paid, None)) and (first.call or agent.parent is None):
            links.append(CALL_LINK + (first.call.removeprefix(f"{agent.id}/") or first.key))
    return links


def span(source: Source, transcript: Transcript) -> list[str]:
    times = (
        [step.at for agent in transcript.agents for step in agent.steps if type(step) is ReplyStep and step.at]
        if source.first_call
        else []
    )
    return [f"{SPAN}{min(times)}{SPAN}{max(times)}"] if times else []


def history_mark(link: str, parts: Iterable[str]) -> str:
    """Shared by the sessions that begin with the same history. It is no session's id.

    The time of the first call is part of it, as a relay may give all calls one id.
    """
    return CALL_LINK + link + SPAN + next((part.split(SPAN)[1] for part in parts if part.startswith(SPAN)), "")


def _day(at: str) -> int:
    return date.fromisoformat(at[:10]).toordinal()
