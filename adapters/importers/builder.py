"""Turns any importer's steps into a session. Each step is a commit, and a step that the log holds is skipped."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlmlog.adapters.importers import steps
from rlmlog.adapters.importers.discovery import REVISION
from rlmlog.adapters.importers.import_index import MISSING, ImportedReply, ImportIndex, gap_key, read_index, reply_key
from rlmlog.adapters.importers.ordering import Entry, in_order
from rlmlog.adapters.importers.reconciling import Reconciler
from rlmlog.core import missing
from rlmlog.core.errors import InvalidInput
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
from rlmlog.core.settings import Prices
from rlmlog.core.state import Agent
from rlmlog.core.usage import with_hourly_writes
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import price
from rlmlog.runtime.session.corrections import Bill, corrections

_STEPS_A_SYNC, _STEPS_A_TURN = 2000, 500
_UNSETTLED = gap_key(ROOT, missing.UNSETTLED)


async def build(
    journal: Journal, transcript: steps.Transcript, undated: str, prices: Prices, *, may_repeat: bool
) -> dict[str, str]:
    """Add all that is new, durably, and return every gap that the source now has, by key.

    With `may_repeat`, the session's spend is kept out of the store's totals until `conclude` is called.
    """
    state = journal.state
    if state.seq and (state.mode != "imported" or state.forked_from):
        raise InvalidInput("the store has a session with this id that was not imported: use another --store")
    index = await read_index(journal.store, journal.session) if state.seq else ImportIndex()
    reconciler = Reconciler(index, transcript.agents, not (state.fingerprint or "").startswith(REVISION))
    builder = _Builder(journal, index, reconciler, prices, may_repeat)
    entries = in_order(transcript.agents, undated)
    # Corrections come first, so that a call which is split in two is never counted twice, even after a kill.
    known = await builder.correct(transcript.agents, entries) if index.replies else {}
    for count, (at, agent, step) in enumerate(entries, 1):
        if step is None:
            builder.start(agent, at)
        elif step.key in known and isinstance(step, steps.ReplyStep):
            builder.extend(step, known[step.key], at)
        elif step.key not in state.keys:
            builder.add(state.agents[agent.id], step, step.at or at)
        if not count % _STEPS_A_SYNC:
            await journal.sync()
        elif not count % _STEPS_A_TURN:
            await asyncio.sleep(0)
    gaps = builder.finish(transcript.agents, max(at, state.updated_at))
    await journal.sync()
    return gaps


class _Builder:
    def __init__(
        self, journal: Journal, index: ImportIndex, reconciler: Reconciler, prices: Prices, may_repeat: bool
    ) -> None:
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
        }

    def start(self, agent: steps.SourceAgent, at: str) -> None:
        state = self._state
        if not state.seq:
            self._journal.stage(self._journal.begin("imported", {"model": agent.model, "models": self._prices}), at=at)
        elif agent.id not in state.agents:
            parent = state.agents.get(agent.parent or ROOT, state.root)
            name = recording.free_name(parent, agent.name or agent.id)
            cause = self._index.tool_calls.get((parent.id, agent.tool_call or ""))
            self._journal.stage([recording.spawn(parent, agent.id, name, agent.model, cause, agent.tool_call)], at=at)
        # Before any of its steps, or an import that was killed would take those for its transcript.
        if agent.missing and agent.id not in self._index.heard_from:
            key, has_calls = gap_key(agent.id, MISSING), any(type(step) is steps.ReplyStep for step in agent.steps)
            if has_calls or key not in self._index.filled:  # Otherwise another session has it.
                self._open(agent.id, key, missing.AGENT, agent.missing, at)

    def add(self, agent: Agent, step: steps.SourceStep, at: str) -> None:
        kind, key = type(step), step.key
        if isinstance(step, steps.ReplyStep):
            if step.usage is None and not step.parts:
                return
            key = reply_key(key, len(step.parts), step.call)
            if self._must_warn:
                self._warn(at)
        if agent.status != "running" and kind in (steps.MessageStep, steps.ReplyStep) and not _is_bill(step):
            self._journal.stage(self._run(agent, "operator" if kind is steps.MessageStep else None), at=at)
        self._journal.stage(self._rules[kind](agent, step), key=key, at=at)

    async def correct(self, agents: list[steps.SourceAgent], entries: list[Entry]) -> dict[str, ImportedReply]:
        """Bring the usage of the replies that are on the log up to date. Returns them by their steps' keys."""
        found, bills, keys = {}, {}, {}
        for _, agent, step in entries:
            if isinstance(step, steps.ReplyStep) and (known := self._reconciler.match(agent.id, step)):
                found[step.key], now = known, self._priced(step, known.at)
                if self._reconciler.needs_correction(known, now, step.call):
                    bills[known.seq], keys[known.seq] = now, reply_key(known.key, known.parts, step.call)
        parents = {agent.id: agent.parent for agent in self._state.agents.values()}
        for known in self._reconciler.inherited(agents, parents):
            bills[known.seq], keys[known.seq] = Bill(None), reply_key(known.key, known.parts, "")
        at = self._state.updated_at
        if bills and self._must_warn:
            self._warn(at)
        for seq, rule in (await corrections(self._journal, bills)).items():
            self._journal.stage(rule, key=keys[seq], at=at)
        return found

    def extend(self, reply: steps.ReplyStep, known: ImportedReply, at: str) -> None:
        """A reply that was still being written has more parts now."""
        if len(reply.parts) > known.parts:
            agent, key = self._state.agents[known.agent], reply_key(known.key, len(reply.parts), reply.call)
            rest = steps.ReplyStep(known.key, at, reply.parts[known.parts :], reply.model, usage=None)
            self._journal.stage(self._run(agent), self._reply(agent, rest, key), at=at)

    def _warn(self, at: str) -> None:
        self._must_warn = False
        text = "This session may repeat calls of another. It is left out of the store's totals until they are found."
        self._journal.stage((Gap(agent=ROOT, reason=missing.UNSETTLED, body=Body(text)),), key=_UNSETTLED, at=at)

    def finish(self, agents: list[steps.SourceAgent], at: str) -> dict[str, str]:
        index, shrunk = self._index, self._reconciler.shrunk_agents()
        messages: dict[str, str] = {}
        for agent in agents:
            for own_key, text in agent.gaps.items():
                key, reason = gap_key(agent.id, own_key), agent.reasons.get(own_key, missing.UNSTATED)
                # A child's repeats were told from its own calls when its parent's file was there.
                was_settled = self._reconciler.has_lost_files and agent.id in index.heard_from and key not in index.gaps
                if not (reason == missing.FORK and agent.parent and was_settled):
                    self._open(agent.id, key, reason, text, at)
                    messages[key] = text
            if agent.missing and gap_key(agent.id, MISSING) in index.gaps:
                self._open(agent.id, gap_key(agent.id, MISSING), missing.AGENT, agent.missing, at)
                messages[gap_key(agent.id, MISSING)] = agent.missing
        whole = {agent.id for agent in agents if not agent.missing} - shrunk
        for key, gap in list(index.gaps.items()):
            if gap.agent in whole and key not in messages and key != _UNSETTLED:
                self._close(key, at)
        at_work = [agent.id for agent in reversed(self._state.agents.values()) if agent.working]
        self._journal.stage((StatusChanged(agent=id, status="unknown") for id in at_work), at=at)
        return messages

    def _open(self, agent: str, key: str, reason: str, text: str, at: str) -> None:
        gaps = self._index.gaps
        if (was := gaps.get(key)) is None or (was.reason or missing.UNSTATED) != reason:
            gaps[key] = Gap(agent=agent, reason=reason, body=Body(text))
            # The key goes to the first event of a commit.
            self._journal.stage([gaps[key], *([Gap(agent=agent, closes=was.seq)] if was else [])], key=key, at=at)

    def _close(self, key: str, at: str) -> None:
        gap = self._index.gaps.pop(key)
        self._journal.stage((Gap(agent=gap.agent, closes=gap.seq),), key=key, at=at)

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

    def _reply(self, agent: Agent, reply: steps.ReplyStep, key: str | None = None) -> Rule:
        event: Metered
        if reply.parts:
            body = _body(_joined(reply.parts))
            calls = tuple([call.id for call in body.tool_calls])
            event = Message(agent=agent.id, key=key, role="assistant", tool_calls=calls, body=body)
            for call in calls:
                self._index.tool_calls[agent.id, call] = self._state.seq + 1
        else:
            event = CallEnded(agent=agent.id, purpose="imported", outcome="ok")
        event.model = reply.model
        event.usage, event.terms, event.rates = self._priced(reply, self._journal.now)
        yield from accounting.charge(agent, event)

    def _result(self, agent: Agent, result: steps.ResultStep) -> Iterable[Event]:
        body = _body(result.content)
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
        yield Compacted(agent=agent.id, replaces=replaces, first=first, last=last, body=Body(compaction.summary))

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


def _is_bill(step: steps.SourceStep) -> bool:
    """A total that is stated after the agent has ended does not start it again."""
    return isinstance(step, steps.ReplyStep) and not step.parts


def _joined(parts: Sequence[steps.Content]) -> steps.Content:
    if len(parts) == 1:
        return parts[0]
    return steps.Content(
        "\n".join([part.text for part in parts if part.text]),
        "\n".join([part.thinking for part in parts if part.thinking]),
        tuple([call for part in parts for call in part.calls]),
        tuple([block for part in parts for block in part.blocks]),
    )


def _body(content: steps.Content) -> Body:
    data = None
    if content.thinking or content.blocks:
        data = {name: value for name, value in (("thinking", content.thinking), ("blocks", content.blocks)) if value}
    return Body(content.text, "", content.calls, data)
