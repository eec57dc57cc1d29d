"""Running rules and folds as the journal does, with no store and no event loop."""

import pytest

from rlmlog.core import events as e
from rlmlog.core.settings import Settings, as_data, changed
from rlmlog.projections.fold import fold_new
from rlmlog.projections.state import State

WORKING = ["queued", "running", "waiting"]
ENDED = ["done", "failed", "cancelled", "unknown"]
STATUSES = [*WORKING, *ENDED, "deleted"]


class Log:
    """A started session. Its helpers add bare events, so no rule has a part in the setup of a test."""

    def __init__(self, mode="embedded", **settings):
        self.state = State()
        self.add(e.SessionStarted, format=1, mode=mode, body=e.Body(data=as_data(changed(Settings(), settings))))
        self.root = self.state.agents["root"]

    def stage(self, rule):
        """Number and fold each event before the rule goes on."""
        events = []
        for event in rule:
            event.seq, event.at = self.state.seq + 1, event.at or "2027-01-31T14:30:00.000000Z"
            fold_new(self.state, event)
            events.append(event)
        return events

    def run(self, rule, *arguments, **options):
        return self.stage(rule(self.state, *arguments, **options))

    def refuses(self, error, rule, *arguments, match=None, **options):
        seq = self.state.seq
        with pytest.raises(error, match=match):
            self.run(rule, *arguments, **options)
        assert self.state.seq == seq, "the refusal came after an event"

    def add(self, event_type, agent="root", **fields):
        return self.stage([event_type(agent=agent, **fields)])[0].seq

    def child(self, id, status="running", parent="root", **fields):
        """Its name is its id in capitals."""
        self.add(e.Spawned, id, parent=parent, body=e.Body(name=id.upper()), **fields)
        return self.move(id, status)

    def move(self, id, status):
        """Take a working agent to the status."""
        agent = self.state.agents[id]
        if status == "deleted":
            self.add(e.StatusChanged, id, status="done")
            self.add(e.Tombstone, id)
        elif status != agent.status:
            if status == "waiting":
                self.move(id, "running")
            self.add(e.StatusChanged, id, status=status)
        return agent

    def say(self, agent="root", **fields):
        return self.add(e.Message, agent, role="assistant", **fields)

    def mail(self, receiver, sender=None, relation="operator", kind="message"):
        return self.add(e.MessageSent, receiver, id="m", kind=kind, relation=relation, sender=sender)


def told(events):
    """Each event as its agent and a word: the new status, `<` and the kind of mail, or else the type."""
    words = {"status_changed": "{0.status}", "message_sent": "<{0.kind}"}
    return [f"{event.agent} {words.get(event.type, event.type).format(event)}" for event in events]
