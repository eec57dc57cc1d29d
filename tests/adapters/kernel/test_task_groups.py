import asyncio
from functools import partial

import anyio
import pytest

from rlmlog.adapters.task_groups import concurrently

pytestmark = pytest.mark.anyio


async def wait_for_ever(ended):
    try:
        await asyncio.Event().wait()
    finally:
        ended.append(True)


async def test_results_come_in_the_order_of_the_calls():
    assert await concurrently(partial(asyncio.sleep, 0.02, "slow"), partial(asyncio.sleep, 0, "fast")) == [
        "slow",
        "fast",
    ]
    assert await concurrently() == []


@pytest.mark.parametrize("error", [ValueError("first"), SystemExit(3), asyncio.CancelledError()])
async def test_the_first_failure_ends_the_others_and_is_raised_as_itself(error):
    async def fail():
        await asyncio.sleep(0)
        raise error

    async def fail_when_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            raise KeyError("second")

    ended = []
    with pytest.raises(type(error)) as raised:
        await concurrently(partial(wait_for_ever, ended), fail_when_cancelled, fail)
    assert (raised.value, ended) == (error, [True])


async def test_cancelling_the_caller_ends_the_calls():
    ended = []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await concurrently(partial(wait_for_ever, ended))
    with pytest.raises(TimeoutError), anyio.fail_after(0.01):
        await concurrently(partial(wait_for_ever, ended))
    assert ended == [True, True]
