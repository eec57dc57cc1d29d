"""What every importer translates into: agents, each with a list of steps.

A step's `key` names it within its session, and stays the same when the source grows or moves. Keys, ids and models
become permanent facts, so they are never made from text. A step with no time of its own has an empty `at`.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from rlmlog.core.events import ROOT, MailKind, Role, Status, ToolCall
from rlmlog.core.usage import UNKNOWN, Terms, Usage

FORK_GAP = "fork"
CALL_LINK = "#"
"""Starts a link that is a call's id. No session's id starts so."""
WEAK = "~"
"""Ends the id of a call if other calls may have that id too. Then its time is needed to tell it from them."""


class Content(Struct, gc=False):
    """`blocks` are those that are neither text, thinking nor a tool call: images, mostly."""

    text: str = ""
    thinking: str = ""
    calls: tuple[ToolCall, ...] = ()
    blocks: tuple[Any, ...] = ()


def joined(parts: Sequence[Content]) -> Content:
    if len(parts) == 1:
        return parts[0]
    return Content(
        "\n".join([part.text for part in parts if part.text]),
        "\n".join([part.thinking for part in parts if part.thinking]),
        tuple([call for part in parts for call in part.calls]),
        tuple([block for part in parts for block in part.blocks]),
    )


class Workplace(Struct, frozen=True, gc=False):
    """Where an agent worked, as far as the source says. The labels `project` and `branch` come from it."""

    directory: str = ""
    branch: str = ""
    repository: str = ""
    """The URL or the root folder of its repository."""


class SourceStep(Struct, gc=False):
    key: str
    at: str


class MessageStep(SourceStep):
    role: Role
    content: Content
    is_injected: bool = False
    """The agent's program wrote it, so it is no title."""
    starts_run: bool = True
    """False if it asks nothing of the model, as a local command does."""


class ReplyStep(SourceStep):
    """A model's reply, in the parts that the source wrote one by one. With no parts it is spend alone.

    `usage` is None where the reply is paid for elsewhere. `call` is what a copy of this call in another session has in
    common with it, if that is not the key. `terms` are what else its price depends on. `is_forked` says that
    the source marks it as a copy, which may have been given a new time.
    """

    parts: list[Content]
    model: str | None = None
    usage: Usage | None = UNKNOWN
    cache_write_1h: int = 0
    call: str = ""
    terms: Terms | None = None
    is_forked: bool = False
    workplace: Workplace | None = None
    """If it is not the transcript's."""


class ResultStep(SourceStep):
    tool_call: str
    content: Content
    failed: bool = False
    whole_output: str = ""
    """From a side file, if `content` is only the part that the model saw."""


class MailStep(SourceStep):
    kind: MailKind
    sender: str | None
    text: str


class CompactionStep(SourceStep):
    """The summary replaces all that comes before the step `keeps`, or else everything."""

    summary: str
    keeps: str | None = None
    context_tokens: int = 0
    """The context's new size, if the source states it."""


class EndStep(SourceStep):
    status: Status
    reason: str = ""


class NoteStep(SourceStep):
    """A line that is no part of the conversation, kept as it is."""

    kind: str
    data: Any


def starts_run(step: SourceStep) -> bool:
    """Whether it puts a resting agent to work. A total that is stated after the agent has ended does not."""
    return bool(step.parts) if isinstance(step, ReplyStep) else isinstance(step, MessageStep) and step.starts_run


class SourceAgent(Struct):
    """A child starts after its parent's `tool_call`, or its parent's step `after`. `gaps` has a message by key."""

    id: str = ROOT
    parent: str | None = None
    name: str = ""
    model: str | None = None
    started_at: str = ""
    tool_call: str | None = None
    after: str | None = None
    steps: list[SourceStep] = []
    gaps: dict[str, str] = {}
    missing: str = ""
    """Why its transcript could not be read."""
    alone: str = ""
    """For a child whose files do not name its parent: the session that they become if imported without it."""
    counted: Counter[str] = field(default_factory=Counter)
    reasons: dict[str, str] = {}
    """By a gap's key, its code in `rlmlog.core.missing`."""
    unfinished: list[str] = []
    """The keys of the gaps for last lines that may still be being written."""

    def gap(self, key: str, reason: str, message: str) -> None:
        self.gaps[key], self.reasons[key] = message, reason

    def key(self, mark: str) -> str:
        """A key for a step that has no id of its own: the mark, numbered by how often it has been used."""
        self.counted[mark] += 1
        return f"{self.id}/{mark}/{self.counted[mark]}"

    def task(self, at: str, text: str) -> MailStep:
        return MailStep(f"{self.id}/task", at, "task", self.parent, text)

    def calls_until(self, at: str) -> list[ToolCall]:
        replies = (step for step in self.steps if isinstance(step, ReplyStep) and step.at <= at)
        return [call for reply in replies for part in reply.parts for call in part.calls]


class Transcript(Struct):
    """The root comes first. `remarks` say where the source's own figures mislead."""

    agents: list[SourceAgent]
    remarks: list[str] = []
    continuations: list[str] = []
    """The sessions that an agent's later files would be, if they were imported alone."""
    title: str = ""
    """The source's own title, or else the first words that its user typed, if the first user message is not those."""
    workplace: Workplace | None = None

    @property
    def parts(self) -> list[str]:
        return [*(agent.alone for agent in self.agents if agent.alone), *self.continuations]


class SourceFile(Struct):
    """A transcript file, with what its first lines say."""

    path: str
    id: str
    """The session or the agent whose file it is."""
    parent: str | None = None
    """For a child's file: the agent or session above it."""
    fork_of: str | None = None
    details: Any = None
    """The importer's own notes. Discovery fills in the rest."""
    format: str = ""
    size: int = 0
    modified_ns: int = 0
    digest: str = ""
    """For a file that many sessions share, such as a database: the SHA-256 of this session's part of it."""


class Source(Struct):
    """The files of one session. `beside` are further files that its importer reads if they exist.

    A session that may repeat another's calls names that one as `fork_of`, or else gives its `first_call` and its time.
    """

    session: str
    files: list[SourceFile]
    beside: list[str] = []
    details: Any = None
    fork_of: str | None = None
    first_call: tuple[str, str] | None = None
    left_out: list[str] = []
    """Files that are of this session too, and cannot be merged with these."""

    @property
    def format(self) -> str:
        return self.files[0].format

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def link(self) -> str:
        """What ties it to the session whose calls it may repeat."""
        return self.fork_of or (CALL_LINK + self.first_call[0] if self.first_call else "")


def repeated_key(key: str, repeats: int) -> str:
    """For a step whose key so many earlier ones have."""
    return f"{key}+{repeats}" if repeats else key
