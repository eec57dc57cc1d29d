"""All projections in one pass. The live path, replay, the importers and the simulator share it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, cast

from rlmlog.core.events import EVENT_TYPES, Body, Event, Unknown
from rlmlog.projections import approvals, calls, context_tree, inbox, registry, residency, session, transcript
from rlmlog.projections.state import State

_Fold = Callable[[State, Any], None]
_TABLES: tuple[Mapping[Any, Any], ...] = (
    session.FOLDS,
    registry.FOLDS,
    inbox.FOLDS,
    transcript.FOLDS,
    context_tree.FOLDS,
    residency.FOLDS,
    calls.FOLDS,
    approvals.FOLDS,
)
_FOLDS: dict[object, tuple[_Fold, ...]] = {
    kind: tuple(table[kind] for table in _TABLES if kind in table) for kind in (*EVENT_TYPES.values(), Unknown)
}


class BrokenRule(Exception):
    """An event cannot follow the ones before it."""

    def __init__(self, event: Event, cause: Exception) -> None:
        problem = f"it refers to {cause}, which is not there" if isinstance(cause, KeyError) else str(cause)
        super().__init__(f"this {event.type} event breaks the rules: {problem}")
        self.seq = event.seq


def fold(state: State, events: Sequence[Event]) -> None:
    if not events:
        return
    try:
        for event in events:
            for step in _FOLDS[type(event)]:
                step(state, event)
            if event.key is not None:
                state.keys[event.key] = event.seq
    except (LookupError, ValueError, ArithmeticError, AttributeError) as cause:
        raise BrokenRule(event, cause) from cause
    state.seq, state.updated_at = event.seq, event.at


class _WithheldBody:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError("a fold reads its body, which replay will not have: set body_is_folded in its traits")


_WITHHELD = cast(Body, _WithheldBody())


def fold_new(state: State, event: Event) -> None:
    """Fold an event that is being written, from no more than replay will decode of it, so that both agree."""
    body = event.body
    if not event.traits.body_is_folded:
        event.body = _WITHHELD
    try:
        fold(state, (event,))
    finally:
        event.body = body
