"""Which calls of related sessions are the same call. Each gets an identity that only a copy of it shares."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from msgspec import Struct

from rlmlog.adapters.importers.import_index import ImportedReply, ImportIndex
from rlmlog.adapters.importers.reconciling import prompt_counts
from rlmlog.adapters.importers.session_links import SessionLinks
from rlmlog.adapters.importers.steps import CALL_LINK, WEAK
from rlmlog.adapters.importers.values import is_after_copying
from rlmlog.core.events import ROOT
from rlmlog.core.usage import NOTHING

Held = Mapping[str, ImportIndex]
_ById = dict[str, dict[str, tuple[Hashable, str]]]
"""By session and a call's id, its identity and time."""
_Identified = list[tuple[Hashable, ImportedReply]]
# Older Codex logs have no ids, so a call is known by its token counters.
_COUNTERS = re.compile(r"\d+(-\d+)+")


class MadeIn(Struct, frozen=True):
    """A call that is known by its counters alone, and that a fork made itself. Another fork's may have the same."""

    session: str
    call: str


class _Inherited(Struct, frozen=True):
    """A fork's call whose maker is not among the ancestors that the store has."""

    call: str


def identities(held: Held, session_links: SessionLinks) -> dict[str, _Identified]:
    weak = {reply.call for index in held.values() for reply in index.replies.values() if reply.call.endswith(WEAK)}
    found: dict[str, _Identified] = {}
    by_id: _ById = {}
    times = _original_times(held)
    for session in sorted(held, key=lambda session: len(session_links.ancestors(session))):
        replies = [reply for reply in held[session].replies.values() if reply.own.usage not in (None, NOTHING)]
        if session_links.links[session].startswith(CALL_LINK):
            found[session] = [(_by_counts(reply, weak, times.get((session, reply.seq))), reply) for reply in replies]
        else:
            found[session] = list(_by_descent(session, replies, held, session_links, by_id))
            by_id[session] = {_bare(reply): (identity, reply.at) for identity, reply in reversed(found[session])}
    made = {id: one for calls in by_id.values() for id, (one, _) in calls.items() if not isinstance(one, _Inherited)}
    return {
        session: [(made.get(one.call, one) if isinstance(one, _Inherited) else one, reply) for one, reply in replies]
        for session, replies in found.items()
    }


def has_source(held: Held, session_links: SessionLinks, session: str) -> bool:
    source, link = session_links.source_of(session), session_links.links[session]
    return source is not None and source in held and (ROOT if source == link else link) in held[source].heard_from


def _bare(reply: ImportedReply) -> str:
    """A child's calls have its id before theirs, which a fork of that child leaves out."""
    return reply.call if reply.call == reply.key else reply.call.removeprefix(f"{reply.agent}/")


def _by_counts(reply: ImportedReply, weak: set[str], original_time: str | None) -> Hashable:
    """For copies that do not name their original. They keep its ids, counts and times."""
    call = reply.call.removesuffix(WEAK)
    return call, prompt_counts(reply.own.usage), call + WEAK in weak and (original_time or reply.at)


def _original_times(held: Held) -> dict[tuple[str, int], str]:
    """By session and seq, when a forked call was made. The Claude Agent SDK gives a fork's last line a new time."""
    if not any(reply.is_forked for index in held.values() for reply in index.replies.values()):
        return {}
    alike = defaultdict(list)
    for session, index in held.items():
        for reply in index.replies.values():
            alike[reply.call.removesuffix(WEAK), prompt_counts(reply.own.usage)].append((session, reply))
    times = {}
    for group in alike.values():
        made = {reply.at for _, reply in group if not reply.is_forked}
        for session, reply in group:
            if reply.is_forked and reply.at not in made:
                taken = {other.at for holder, other in group if holder == session and other is not reply}
                times[session, reply.seq] = min(made - taken or {other.at for _, other in group} - taken or {reply.at})
    return times


def _by_descent(
    session: str,
    replies: list[ImportedReply],
    held: Held,
    session_links: SessionLinks,
    by_id: _ById,
) -> Iterator[tuple[Hashable, ImportedReply]]:
    line = [by_id.get(ancestor, {}) for ancestor in session_links.ancestors(session)]
    knows_its_source = has_source(held, session_links, session)
    wholes = [held[whole] for whole in session_links.wholes.get(session, ()) if whole in held]
    in_wholes = {
        reply.call for whole in wholes for reply in whole.replies.values() if reply.own.usage not in (None, NOTHING)
    }
    for reply in replies:
        call = reply.call
        if wholes and call not in in_wholes and any(reply.agent in whole.heard_from for whole in wholes):
            # The whole has this child's parent too, and has found that the call is inherited.
            yield (_Inherited(_bare(reply)) if _COUNTERS.fullmatch(_bare(reply)) else call), reply
        elif reply.agent != ROOT or not session_links.links[session]:
            yield call, reply
        else:
            start = held[session].started_at
            may_be_own = knows_its_source and _COUNTERS.fullmatch(call) and is_after_copying(start, reply.at)
            ancestral, made_at = next((calls[call] for calls in line if call in calls), (None, ""))
            # What an ancestor did after the fork cannot have been copied.
            if may_be_own and (ancestral is None or is_after_copying(start, made_at)):
                yield MadeIn(session, call), reply
            else:
                yield ancestral or _Inherited(call), reply
