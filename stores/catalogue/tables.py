"""The catalogue's tables, for both databases. docs/catalogue.md describes them."""

from collections.abc import Mapping
from typing import NamedTuple, get_args

from msgspec import Struct, structs

from rlmlog.core.ports.catalogue import AgentRow, CallRow, GapRow, LabelRow, SessionRow, SpendRow, ToolCallRow

VERSION = 1
"""Raise it with any change to the tables, to what fills them or to a summary. The catalogue is then built again."""


class Table(NamedTuple):
    name: str
    row: type[Struct]
    key: tuple[str, ...]
    is_replaced: bool
    """Whether each entry holds all of its session's rows."""

    def columns(self, types: Mapping[type, str]) -> str:
        fields = structs.fields(self.row)
        return ", ".join(f"{field.name} {types[(*get_args(field.type), field.type)[0]]}" for field in fields)


TABLES = (
    Table("sessions", SessionRow, ("id",), True),
    Table("labels", LabelRow, ("session", "key", "since"), True),
    Table("gaps", GapRow, ("session", "agent", "seq", "missing"), True),
    Table("agents", AgentRow, ("session", "agent"), False),
    Table("calls", CallRow, ("session", "seq"), False),
    Table("spend", SpendRow, ("session", "seq"), False),
    Table("tool_calls", ToolCallRow, ("session", "seq", "position"), False),
)
INDEXES = {
    "by_update": "sessions (updated_at, id)",
    "by_stamp": "sessions (id, stamp)",
    "by_origin": "sessions (origin)",
    "by_behind": "sessions (id) WHERE behind = 1",
    "by_doubt": "sessions (id) WHERE status = 'damaged' OR unsettled = 1",
    "by_label": "labels (key, latest, session)",
}
