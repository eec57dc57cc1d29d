"""What the operator can tell a session. A command is data, so that it can travel to the session's host."""

from typing import TypeAlias

from msgspec import Struct

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT, Resumed, Rule
from rlmlog.core.rules import approvals, endings, messaging
from rlmlog.core.state import RuleState
from rlmlog.core.text import check_text

CANCELLED = "cancelled by the operator"


class SendCommand(Struct, frozen=True, tag="send"):
    text: str
    to: str = ROOT

    def rule(self, state: RuleState) -> Rule:
        if not check_text(self.text, "the message").strip():
            raise InvalidInput("the message is empty: say what the agent should do")
        yield from messaging.send(state, None, state.agent(self.to), self.text)


class CancelCommand(Struct, frozen=True, tag="cancel"):
    agent: str = ROOT
    reason: str = CANCELLED

    def rule(self, state: RuleState) -> Rule:
        yield from endings.cancel(state, state.agent(self.agent), self.reason)
        if state.paused and not state.agents_at_work:
            yield Resumed(agent=ROOT)  # Nothing is left to carry on.


class DecideCommand(Struct, frozen=True, tag="decide"):
    request: int
    allow: bool
    by: str
    reason: str = ""

    def rule(self, state: RuleState) -> Rule:
        yield from approvals.decide(state, self.request, self.allow, self.by, self.reason)


Command: TypeAlias = SendCommand | CancelCommand | DecideCommand
