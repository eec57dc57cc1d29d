"""What every store must do, as a pytest class to subclass. It needs no async plugin."""

import asyncio
import contextlib
import functools
import itertools
from collections import UserList
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from rlmlog.core.errors import MissingExtra, SessionLocked, StoreError
from rlmlog.core.events import ROOT
from rlmlog.core.ports.store import Store, Writer
from rlmlog.core.usage import Usage
from rlmlog.runtime.audit.verification import verify
from rlmlog.runtime.log.reading import events
from rlmlog.runtime.log.replay import replay
from rlmlog.runtime.session.session import BaseSession
from rlmlog.testkit.sample_lines import read_lines, sample_lines, write_lines
from rlmlog.testkit.steps import AWKWARD_TEXTS

try:
    import pytest
except ImportError:
    raise MissingExtra("testkit") from None

from rlmlog.testkit.conformance_processes import Opener, ProcessConformance

_DEADLINE_SECONDS = 120
_MOST_AWAITS = 200


def _in_a_loop(test: Callable[[Any, Opener], Coroutine[Any, Any, None]]) -> Callable[[Any, Opener], None]:
    """Runs the test in an event loop of its own, and closes every store that it opened."""

    @functools.wraps(test)
    def run(self: Any, new_store: Opener) -> None:
        async def main() -> None:
            async with asyncio.timeout(_DEADLINE_SECONDS), contextlib.AsyncExitStack() as stack:

                def opener() -> Store:
                    stack.push_async_callback((store := new_store()).close)
                    return store

                await test(self, opener)

        asyncio.run(main())

    return run


async def _append(writer: Writer, first: int, written: list[bytes]) -> None:
    await writer.append(first, written)


class _CancelledAt:
    """Awaits a coroutine, and cancels the running task at the coroutine's nth suspension, counted from 0.

    `reached` stays false if the coroutine finished before that.
    """

    def __init__(self, suspension: int, coroutine: Coroutine[Any, Any, None]) -> None:
        self._suspension, self._coroutine, self.reached = suspension, coroutine, False

    def __await__(self) -> Generator[Any, Any, None]:
        resume: Callable[[Any], Any] = self._coroutine.send
        value: Any = None
        for count in itertools.count():
            try:
                awaited = resume(value)
            except StopIteration:
                return
            if count == self._suspension and (task := asyncio.current_task()):
                self.reached = task.cancel()
            try:
                resume, value = self._coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = self._coroutine.throw, error


class StoreConformance(ProcessConformance):
    """Subclass it as `Test...` and give it a `new_store` fixture."""

    @pytest.fixture
    def new_store(self) -> Opener:
        """A function that opens a new `Store` object. Within a test, all open the same data, which starts empty."""
        pytest.fail("give your subclass a new_store fixture that returns a function which opens your store")

    @_in_a_loop
    async def test_an_unknown_session_has_no_lines_and_is_not_listed(self, new_store: Opener) -> None:
        store = new_store()
        assert (await read_lines(store), await store.sessions(), await store.snapshot("s")) == ([], {}, None)
        async with await store.writer("s"):
            assert await store.sessions() == {}
        assert await store.sessions() == {}

    @_in_a_loop
    async def test_lines_come_back_in_order_from_any_start(self, new_store: Opener) -> None:
        store, written = new_store(), sample_lines(1, 12)
        async with await store.writer("s") as writer:
            for start, end in itertools.pairwise((0, 1, 4, 5, 12)):
                await writer.append(start + 1, written[start:end])
                assert await read_lines(store) == written[:end]
        for start in range(1, 15):
            assert await read_lines(store, start=start) == written[start - 1 :]

    @_in_a_loop
    async def test_a_long_log_comes_in_bounded_batches(self, new_store: Opener) -> None:
        store, written = new_store(), sample_lines(1, 12_000, "x" * 400)
        await write_lines(store, written)
        batches = [batch async for batch in store.read("s")]
        assert len(batches) > 1 and all(batches)
        assert [line for batch in batches for line in batch] == written
        for start in (999, 1000, 1001, 10_000, 12_000):
            assert await read_lines(store, start=start) == written[start - 1 :]

    @_in_a_loop
    async def test_an_append_takes_any_sequence(self, new_store: Opener) -> None:
        """A fork's lines are not a list."""
        store, written = new_store(), sample_lines(1, 6)
        async with await store.writer("s") as writer:
            await writer.append(1, UserList(written[:3]))
            await writer.append(4, tuple(written[3:]))
        assert await read_lines(new_store()) == written

    @_in_a_loop
    async def test_a_line_of_megabytes_is_kept_whole(self, new_store: Opener) -> None:
        written = [*sample_lines(1, 1), *sample_lines(2, 1, "é" * 2**21), *sample_lines(3, 1)]
        await write_lines(new_store(), written)
        assert await read_lines(new_store()) == written
        assert await read_lines(new_store(), start=3) == written[2:]

    @_in_a_loop
    async def test_any_python_string_comes_back_the_same(self, new_store: Opener) -> None:
        store = new_store()
        async with BaseSession.open(store, "s") as session:
            for text in AWKWARD_TEXTS:
                await session.record(ROOT, "user", text, data={text: [text]})
        found = [(event.text, event.body.data) async for event in events(new_store(), "s", after=1)]
        assert found == [(text, {text: [text]}) for text in AWKWARD_TEXTS]

    @_in_a_loop
    async def test_sessions_written_at_once_stay_apart(self, new_store: Opener) -> None:
        store, names = new_store(), ["a", "a-1", "a_1", "a.b", "7", "x@y+z=1:2", "n" * 128, "n" * 127 + "m"]

        async def write(name: str, writer: Writer) -> None:
            async with writer:
                for seq in range(1, 6):
                    await writer.append(seq, sample_lines(seq, 1, name))

        await asyncio.gather(*map(write, names, await asyncio.gather(*map(store.writer, names))))
        assert sorted(await store.sessions()) == sorted(names)
        for name in names:
            assert await read_lines(store, name) == [line for seq in range(1, 6) for line in sample_lines(seq, 1, name)]

    @_in_a_loop
    async def test_a_reopened_store_has_everything_and_carries_on(self, new_store: Opener) -> None:
        async with new_store() as store, BaseSession.open(store, "s") as session:
            turn = await session.record(ROOT, "assistant", "Delegating.", usage=Usage(input=900))
            child = await session.spawn(ROOT, "Review", caused_by=turn)
            await asyncio.gather(*(session.record(child.id, "assistant", "", usage=Usage(input=5)) for _ in range(40)))
        async with new_store() as store, BaseSession.open(store, "s") as session:
            await session.finish(child.id, "Done.")
        state = (await verify(new_store(), "s")).state
        assert (state.tree.own.input, state.tree.total.input, state.registry(ROOT)[0].status) == (900, 1100, "done")
        assert state == await replay(new_store(), "s")

    @_in_a_loop
    async def test_a_second_writer_is_refused_until_the_first_closes(self, new_store: Opener) -> None:
        store, other = new_store(), new_store()
        async with await store.writer("s") as writer:
            await writer.append(1, sample_lines(1, 2))
            for rival in (store, other):
                with pytest.raises(SessionLocked):
                    await rival.writer("s")
            assert await read_lines(other) == sample_lines(1, 2)
            await writer.append(3, sample_lines(3, 1))
        await write_lines(other, sample_lines(4, 1), first=4)
        assert len(await read_lines(store)) == 4

    @_in_a_loop
    async def test_of_writers_that_race_exactly_one_wins(self, new_store: Opener) -> None:
        outcomes = await asyncio.gather(*(new_store().writer("s") for _ in range(4)), return_exceptions=True)
        assert [type(outcome) for outcome in outcomes if isinstance(outcome, BaseException)] == [SessionLocked] * 3

    @_in_a_loop
    async def test_a_writer_that_gave_up_the_session_can_change_nothing(self, new_store: Opener) -> None:
        store = new_store()
        old = await store.writer("s")
        await old.append(1, sample_lines(1, 1))
        await old.close()
        async with await new_store().writer("s") as writer:
            with pytest.raises(StoreError):
                await old.append(2, sample_lines(2, 1, "stale"))
            with pytest.raises(StoreError):
                await old.erase({1: sample_lines(1, 1, "stale")[0]}, 2, sample_lines(2, 1, "stale")[0])
            with pytest.raises(StoreError):
                await old.remove()
            await old.close()
            with pytest.raises(SessionLocked):
                await store.writer("s")
            await writer.append(2, sample_lines(2, 1))
        assert await read_lines(store) == sample_lines(1, 1) + sample_lines(2, 1)

    @_in_a_loop
    async def test_closing_the_store_frees_its_sessions_and_is_harmless_twice(self, new_store: Opener) -> None:
        store = new_store()
        await (await store.writer("s")).append(1, sample_lines(1, 1))
        await store.close()
        await store.close()
        await write_lines(new_store(), sample_lines(2, 1), first=2)
        assert await read_lines(new_store()) == sample_lines(1, 1) + sample_lines(2, 1)

    @_in_a_loop
    async def test_an_append_cancelled_at_any_await_is_whole_or_absent(self, new_store: Opener) -> None:
        store, other = new_store(), new_store()
        # The second round has another session open, since a store may append differently with several writers.
        for bystanders in range(2):
            for suspension in range(_MOST_AWAITS):
                name, first, batch = f"s{bystanders}-{suspension}", sample_lines(1, 1), sample_lines(2, 30)
                async with await store.writer(name) as writer:
                    await writer.append(1, first)
                    append = _CancelledAt(suspension, _append(writer, 2, batch))
                    await asyncio.wait([task := asyncio.ensure_future(append)])
                    assert task.cancelled() or task.exception() is None
                async with await other.writer(name) as writer:
                    kept = await read_lines(other, name)
                    assert kept == first + batch or (task.cancelled() and kept == first)
                    await writer.append(len(kept) + 1, last := sample_lines(len(kept) + 1, 1))
                assert await read_lines(store, name) == kept + last
                if not append.reached:
                    break
            await store.writer(f"bystander-{bystanders}")

    @_in_a_loop
    async def test_an_open_cancelled_at_any_await_leaves_no_lock(self, new_store: Opener) -> None:
        store, other = new_store(), new_store()

        async def open_and_close(name: str) -> None:
            async with BaseSession.open(store, name):
                pass

        for suspension in range(_MOST_AWAITS):
            opening = _CancelledAt(suspension, open_and_close(f"s{suspension}"))
            await asyncio.wait([task := asyncio.ensure_future(opening)])
            assert task.cancelled() or task.exception() is None
            async with BaseSession.open(other, f"s{suspension}") as session:
                assert await session.record(ROOT, "user", "still here") == 2
            if not opening.reached:
                break

    @_in_a_loop
    async def test_a_follower_gets_each_event_once_in_order_and_only_whole_commits(self, new_store: Opener) -> None:
        store, reader = new_store(), new_store()

        async def follow() -> list[int]:
            seen = []
            async with contextlib.aclosing(events(reader, "s", follow=True)) as following:
                async for event in following:
                    seen.append(event.seq)
                    if event.type == "spawned":
                        assert (await replay(reader, "s")).agent(event.agent).context
                    if event.text == "last":
                        break
            return seen

        follower = asyncio.create_task(follow())
        await asyncio.sleep(0.01)
        async with BaseSession.open(store, "s") as session:
            for _ in range(5):
                await asyncio.gather(*(session.spawn(ROOT, "task") for _ in range(4)))
                await asyncio.sleep(0.02)
            last = await session.record(ROOT, "user", "last")
            assert await follower == list(range(1, last + 1))

    @_in_a_loop
    async def test_a_reader_that_pauses_does_not_hold_up_the_writer(self, new_store: Opener) -> None:
        store, written = new_store(), sample_lines(1, 3000, "x" * 400)
        async with await store.writer("s") as writer, contextlib.aclosing(new_store().read("s")) as reading:
            await writer.append(1, written)
            seen = list(await anext(reading))
            await writer.append(3001, later := sample_lines(3001, 2))
            seen += [line async for batch in reading for line in batch]
        assert seen in (written, written + later)

    @_in_a_loop
    async def test_a_cache_is_what_was_saved_and_a_summary_lapses_with_an_append(self, new_store: Opener) -> None:
        cache = bytes(range(256))
        async with new_store() as store, await store.writer("s") as writer:
            await writer.append(1, sample_lines(1, 1))
            await writer.save_snapshot(cache + b"an older and longer one")
            await writer.save_snapshot(cache)
            await writer.save_summary(cache)
        store = new_store()
        assert await store.snapshot("s") in (cache, None)
        assert await store.sessions() in ({"s": cache}, {"s": None})
        await write_lines(store, sample_lines(2, 1), first=2)
        assert await store.sessions() == {"s": None}

    @_in_a_loop
    async def test_erasing_replaces_lines_appends_one_and_drops_the_caches(self, new_store: Opener) -> None:
        store, written = new_store(), sample_lines(1, 4, "secret")
        async with await store.writer("s") as writer:
            await writer.append(1, written)
            await writer.save_snapshot(b"secret")
            await writer.save_summary(b"secret")
            written[1], written[3] = sample_lines(2, 1, "")[0], sample_lines(4, 1, "a longer text than before")[0]
            written += sample_lines(5, 2)
            await writer.erase({2: written[1], 4: written[3]}, 5, written[4])
            assert (await store.snapshot("s"), await store.sessions()) == (None, {"s": None})
            await writer.append(6, written[5:])
        assert await read_lines(new_store()) == written

    @_in_a_loop
    async def test_removing_or_erasing_a_session_spares_those_with_similar_ids(self, new_store: Opener) -> None:
        """Catches a match by prefix, by SQL's LIKE or by a regular expression."""
        store, others = new_store(), ["chat", "chat_1.0", "chat_1.a0", "chat-1.a", "chat_1-a", "my-chat_1.a"]
        others += ["chat-10", "chat-1-1", "my-chat-1"]
        for name in (*others, "chat_1.a", "chat-1"):
            await write_lines(store, sample_lines(1, 2), name)
            if files := store.directory(name):
                (files / "made by an agent").mkdir(parents=True)
        for name in ("chat_1.a", "chat-1"):
            async with await store.writer(name) as writer:
                await writer.erase({1: sample_lines(1, 1, "")[0]}, 3, sample_lines(3, 1)[0])
                await writer.remove()
            assert not any(files.exists() for files in filter(None, [store.directory(name)]))
        assert sorted(await store.sessions()) == sorted(others)
        assert all((files / "made by an agent").exists() for files in filter(None, map(store.directory, others)))
        assert [await read_lines(store, name) for name in others] == [sample_lines(1, 2)] * len(others)

    @_in_a_loop
    async def test_a_session_with_no_events_can_be_removed(self, new_store: Opener) -> None:
        store = new_store()
        async with await store.writer("s") as writer:
            await writer.remove()
        assert await store.sessions() == {}

    @_in_a_loop
    async def test_a_removed_session_is_gone_and_its_id_can_be_used_again(self, new_store: Opener) -> None:
        store = new_store()
        await write_lines(store, sample_lines(1, 2), "kept")
        async with await store.writer("s") as writer:
            await writer.append(1, sample_lines(1, 3))
            await writer.save_snapshot(b"old")
            await writer.save_summary(b"old")
            await writer.remove()
        assert (await read_lines(store), await store.snapshot("s"), list(await store.sessions())) == (
            [],
            None,
            ["kept"],
        )
        await write_lines(store, sample_lines(1, 3, "new"))
        assert (await read_lines(store), await read_lines(store, "kept")) == (
            sample_lines(1, 3, "new"),
            sample_lines(1, 2),
        )
        assert (await store.snapshot("s"), (await store.sessions())["s"]) == (None, None)
