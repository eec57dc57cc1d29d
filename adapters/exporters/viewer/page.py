"""A session as one HTML file that needs no server or network."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.adapters.exporters.viewer.entries import transcripts
from rlmlog.adapters.exporters.viewer.tree_changes import tree_changes
from rlmlog.adapters.presentation.amounts import lower_bound_note
from rlmlog.adapters.presentation.plain_text import one_line, safe
from rlmlog.core import events
from rlmlog.core.errors import InvalidInput
from rlmlog.core.format.lines import NOT_COVERED
from rlmlog.projections.timeline import Timeline, microseconds

# The page's data is one string, and Chromium cannot hold one of 512 MiB.
MAX_PAGE_BYTES = 450 * 2**20
_SCRIPTS = ("model.js", "tree.js", "timeline.js", "transcript.js", "search.js", "main.js")


def export_html(timeline: Timeline) -> bytes:
    # With no "<" in it, the data cannot end its element.
    data = as_json(_data(timeline)).replace(b"<", rb"\u003c")
    if len(data) > MAX_PAGE_BYTES:
        raise InvalidInput(
            f"session {timeline.session} would make a page of {len(data) >> 20:,} MiB, and the limit is "
            f"{MAX_PAGE_BYTES >> 20} MiB: read it with rlmlog replay --agent"
        )
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    frame = Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data="\0")
    return frame.encode().replace(b"\0", data)


def _asset(name: str) -> str:
    return files("rlmlog.adapters.exporters.viewer").joinpath(name).read_text("utf-8")


def _allowed(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


def _data(timeline: Timeline) -> dict[str, object]:
    state = timeline.state
    history, entries = tree_changes(timeline.events), transcripts(timeline)
    agents = [
        {
            "id": agent.id,
            "name": safe(agent.name),
            "parent": agent.parent,
            "depth": agent.depth,
            "model": agent.model and safe(agent.model),
            "history": history[agent.id],
            "entries": entries[agent.id],
            "marks": [mark for event in timeline.by_agent[agent.id] if (mark := _mark(timeline, event))],
        }
        for agent in state.subtree(state.root)
    ]
    return {
        "session": timeline.session,
        "task": one_line(timeline.text(timeline.event(state.first_prompt)), 300) if state.first_prompt else "",
        "mode": state.mode,
        "head": state.head,
        "damage": timeline.damage and {"seq": timeline.damage.seq, "message": safe(str(timeline.damage))},
        "notes": [safe(note) for note in _notes(timeline)],
        "times": [microseconds(event) // 1000 for event in timeline.events],
        "stops": [
            (event.seq, "crash" if isinstance(event, events.Recovered) else "pause")
            for event in timeline.events
            if isinstance(event, events.Recovered | events.Paused)
        ],
        "agents": agents,
    }


def _mark(timeline: Timeline, event: events.Event) -> tuple[object, ...] | None:
    """The seq, the kind, and for some kinds the other agent or the seq at which it began."""
    match event:
        case events.Spawned():
            return event.seq, "spawn", event.parent
        case events.MessageSent() if event.kind != "task":
            return event.seq, "message", event.sender
        case events.Compacted():
            return event.seq, "compaction"
        case events.ToolResult():
            cell = timeline.cell_of[event.seq]
            return event.seq, "cell", (cell.started or cell.turn).seq
    return None


def _notes(timeline: Timeline) -> list[str]:
    state = timeline.state
    erased = sum(event.erased for event in timeline.events)
    gaps = sum(len(agent.gaps) for agent in state.agents.values())
    notes = {
        f"Events with text erased on record: {erased:,}. {NOT_COVERED.capitalize()}.": erased,
        f"Gaps in the record: {gaps:,}.": gaps,
        lower_bound_note(state.total): not state.total.complete,
        f"Spend before event {state.forked_at:,} was inherited from {state.forked_from}.": state.forked_from,
        f"Events of unknown types are kept but not counted: {', '.join(state.unknown_types)}.": state.unknown_types,
        f"{str(state.tail).capitalize()}.": state.tail,
        f"The session is paused ({state.paused}).": state.paused,
    }
    return [note for note, applies in notes.items() if applies]
