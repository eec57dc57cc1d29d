"""A child's calls add to its parent's bill, and never to its parent's context."""

from rlmlog.core.events import Metered, Rule, UsageAttributed
from rlmlog.core.state import Agent


def charge(agent: Agent, event: Metered) -> Rule:
    """The event, and for a child the attribution that always follows it directly."""
    yield event
    if agent.parent is not None and event.usage is not None:
        yield UsageAttributed(
            agent=agent.parent,
            child=agent.id,
            of=event.seq,
            origin=agent.origin,
            target=agent.target,
            usage=event.usage,
        )
