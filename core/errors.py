"""Every error that rlmlog raises on purpose. Each message names the cause and the next step."""

from typing import Any, Literal

FailureCause = Literal["withheld", "cut_off", "overflow", "refused", "empty", "invalid"]
"""Why a run failed: the provider withheld a reply, replies kept hitting the output limit, the context could not be
made to fit, the provider refused the request, replies kept being empty, or answers kept missing the caller's type."""
Limit = Literal["max_total_tokens", "max_cost_usd"]


class RlmlogError(Exception):
    """The base of all expected errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling would call `__init__` with the finished message, which is not what subclasses take."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class InvalidInput(RlmlogError, ValueError):
    """An argument or a file is not of the form asked for."""


class BadSettings(InvalidInput):
    """A setting is unknown, missing or out of range."""


class MissingExtra(RlmlogError, ImportError):
    """A feature needs packages that are not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(f"this needs the {extra!r} extra: run pip install '.[{extra}]' in an rlmlog checkout")


class NoSandbox(BadSettings):
    """Cells cannot be confined here as the settings ask."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"cells cannot be confined: {reason}. To run them with your own rights, give --sandbox off")


class PluginError(RlmlogError):
    """An installed store, provider or importer cannot be loaded, or broke its contract."""


class Refused(RlmlogError):
    """A rule said no. Nothing was recorded."""


class UnknownAgent(Refused):
    """No agent, or more than one, has that id or name."""


class DepthLimit(Refused):
    """The agent is too deep to have children."""


class NameTaken(Refused):
    """A sibling has that name."""


class LimitReached(Refused):
    """The tree has used up its agents, spawns, tokens or money."""


class NotAllowed(Refused):
    """The agent lacks the capability, or its status forbids the step."""


class Undeliverable(Refused):
    """The receiver is out of reach or will never read the message."""


class StoreError(RlmlogError):
    """The store could not be read or written."""


class SessionNotFound(StoreError):
    """The store has no such session."""


class SessionLocked(StoreError):
    """Another writer has the session."""

    def __init__(self, session: str) -> None:
        super().__init__(
            f"session {session} is open in another writer: stop that one first, "
            f"steer it with rlmlog send or cancel, or watch it with: rlmlog replay {session} --follow"
        )


class Displaced(StoreError):
    """This writer has lost the session and can never append again. `what` happened to the store's files, if known."""

    def __init__(self, session: str, what: str = "") -> None:
        super().__init__(
            f"{what} while session {session} was being written, so nothing more is recorded: "
            "put the store's files back if you can, then open it again to go on"
            if what
            else f"session {session} was changed or taken over by another writer: open it again to go on"
        )


class SessionClosed(StoreError):
    """The session was closed, or an earlier write failed."""


class NewerFormat(StoreError):
    """A later release of rlmlog wrote this."""


class DamagedLog(StoreError):
    """Something that was durable has changed. `seq` is the first event that cannot be trusted."""

    def __init__(self, session: str, seq: int, reason: str, place: str = "") -> None:
        self.session, self.seq, self.reason = session, seq, reason
        remedy = (
            f"Save the events before it with: rlmlog copy {session} --salvage --as {session}-saved"
            if seq > 1
            else "Restore it from a backup."
        )
        super().__init__(f"session {session} is damaged at event {seq}{place and f' ({place})'}: {reason}.\n{remedy}")


class HeadMissing(StoreError):
    """The log no longer holds a hash that was noted earlier."""


class ErasedSince(HeadMissing):
    """The log has the noted hash, but the text of `events`, which that hash covered, was erased or replaced later."""

    def __init__(self, session: str, noted_at: int, events: list[int]) -> None:
        self.session, self.events = session, events
        super().__init__(
            f"session {session} has the noted head at event {noted_at}, but the text of these events was erased or "
            f"replaced afterwards: {', '.join(map(str, events))}. If that was meant, note the new head"
        )


class SealBroken(StoreError):
    """A seal's signature is not that of the signer, or the seal was changed after it was signed."""


class TextRemains(StoreError):
    """A redaction erased all that it could, and the text still stands somewhere. `redaction` says where."""

    def __init__(self, message: str, redaction: Any) -> None:
        self.redaction = redaction
        super().__init__(message)


class RequestRedacted(RlmlogError):
    """Text that the request held was erased, so it cannot be rebuilt. The log is sound."""


class NotRecorded(RlmlogError):
    """An offline client was given a request that has no recorded reply."""


class RunFailed(RlmlogError):
    """The root agent failed or was cancelled. `cause` is a `FailureCause`, if one is on record."""

    def __init__(self, session: str, reason: str, cause: str | None = None) -> None:
        self.session, self.reason, self.cause = session, reason, cause
        super().__init__(f"session {session} failed: {reason}")


class RunPaused(RlmlogError):
    """A budget, a quota or an outage stopped the session. Resuming it loses nothing.

    Where `cause` is "budget", `limit` names the setting that was reached.
    """

    def __init__(self, session: str, cause: str, reason: str, limit: Limit | None = None) -> None:
        self.session, self.cause, self.reason, self.limit = session, cause, reason, limit
        super().__init__(f"session {session} is paused: {reason}")
