"""What a source that is read again may change of what the log holds.

A source only adds: a count that shrank or a line that vanished comes from an older or a damaged copy of it. But what
an earlier release read wrongly is corrected either way, and so is a call that further files show to be a repeat.
"""

from collections.abc import Mapping

from rlmlog.adapters.importers.import_index import MISSING, ImportedReply, ImportIndex, gap_key
from rlmlog.adapters.importers.steps import WEAK, ReplyStep, SourceAgent
from rlmlog.core import missing
from rlmlog.core.state import Agent
from rlmlog.core.usage import NOTHING, Usage
from rlmlog.runtime.session.corrections import Bill

_NOT_FINAL = (missing.PROVISIONAL, missing.NO_USAGE, missing.PLACEHOLDER)


def fullness(usage: Usage | None) -> tuple[int, bool]:
    """Of two records of one call, the greater by this is the later."""
    return (usage.total_tokens, not any(one.code in _NOT_FINAL for one in usage.reasons)) if usage else (0, False)


def prompt_counts(usage: Usage | None) -> tuple[int, int, int]:
    return (usage.input, usage.cache_read, usage.cache_write) if usage else (0, 0, 0)


class Reconciler:
    def __init__(self, index: ImportIndex, agents: list[SourceAgent], is_outdated: bool) -> None:
        """`is_outdated` says that an earlier revision of the importers wrote the log."""
        self._index, self._is_outdated = index, is_outdated
        self._unmatched = dict(index.replies)
        self._by_moment = {(one.agent, one.call.removesuffix(WEAK), one.at): one for one in index.replies.values()}
        # Without a file that it once had, a reader cannot tell which calls are repeats as well as it did then.
        self.has_lost_files = any(
            agent.missing and agent.id in index.heard_from and gap_key(agent.id, MISSING) not in index.gaps
            for agent in agents
        )

    def match(self, agent: str, reply: ReplyStep) -> ImportedReply | None:
        known = self._index.replies.get(reply.key)
        if known is None and reply.call.endswith(WEAK):
            # Whether such an id needs a suffix in its key depends on which files are there.
            known = self._by_moment.get((agent, reply.call.removesuffix(WEAK), reply.at))
            known = known and self._unmatched.get(known.key)
        if known is not None:
            self._unmatched.pop(known.key, None)
        return known

    def inherited(self, agents: list[SourceAgent], logged: Mapping[str, Agent]) -> list[ImportedReply]:
        """The calls of children whose files are gone that turn out to be their parents'. Ask after matching."""
        calls = {
            (agent.id, step.call.removeprefix(f"{agent.id}/"))
            for agent in (agents if self._unmatched else ())
            for step in agent.steps
            if type(step) is ReplyStep and step.call and not step.call.endswith(WEAK)
        }
        unmatched = (reply for reply in self._unmatched.values() if reply.own.usage not in (None, NOTHING))
        return [one for one in unmatched if (logged[one.agent].parent, one.call.removeprefix(f"{one.agent}/")) in calls]

    def shrunk_agents(self) -> set[str]:
        """Those with calls on the log that the source no longer has. Ask after every reply has been matched."""
        return {reply.agent for reply in self._unmatched.values()}

    def needs_correction(self, known: ImportedReply, now: Bill, call: str) -> bool:
        was = known.own.usage or NOTHING
        if now.usage is None or was == NOTHING:
            return (now.usage or NOTHING) != was and not self.has_lost_files
        if not self._is_outdated:
            is_priced_at_last = was.cost_usd is None and now.usage.cost_usd is not None
            return (fullness(now.usage), is_priced_at_last) > (fullness(was), False)
        is_older = not fullness(now.usage)[1] and (now.usage.output, False) < (was.output, was.complete)
        if is_older and was.total_tokens and prompt_counts(now.usage) in (prompt_counts(was), (0, 0, 0)):
            return False
        # A call that was taken for a copy by its id alone is put back, to be judged again.
        is_misjudged = known.copy and call not in ("", known.call)
        return is_misjudged or (now.usage, now.usage.reasons, now.terms) != (was, was.reasons, known.own.terms)
