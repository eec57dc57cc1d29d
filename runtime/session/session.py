"""rlmlog as a storage layer: the caller's own agent does the work, and a `Session` keeps the record."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, get_args

from rlmlog.core.errors import InvalidInput, StoreError
from rlmlog.core.events import (
    CallEnded,
    Compacted,
    Custom,
    Event,
    Hydrated,
    LateToolResult,
    MaxDepthSet,
    Message,
    MessageDelivered,
    MessageSent,
    Passivated,
    Role,
    Rule,
    Spawned,
    StatusChanged,
    Tombstone,
    ToolCall,
    ToolOutcome,
    ToolResult,
    UsageAttributed,
    UsageCorrected,
)
from rlmlog.core.ports.provider import Turn
from rlmlog.core.ports.store import Closing, Store
from rlmlog.core.rules import accounting, admission, compaction, endings, lifecycle, messaging
from rlmlog.core.rules.commands import CANCELLED
from rlmlog.core.settings import Settings, changed
from rlmlog.core.state import Agent
from rlmlog.core.text import check_text
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage
from rlmlog.core.vendor_usage import charges_of
from rlmlog.projections.state import Child, MessageBill, Node
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.clock import SYSTEM_CLOCK, Clock
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter
from rlmlog.runtime.session import arguments, opening, steps
from rlmlog.runtime.session.arguments import exact, label
from rlmlog.runtime.session.contexts import latest
from rlmlog.runtime.session.corrections import Bill, corrections
from rlmlog.runtime.session.idempotency import KeyedCommits
from rlmlog.runtime.session.model_calls import CallBlock, CallRules
from rlmlog.runtime.session.opening import Opening
from rlmlog.runtime.session.projection import kind_of

T = TypeVar("T")
_ROLES = get_args(Role)


class BaseSession(Closing):
    """The one writer of a session. An agent is given by its id or its name.

    Each call returns once its commit is durable, and any number may be awaited at once. A call with a `key` is
    recorded once: repeating it, also after a restart, returns what the first call returned.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.id = journal.session
        self._state, self._keyed = journal.state, KeyedCommits(journal)
        self.steps, self._call_rules = steps.Steps(journal), CallRules(journal)
        self._inherited_tools = opening.open_tools(journal.state)

    @classmethod
    def open(
        cls,
        store: Store,
        session: str,
        *,
        labels: Mapping[str, str] | None = None,
        wait: float = 0,
        create: bool = True,
        recover: bool = True,
        clock: Clock = SYSTEM_CLOCK,
        **settings: Any,
    ) -> Opening[Self]:
        """Create the session, or carry it on. `wait` is the seconds to wait for another writer to close it.

        After a crash, tool calls that have no result are answered as unknown, unless `recover` is false.
        """

        async def opener() -> Self:
            return cls(await opening.open_journal(store, session, labels, wait, create, recover, clock, settings))

        return Opening(opener)

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._state.settings.labels)

    async def close(self, *, after_error: bool = False) -> None:
        """Open tool calls wait for the next writer. `after_error`, only those do that already waited for this one."""
        try:
            with suppress(StoreError):
                waiting = opening.suspend(self._state, self._inherited_tools if after_error else None)
                self.journal.stage(self._call_rules.abandoned(), waiting)
        finally:
            await self.journal.close()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.close(after_error=kind is not None)

    async def step(
        self,
        name: str,
        function: Callable[..., Awaitable[T] | T],
        /,
        *args: Any,
        retry: bool = False,
        returns: Any = None,
        agent: str = "root",
        **kwargs: Any,
    ) -> T:
        """Run the function once, and from then on give its recorded result, as its annotation or `returns` types it.

        A step that began and has no result raises `OutcomeUnknown`, unless `retry` says that it may run again.
        """
        load, work = steps.loader_for(function, returns), partial(steps.called, function, args, kwargs)
        result: T = await self.steps.run(agent, label(name, "a step's name"), work, load, retry)
        return result

    def call(self, agent: str = "root", *, model: str | None = None, purpose: str = "turn") -> CallBlock:
        """For `async with`, around a model call of your own. Only a turn's reply enters the context."""
        return CallBlock(self.journal, self._call_rules, agent, model, purpose)

    async def record(
        self,
        agent: str,
        role: Role,
        text: str,
        *,
        usage: Usage | None = None,
        model: str | None = None,
        tool_calls: Sequence[ToolCall] = (),
        data: Any = None,
        key: str | None = None,
    ) -> int:
        """Add a message to the agent's context, and return its seq.

        An assistant message without `usage` makes the totals incomplete; `Usage()` says that it cost nothing.
        """

        def rule() -> Rule:
            speaker = self._state.agent(agent)
            if role not in _ROLES:
                raise InvalidInput(f"role must be one of {', '.join(_ROLES)}, not {role!r:.40}")
            calls = arguments.tool_calls(tool_calls, speaker.open_tools) if tool_calls else ()
            if calls and role != "assistant":
                raise InvalidInput("tool_calls belong on an assistant message")
            message = Message(agent=speaker.id, role=exact(role), body=arguments.body(text, data, calls))
            if calls:
                message.tool_calls = tuple(call.id for call in calls)
            others: Iterable[Event] = ()
            if role == "assistant":
                others = self._meter(message, speaker, UNKNOWN if usage is None else usage, model)
            elif usage is not None:
                raise InvalidInput("only an assistant message has usage: record other spend with spend()")
            if speaker.status != "running" or speaker.passivated:
                yield from lifecycle.take_turn(self._state, speaker)
            yield from others
            yield from accounting.charge(speaker, message)

        if key is not None:
            given = {"text": text, "usage": usage, "tool_calls": tool_calls or (), "data": data}
            model = model if role == "assistant" else None
            return (await self._keyed.once(rule(), key, Message, agent=agent, role=role, model=model, **given)).seq
        # This is the commonest call, so it skips the layers that a key needs.
        last = self.journal.stage(rule())[-1]
        await self.journal.sync()
        return last.of if isinstance(last, UsageAttributed) else last.seq

    async def tool_result(
        self, agent: str, tool_call: str, text: str, *, error: bool = False, data: Any = None, key: str | None = None
    ) -> int:
        def rule() -> Rule:
            caller = self._state.agent(agent)
            is_open = (call := label(tool_call, "tool_call")) in caller.open_tools
            if not is_open and call not in caller.unknown_results:
                raise InvalidInput(f"{caller.name} has no open tool call {tool_call!r}: record it in a message first")
            kind = ToolResult if is_open else LateToolResult
            yield kind(agent=caller.id, tool_call=call, outcome=outcome, body=arguments.body(text, data))

        outcome: ToolOutcome = "error" if error else "ok"
        given = {"agent": agent, "text": text, "tool_call": tool_call, "outcome": outcome, "data": data}
        return (await self._keyed.once(rule(), key, ToolResult, **given)).seq

    async def spend(
        self, agent: str, usage: Usage, *, model: str | None = None, purpose: str = "call", key: str | None = None
    ) -> int:
        """Bill a model call that adds nothing to the context."""

        def rule() -> Rule:
            spender = self._state.agent(agent)
            call = CallEnded(agent=spender.id, purpose=label(purpose, "purpose"), outcome="ok")
            yield from self._meter(call, spender, usage, model)
            # Even a free call is attributed, so that a correction finds the message that it is billed to.
            call.usage = call.usage or NOTHING
            yield from accounting.charge(spender, call)

        return (
            await self._keyed.once(rule(), key, CallEnded, agent=agent, purpose=purpose, usage=usage, model=model)
        ).seq

    async def correct(self, seq: int, usage: Usage, *, key: str | None = None) -> int:
        """Replace the usage of an earlier assistant message or call."""
        if type(seq) is not int:
            raise InvalidInput(f"{seq!r:.40} is not a model call: give the seq that record or spend returned")
        own, *others = charges_of(usage)
        if others:
            raise InvalidInput("this usage has the work of several models, and a correction is for one")
        rule = (await corrections(self.journal, {seq: Bill(own.usage, own.terms)}))[seq]
        return (await self._keyed.once(rule, key, UsageCorrected, of=seq, usage=usage)).seq

    async def spawn(
        self,
        parent: str,
        prompt: str,
        *,
        name: str | None = None,
        model: str | None = None,
        caused_by: int | None = None,
        tool_call: str | None = None,
        key: str | None = None,
    ) -> Child:
        """Admit a child, with its task in its context. It is billed to `caused_by`, or the parent's latest message."""

        def rule() -> Rule:
            state = self._state
            spawner = state.agent(parent)
            yield from admission.admit(
                state,
                spawner,
                exact(prompt),
                {"name": exact(name), "model": exact(model)},
                self.journal.clock.random_hex,
                caused_by=self._turn_of(spawner, caused_by),
                tool_call=None if tool_call is None else label(tool_call, "tool_call"),
            )
            if state.mode != "run":
                yield from messaging.deliver(state, state.agents[spawner.children[-1]])

        events = await self._keyed.commit(rule(), key)
        self._keyed.pick(events, key, MessageSent, text=prompt, kind="task")
        spawned = self._keyed.pick(events, key, Spawned, parent=parent, name=name, model=model, tool_call=tool_call)
        return Child(spawned.agent, spawned.body.name, spawned.model, "running", "active")

    async def send(
        self, sender: str | None, receiver: str, text: str, *, caused_by: int | None = None, key: str | None = None
    ) -> int:
        """Put a message in the receiver's inbox. A `sender` of None is the operator, who reaches every agent."""

        def rule() -> Rule:
            source = None if sender is None else self._state.agent(sender)
            cause = self._turn_of(source, caused_by) if source else None
            yield from messaging.send(self._state, source, self._state.agent(receiver), exact(text), cause)

        return (
            await self._keyed.once(rule(), key, MessageSent, agent=receiver, sender=sender, text=text, kind="message")
        ).seq

    async def receive(self, agent: str, *, key: str | None = None) -> list[Turn]:
        """Move the agent's unread messages and notices into its context, and return them."""
        events = await self._keyed.if_any(self._rule(messaging.deliver, agent), key, MessageDelivered, agent=agent)
        return await self.journal.turns([event.sent for event in events if isinstance(event, MessageDelivered)])

    async def finish(self, agent: str, answer: str | None = None, *, key: str | None = None) -> None:
        """End the agent's run and tell its parent. The answer defaults to its latest assistant message."""
        rule = self._rule(endings.finish, agent, exact(answer))
        await self._keyed.once(rule, key, StatusChanged, agent=agent, text=answer, status="done")

    async def fail(self, agent: str, error: str, *, key: str | None = None) -> None:
        rule = self._rule(endings.fail, agent, exact(error))
        await self._keyed.once(rule, key, StatusChanged, agent=agent, text=error, status="failed")

    async def cancel(self, agent: str, reason: str = CANCELLED, *, key: str | None = None) -> None:
        await self._keyed.if_any(
            self._rule(endings.cancel, agent, exact(reason)), key, StatusChanged, status="cancelled"
        )

    async def delete(self, agent: str, *, key: str | None = None) -> None:
        await self._keyed.if_any(self._rule(endings.delete, agent), key, Tombstone, agent=agent)

    async def compact(self, agent: str, summary: str, *, keep: int = 0, key: str | None = None) -> int:
        """Replace all but the last `keep` entries of the context. More are kept if a call would lose its result."""
        if not check_text(summary, "the summary").strip():
            raise InvalidInput("a compaction needs a summary that is not empty")
        arguments.count(keep, "keep")
        compacted = self._state.agent(agent)
        while True:
            context = list(compacted.context)
            turns = await self.journal.turns(context)
            if compacted.context[: len(context)] == context:
                break
        cut = compaction.safe_cut(turns, len(turns) - keep)
        rule = compaction.compact(self._state, compacted, exact(summary), cut, turns[cut:])
        return (await self._keyed.once(rule, key, Compacted, agent=agent, text=summary)).seq

    async def passivate(self, agent: str, *, key: str | None = None) -> None:
        await self._keyed.if_any(self._rule(lifecycle.passivate, agent, "requested"), key, Passivated, agent=agent)

    async def hydrate(self, agent: str, *, key: str | None = None) -> None:
        await self._keyed.if_any(self._rule(lifecycle.hydrate, agent), key, Hydrated)

    async def set_max_depth(self, max_depth: int, agent: str = "root", *, key: str | None = None) -> None:
        """For this agent and the children that it spawns from now on."""
        changed(Settings(), {"max_depth": arguments.count(max_depth, "max_depth")})
        rule = self._rule(lambda _, one: iter([MaxDepthSet(agent=one.id, max_depth=max_depth)]), agent)
        await self._keyed.once(rule, key, MaxDepthSet, agent=agent, max_depth=max_depth)

    async def emit(self, agent: str, kind: str, data: Any = None, *, text: str = "", key: str | None = None) -> int:
        """Record an event of your own. `data` is JSON-like, a dataclass or a msgspec struct."""

        def rule() -> Rule:
            yield Custom(agent=self._state.agent(agent).id, kind=label(kind, "kind"), body=arguments.body(text, data))

        return (await self._keyed.once(rule(), key, Custom, agent=agent, text=text, kind=kind, data=data)).seq

    async def publish(self, agent: str, event: object, *, key: str | None = None) -> int:
        """Record a dataclass or a msgspec struct under its type's name, for a `Projection` to read back."""
        return await self.emit(agent, kind_of(type(event)), event, key=key)

    async def tree(self) -> Node:
        return await self._durable(self._state.tree)

    async def registry(self, parent: str = "root") -> list[Child]:
        return await self._durable(self._state.registry(parent))

    async def message(self, seq: int) -> MessageBill:
        return await self._durable(self._state.message(seq))

    async def inbox(self, agent: str) -> list[Turn]:
        """The unread messages, left unread."""
        return await self.journal.turns(list(self._state.agent(agent).inbox))

    async def context(self, agent: str, *, last: int | None = None) -> list[Turn]:
        """What the agent's next request holds, or only its `last` entries."""
        return await self.journal.turns(latest(self._state.agent(agent), last))

    def events(self, *, after: int = 0, limit: int | None = None, follow: bool = False) -> AsyncGenerator[Event, None]:
        return reading.events(self.journal.store, self.id, after=after, limit=limit, follow=follow)

    async def _durable(self, answer: T) -> T:
        await self.journal.sync()
        return answer

    def _meter(self, event: Message | CallEnded, agent: Agent, usage: Usage, model: str | None) -> Iterable[Event]:
        """Put the usage on the event, and return the events for other models' work in that call."""
        event.model = agent.model if model is None else label(model, "model")
        (own, *others), now, settings = charges_of(usage), self.journal.now, self._state.settings
        meter(event, own, now, settings)
        if event.usage is NOTHING:
            event.usage = None
        return self._call_rules.further(agent, others, event.model) if others else ()

    def _turn_of(self, agent: Agent, seq: int | None) -> int | None:
        if seq is not None and (type(seq) is not int or seq != agent.last_turn):
            turn = self._state.turns.get(seq) if type(seq) is int else None
            if turn is None or turn.agent != agent.id:
                raise InvalidInput(
                    f"caused_by must be the seq of an assistant message of {agent.name}, not {seq!r:.40}"
                )
        return seq

    def _rule(self, rule: Callable[..., Rule], agent: str, *rest: object) -> Rule:
        """The agent is looked up late, so that a repeated key is answered even if its name has since been reused."""
        yield from rule(self._state, self._state.agent(agent), *rest)
