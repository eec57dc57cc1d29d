"""Each agent's unread mail."""

from rlmlog.core.events import MessageDelivered, MessageSent, MessageUndeliverable
from rlmlog.core.state import Mail
from rlmlog.projections.state import State


def sent(state: State, event: MessageSent) -> None:
    state.agents[event.agent].inbox[event.seq] = Mail(event.kind, event.relation, event.sender)
    if event.kind == "message" and event.relation == "child":
        state.agents[event.sender or ""].replied = True
    elif event.kind == "task" and state.mode == "run":
        state.agents[event.agent].task = event.seq
    if state.first_prompt is None and event.sender is None:
        state.first_prompt = event.seq


def settled(state: State, event: MessageDelivered | MessageUndeliverable) -> None:
    del state.agents[event.agent].inbox[event.sent]


FOLDS = {MessageSent: sent, MessageDelivered: settled, MessageUndeliverable: settled}
