"""A framework's conversation as a session of the log."""

import re
from hashlib import sha256
from typing import Any, ClassVar

from rlmlog.adapters.frameworks.data_shapes import FrameworkData
from rlmlog.core.events import ROOT, Body, Custom, Event, Message, ToolResult
from rlmlog.core.text import is_session_id
from rlmlog.projections.transcript import text_of

_DERIVED = re.compile(r".*=[0-9a-f]{32}")
# Below this length a reference saves nothing.
SHARED_TEXT = 24


def session_id(name: str) -> str:
    """The name itself if it can be an id. Capitals cannot: two names must not meet on a case-blind file system."""
    if is_session_id(name) and name == name.lower() and not _DERIVED.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]).lstrip("-") or "_"
    return f"{readable}={sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}"


class View:
    """What an adapter folds from one session. `FRAMEWORK` names and describes its own events."""

    FRAMEWORK: ClassVar[FrameworkData]

    def __init__(self) -> None:
        self.seq, self.head = 0, ""
        self.name: str | None = None
        """None unless the session is one of this framework's."""
        self.size = 0
        self.texts: dict[int, str] = {}
        """The transcript's texts. The framework's own data refers to these, so that each is stored once."""
        self.seqs: dict[str, int] = {}

    @classmethod
    def event(cls, kind: str, data: Any = None, text: str = "") -> Custom:
        return Custom(agent=ROOT, kind=f"{cls.FRAMEWORK.name}.{kind}", body=Body(text, data=data))

    def apply(self, event: Event) -> None:
        self.seq = event.seq
        self.size += 200
        if isinstance(event, Custom):
            framework, _, kind = event.kind.partition(".")
            if framework == self.FRAMEWORK.name and kind == "opened":
                self.name = event.text
            elif framework == self.FRAMEWORK.name and event.body.data is not None:
                self.fold(kind, event.body.data)
        elif isinstance(event, Message | ToolResult):
            self.texts[event.seq] = text = text_of(event)
            self.seqs[text] = event.seq
            self.size += len(text)

    def fold(self, kind: str, data: Any) -> None:
        """Take in one of the adapter's own events."""
        raise NotImplementedError
