"""The caller's own event types, and the caller's own folds of the log."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar

import msgspec

from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import Custom, Event
from rlmlog.core.ports.store import Store
from rlmlog.runtime.log import reading

S = TypeVar("S")
T = TypeVar("T")


def kind_of(event_type: type) -> str:
    """What the log calls the type: its `KIND`, so that the class can be renamed, or else its name."""
    return str(getattr(event_type, "KIND", event_type.__name__))


class Projection(Generic[S]):
    """A fold that has reached event `seq`. To carry on later, keep `state` and pass `seq` as `after`."""

    def __init__(self, state: S, *, after: int = 0) -> None:
        self.state, self.seq = state, after
        self._steps: list[tuple[type, Callable[[S, Any, Event], S]]] = []

    def on(self, event_type: type[T]) -> Callable[[Callable[[S, T, Event], S]], Callable[[S, T, Event], S]]:
        """Decorates `step(state, value, event)`, which returns the next state. The type is yours, or an `Event`."""

        def register(step: Callable[[S, T, Event], S]) -> Callable[[S, T, Event], S]:
            self._steps.append((event_type, step))
            return step

        return register

    def apply(self, event: Event) -> S:
        """Fold the next event. One that was already folded is passed over, and so is erased data."""
        if event.seq <= self.seq:
            return self.state
        if event.seq != self.seq + 1:
            raise InvalidInput(f"event {event.seq} does not follow event {self.seq}: read with after={self.seq}")
        state = self.state
        for event_type, step in self._steps:
            if isinstance(event, event_type):
                state = step(state, event, event)
            elif isinstance(event, Custom) and event.kind == kind_of(event_type) and not _blanked(event):
                state = step(state, _value(event, event_type), event)
        self.state, self.seq = state, event.seq
        return state

    async def catch_up(self, store: Store, session: str, *, at: int | None = None) -> S:
        """Fold what follows `seq`, up to event `at` or the end."""
        if at is not None and (type(at) is not int or at < self.seq):
            raise InvalidInput(f"at must be a seq from {self.seq}, where this projection stands, not {at!r:.40}")
        if at != self.seq:
            limit = None if at is None else at - self.seq
            async with aclosing(reading.events(store, session, after=self.seq, limit=limit)) as events:
                async for event in events:
                    self.apply(event)
        return self.state


def _blanked(event: Custom) -> bool:
    return event.erased and event.body.data is None


def _value(event: Custom, event_type: type[T]) -> T:
    try:
        return msgspec.convert(event.body.data, event_type, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"event {event.seq} does not fit {event_type.__name__} ({error}): give new fields a default"
        ) from None
