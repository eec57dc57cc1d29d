"""What holds for the session as a whole: its settings, its pause, and where it came from."""

from rlmlog.core import settings
from rlmlog.core.events import (
    ROOT,
    Configured,
    ContextAttached,
    Imported,
    Paused,
    Resumed,
    SessionStarted,
    SkillsCompiled,
    Titled,
    Unknown,
)
from rlmlog.core.state import Agent
from rlmlog.projections.state import State


def started(state: State, event: SessionStarted) -> None:
    if event.seq != 1:
        raise ValueError("the session is started twice")
    state.mode, state.started_at, state.agents_at_work = event.mode, event.at, 1
    state.agents[ROOT] = Agent(id=ROOT, name=ROOT, status="waiting" if event.mode == "run" else "running", run=1)
    configured(state, event)


def configured(state: State, event: SessionStarted | Configured) -> None:
    state.settings = settings.with_recorded(state.settings, event.body.data or {})
    state.root.model = state.settings.model
    since, labels = getattr(event, "since", None) or event.seq, state.settings.labels
    for key in {**state.label_history, **labels} if "labels" in (event.body.data or ()) else ():
        history = state.label_history.setdefault(key, [])
        while history and history[-1][0] >= since:
            history.pop()
        if labels.get(key) != (history[-1][1] if history else None):
            history.append((since, labels.get(key)))


def skills_compiled(state: State, event: SkillsCompiled) -> None:
    state.skills = event.seq


def context_attached(state: State, event: ContextAttached) -> None:
    state.attached_context = event.seq


def paused(state: State, event: Paused) -> None:
    state.paused = event.cause


def resumed(state: State, event: Resumed) -> None:
    state.paused = None


def imported(state: State, event: Imported) -> None:
    state.last_import, state.fingerprint = event.seq, event.fingerprint


def titled(state: State, event: Titled) -> None:
    state.first_prompt = event.quotes or event.seq


def unknown(state: State, event: Unknown) -> None:
    state.unknown_types[event.type] = state.unknown_types.get(event.type, 0) + 1


FOLDS = {
    SessionStarted: started,
    Configured: configured,
    SkillsCompiled: skills_compiled,
    ContextAttached: context_attached,
    Paused: paused,
    Resumed: resumed,
    Imported: imported,
    Titled: titled,
    Unknown: unknown,
}
