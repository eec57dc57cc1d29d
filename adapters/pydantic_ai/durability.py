"""Each model request, tool call and other unit of a run is a step of the session.

A step is named by where it stands in its run, not by when it started, so units that run at once keep their results.
"""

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
from rlmlog.adapters.pydantic_ai.messages import reply_of, turns_of
from rlmlog.adapters.recording.session import Session
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT
from rlmlog.core.text import MAX_LABEL, check_label
from rlmlog.runtime.session.model_calls import CallBlock

Deps = TypeVar("Deps")


@dataclass
class _Scope:
    """A `durable` block, or a unit in it. What a unit does inside cannot shift the names of those after it."""

    session: Session
    agent: str
    name: str
    retry: bool
    is_nested: bool = False
    runs: dict[object, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def step_name(self, unit: str, context: RunContext[Any] | None) -> str:
        if context is not None:
            unit = f"{self.runs.setdefault(context.run_id, len(self.runs))}.{context.run_step}/{unit}"
            unit += f"@{context.tool_call_id}" if context.tool_call_id else ""
        self.counts[unit] += 1
        name = f"{self.name}/{unit}#{self.counts[unit]}"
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
            token = _scope.set(_Scope(session, scope.agent, step, scope.retry, is_nested=True))
            try:
                if not isinstance(operation_id, ModelRequestId | ModelCompactMessagesId) or context is None:
                    return await body()
                # An agent that a tool runs is billed here too, but its turns are no part of this conversation.
                is_a_turn = isinstance(operation_id, ModelRequestId) and not scope.is_nested
                purpose = "turn" if is_a_turn else as_label(self._agent_name if scope.is_nested else "compaction")
                call.append(session.call(scope.agent, model=_model_name(context), purpose=purpose))
                return await _ask(session, step, call[0], body, cache_key if is_a_turn else ())
            finally:
                _scope.reset(token)

        may_repeat = scope.retry or not isinstance(operation_id, ToolsetCallToolId)
        result = await session.steps.run(
            scope.agent, step, work, lambda data: data, may_repeat, lambda error: call[0].ending(error) if call else ()
        )
        record_durable_unit(executed=has_run)
        return result


async def _ask(
    session: Session, step: str, call: CallBlock, body: Callable[[], Awaitable[object]], request: tuple[Any, ...]
) -> object:
    """`request` is the model's id, the messages and the settings. The call's end is committed with the step's."""
    recording = session.recording()
    await recording.load()
    await call.start(lambda agent: recording.tell(agent, turns_of(request[1])) if request else (), step)
    with call.current():
        payload = await body()
    call.replied, call.served_by = reply_of(payload, request[2] if request else None)
    return payload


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
        if scope := _scope.get():  # Runs that are gathered begin in a fixed order, though their units may not.
            scope.runs.setdefault(ctx.run_id, len(scope.runs))
        await super().before_run(ctx)

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend(self)
