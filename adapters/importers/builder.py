"""Turns any importer's steps into a session. Each step is a commit, and a step that the log holds is skipped."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlmlog.adapters.importers import steps
from rlmlog.adapters.importers.import_index import MISSING, ImportedReply, ImportIndex, gap_key, read_index, reply_key
from rlmlog.adapters.importers.ordering import in_order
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
from rlmlog.core.state import Agent
from rlmlog.core.usage import Usage
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing import price
from rlmlog.runtime.session.corrections import correction

_STEPS_A_SYNC, _STEPS_A_TURN = 2000, 500


async def build(journal: Journal, transcript: steps.Transcript, undated: str) -> dict[str, str]:
    """Add all that is new, durably, and return every gap that the source now has, by key."""
    state = journal.state
    if state.seq and (state.mode != "imported" or state.forked_from):
        raise InvalidInput("the store has a session with this id that was not imported: use another --store")
    index = await read_index(journal.store, journal.session) if state.seq else ImportIndex()
    builder = _Builder(journal, index)
    for count, (at, agent, step) in enumerate(in_order(transcript.agents, undated), 1):
        if step is None:
            builder.start(agent, at)
        elif isinstance(step, steps.ReplyStep) and step.key in index.replies:
            await builder.extend(state.agents[agent.id], step, index.replies[step.key], at)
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
    def __init__(self, journal: Journal, index: ImportIndex) -> None:
        self._journal, self._state, self._index = journal, journal.state, index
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
            self._journal.stage(self._journal.begin("imported", {"model": agent.model}), at=at)
        elif agent.id not in state.agents:
            parent = state.agents.get(agent.parent or ROOT, state.root)
            name = recording.free_name(parent, agent.name or agent.id)
            cause = self._index.tool_calls.get((parent.id, agent.tool_call or ""))
            self._journal.stage([recording.spawn(parent, agent.id, name, agent.model, cause, agent.tool_call)], at=at)

    def add(self, agent: Agent, step: steps.SourceStep, at: str) -> None:
        kind = type(step)
        if agent.status != "running" and kind in (steps.MessageStep, steps.ReplyStep) and not _is_bill(step):
            self._journal.stage(self._run(agent, "operator" if kind is steps.MessageStep else None), at=at)
        key = reply_key(step.key, len(step.parts), step.call) if isinstance(step, steps.ReplyStep) else step.key
        self._journal.stage(self._rules[kind](agent, step), key=key, at=at)

    async def extend(self, agent: Agent, reply: steps.ReplyStep, known: ImportedReply, at: str) -> None:
        """A reply that was still being written has more parts now, or a higher count."""
        key = reply_key(reply.key, max(len(reply.parts), known.parts), reply.call)
        if len(reply.parts) > known.parts:
            rest = steps.ReplyStep(reply.key, at, reply.parts[known.parts :], reply.model, usage=None)
            self._journal.stage(self._run(agent), self._reply(agent, rest, key), at=at)
            known.parts = len(reply.parts)
        if reply.usage is None or known.copy:
            return
        was, now = known.usage or Usage(), self._priced(reply, reply.usage, known.at)[0]
        if (now.total_tokens, now.complete) > (was.total_tokens, was.complete):
            rule = await correction(self._journal, known.seq, reply.usage, cache_write_1h=reply.cache_write_1h)
            self._journal.stage(rule, key=key, at=at)

    def finish(self, agents: list[steps.SourceAgent], at: str) -> dict[str, str]:
        index = self._index
        messages: dict[str, str] = {}
        copied = {reply.seq for reply in index.replies.values() if reply.copy}
        for agent in agents:
            gaps = {gap_key(agent.id, key): text for key, text in agent.gaps.items()}
            elsewhere = agent.id in index.heard_from or self._state.agents[agent.id].spawned_by in copied
            if agent.missing and not elsewhere:
                gaps[gap_key(agent.id, MISSING)] = agent.missing
            for key in [key for key in gaps if key not in index.gaps]:
                self._journal.stage((Gap(agent=agent.id, body=Body(gaps[key])),), key=key, at=at)
            for key, gap in () if agent.missing else index.gaps.items():
                if gap.agent == agent.id and key not in gaps:
                    self._journal.stage((Gap(agent=agent.id, closes=gap.seq),), key=key, at=at)
            messages |= gaps
        at_work = [agent.id for agent in reversed(self._state.agents.values()) if agent.working]
        self._journal.stage((StatusChanged(agent=id, status="unknown") for id in at_work), at=at)
        return messages

    def _run(self, agent: Agent, origin: Origin | None = None, cause: int | None = None) -> Rule:
        """Without an origin, a resting agent carries on with its last run, on the same bill."""
        return lifecycle.put_to_work(self._state, agent, origin or agent.origin, cause if origin else agent.target)

    def _priced(self, reply: steps.ReplyStep, usage: Usage, at: str) -> tuple[Usage, str | None]:
        return price(usage, reply.model, at, self._state.settings.models, reply.cache_write_1h)

    def _message(self, agent: Agent, message: steps.MessageStep) -> Iterable[Event]:
        return (Message(agent=agent.id, role=message.role, body=_body(message.content)),)

    def _reply(self, agent: Agent, reply: steps.ReplyStep, key: str | None = None) -> Rule:
        event: Metered
        if reply.parts:
            body = _body(_joined(reply.parts), reply.cache_write_1h)
            calls = tuple([call.id for call in body.tool_calls])
            event = Message(agent=agent.id, key=key, role="assistant", tool_calls=calls, body=body)
            for call in calls:
                self._index.tool_calls[agent.id, call] = self._state.seq + 1
        else:
            event = CallEnded(agent=agent.id, purpose="imported", outcome="ok")
        event.model = reply.model
        if reply.usage is not None:
            event.usage, event.rates = self._priced(reply, reply.usage, self._journal.now)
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


def _body(content: steps.Content, cache_write_1h: int = 0) -> Body:
    data = None
    if content.thinking or content.blocks:
        data = {name: value for name, value in (("thinking", content.thinking), ("blocks", content.blocks)) if value}
    return Body(content.text, "", content.calls, data, {"cache_write_1h": cache_write_1h} if cache_write_1h else None)
