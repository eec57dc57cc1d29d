"""The runner's sessions."""

from functools import partial
from typing import Any

from agents import SessionABC, SessionSettings, TResponseInputItem
from agents.memory.session_settings import resolve_session_limit

from rlmlog.adapters.frameworks.pool import Pool, Pooled, StoreLike
from rlmlog.adapters.frameworks.view import session_id
from rlmlog.adapters.openai_agents.hooks import Hooks
from rlmlog.adapters.openai_agents.items import Conversation, add, checked
from rlmlog.adapters.openai_agents.recorder import Flights, Recorder, abandon
from rlmlog.core.events import ROOT, Rule
from rlmlog.runtime.log.journal import Journal


class RunnerSession(SessionABC):
    """One conversation. Give the runner both `session=` this and `hooks=` its `hooks`. It needs no closing."""

    def __init__(
        self, pool: Pool[Conversation], name: str, hooks: Hooks, session_settings: SessionSettings | None
    ) -> None:
        self._pool, self.session_id, self.hooks, self.session_settings = pool, name, hooks, session_settings

    @property
    def log_id(self) -> str:
        """The session that holds the conversation, for `replay` and the command line."""
        return session_id(self.session_id)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        limit = resolve_session_limit(limit, self.session_settings)
        return await self._pool.read(self.session_id, lambda conversation: conversation.latest(limit))

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        if copied := checked(items):
            await self._pool.write(self.session_id, partial(add, items=copied))

    async def pop_item(self) -> TResponseInputItem | None:
        popped: list[TResponseInputItem] = []

        def rule(conversation: Conversation, _: Journal) -> Rule:
            popped.extend(conversation.latest(1))
            if popped:
                yield conversation.event("popped", {})

        if await self.get_items(1):
            await self._pool.write(self.session_id, rule)
        return popped[0] if popped else None

    async def clear_session(self) -> None:
        """The model starts afresh. The log keeps the transcript and the spend, until `Sessions.delete`."""
        if await self.get_items(1):
            await self._pool.write(self.session_id, lambda conversation, _: [conversation.event("cleared", {})])


class Sessions(Pooled[Conversation]):
    """The conversations in `store`: a store, which stays open, or a location such as `sqlite:agents.db`."""

    def __init__(self, store: StoreLike) -> None:
        self._pool = Pool(store, Conversation)
        self._flights: Flights = {}

    def session(
        self, session_id: str, *, model: Any = None, session_settings: SessionSettings | None = None
    ) -> RunnerSession:
        """Give `model` if you give the runner a `RunConfig.model`, which the SDK does not show to hooks."""
        name = str(session_id)
        hooks = Hooks(Recorder(self._pool, name, self._flights, ROOT, model))
        return RunnerSession(self._pool, name, hooks, session_settings)

    async def delete(self, session_id: str) -> None:
        """Remove the conversation from the store, with its text and its spend."""
        self._flights.pop(str(session_id), None)
        await self._pool.remove(str(session_id))

    async def aclose(self) -> None:
        try:
            while self._flights:
                name, flying = self._flights.popitem()
                await self._pool.write(name, partial(_abandon, list(flying)))
        finally:
            await super().aclose()


def _abandon(seqs: list[int], _: Conversation, journal: Journal) -> Rule:
    return abandon(journal, seqs)
