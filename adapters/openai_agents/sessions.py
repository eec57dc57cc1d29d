"""The runner's sessions."""

from functools import partial
from typing import Any

from agents import SessionABC, SessionSettings, TResponseInputItem
from agents.memory.session_settings import resolve_session_limit

from rlmlog.adapters.frameworks.pool import Pool, Pooled, StoreLike
from rlmlog.adapters.frameworks.view import session_id
from rlmlog.adapters.openai_agents import runs
from rlmlog.adapters.openai_agents.calls import model_name
from rlmlog.adapters.openai_agents.hooks import Hooks
from rlmlog.adapters.openai_agents.items import Conversation, Source, add, checked
from rlmlog.adapters.openai_agents.recorder import Destination, Recorder
from rlmlog.core.events import Rule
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
            await self._pool.write(self.session_id, partial(add, items=copied, source=self._source()))

    def _source(self) -> Source:
        if (scope := runs.current()) is None:
            return "caller"
        run = scope.run
        if run.recorder is not None and run.recorder.destination == self.hooks.destination:
            return "compaction" if scope.compacting else "recorded_run"
        return "unrecorded_run" if run.has_called else "caller"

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
        self._unfinished: set[Recorder] = set()

    def session(
        self, session_id: str, *, model: Any = None, session_settings: SessionSettings | None = None
    ) -> RunnerSession:
        """`model` is the name to bill under, for a `Model` of your own that has no `model` attribute."""
        name = str(session_id)
        hooks = Hooks(Destination(self._pool, name, model_name(model), self._unfinished))
        return RunnerSession(self._pool, name, hooks, session_settings)

    async def delete(self, session_id: str) -> None:
        """Remove the conversation from the store, with its text and its spend."""
        await self._pool.remove(str(session_id))

    async def aclose(self) -> None:
        try:
            for recorder in list(self._unfinished):
                await recorder.end(paused=True)
        finally:
            await super().aclose()
