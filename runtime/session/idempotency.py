"""Recording a call once. Its key stands on the first event of its commit, and a repeat gets that commit back."""

import json
from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from rlmlog.core.events import Body, Event, Metered, UsageCorrected
from rlmlog.core.format.lines import map_body
from rlmlog.core.text import check_text, key_reused, map_strings, plain
from rlmlog.core.usage import NOTHING, Usage
from rlmlog.core.vendor_usage import charges_of
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session.arguments import copied, exact, label, tool_calls

E = TypeVar("E", bound=Event)


class KeyedCommits:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._state = journal, journal.state

    async def once(self, rule: Iterable[Event], key: str | None, event_type: type[E], **given: Any) -> E:
        """`commit`, and then `pick`."""
        return self.pick(await self.commit(rule, key), key, event_type, **given)

    async def if_any(self, rule: Iterable[Event], key: str | None, event_type: type[E], **given: Any) -> list[Event]:
        """For a rule that may have nothing to do, which leaves its key unused."""
        if events := await self.commit(rule, key):
            self.pick(events, key, event_type, **given)
        return events

    async def commit(self, rule: Iterable[Event], key: str | None) -> list[Event]:
        """The rule's events. If the key is on the log, the rule is not run, and these are the first commit's."""
        journal = self._journal
        if key is None or (key := label(key, "key")) not in self._state.keys:
            return await journal.commit(rule, key=key)
        events = [await journal.fetch(self._state.keys[key])]
        while events[-1].more:
            events.append(await journal.fetch(events[-1].seq + 1))
        return events

    def pick(self, events: list[Event], key: str | None, event_type: type[E], **given: Any) -> E:
        """The call's own event. With a key it must agree with what the call was `given`, or the key was another's."""
        for event in reversed(events):
            if isinstance(event, event_type) and (key is None or all(self._has(event, *one) for one in given.items())):
                return event
        raise key_reused(key)

    def _has(self, event: Any, name: str, value: Any) -> bool:
        masked = self._journal.secrets.masked_output if event.traits.is_output else self._journal.secrets.masked
        if name in ("agent", "sender", "parent") and None not in (value, getattr(event, name)):
            return self._is(getattr(event, name), value)
        if name == "usage":
            return _is_usage(event, value)
        if name == "data":
            return bool(
                event.erased or _is_same(copied(event.body.data), map_strings(plain(value, keep_bytes=True), masked))
            )
        if name == "tool_calls":
            return bool(
                event.erased or event.body.tool_calls == map_body(Body(tool_calls=tool_calls(value)), masked).tool_calls
            )
        if name == "sender":
            return bool(event.sender == value)
        if value is None:  # It was left to its default.
            return True
        if name in ("text", "name"):
            wanted = masked(check_text(exact(value), name))
            return bool(event.erased or getattr(event.body, name) == (wanted.strip() if name == "name" else wanted))
        return bool(getattr(event, name) == value)

    def _is(self, agent: str, reference: str) -> bool:
        return reference in (agent, self._state.agents[agent].name)


def _is_same(one: Any, other: Any) -> bool:
    """As JSON, in which true is not 1."""
    return json.dumps(one, sort_keys=True, default=repr) == json.dumps(other, sort_keys=True, default=repr)


def _is_usage(event: Metered | UsageCorrected, given: Usage | None) -> bool:
    """The event's has been priced since."""
    recorded = event.usage or NOTHING
    wanted = NOTHING if given is None else charges_of(given)[0].usage
    return replace(recorded, cost_usd=None, complete=True) == replace(wanted, cost_usd=None, complete=True) and (
        given is None or wanted.cost_usd in (None, recorded.cost_usd)
    )
