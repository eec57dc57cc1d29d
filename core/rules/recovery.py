"""Closing what a dead writer left open. Nothing that may have had effects is run again."""

from rlmlog.core import prompts
from rlmlog.core.events import ROOT, Body, CallEnded, McpReturned, Recovered, Rule, ToolResult
from rlmlog.core.rules import approvals
from rlmlog.core.rules.accounting import charge
from rlmlog.core.state import Agent, OpenTool, RuleState
from rlmlog.core.usage import CUT_OFF, Usage


def recover(state: RuleState) -> Rule:
    """Yields nothing if nothing is open, so recovering twice adds nothing."""
    asked_by_cells = [seq for seq, asked in state.approvals.items() if asked.tool_call is None]
    if state.calls or state.mcp_calls or asked_by_cells or _interrupted_cells(state):
        yield Recovered(agent=ROOT)
    yield from approvals.withdraw(state, asked_by_cells)
    for seq in list(state.calls):
        yield from interrupt_call(state, seq, CUT_OFF)
    for seq, caller in list(state.mcp_calls.items()):
        yield McpReturned(agent=caller, call=seq, outcome="unknown")
    yield from close_cells(state)


def interrupt_call(state: RuleState, seq: int, usage: Usage) -> Rule:
    """End a model call whose reply will never come."""
    call = state.calls[seq]
    ended = CallEnded(
        agent=call.agent, call=seq, model=call.model, purpose=call.purpose, outcome="interrupted", usage=usage
    )
    yield from charge(state.agents[call.agent], ended)


def close_cells(state: RuleState) -> Rule:
    for agent, tool_call, tool in _interrupted_cells(state):
        report = _report(state, tool) + (f"\n{prompts.replies_kept(len(agent.replies))}" if agent.replies else "")
        yield ToolResult(agent=agent.id, tool_call=tool_call, outcome="unknown", body=Body(report))


def _interrupted_cells(state: RuleState) -> list[tuple[Agent, str, OpenTool]]:
    # A cell that rlmlog never started is safe to run. Of a caller's own tool call it cannot know that, unless
    # the caller closed the session in good order and so left the agent waiting.
    return [
        (agent, tool_call, tool)
        for agent in state.agents.values()
        for tool_call, tool in agent.open_tools.items()
        if tool.started or (state.mode == "embedded" and agent.status != "waiting")
    ]


def _report(state: RuleState, tool: OpenTool) -> str:
    def listed(ids: list[str]) -> str:
        return ", ".join(f"{state.agents[id].name} ({id})" for id in ids) or "none"

    lines = ["outcome unknown: the host stopped during this call. It was not run again, and it may have had effects."]
    if tool.started:
        lines.append("The kernel was stopped, so variables may be lost.")
        lines.append(f"Children that it admitted, which carry on: {listed(tool.spawned)}.")
        lines.append(f"Messages that it sent, by receiver: {listed(tool.messaged)}.")
    return "\n".join(lines)
