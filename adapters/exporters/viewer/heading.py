"""What the page says of a session as a whole: its verdict, its agents, and what a reader must know before the rest."""

import shlex
from collections.abc import Iterator, Sequence

from rlmlog.adapters.presentation.amounts import counted, lower_bound_note
from rlmlog.adapters.presentation.plain_text import one_line, safe
from rlmlog.core import missing
from rlmlog.core.errors import DamagedLog
from rlmlog.core.events import ROOT
from rlmlog.core.format.lines import NOT_COVERED
from rlmlog.projections.outline import Outline
from rlmlog.projections.state import State
from rlmlog.projections.tree_history import TreeHistory

_MOST_LINKS = 500


def heading(
    store: str,
    session: str,
    state: State,
    outline: Outline,
    history: TreeHistory,
    title: str,
    damage: DamagedLog | None,
) -> dict[str, object]:
    store = safe(shlex.quote(store or "STORE"))
    is_unfinished = bool(state.seq) and missing.UNFINISHED_IMPORT in dict(state.doubt_reasons(state.root)).values()
    return {
        "session": session,
        "store": store,
        "title": one_line(title, 300),
        "labels": {safe(key): safe(value) for key, value in state.settings.labels.items()},
        "mode": state.mode,
        "events": state.seq,
        "outlined": outline.last,
        "hash": state.head,
        "damage": damage
        and {"seq": damage.seq, "message": safe(str(damage)).replace(" --salvage ", f" --store {store} --salvage ")},
        "notes": [
            {"text": safe(text), "events": [*seqs[:_MOST_LINKS]], "count": len(seqs)}
            for text, seqs in (_notes(state, outline, history) if state.seq else ())
        ],
        "agents": [
            (one.id, safe(one.name), one.parent, one.model and safe(one.model)) for one in state.agents.values()
        ],
        # At the end of the log, their figures are lower bounds for a reason that no event gives.
        "doubted": [*state.agents] if damage else [ROOT] * is_unfinished,
    }


def _notes(state: State, outline: Outline, history: TreeHistory) -> Iterator[tuple[str, Sequence[int]]]:
    if gaps := sorted(seq for agent in state.agents.values() for seq in agent.gaps if seq <= state.seq):
        yield f"{counted(len(gaps), 'gap')} in the record:", gaps
    if crashes := [*outline.cut_off]:
        yield f"Recovered from {len(crashes):,} crash{'es' * (len(crashes) > 1)}:", crashes
    if outline.erased:
        yield (
            f"Text was erased on record in {counted(len(outline.erased), 'event')}, and {NOT_COVERED}:",
            outline.erased,
        )
    if not (bill := state.total).complete:
        calls = [seq for seq, is_lacking in history.lacking.items() if is_lacking]
        yield lower_bound_note(bill) + " Those calls:" * bool(calls), calls
    if state.forked_from:
        yield f"Spend before the fork was inherited from {state.forked_from}:", [state.forked_at]
    if state.unknown_types:
        yield f"Events of unknown types are kept but not counted: {', '.join(state.unknown_types)}.", ()
    if state.tail and state.tail.harmless:
        yield f"{str(state.tail).capitalize()}.", ()
    if state.paused:
        yield f"The session is paused ({state.paused}).", ()
