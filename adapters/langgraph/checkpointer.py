"""The checkpointer: a thread is a session, and each subgraph run in it a child agent."""

import builtins
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_serializable_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from rlmlog.adapters.frameworks import transcript
from rlmlog.adapters.frameworks.pool import Pool, Pooled, StoreLike
from rlmlog.adapters.frameworks.view import session_id
from rlmlog.adapters.langgraph import callbacks, steps
from rlmlog.adapters.langgraph.calls import CallRecorder
from rlmlog.adapters.langgraph.messages_recorder import (
    LONGEST_ERROR,
    GraphMessage,
    MessageRecorder,
    input_messages,
    is_final,
    unrecorded,
)
from rlmlog.adapters.langgraph.pruning import erase_dropped
from rlmlog.adapters.langgraph.thread import START, CheckpointKey, Thread, config_of
from rlmlog.adapters.langgraph.values import is_transparent
from rlmlog.core.errors import InvalidInput
from rlmlog.core.events import ROOT, Event, Forked, Redacted, Rule, StatusChanged
from rlmlog.core.rules import endings
from rlmlog.runtime.log.journal import Journal
from rlmlog.runtime.session import blocking

T = TypeVar("T")
P = ParamSpec("P")


def _blocking(method: Callable[Concatenate["Checkpointer", P], Awaitable[T]]) -> Any:
    @functools.wraps(method)
    def call(self: "Checkpointer", /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, Awaitable[T]] = getattr(self, method.__name__)
        return blocking.wait(lambda: bound(*args, **kwargs), self._pool.loop_to_wait_on())

    return call


def _address(config: RunnableConfig) -> tuple[str, str, str | None]:
    given = config.get("configurable", {})
    if "thread_id" not in given:
        raise InvalidInput('a checkpointer needs a thread: pass {"configurable": {"thread_id": ...}}')
    return str(given["thread_id"]), given.get("checkpoint_ns") or "", given.get("checkpoint_id")


def _is_of_a_run(config: RunnableConfig) -> bool:
    return "__pregel_runtime" in config.get("configurable", {})


class Checkpointer(Pooled[Thread], BaseCheckpointSaver[int]):
    """`store` is a store, which stays open, or a location such as `sqlite:agents.db`."""

    def __init__(self, store: StoreLike, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self._pool = Pool(store, Thread)
        self._calls = CallRecorder(self._pool, with_text=is_transparent(self.serde))
        callbacks.install()

    async def aclose(self) -> None:
        await self._calls.settle()
        self._calls.is_closed = True
        await super().aclose()

    @staticmethod
    def session_id(thread_id: object) -> str:
        """The session that holds the thread, for `replay` and the command line."""
        return session_id(str(thread_id))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        name, namespace, id = _address(config)
        if _is_of_a_run(config):
            steps.claim(self._calls, name, namespace)
        return await self._load(name, namespace, id)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[CheckpointTuple, None]:
        given = (config or {}).get("configurable", {})
        namespace, only = given.get("checkpoint_ns"), given.get("checkpoint_id")
        below = get_checkpoint_id(before) if before else None

        def matches(thread: Thread) -> builtins.list[CheckpointKey]:
            places = [
                place
                for place in thread.checkpoints
                if namespace in (None, place[0]) and (not only or only == place[1]) and (not below or place[1] < below)
            ]
            if filter:
                described = ((place, thread.metadata(place, self.serde)) for place in places)
                return [place for place, data in described if all(data.get(k) == v for k, v in filter.items())]
            return places

        names = [str(given["thread_id"])] if "thread_id" in given else await self._pool.names()
        found = [(id, name, ns) for name in names for ns, id in await self._pool.read(name, matches)]
        for id, name, ns in sorted(found, reverse=True)[:limit]:
            if saved := await self._load(name, ns, id):
                yield saved

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        name, namespace, id = _address(config)
        return await self._pool.read(
            name, lambda thread: {channel: thread.history(namespace, id, channel, self.serde) for channel in channels}
        )

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        name, namespace, parent = _address(config)
        described = get_serializable_checkpoint_metadata(config, metadata)
        starts, run = metadata.get("source") == "input", self._calls.runs.get(name)
        is_given = (starts and not namespace) or metadata.get("source") == "update"

        def decide(thread: Thread, journal: Journal) -> Rule:
            draft = thread.draft(self.serde)
            values = {channel: draft.add(value) for channel, value in checkpoint["channel_values"].items()}
            rest = {key: value for key, value in checkpoint.items() if key not in ("id", "channel_values")}
            header = draft.header([rest, described])
            data = {"ns": namespace, "id": checkpoint["id"], "parent": parent, "header": header, "values": values}
            given = input_messages(checkpoint["channel_values"].get(START)) or [] if starts else []
            messages = self._unrecorded(thread, name, [*draft.messages, *given], is_given=is_given)
            task, final = str(given[-1].text) if given else "", is_final(checkpoint)

            def rule() -> Rule:
                recorder = MessageRecorder(thread, journal, run)
                agent = yield from recorder.agent(namespace, task)
                if starts:
                    yield from transcript.work(journal, agent)
                yield from recorder.tell(agent, messages)
                if final:
                    yield from transcript.finish(journal, agent)
                yield thread.event("checkpoint", data | recorder.notes | draft.finish(recorder.texts))

            return rule()

        await self._calls.settle(name)
        await self._pool.write(name, decide)
        return config_of(config["configurable"]["thread_id"], namespace, checkpoint["id"])

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        name, namespace, id = _address(config)
        if not id:
            raise InvalidInput("writes belong to a checkpoint: pass the config that put() returned")
        shown, run = is_transparent(self.serde), self._calls.runs.get(name)
        # A graph's config outside a run is that of `update_state`.
        is_given = bool(run and run.skipped(task_id)) if _is_of_a_run(config) else "recursion_limit" in config
        is_given |= "CallLimitMiddleware" in task_path  # LangChain's own notices that a limit was reached.

        def decide(thread: Thread, journal: Journal) -> Rule:
            draft, earlier = thread.draft(self.serde), thread.writes.get((namespace, id), {})
            # A task's first writes stand, but its latest error, interrupt or resume replaces the one before.
            rows = [
                [WRITES_IDX_MAP.get(channel, index), channel, draft.add(value)]
                for index, (channel, value) in enumerate(writes)
                if channel in WRITES_IDX_MAP or (task_id, index) not in earlier
            ]
            data = {"ns": namespace, "id": id, "task": task_id, "path": task_path, "writes": rows}
            messages, outcome = self._unrecorded(thread, name, draft.messages, is_given=is_given), dict(writes)
            error = (repr(outcome[ERROR])[:LONGEST_ERROR] if shown else "") if ERROR in outcome else None
            # Writes are saved in the background, and may arrive after the checkpoint that follows them.
            current = id >= thread.latest.get(namespace, "")

            def rule() -> Rule:
                recorder = MessageRecorder(thread, journal, run)
                agent = yield from recorder.agent(namespace)
                yield from recorder.tell(agent, messages)
                if current and error is None and INTERRUPT not in outcome:
                    yield from transcript.work(journal, agent)
                elif current and error is not None and agent.working:
                    yield from endings.fail(journal.state, agent, error)
                elif current and agent.status == "running":
                    yield StatusChanged(agent=agent.id, status="waiting")
                yield thread.event("writes", data | recorder.notes | draft.finish(recorder.texts))

            return rule() if rows else iter(())

        await self._pool.write(name, decide)

    async def adelete_thread(self, thread_id: str) -> None:
        """Remove the thread's session from the store, with its text and its spend."""
        await self._pool.remove(str(thread_id))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = set(map(str, run_ids))

        def of_runs(thread: Thread) -> builtins.list[CheckpointKey]:
            return [
                place for place in thread.checkpoints if str(thread.metadata(place, self.serde).get("run_id")) in runs
            ]

        for name in await self._pool.names() if runs else ():
            await self._drop(name, of_runs)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """`keep_latest` erases the earlier checkpoints, and keeps the transcript. `delete` removes the threads."""
        if strategy not in ("keep_latest", "delete") or isinstance(thread_ids, str):
            raise InvalidInput('prune takes a list of thread ids, and the strategy "keep_latest" or "delete"')
        for name in map(str, thread_ids):
            if strategy == "delete":
                await self._pool.remove(name)
            else:
                await self._drop(
                    name, lambda thread: [(ns, id) for ns, id in thread.checkpoints if id != thread.latest[ns]]
                )

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy is a fork: what was spent so far stays on the source's bill."""
        source, target = str(source_thread_id), str(target_thread_id)
        if await self._pool.read(source, lambda thread: thread.name is None):
            return
        copied = await self._pool.events(source)

        def events() -> Iterator[Event]:
            for event in copied:
                event.hash, event.more, event.erased = "", False, False
                if isinstance(event, Redacted):  # The copy has only what was left, under hashes of its own.
                    event.remains = {}
                yield event
            yield Forked(agent=ROOT, source=session_id(source))
            yield Thread.event("opened", text=target)

        await self._pool.create(target, events)

    def _unrecorded(
        self, thread: Thread, name: str, messages: Sequence[BaseMessage], *, is_given: bool
    ) -> builtins.list[GraphMessage]:
        """Replies that the graph is given, and does not make, were paid for elsewhere."""
        runs = self._calls.runs
        owed = (lambda *_: ()) if is_given else functools.partial(runs.owed, name, thread.seen_counts)
        found = unrecorded(thread, messages, owed, with_text=is_transparent(self.serde))
        runs.remember((said.id, said.tokens, said.text) for said in found if said.role == "assistant")
        return found

    async def _load(self, name: str, namespace: str, id: str | None) -> CheckpointTuple | None:
        def load(thread: Thread) -> CheckpointTuple | None:
            self._calls.runs.remember(thread.new_replies())
            return thread.load(name, namespace, id, self.serde)

        return await self._pool.read(name, load)

    async def _drop(self, name: str, choose: Callable[[Thread], builtins.list[CheckpointKey]]) -> None:
        if places := await self._pool.read(name, choose):
            await self._pool.write(name, lambda thread, _: [thread.event("dropped", places)])
        # Also what an earlier call dropped, if it was killed before it had erased that.
        if await self._pool.read(name, lambda thread: thread.has_unerased):
            await self._pool.rewrite(name, lambda journal: erase_dropped(journal, self.serde))

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return blocking.iterate(self.alist(config, **options), self._pool.loop_to_wait_on())

    get_tuple = _blocking(aget_tuple)
    get_delta_channel_history = _blocking(aget_delta_channel_history)
    put = _blocking(aput)
    put_writes = _blocking(aput_writes)
    delete_thread = _blocking(adelete_thread)
    delete_for_runs = _blocking(adelete_for_runs)
    prune = _blocking(aprune)
    copy_thread = _blocking(acopy_thread)
