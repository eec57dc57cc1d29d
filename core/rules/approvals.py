"""Approvals. Each request ends in exactly one decision, and nothing that was asked about starts without a yes.

A cell's request outlasts its host, as the cell has not begun. A tool call's request ends with the cell that made it.
"""

from collections.abc import Iterable

from rlmlog.core.errors import InvalidInput, NotAllowed
from rlmlog.core.events import ApprovalDecided, Body, Rule, ToolResult
from rlmlog.core.state import RuleState
from rlmlog.core.text import check_label, check_text


def decide(state: RuleState, request: int, allow: bool, by: str, reason: str) -> Rule:
    if type(request) is not int or type(allow) is not bool:
        raise InvalidInput("a decision takes the seq of a request, and True or False")
    body = Body(check_text(reason, "the reason"), check_label(by, "by"))
    if (asked := state.approvals.get(request)) is None:
        waiting = ", ".join(map(str, list(state.approvals)[:20]))
        others = f"these do: {waiting}" if waiting else "nothing does"
        raise NotAllowed(f"event {request} does not wait for approval, and may have been decided already; {others}")
    yield ApprovalDecided(agent=asked.agent, request=request, outcome="allowed" if allow else "denied", body=body)
    if not allow and asked.tool_call is not None:
        text = f"Not run: {denial(reason)}"
        yield ToolResult(agent=asked.agent, tool_call=asked.tool_call, outcome="error", body=Body(text))


def denial(reason: str) -> str:
    """What the model is told."""
    return "the operator did not allow it" + (f": {reason}" if reason.strip() else ". Do not try it in another way.")


def withdraw(state: RuleState, requests: Iterable[int]) -> Rule:
    """Those of the requests that still wait."""
    for request in list(requests):
        if asked := state.approvals.get(request):
            yield ApprovalDecided(agent=asked.agent, request=request, outcome="withdrawn")
