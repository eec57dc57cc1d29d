"""The catalogue port: SQL tables that answer questions about all sessions. They are a cache of the logs.

Any number of processes may bring it up to date at once, and none holds a lock while it reads a log. A write counts only
if the session's `revision` and the catalogue's `generation` are still those that its author saw before reading. Each
erasure starts a new generation, so text that was read before it cannot be written after it. The table `state`
has that `generation`, and `changes`, which rises with each write.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from rlmlog.core.errors import StoreError

if TYPE_CHECKING:
    from rlmlog.core.ports.store import Store

Rows = list[tuple[Any, ...]]


class CatalogueUnavailable(StoreError):
    """It cannot be read or written now. One in memory then gives the same answers."""


class SessionRow(Struct, gc=False):
    id: str
    status: str
    title: str
    started_at: str
    updated_at: str
    events: int
    agents: int
    tokens: int
    cost_usd: float | None
    summary: bytes
    stamp: str
    """The log's stamp before it was read. Empty if it must be read again each time."""
    revision: int
    first_active: str = ""
    last_active: str = ""
    origin: str = ""
    """The hash of its first event, or of its fork. Copies have the same."""
    indexed: int = 0
    """The event up to which its agents, calls and tool calls have rows."""
    indexed_head: str = ""
    behind: int = 1
    """1 while those rows fall short of the log."""
    unsettled: int = 0
    has_text: int = 0
    damage: str = ""
    """Why it cannot be read, or why its last events cannot."""
    complete: int = 0
    folded: str = ""
    """Its id and title without case."""
    labelled: str = ""
    """Its latest labels, and in `models` those of its calls, a line each. A listing then needs no join."""
    models: str = ""
    written: int = 0
    """The catalogue's `changes` once this was written. The catalogue sets it."""


class LabelRow(Struct, gc=False):
    session: str
    key: str
    since: int
    value: str | None
    latest: int


class GapRow(Struct, gc=False):
    """Spend that is unknown, and that may be of any time from `first_epoch` to `epoch`.

    `mark` is `missing` with a count of 0, for the other days that it may be of.
    """

    session: str
    seq: int
    agent: str
    model: str | None
    first_epoch: int
    epoch: int
    missing: str
    mark: str | None


class AgentRow(Struct, gc=False):
    session: str
    agent: str
    seq: int
    name: str
    parent: str | None


class QuarterRow(Struct, gc=False):
    """The calls of one agent, model, set of labels and quarter of an hour, the first of which is `seq`.

    SQLite has no decimals, so the cost is whole `nanodollars` plus `rest`, a decimal for what does not fit those.
    `missing` is a JSON object of counts by reason.
    """

    session: str
    seq: int
    agent: str
    model: str | None
    epoch: int
    input: int
    output: int
    cache_read: int
    cache_write: int
    nanodollars: int
    rest: str | None
    missing: str | None


class CallRow(QuarterRow, gc=False):
    at: str
    purpose: str
    cost_usd: str | None


class ToolCallRow(Struct, gc=False):
    session: str
    seq: int
    position: int
    agent: str
    at: str
    id: str
    name: str
    outcome: str | None = None
    result_seq: int | None = None
    result_bytes: int | None = None


class CatalogueEntry(Struct, gc=False):
    """What to write of one session. Its labels and gaps are replaced; the other rows are added."""

    was: int | None
    """The revision that this replaces."""
    sessions: list[SessionRow]
    labels: list[LabelRow] = []
    gaps: list[GapRow] = []
    from_start: bool = False
    """Its earlier rows of the following tables go."""
    agents: list[AgentRow] = []
    calls: list[CallRow] = []
    spend: list[QuarterRow] = []
    tool_calls: list[ToolCallRow] = []


class Staleness(NamedTuple):
    generation: int
    stamps: Mapping[str, str | None]
    """Of each session whose rows may be out of date. None for one that is gone."""
    sessions: int
    """How many the store has, or 0 if few are stale."""
    overall: str = ""
    """A stamp of the whole store, to be noted once those sessions are written."""


class Catalogue(ABC):
    """Failures are raised as `CatalogueUnavailable`."""

    location: str
    join_lines: str
    """The SQL aggregate that joins the values of column `{}` with line ends."""
    position: str
    """The SQL function that says where one text has another, or 0."""

    @abstractmethod
    async def stale(self, store: "Store", *, calls: bool, create: bool) -> Staleness:
        """With `calls`, also those that are `behind`. Without `create`, a small store need not get a catalogue."""

    @abstractmethod
    async def query(self, statement: str, *arguments: object) -> Rows:
        """`@.` goes before each table's name, and the arguments are `$1`, `$2`, ..."""

    @abstractmethod
    async def write(self, generation: int, entries: Sequence[CatalogueEntry]) -> list[str]:
        """Returns the sessions that were not written, as someone else came first."""

    @abstractmethod
    async def forget(self, sessions: Sequence[str]) -> None:
        """Delete their rows and start a new generation. `Store.purge` then removes what the storage keeps of them."""

    async def note(self, generation: int, overall: str) -> None:
        """While the store has this stamp, no session's need be compared."""
        return

    def seed(self) -> str | None:
        """An SQLite file that a catalogue in memory can start from."""
        return None
