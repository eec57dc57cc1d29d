"""Events about agents: their spawns, runs, mail, contexts and residency."""

from typing import Literal

from rlmlog.core.events.base import Event, Traits

Status = Literal["queued", "running", "waiting", "done", "failed", "cancelled", "deleted", "unknown"]
Origin = Literal["spawn_task", "agent_message", "sibling", "child", "notice", "operator"]
Relation = Literal["parent", "child", "sibling", "operator"]
MailKind = Literal["task", "message", "completed", "completed_without_reply", "failed", "cancelled", "undeliverable"]
Capability = Literal["spawn", "message", "model_call", "llm_query"]


class Spawned(Event, kw_only=True, tag="spawned"):
    """A child exists. `agent` is the child, and `body.name` its name."""

    traits = Traits("headline", body_is_folded=True)
    parent: str
    """The id of the agent that spawned it."""
    model: str | None = None
    """The model that it runs on."""
    caused_by: int | None = None
    """The seq of the parent's message that its first run is billed to."""
    tool_call: str | None = None
    """The id of the tool call whose cell spawned it."""
    max_depth: int | None = None
    """The depth limit that it inherits. None leaves that to the settings."""
    capabilities: tuple[Capability, ...] | None = None
    """What it may do. None is everything."""
    models: tuple[str, ...] | None = None
    """The models that it may use. None is all of the session's."""


class MaxDepthSet(Event, kw_only=True, tag="max_depth_set"):
    """The agent has a depth limit of its own."""

    traits = Traits("detail")
    max_depth: int
    """For the agent, and for the children that it spawns from now on."""


class StatusChanged(Event, kw_only=True, tag="status_changed"):
    """A run starts, takes turns, waits or ends. If `body.data` is "json", the answer in `body.text` is a JSON value."""

    traits = Traits("detail")
    status: Status
    """The new status."""
    origin: Origin | None = None
    """On a run's start: what started it. `agent_message` is a message from the parent."""
    target: int | None = None
    """On a run's start: the seq of the parent's message that the run is billed to."""
    answer: int | None = None
    """On a run's end: the seq of the event that has its final text or error, which may be this one."""
    cause: str | None = None
    """On a failed run's end: why, for programs. It is one of `errors.FailureCause`, or a later release's."""


class MessageSent(Event, kw_only=True, tag="message_sent"):
    """Mail enters the inbox of `agent`. `body.text` is its text, and `body.name` the sender's name."""

    traits = Traits("detail")
    id: str
    """`spawn:<child>` for a task, and `mail:<seq>` for all else."""
    kind: MailKind
    """A task, a message, or one of the notices that the host sends."""
    relation: Relation
    """What the sender is to the receiver."""
    sender: str | None = None
    """The id of the sender, or of the agent that a notice is about. None is the operator."""
    quotes: int | None = None
    """The seq of the event whose text this mail carries in place of its own."""
    brief: bool = False
    """Only the beginning of a long text enters the context, as the receiver can get all of it in code."""


class MessageDelivered(Event, kw_only=True, tag="message_delivered"):
    """Mail moves from the agent's inbox into its context."""

    traits = Traits("bookkeeping")
    sent: int
    """The seq of its `message_sent`."""


class MessageUndeliverable(Event, kw_only=True, tag="message_undeliverable"):
    """Mail leaves the inbox unread, because the agent was stopped."""

    traits = Traits("detail")
    sent: int
    """The seq of its `message_sent`."""


class PromptSet(Event, kw_only=True, tag="prompt_set"):
    """`body.text` is the agent's system prompt without the skills, and `body.data` its tool."""

    traits = Traits("reference")


class Compacted(Event, kw_only=True, tag="compacted"):
    """A summary replaces the start of the context. It is `body.text`, and `body.data` lists the agent's children."""

    traits = Traits("headline")
    replaces: int
    """How many of the context's leading entries go."""
    first: int | None = None
    """The seq of the first of those entries."""
    last: int | None = None
    """The seq of the last of them."""
    context_tokens: int = 0
    """An estimate of the context's new size."""


class VariablesSaved(Event, kw_only=True, tag="variables_saved"):
    """The kernel's variables were written to the agent's directory. `body.data` names those kept and lost."""

    traits = Traits("bookkeeping", data_is_content=True)


class Passivated(Event, kw_only=True, tag="passivated"):
    """The agent has left memory, and its kernel has ended. It keeps its status."""

    traits = Traits("headline")
    reason: str
    """A short label, such as `idle` or `requested`."""


class Hydrated(Event, kw_only=True, tag="hydrated"):
    """The agent is back in memory."""

    traits = Traits("detail")


class Tombstone(Event, kw_only=True, tag="tombstone"):
    """The agent is deleted and its name is free. Its transcript and spend remain."""

    traits = Traits("headline")
