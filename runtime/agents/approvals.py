"""Holding a cell or a tool call back until the log has a decision on it."""

import asyncio
import contextlib
from typing import Any

from rlmlog.core.errors import NotAllowed, StoreError
from rlmlog.core.events import ApprovalDecided, ApprovalRequested, Body, Event, Paused
from rlmlog.core.ports.kernels import off_the_clock
from rlmlog.core.rules import approvals
from rlmlog.core.state import Agent
from rlmlog.runtime.log.journal import Journal


async def cell_may_run(journal: Journal, agent: Agent, tool_call: str) -> bool:
    """False if it was denied, and so has its result, or if the session has paused. Its request then stays."""
    state, tool = journal.state, agent.open_tools[tool_call]
    if not state.settings.approve:
        journal.stage(approvals.withdraw(state, [tool.approval]))
        return True
    if not tool.approval:
        journal.stage([ApprovalRequested(agent=agent.id, tool_call=tool_call)])
    if tool.approval in state.approvals and not state.paused:
        await _decision(journal, tool.approval, until_pause=True)
    await journal.sync()
    return bool(tool.approval) and tool.approval not in state.approvals and not state.paused


async def require_approval(journal: Journal, agent: Agent, tool: str, arguments: Any) -> int:
    """For a call that a cell makes. Returns the seq of the request that was allowed."""
    (request,) = journal.stage([ApprovalRequested(agent=agent.id, body=Body(name=tool, data=arguments))])
    try:
        with off_the_clock.get()():
            decided = await _decision(journal, request.seq, until_pause=False)
    finally:
        with contextlib.suppress(StoreError):
            journal.stage(approvals.withdraw(journal.state, [request.seq]))
    if decided is None or decided.outcome == "withdrawn":
        raise NotAllowed(f"{tool} was not called: your run ended before the operator had answered")
    if decided.outcome == "denied":
        raise NotAllowed(f"{tool} was not called: {approvals.denial(decided.text)}")
    return request.seq


async def _decision(journal: Journal, request: int, *, until_pause: bool) -> ApprovalDecided | None:
    """Once it is durable. None after a pause, or a failure of the journal."""
    ended: asyncio.Future[ApprovalDecided | None] = asyncio.get_running_loop().create_future()

    def listener(events: list[Event]) -> None:
        found = next((one for one in events if isinstance(one, ApprovalDecided) and one.request == request), None)
        has_paused = until_pause and any(isinstance(event, Paused) for event in events)
        if (found or has_paused or not events) and not ended.done():
            ended.set_result(found)

    journal.listeners.append(listener)
    try:
        return await ended
    finally:
        journal.listeners.remove(listener)
