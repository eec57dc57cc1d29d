"""Each model request, tool call and other unit of a run is a step of the session.

A step is named by where it stands in its run, not by when it started, so units that run at once keep their results.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, TypeVar

from pydantic_ai import RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationBackend,
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelCompactMessagesId,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    record_durable_unit,
    replay_scope,
)

from rlmlog.adapters.frameworks.transcript import as_label
from rlmlog.adapters.pydantic_ai.messages import prompt_text, reply_of, turns_of
from rlmlog.adapters.pydantic_ai.requests import ToolRequest, bill_as_sent
from rlmlog.adapters.recording import tap
from rlmlog.adapters.recording.session import Session
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT
from rlmlog.core.text import MAX_LABEL, check_label, map_strings
from rlmlog.runtime.session.model_calls import CallBlock
from rlmlog.runtime.session.steps import as_recorded

Deps = TypeVar("Deps")


@dataclass
class _Scope:
    """A `durable` block, or a unit in it. What a unit does inside cannot shift the names of those after it."""

    session: Session
    agent: str
    name: str
    retry: bool
    is_nested: bool = False
    exchanges: list[tap.Exchange] | None = None
    """Those of the model request that this is."""
    runs: dict[object, int] = field(default_factory=dict)
    recorded_runs: dict[int, object] = field(default_factory=dict)
    numbering: asyncio.Lock = field(default_factory=asyncio.Lock)
    since: int = field(default_factory=time.monotonic_ns)
    counts: Counter[str] = field(default_factory=Counter)

    def step_name(self, unit: str, context: RunContext[Any] | None) -> str:
        if context is not None:
            unit = f"{self.runs.get(context.run_id, 0)}.{context.run_step}/{unit}"
            unit += f"@{context.tool_call_id}" if context.tool_call_id else ""
        self.counts[unit] += 1
        return self._named(f"{unit}#{self.counts[unit]}")

    async def number_run(self, id: object, task: list[Any]) -> None:
        """A run carries on the first recorded one with its task, so runs may be left out or begin in any order."""

        async def new() -> object:
            return task

        wanted = map_strings(task, self.session.journal.secrets.masked)
        async with self.numbering:
            taken = set(self.runs.values())
            for number in itertools.count(1):
                if number not in self.recorded_runs:
                    name = self._named(f"run#{number}")
                    self.recorded_runs[number] = await self.session.steps.run(self.agent, name, new, as_recorded, True)
                if number not in taken and self.recorded_runs[number] == wanted:
                    self.runs[id] = number
                    return

    def _named(self, unit: str) -> str:
        name = f"{self.name}/{unit}"
        fits = len(name) <= MAX_LABEL and name.isprintable()
        return name if fits else f"{as_label(name, 200)}={sha256(ascii(name).encode()).hexdigest()[:32]}"


_scope: ContextVar[_Scope | None] = ContextVar("rlmlog durable", default=None)


@contextmanager
def durable(session: Session, name: str, *, agent: str = ROOT, retry: bool = False) -> Iterator[None]:
    """Runs in this block are recorded under `name`. Enter it again with that name, and they carry on where they were.

    A tool call that began and has no result raises `OutcomeUnknown`, unless `retry` says that it may run again.
    """
    if not isinstance(session, Session):
        raise InvalidInput(f"durable takes an open rlmlog.Session, not {session!r:.60}")
    token = _scope.set(_Scope(session, session.journal.state.agent(agent).id, check_label(name, "name"), retry))
    try:
        with replay_scope():
            yield
    finally:
        _scope.reset(token)


class _Backend(JournalCallableOperationBackend[None]):
    def __init__(self, durability: "Durability[Any]") -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=durability.name, default_model_id=durability.default_model_id, config=config)
        self._agent_name = durability.name

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        if (scope := _scope.get()) is None:
            return await body()
        session, context = scope.session, next((one for one in cache_key if isinstance(one, RunContext)), None)
        step, call, has_run = scope.step_name(name, context), list[CallBlock](), False

        async def work() -> object:
            nonlocal has_run
            has_run = True
            token = _scope.set(unit := _Scope(session, scope.agent, step, scope.retry, is_nested=True))
            try:
                if not isinstance(operation_id, ModelRequestId | ModelCompactMessagesId) or context is None:
                    return await body()
                # An agent that a tool runs is billed here too, but its turns are no part of this conversation.
                is_a_turn = isinstance(operation_id, ModelRequestId) and not scope.is_nested
                purpose = "turn" if is_a_turn else as_label(self._agent_name if scope.is_nested else "compaction")
                call.append(session.call(scope.agent, model=_model_name(context), purpose=purpose))
                return await _ask(unit, call[0], body, cache_key if is_a_turn else ())
            finally:
                _scope.reset(token)

        may_repeat = scope.retry or not isinstance(operation_id, ToolsetCallToolId)
        result = await session.steps.run(
            scope.agent, step, work, as_recorded, may_repeat, lambda error: call[0].ending(error) if call else ()
        )
        record_durable_unit(executed=has_run)
        return result


async def _ask(
    unit: _Scope, call: CallBlock, body: Callable[[], Awaitable[object]], request: tuple[Any, ...]
) -> object:
    """`request` is the model's id, the messages and the settings. The call's end is committed with the step's."""
    recording, unit.exchanges = unit.session.recording(), []
    await recording.load()
    await call.start(lambda agent: recording.tell(agent, turns_of(request[1])) if request else (), unit.name)
    try:
        with call.current():
            payload = await body()
        call.replied, call.served_by = reply_of(payload, request[2] if request else None)
    finally:
        bill_as_sent(call, unit.exchanges, unit.session.journal.state.settings)
    return payload


def _watch() -> tap.Watch | None:
    if (scope := _scope.get()) is None:
        return None
    return (
        ToolRequest(scope.session, scope.agent, scope.since)
        if scope.exchanges is None
        else tap.PartOfACall(scope.exchanges, scope.since)
    )


tap.install(_watch)


def _model_name(context: RunContext[Any]) -> str:
    return as_label(f"{context.model.system}/{context.model.model_name}")


class Durability(BaseDurabilityCapability[Deps]):
    """Put it last in an agent's `capabilities`. Outside a `durable` block it does nothing."""

    engine_spec = DurabilityEngineSpec(
        engine_name="rlmlog", durable_unit_noun="step", durable_container_noun="durable block", codec=JSON_CODEC
    )

    @property
    def in_durable_context(self) -> bool:
        return _scope.get() is not None

    async def before_run(self, ctx: RunContext[Deps]) -> None:
        if scope := _scope.get():
            await scope.number_run(ctx.run_id, [self.name, prompt_text(ctx.prompt), len(ctx.messages)])
        await super().before_run(ctx)

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend(self)
