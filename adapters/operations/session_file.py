"""A session as one HTML file that needs no server or network. It holds every answer that the page may ask for."""

from collections import defaultdict

from msgspec import Raw

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.adapters.exporters.viewer.findings import findings
from rlmlog.adapters.exporters.viewer.page import ASSETS, session_page
from rlmlog.adapters.operations.explaining import explain_up_to
from rlmlog.adapters.operations.viewing import SessionView
from rlmlog.core.errors import DamagedLog, InvalidInput, StoreError
from rlmlog.core.ports.store import Store
from rlmlog.projections.state import State
from rlmlog.stores.threads import in_thread

# The page's data is one string, and Chromium cannot hold one of 512 MiB.
MAX_PAGE_BYTES = 450 * 2**20
_ROWS_AT_A_TIME = 500


async def export_html(store: Store, session: str) -> tuple[bytes, State, DamagedLog | None]:
    """The page, and the state that it shows. Of a damaged log it has the events before the damage, if any."""
    view = SessionView(store, session)
    await view.advance()
    data: dict[str, object] = {"heading": await view.heading()}
    if last := view.state.seq:
        places = {agent: place for place, agent in enumerate(view.state.agents)}
        data |= {
            "entries": await _transcripts(view),
            "owners": [places[view.outline.agent_of(seq)] for seq in range(1, last + 1)],
            "figures": [Raw(agent.as_json()) for agent in view.history.agents.values()],
            "lanes": view.lanes(view.state.agents),
            "findings": findings(await explain_up_to(store, session, last, view.damage)),
        }
    if await view.is_outdated():
        raise StoreError(f"session {session} was erased in or rewritten while it was being read: run this again")
    page = await in_thread(lambda: session_page([ASSETS / "file_source.js"], data), abandon=True)
    _check_size(session, len(page))
    return page, view.state, view.damage


async def _transcripts(view: SessionView) -> list[list[Raw]]:
    rows = sorted((seq, agent) for agent, seqs in view.outline.rows.items() for seq in seqs)
    written: defaultdict[str, list[Raw]] = defaultdict(list)
    size = 0
    for first in range(0, len(rows), _ROWS_AT_A_TIME):
        some = [(agent, seq) for seq, agent in rows[first : first + _ROWS_AT_A_TIME]]
        for (agent, _), entry in zip(some, await view.worded(some), strict=True):
            entry.parts = [] if entry.repeats else entry.parts
            written[agent].append(Raw(encoded := as_json(entry)))
            size += len(encoded)
        _check_size(view.session, size)
    return [written[agent] for agent in view.state.agents]


def _check_size(session: str, size: int) -> None:
    if size > MAX_PAGE_BYTES:
        raise InvalidInput(
            f"session {session} would make a page of more than {MAX_PAGE_BYTES >> 20} MiB: open it with rlmlog serve"
        )
