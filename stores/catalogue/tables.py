"""The catalogue's tables, for both databases. docs/catalogue.md describes them."""

from collections.abc import Mapping
from typing import NamedTuple, get_args

from msgspec import Struct, structs

from rlmlog.core.ports.catalogue import AgentRow, CallRow, GapRow, LabelRow, QuarterRow, SessionRow, ToolCallRow

VERSION = 2
"""Raise it with any change to the tables, to what fills them or to a summary. The catalogue is then built again."""


class CatalogueTable(NamedTuple):
    name: str
    row: type[Struct]
    key: tuple[str, ...]
    is_replaced: bool
    """Whether each entry holds all of its session's rows."""

    def columns(self, types: Mapping[type, str]) -> str:
        fields = structs.fields(self.row)
        return ", ".join(f"{field.name} {types[(*get_args(field.type), field.type)[0]]}" for field in fields)


TABLES = (
    CatalogueTable("sessions", SessionRow, ("id",), True),
    CatalogueTable("labels", LabelRow, ("session", "key", "since"), True),
    CatalogueTable("gaps", GapRow, ("session", "agent", "seq", "missing"), True),
    CatalogueTable("agents", AgentRow, ("session", "agent"), False),
    CatalogueTable("calls", CallRow, ("session", "seq"), False),
    CatalogueTable("spend", QuarterRow, ("session", "seq"), False),
    CatalogueTable("tool_calls", ToolCallRow, ("session", "seq", "position"), False),
)
INDEXES = {
    "by_start": "sessions (started_at, id)",
    "by_write": "sessions (written, id)",
    "by_stamp": "sessions (id, stamp)",
    "by_origin": "sessions (origin)",
    "by_behind": "sessions (id, stamp) WHERE behind = 1",
    "by_no_stamp": "sessions (id, stamp) WHERE stamp = ''",
    "by_lower_bound": "sessions (id) WHERE complete = 0",
    "by_doubt": "sessions (id) WHERE damage <> '' OR unsettled = 1",
}
"""Each database adds its own for listings, labels and days: PostgreSQL's cannot hold a long text."""
