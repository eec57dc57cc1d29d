"""Events about a session as a whole, and about its log."""

from typing import Literal

from rlmlog.core.events.base import Event, Traits

Mode = Literal["run", "embedded", "imported"]
PauseCause = Literal["budget", "quota", "outage", "key", "set_aside"]


class SessionStarted(Event, kw_only=True, tag="session_started"):
    """Always the first event. `body.data` holds the resolved settings."""

    traits = Traits("detail", body_is_folded=True)
    format: int
    """The version of the log's format."""
    mode: Mode
    """Who does the work: rlmlog's own agents, the caller's, or another program whose transcript was imported."""


class Configured(Event, kw_only=True, tag="configured"):
    """`body.data` holds the settings that changed."""

    traits = Traits("detail", body_is_folded=True, data_is_content=True)
    since: int | None = None
    """For labels that are given afterwards, as by a second import: the first event that they hold for."""


class SkillsCompiled(Event, kw_only=True, tag="skills_compiled"):
    """`body.text` is the block that every request carries."""

    traits = Traits("reference")


class ContextAttached(Event, kw_only=True, tag="context_attached"):
    """`body.text` is the root kernel's `context` variable."""

    traits = Traits("reference")


class Placed(Event, kw_only=True, tag="placed"):
    """The agents' files are now in another directory, as after a move to a new host. Earlier variables are lost."""

    traits = Traits("bookkeeping")
    place: str
    """The random id that marks that directory."""


class Paused(Event, kw_only=True, tag="paused"):
    """No model call starts until the session is resumed. `body.text` says why."""

    traits = Traits("headline", is_output=True)
    cause: PauseCause
    """`set_aside` is a worker's verdict on a session that keeps killing its hosts."""


class Resumed(Event, kw_only=True, tag="resumed"):
    """The pause is over."""

    traits = Traits("detail")


class Recovered(Event, kw_only=True, tag="recovered"):
    """A writer found that the one before it had left work unfinished."""

    traits = Traits("headline")
    torn_bytes: int = 0
    """The size of an unfinished commit that was taken off the end of the log."""
    moved_to: str | None = None
    """The file that keeps those bytes."""


class Redacted(Event, kw_only=True, tag="redacted"):
    """Text was erased from earlier events. An erasure that no such event lists is damage."""

    traits = Traits("detail")
    remains: dict[int, str]
    """By the seq of each erased event, the SHA-256 of what now stands in place of its body."""


class Forked(Event, kw_only=True, tag="forked"):
    """All events before this one are a copy."""

    traits = Traits("detail")
    source: str
    """The session that they were copied from, where their spend is counted."""


class Imported(Event, kw_only=True, tag="imported"):
    """An import ended here. `body.text` has the importer's remarks, and `body.data` the files and the time."""

    traits = Traits("detail")
    source_format: str
    """The importer's name."""
    fingerprint: str
    """Stands for the source files as they were, so that the next import can pass over them if they are unchanged."""


class Titled(Event, kw_only=True, tag="titled"):
    """The session's title is now `body.text`, and no longer its first prompt."""

    traits = Traits("bookkeeping")
    quotes: int | None = None
    """The seq of the message that holds the title, if it is all of one."""
    part_of: int | None = None
    """The seq of the message that it was taken from. When all of that is erased, so is this."""


class Gap(Event, kw_only=True, tag="gap"):
    """Part of the record is missing, so the agent's total is incomplete. `body.text` says what."""

    traits = Traits("detail")
    closes: int | None = None
    """The seq of an earlier gap. If it is set, this event says that that gap has been filled."""
    reason: str | None = None
    """What kind of thing is missing, as a code of `rlmlog.core.missing`."""


class Custom(Event, kw_only=True, tag="custom"):
    """The caller's own event, with `body.text` and `body.data`."""

    traits = Traits("detail", data_is_foreign=True, data_is_content=True)
    kind: str
    """The caller's name for this type of event."""


class Unknown(Event, kw_only=True, tag="unknown"):
    """An event of a type that a later release added. It is kept and reported, and folds to nothing."""

    traits = Traits("detail", data_is_foreign=True)
    stated_type: str = ""
    """The `type` on its line."""

    @property
    def type(self) -> str:
        return self.stated_type
