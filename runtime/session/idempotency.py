"""Recording a call once. Its key stands on the first event of its commit, and a repeat gets that commit back."""

from collections.abc import Iterable
from typing import TypeVar

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Event, MessageSent, Spawned
from rlmlog.core.text import check_text
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.arguments import exact, label

E = TypeVar("E", bound=Event)


class KeyedCommits:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state

    async def once(
        self,
        rule: Iterable[Event],
        key: str | None,
        event_type: type[E],
        agent: str | None = None,
        text: str | None = None,
        **facts: object,
    ) -> E:
        """`commit`, and then `pick`."""
        return self.pick(await self.commit(rule, key), key, event_type, agent, text, facts)

    async def commit(self, rule: Iterable[Event], key: str | None) -> list[Event]:
        """The rule's events. If the key is on the log, the rule is not run, and these are the first commit's."""
        journal = self._journal
        if key is None or (key := label(key, "key")) not in self._state.keys:
            return await journal.commit(rule, key=key)
        events = [await journal.fetch(self._state.keys[key])]
        while events[-1].more:
            events.append(await journal.fetch(events[-1].seq + 1))
        return events

    def pick(
        self,
        events: list[Event],
        key: str | None,
        event_type: type[E],
        agent: str | None,
        text: str | None,
        facts: dict[str, object],
    ) -> E:
        """The call's own event. With a key it must have this agent, text and facts, or the key was another call's."""
        for event in events:
            if isinstance(event, event_type) and (
                key is None
                or (
                    (agent is None or self._is(event.agent, agent))
                    and (
                        text is None
                        or event.erased
                        or self._journal.secrets.masked(check_text(text, "text")) == event.text
                    )
                    and all(getattr(event, name) == value for name, value in facts.items())
                )
            ):
                return event
        raise _reused(key)

    def pick_spawn(self, events: list[Event], key: str | None, parent: str, prompt: str, name: str | None) -> Spawned:
        self.pick(events, key, MessageSent, None, prompt, {"kind": "task"})
        spawned = self.pick(events, key, Spawned, None, None, {})
        same_name = spawned.erased or name is None or spawned.body.name == str(exact(name)).strip()
        if key is not None and not (same_name and self._is(spawned.parent, parent)):
            raise _reused(key)
        return spawned

    def _is(self, agent: str, reference: str) -> bool:
        return reference in (agent, self._state.agents[agent].name)


def _reused(key: str | None) -> InvalidInput:
    return InvalidInput(f"the key {key!r} was already used for a different call: give each call its own")
