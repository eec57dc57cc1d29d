"""The cells and tool calls that wait for approval, and the cells that have it."""

from rlmlog.core.events import ApprovalDecided, ApprovalRequested, Forked, Redacted
from rlmlog.core.state import OpenApproval
from rlmlog.projections.state import State


def requested(state: State, event: ApprovalRequested) -> None:
    state.approvals[event.seq] = OpenApproval(event.agent, event.tool_call)
    if event.tool_call is not None:
        state.agents[event.agent].open_tools[event.tool_call].approval = event.seq


def decided(state: State, event: ApprovalDecided) -> None:
    asked = state.approvals.pop(event.request)
    tool = state.agents[asked.agent].open_tools.get(asked.tool_call or "")
    if tool is not None and event.outcome != "allowed":
        tool.approval = 0


def voided(state: State, event: Redacted | Forked) -> None:
    """A yes is for one run of that code: not for what an erasure has made of it, nor for a fork's run too."""
    for agent in state.agents.values():
        for tool in agent.open_tools.values():
            if tool.approval not in state.approvals and (isinstance(event, Forked) or tool.turn in event.remains):
                tool.approval = 0


FOLDS = {ApprovalRequested: requested, ApprovalDecided: decided, Redacted: voided, Forked: voided}
