"""A model call's start and end, written to its thread from whichever thread or event loop makes the call."""

import asyncio
import threading
import time
from collections.abc import Coroutine
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.pool import Pool
from rlmlog.adapters.langgraph.charges import Charges
from rlmlog.adapters.langgraph.messages_recorder import MessageRecorder
from rlmlog.adapters.langgraph.runs import GraphRun, GraphRuns
from rlmlog.adapters.langgraph.thread import Thread
from rlmlog.core.events import NO_BODY, ROOT, Body, CallEnded, CallOutcome, ModelCalled, Rule
from rlmlog.core.rules import accounting
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.pricing.costs import meter
from rlmlog.runtime.session import blocking

_STALLED_SECONDS = 0.5
PendingWrite = futures.Future[None]


@dataclass
class ModelCall:
    thread: str
    namespace: str
    run: GraphRun
    model: str | None
    purpose: str
    seq: int | None = None
    started: PendingWrite = field(init=False)


class CallRecorder:
    """One for each checkpointer. A write goes on even if its caller is cancelled or cannot wait for it."""

    def __init__(self, pool: Pool[Thread], *, with_text: bool) -> None:
        self.runs, self.with_text = GraphRuns(), with_text
        self.is_closed = False
        self._pool = pool
        self._pending: dict[str, set[PendingWrite]] = {}
        self._lock = threading.RLock()
        self._pinged_at: float | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._pool.loop

    def start(self, call: ModelCall) -> PendingWrite:
        def rule(thread: Thread, journal: Journal) -> Rule:
            recorder = MessageRecorder(thread, journal, call.run)
            agent = yield from recorder.agent(call.namespace)
            is_late = agent.status == "done" and not call.run.graphs  # From a task that a node left behind.
            yield from transcript.work(journal, agent)
            yield (called := ModelCalled(agent=agent.id, model=call.model or "unnamed", purpose=call.purpose))
            call.seq = called.seq
            if is_late:
                yield from transcript.finish(journal, agent)
            yield from recorder.noted()

        call.started = self._submit(call.thread, self._pool.write(call.thread, rule))
        return call.started

    def end(
        self, call: ModelCall, outcome: CallOutcome, charges: Charges, model: str | None, body: Body
    ) -> PendingWrite:
        def rule(thread: Thread, journal: Journal) -> Rule:
            recorder = MessageRecorder(thread, journal, call.run)
            agent = yield from recorder.agent(call.namespace)
            # Meanwhile the session may have been recovered, or deleted.
            opened = journal.state.calls.get(call.seq or 0)
            seq = call.seq if opened and opened.agent == agent.id else None
            ended = CallEnded(agent=agent.id, call=seq, model=model, purpose=call.purpose, outcome=outcome)
            ended.body = body if body.text or body.data else NO_BODY
            meter(ended, charges[0], journal.now, journal.state.settings)
            if model is not None and agent.id == ROOT and agent.model is None:
                yield from journal.begin("embedded", {"model": model})
            yield from accounting.charge(agent, ended)
            for other in charges[1:]:
                yield from transcript.bill(journal, agent, other, other.model or model)
            yield from recorder.noted()

        async def write() -> None:
            if not call.started.done():
                await _all_of([call.started])
            await self._pool.write(call.thread, rule)

        return self._submit(call.thread, write())

    def wait(self, write: PendingWrite) -> None:
        """Block until it is done, unless the loop that must do it is blocked too, perhaps on this very thread."""
        if self.loop is not blocking.background_loop():
            while not write.done():
                if self._is_stalled():
                    return
                futures.wait([write], _STALLED_SECONDS / 4)
        write.result()

    async def settle(self, thread: str | None = None) -> None:
        """Wait for the writes that are under way, to one thread or to all."""
        with self._lock:
            groups = list(self._pending.values()) if thread is None else [self._pending.get(thread, set())]
            writes = [write for group in groups for write in list(group)]
        if writes:
            await _all_of(writes)

    def _is_stalled(self) -> bool:
        if (pinged_at := self._pinged_at) is None:
            self._pinged_at = time.monotonic()
            self.loop.call_soon_threadsafe(setattr, self, "_pinged_at", None)
        return pinged_at is not None and time.monotonic() - pinged_at > _STALLED_SECONDS

    def _submit(self, thread: str, work: Coroutine[Any, Any, None]) -> PendingWrite:
        def forget(write: PendingWrite) -> None:
            with self._lock:
                self._pending[thread].discard(write)
                if not self._pending[thread]:
                    del self._pending[thread]

        write = asyncio.run_coroutine_threadsafe(work, self.loop)
        with self._lock:
            self._pending.setdefault(thread, set()).add(write)
        write.add_done_callback(forget)
        return write


async def _all_of(writes: list[PendingWrite]) -> None:
    """Their errors are for those who began them."""
    await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, writes), return_exceptions=True))
