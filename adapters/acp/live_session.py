"""A session that a client has open: its journal and kernels, its turns, and the updates on their way out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from acp import Client, RequestError, schema

from rlmlog.adapters.acp import contract
from rlmlog.adapters.acp.updates import Update, UpdateStream, stopped, usage_update
from rlmlog.adapters.config.sources import Config
from rlmlog.adapters.operations import running
from rlmlog.adapters.operations.approving import ApprovalRequest, Decision
from rlmlog.adapters.operations.handle import News, RunHandle, TextDelta
from rlmlog.core.errors import NotAllowed, RlmlogError, RunFailed, RunPaused, StoreError
from rlmlog.core.events import ROOT, Event, Metered
from rlmlog.core.ports.store import Store
from rlmlog.core.rules.commands import CancelCommand, SendCommand
from rlmlog.runtime.log import reading

_OPTIONS = [
    schema.PermissionOption(option_id="allow", name="Allow", kind="allow_once"),
    schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once"),
]
_FAILURES: dict[str | None, tuple[schema.StopReason, str]] = {
    "withheld": ("refusal", "refusal"),
    "cut_off": ("max_tokens", "token_budget"),
}
"""For the causes of failure that the protocol has a stop reason for: that reason, and the contract's name for it."""


class Stop(NamedTuple):
    """Why a turn ended: in the protocol's terms, by its exact cause, and in words."""

    reason: schema.StopReason
    cause: str
    words: str = ""


_CANCELLED = Stop("cancelled", "cancelled")
_Outgoing = list[Event] | str | BaseException


class LiveSession:
    def __init__(self, run: RunHandle, client: Client) -> None:
        self._run, self._journal, self._client = run, run.journal, client
        self._updates = UpdateStream(run.state)
        self._own_prompts: set[int] = set()
        run.approver = self._ask_permission
        # Durable events, streamed text and failures, in the order in which they came.
        self._outbox: asyncio.Queue[_Outgoing] = asyncio.Queue()
        self._prompt_waits = False
        self._turn: asyncio.Task[Stop] | None = None
        self._cancels = self._cancels_before_turn = 0
        self._last: Stop | None = None
        self._told_usage: schema.UsageUpdate | None = None
        self._closing = False

    @property
    def id(self) -> str:
        return self._journal.session

    @property
    def busy(self) -> bool:
        return self._run.working or (self._turn is not None and not self._turn.done())

    @contextlib.asynccontextmanager
    async def attached(self, *, replay: bool) -> AsyncIterator[None]:
        """Read the history, telling it if asked to, and then tell what happens."""
        journal = self._journal
        await journal.sync()
        past = journal.durable
        self._run.listeners.append(self._on_news)
        async for event in reading.events(journal.store, self.id, limit=past):
            for update in self._updates.tell(event):
                if replay:
                    await self._send(update)
        if replay:
            await self._tell_usage()
        pump = asyncio.create_task(self._pump())
        try:
            yield
        finally:
            self._closing = True
            tasks = [pump, *filter(None, [self._turn])]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def prompt(self, text: str, abandoned: Callable[[], None]) -> Stop:
        """Run until the whole tree is at rest. `abandoned` is called if the caller stops waiting."""
        running.check_task(text)
        cancels = self._cancels
        while self._turn is not None and not self._turn.done():
            if cancels == self._cancels_before_turn:
                raise NotAllowed(f"session {self.id} is at work on a prompt: wait for its end, or cancel it")
            await asyncio.wait([self._turn])
        if self._cancels != cancels or self._closing:
            return _CANCELLED
        # Staged before anything is awaited, so that a cancel right behind the prompt finds it.
        self._own_prompts.add(self._run.stage(SendCommand(text))[0].seq)
        self._cancels_before_turn, self._prompt_waits = cancels, True
        self._turn = turn = asyncio.create_task(self._take_turn())
        turn.add_done_callback(lambda _: turn.cancelled() or turn.exception())
        try:
            return await asyncio.shield(turn)
        except asyncio.CancelledError:
            abandoned()
            raise

    def cancel(self) -> None:
        """Stop the whole tree for good. Between prompts there is nothing to cancel."""
        if self.busy and not self._closing:
            self._cancels += 1
            with contextlib.suppress(StoreError):
                self._run.stage(CancelCommand(ROOT, "cancelled by the client"))

    async def finish(self) -> None:
        """Cancel the turn, wait for its end, and take no other."""
        self.cancel()
        self._closing = True
        if self._turn is not None:
            await asyncio.wait([self._turn])

    def meta(self) -> dict[str, Any]:
        state, last = self._journal.state, self._last
        return {
            "rlmlog": {"total": state.spent.usage().as_json(), "reason": (last and last.words) or None},
            contract.SNAPSHOT: contract.snapshot(self.id, state, last.cause if last else None),
        }

    async def _take_turn(self) -> Stop:
        failure: Exception | None = None
        try:
            await self._run.result()
        except Exception as error:
            failure = error
        self._prompt_waits = False
        await self._outbox.join()
        self._last = None
        is_cancelled = self._run.state.root.status == "cancelled"
        self._last = _CANCELLED if self._cancels != self._cancels_before_turn else _stop(failure, is_cancelled)
        return self._last

    async def _ask_permission(self, request: ApprovalRequest) -> Decision:
        await self._outbox.join()  # The client has then been told of the call.
        try:
            response = await self._client.request_permission(
                session_id=self.id, tool_call=self._updates.asked_about(request), options=_OPTIONS
            )
        except RequestError as error:
            raise RlmlogError(
                f"the client did not answer a request for permission ({error}), which still waits"
            ) from None
        said = response.outcome
        return Decision(isinstance(said, schema.AllowedOutcome) and said.option_id == "allow", by="ACP client")

    def _on_news(self, news: News) -> None:
        if isinstance(news, list):
            self._outbox.put_nowait(news)
        elif isinstance(news, TextDelta) and news.agent == ROOT:
            self._outbox.put_nowait(news.text)
        elif news is None and not self._prompt_waits and (failure := self._run.failure):
            self._outbox.put_nowait(failure)

    async def _send(self, update: Update) -> None:
        await self._client.session_update(session_id=self.id, update=update)

    async def _pump(self) -> None:
        while True:
            news = await self._outbox.get()
            try:
                await self._tell(news)
            except (ConnectionError, StoreError):
                pass  # The client has gone, or the turn is about to report the store's failure.
            except Exception as error:
                # The turn waits for the outbox, so this must outlive any one update.
                asyncio.get_running_loop().call_exception_handler({"message": "update lost", "exception": error})
            finally:
                self._outbox.task_done()

    async def _tell(self, news: _Outgoing) -> None:
        stream = self._updates
        if isinstance(news, str):
            updates = list(stream.piece(news))
        elif isinstance(news, BaseException):
            updates = [stopped(self._journal.durable, news)]
        else:  # The client shows its own prompts.
            updates = [update for event in news if event.seq not in self._own_prompts for update in stream.tell(event)]
        for update in updates:
            await self._send(update)
        if isinstance(news, list) and any(isinstance(event, Metered) for event in news):
            await self._tell_usage()

    async def _tell_usage(self) -> None:
        update = usage_update(self._journal.state)
        if update is not None and update != self._told_usage:
            self._told_usage = update
            await self._journal.sync()
            await self._send(update)


def _stop(failure: Exception | None, is_cancelled: bool) -> Stop:
    """Raises a failure for which the protocol has no stop reason."""
    if failure is None:
        return Stop("end_turn", "done")
    if isinstance(failure, RunPaused) and failure.limit:
        return Stop("max_tokens", failure.limit, failure.reason)
    if isinstance(failure, RunFailed) and is_cancelled:  # By `rlmlog cancel`.
        return _CANCELLED
    if isinstance(failure, RunFailed) and failure.cause in _FAILURES:
        return Stop(*_FAILURES[failure.cause], failure.reason)
    raise failure


@contextlib.asynccontextmanager
async def opened(
    store: Store, session: str, config: Config, client: Client, *, is_new: bool, replay: bool = False
) -> AsyncIterator[LiveSession]:
    """If a new session cannot start, nothing of it remains."""
    if is_new and await reading.head_at(store, session, 1):
        raise NotAllowed(f"session {session} exists: open it with session/load, or pick another session_id")
    async with running.start(store=store, session=session, resume=not is_new, autostart=False, config=config) as run:
        live = LiveSession(run, client)
        async with live.attached(replay=replay):
            yield live
