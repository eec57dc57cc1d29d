"""Reading an agent's context."""

from rlmlog.core.events import ROOT
from rlmlog.core.ports.provider import Turn
from rlmlog.core.ports.store import Store
from rlmlog.core.state import Agent
from rlmlog.runtime.log import reading
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.session.arguments import count


async def context(store: Store, session: str, agent: str = ROOT, *, last: int | None = None) -> list[Turn]:
    """What the agent's next request holds, or only its `last` entries. It takes no lock."""
    return await reading.turns(store, session, latest((await replay(store, session)).agent(agent), last))


def latest(agent: Agent, last: int | None) -> list[int]:
    return agent.context[0 if last is None else max(len(agent.context) - count(last, "last"), 0) :]
