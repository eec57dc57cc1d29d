"""Turns any importer's steps into a session. Each step is a commit, and a step that the log holds is skipped."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from rlmlog.adapters.importers import steps
from rlmlog.adapters.importers.import_index import (
    MISSING,
    UNSETTLED,
    ImportedReply,
    ImportIndex,
    gap_key,
    reply_key,
)
from rlmlog.adapters.importers.labels import Labels
from rlmlog.adapters.importers.logged_steps import WHOLE_OUTPUT
from rlmlog.adapters.importers.ordering import Entry
from rlmlog.adapters.importers.reconciling import Reconciler
from rlmlog.adapters.importers.spooled_text import SpooledNote
from rlmlog.core import missing
from rlmlog.core.events import (
    ROOT,
    Body,
    CallEnded,
    Compacted,
    Custom,
    Event,
    Gap,
    Message,
    MessageDelivered,
    Metered,
    Origin,
    Rule,
    StatusChanged,
    Tombstone,
    ToolResult,
)
from rlmlog.core.rules import accounting, lifecycle, messaging, recording
from rlmlog.core.rules.compaction import text_tokens
from rlmlog.core.settings import Prices, Settings, changed
from rlmlog.core.state import Agent
from rlmlog.core.usage import with_hourly_writes
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import price
from rlmlog.runtime.session.corrections import Bill

Commit = tuple[Iterable[Event], str | None, str]
"""Events, with their key and their time. Each commit must be folded before the next is asked for."""


class Builder:
    """Decides the commits, which its caller stages. `gaps` ends up with every gap that the source has, by key."""

    def __init__(
        self,
        journal: Journal,
        index: ImportIndex,
        reconciler: Reconciler,
        prices: Prices,
        may_repeat: bool,
        labels: Labels | None = None,
    ) -> None:
        self._labels = labels
        self.gaps: dict[str, str] = {}
        self._known: dict[str, ImportedReply] = {}
        self._correction_keys: dict[int, str] = {}
        self._now = ""
        self._journal, self._state, self._index = journal, journal.state, index
        self._reconciler, self._prices = reconciler, prices
        self._must_warn = may_repeat and missing.UNSETTLED not in self._state.gap_reasons.values()
        self._rules: dict[type[steps.SourceStep], Callable[[Agent, Any], Iterable[Event]]] = {
            steps.MessageStep: self._message,
            steps.ReplyStep: self._reply,
            steps.ResultStep: self._result,
            steps.MailStep: self._mail,
            steps.CompactionStep: self._compaction,
            steps.EndStep: self._ending,
            steps.NoteStep: self._note,
            SpooledNote: self._note,
        }

    def compare(self, agents: list[steps.SourceAgent], entries: list[Entry]) -> dict[int, Bill]:
        """Find the replies that are on the log already. Returns, by seq, the bills of those that need correcting."""
        bills: dict[int, Bill] = {}
        if not self._index.replies:
            return bills
        keys = self._correction_keys
        for _, agent, step in entries:
            if isinstance(step, steps.ReplyStep) and (known := self._reconciler.match(agent.id, step)):
                self._known[step.key], now = known, self._priced(step, known.at)
                if self._reconciler.needs_correction(known, now, step.call):
                    bills[known.seq], keys[known.seq] = now, reply_key(known.key, known.parts, step.call)
        for known in self._reconciler.inherited(agents, self._state.agents):
            bills[known.seq], keys[known.seq] = Bill(None), reply_key(known.key, known.parts, "")
        return bills

    def logged_calls(self, entries: list[Entry]) -> Iterator[tuple[int, steps.Workplace | None]]:
        """The seq and the place of each call that `compare` has found."""
        for _, _, step in entries if self._known else ():
            if isinstance(step, steps.ReplyStep) and step.usage and step.key in self._known:
                yield self._known[step.key].seq, step.workplace

    def correct(self, rules: Mapping[int, Rule]) -> Iterator[Commit]:
        at = self._state.updated_at
        if self._must_warn:
            yield self._warn(at)
        for seq, rule in rules.items():
            yield rule, self._correction_keys[seq], at

    def take(self, at: str, agent: steps.SourceAgent, step: steps.SourceStep | None) -> Iterable[Commit]:
        if step is None:
            return self._start(agent, at)
        if step.key in self._known and isinstance(step, steps.ReplyStep):
            return self._extend(step, self._known[step.key], at)
        return () if step.key in self._state.keys else self._add(self._state.agents[agent.id], step, step.at or at)

    def _start(self, agent: steps.SourceAgent, at: str) -> Iterator[Commit]:
        state = self._state
        if not state.seq:
            # Only prices are checked: the first check in a process takes as long as importing a few megabytes.
            given = Settings(model=agent.model, labels=self._labels.at_start() if self._labels else {})
            given = changed(given, {"models": self._prices} if self._prices else {})
            yield self._journal.begin("imported", given), None, at
        elif agent.id not in state.agents:
            parent = state.agents.get(agent.parent or ROOT, state.root)
            name = recording.free_name(parent, agent.name or agent.id)
            cause = self._index.tool_calls.get((parent.id, agent.tool_call or ""))
            yield [recording.spawn(parent, agent.id, name, agent.model, cause, agent.tool_call)], None, at
        # Before any of its steps, or an import that was killed would take those for its transcript.
        if agent.missing and agent.id not in self._index.heard_from:
            key, has_calls = gap_key(agent.id, MISSING), any(type(step) is steps.ReplyStep for step in agent.steps)
            if has_calls or key not in self._index.filled:  # Otherwise another session has it.
                yield from self._open(agent.id, key, missing.AGENT, agent.missing, at)

    def _add(self, agent: Agent, step: steps.SourceStep, at: str) -> Iterator[Commit]:
        kind, key, self._now = type(step), step.key, at
        if isinstance(step, steps.ReplyStep):
            if step.usage is None and not step.parts:
                return
            key = reply_key(key, len(step.parts), step.call, step.is_forked)
            if self._must_warn:
                yield self._warn(at)
            if self._labels and step.usage and (moved := self._labels.follow(step.workplace, self._state.seq + 1)):
                yield moved, None, at
        if agent.status != "running" and steps.starts_run(step):
            yield self._run(agent, "operator" if kind is steps.MessageStep else None), None, at
        yield self._rules[kind](agent, step), key, at

    def _extend(self, reply: steps.ReplyStep, known: ImportedReply, at: str) -> Iterator[Commit]:
        """A reply that was still being written has more parts now."""
        if len(reply.parts) > known.parts:
            agent, key = self._state.agents[known.agent], reply_key(known.key, len(reply.parts), reply.call)
            rest = steps.ReplyStep(known.key, at, reply.parts[known.parts :], reply.model, usage=None)
            was_done = agent.status == "done"
            yield self._run(agent), None, at
            yield self._reply(agent, rest), key, at
            if was_done:  # An earlier part had the stop reason, so the step that ends the run is on the log.
                yield self._ending(agent, steps.EndStep(key, at, "done")), None, at

    def _warn(self, at: str) -> Commit:
        self._must_warn = False
        return self.warning(at)

    @staticmethod
    def warning(at: str) -> Commit:
        text = "This session may repeat calls of another. It is left out of the store's totals until they are found."
        return (Gap(agent=ROOT, reason=missing.UNSETTLED, body=Body(text)),), UNSETTLED, at

    def update_gaps(self, agents: list[steps.SourceAgent], at: str) -> Iterator[Commit]:
        index, shrunk = self._index, self._reconciler.shrunk_agents()
        for agent in agents:
            for own_key, text in agent.gaps.items():
                key, reason = gap_key(agent.id, own_key), agent.reasons.get(own_key, missing.UNSTATED)
                # A child's repeats were told from its own calls when its parent's file was there.
                was_settled = self._reconciler.has_lost_files and agent.id in index.heard_from and key not in index.gaps
                if not (reason == missing.FORK and agent.parent and was_settled):
                    yield from self._open(agent.id, key, reason, text, at)
                    self.gaps[key] = text
            if agent.missing and gap_key(agent.id, MISSING) in index.gaps:
                yield from self._open(agent.id, gap_key(agent.id, MISSING), missing.AGENT, agent.missing, at)
                self.gaps[gap_key(agent.id, MISSING)] = agent.missing
        whole = {agent.id for agent in agents if not agent.missing} - shrunk
        for key, gap in list(index.gaps.items()):
            if gap.agent in whole and key not in self.gaps and key != UNSETTLED:
                del index.gaps[key]
                yield (Gap(agent=gap.agent, closes=gap.seq),), key, at

    def stop_agents(self, at: str) -> Iterator[Commit]:
        """The source does not say how the runs that are still going ended."""
        at_work = [agent.id for agent in reversed(self._state.agents.values()) if agent.working]
        yield (StatusChanged(agent=id, status="unknown") for id in at_work), None, at

    def _open(self, agent: str, key: str, reason: str, text: str, at: str) -> Iterator[Commit]:
        gaps = self._index.gaps
        if (was := gaps.get(key)) is None or (was.reason or missing.UNSTATED) != reason:
            gaps[key] = Gap(agent=agent, reason=reason, body=Body(text))
            # The key goes to the first event of a commit.
            yield [gaps[key], *([Gap(agent=agent, closes=was.seq)] if was else [])], key, at

    def _run(self, agent: Agent, origin: Origin | None = None, cause: int | None = None) -> Rule:
        """Without an origin, a resting agent carries on with its last run, on the same bill."""
        return lifecycle.put_to_work(self._state, agent, origin or agent.origin, cause if origin else agent.target)

    def _priced(self, reply: steps.ReplyStep, at: str) -> Bill:
        if reply.usage is None:
            return Bill(None)
        terms = with_hourly_writes(reply.terms, reply.cache_write_1h)
        usage, rates = price(reply.usage, reply.model, at, self._state.settings, terms)
        return Bill(usage, terms, rates)

    def _message(self, agent: Agent, message: steps.MessageStep) -> Iterable[Event]:
        return (Message(agent=agent.id, role=message.role, body=_body(message.content)),)

    def _reply(self, agent: Agent, reply: steps.ReplyStep) -> Rule:
        event: Metered
        if reply.parts:
            body = _body(steps.joined(reply.parts))
            calls = tuple([call.id for call in body.tool_calls])
            event = Message(agent=agent.id, role="assistant", tool_calls=calls, body=body)
            for call in calls:
                self._index.tool_calls[agent.id, call] = self._state.seq + 1
        else:
            event = CallEnded(agent=agent.id, purpose="imported", outcome="ok")
        event.model = reply.model
        event.usage, event.terms, event.rates = self._priced(reply, self._now)
        yield from accounting.charge(agent, event)

    def _result(self, agent: Agent, result: steps.ResultStep) -> Iterable[Event]:
        body = _body(result.content)
        if result.whole_output:
            body = replace(body, text=body.text + WHOLE_OUTPUT + result.whole_output)
        if result.tool_call not in agent.open_tools:
            return (Message(agent=agent.id, role="tool", body=body),)
        call = result.tool_call
        return (ToolResult(agent=agent.id, tool_call=call, outcome="error" if result.failed else "ok", body=body),)

    def _mail(self, agent: Agent, mail: steps.MailStep) -> Rule:
        agents = self._state.agents
        origin: Origin | None = None
        if mail.kind == "task" and agent.parent:
            sent = recording.task(agents[agent.parent], agent.id, mail.text)
        else:
            sent = messaging.mail(self._state, mail.kind, agents.get(mail.sender or ""), agent, text=mail.text)
            origin = messaging.ORIGINS[sent.relation] if mail.kind == "message" else "notice"
        yield sent
        cause = agents[agent.parent].last_turn if origin == "agent_message" and agent.parent else None
        yield from self._run(agent, origin, cause)
        yield MessageDelivered(agent=agent.id, sent=sent.seq)

    def _compaction(self, agent: Agent, compaction: steps.CompactionStep) -> Rule:
        context, kept = agent.context, self._seq_of(compaction.keeps)
        replaces = len(context)
        # An earlier summary stands first in the context, whatever its seq.
        while kept and replaces > 1 and context[replaces - 1] >= kept:
            replaces -= 1
        first, last = (context[0], context[replaces - 1]) if replaces else (None, None)
        size, body = compaction.context_tokens or text_tokens(compaction.summary), Body(compaction.summary)
        yield Compacted(agent=agent.id, replaces=replaces, first=first, last=last, context_tokens=size, body=body)

    def _seq_of(self, key: str | None) -> int | None:
        keys = self._state.keys
        return None if key is None else keys.get(key) or keys.get(reply_key(key, 1, ""))

    def _ending(self, agent: Agent, ending: steps.EndStep) -> Rule:
        if agent.status == "deleted":
            return
        if ending.status == "deleted":
            if agent.working:
                yield StatusChanged(agent=agent.id, status="cancelled", body=Body("deleted"))
            yield Tombstone(agent=agent.id)
            return
        if not agent.working:
            yield from self._run(agent)
        answer = self._state.seq + 1 if ending.reason else agent.last_turn
        yield StatusChanged(agent=agent.id, status=ending.status, answer=answer, body=Body(ending.reason))

    def _note(self, agent: Agent, note: steps.NoteStep) -> Iterable[Event]:
        return (Custom(agent=agent.id, kind=note.kind, body=Body(data=note.data)),)


def _body(content: steps.Content) -> Body:
    data = None
    if content.thinking or content.blocks:
        data = {name: value for name, value in (("thinking", content.thinking), ("blocks", content.blocks)) if value}
    return Body(content.text, "", content.calls, data)
