"""`run` with the caller's provider and kernels."""

import asyncio
import json

import pytest

import rlmlog
from rlmlog import ToolCall, Usage, errors, open_store
from rlmlog.plugins import CellResult, Reply, Variables
from support.plays import cell, staged

pytestmark = pytest.mark.anyio
PRICES = {"mine": {"input_price": 1, "output_price": 1}}


class Replies:
    """Gives these in turn, and raises those that are errors."""

    def __init__(self, *replies):
        self.replies, self.sent = iter(replies), []

    def render(self, request):
        return json.dumps([turn.text for turn in request.turns]).encode()

    async def send(self, model, body, *, stall_seconds, on_text):
        self.sent.append(body)
        if isinstance(reply := next(self.replies), BaseException):
            raise reply
        return reply


def says(text="", code=None):
    calls = () if code is None else (ToolCall("c", "ipython", json.dumps({"code": code})),)
    return Reply(text=text, tool_calls=calls, usage=Usage(1000, 10))


class Shouting:
    """Kernels that run no code."""

    alive, closed = True, False

    def prepare(self, directory):
        directory.mkdir(exist_ok=True)

    async def start(self, spec, host):
        self.host = host
        return self

    async def execute(self, code, timeout):
        return CellResult("ok", f"{code.upper()} at depth {(await self.host('list_agents', {}))['current']['depth']}")

    async def save(self):
        return Variables()

    async def restore(self):
        return None

    async def close(self):
        self.closed = True


@pytest.fixture
async def store(tmp_path):
    async with open_store(tmp_path / "store") as store:
        yield store


async def test_a_provider_needs_no_key_is_billed_and_retried_and_its_requests_are_rebuilt(store):
    busy = errors.ProviderError("transient", "busy", Usage(), retry_after=0)
    provider = Replies(says(code="[row.selector for row in await rlm.find_models()]"), busy, says("Done"))
    answer = await rlmlog.run("Go", store=store, session="s", model="mine", models=PRICES, provider=provider)
    total = answer.state.tree.total
    assert (answer, total.input, str(total.cost_usd), total.complete) == ("Done", 2000, "0.002020", True)
    assert b"['mine']" in provider.sent[-1]
    calls = [event.seq async for event in rlmlog.events(store, "s") if event.type == "model_called"]
    assert [await rlmlog.request(store, "s", seq, provider=provider) for seq in calls] == provider.sent
    with pytest.raises(errors.InvalidInput, match="same provider"):
        await rlmlog.request(store, "s", calls[0])


async def test_its_transcript_does_not_go_to_a_vendor_on_a_resume_that_forgets_it(store, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "vendor")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    await rlmlog.run("Go", store=store, session="s", model="openai/gpt-5", provider=Replies(says("One")))
    for settings in ({}, {"model": "openai/gpt-5-mini"}):
        with pytest.raises(errors.BadSettings, match="provider="):
            await rlmlog.resume("s", "More", store=store, **settings)
    assert await rlmlog.resume("s", "More", store=store, provider=Replies(says("Two"))) == "Two"


@pytest.mark.parametrize(
    "reply",
    [
        "text",
        Reply(text=None),
        Reply(text="", usage=Usage(-1)),
        Reply(text="", usage=Usage(1.5)),
        Reply(text="", data=object()),
        Reply(text="", tool_calls=(ToolCall("c", "ipython", {"code": "1"}),)),
        Reply(text="", tool_calls=(ToolCall("c", "ipython"),) * 2),
    ],
)
async def test_a_reply_that_cannot_be_recorded_is_named_and_the_session_goes_on(store, reply):
    with pytest.raises(errors.PluginError, match="cannot be recorded"):
        await rlmlog.run("Go", store=store, session="s", model="mine", provider=Replies(reply))
    assert not (await rlmlog.verify(store, "s")).state.tree.total.complete
    assert await rlmlog.resume("s", store=store, provider=Replies(says("Done"))) == "Done"


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([errors.ProviderError("withheld", "no")], "withheld"),
        ([errors.ProviderError("refused", "it withheld its reply (not really)")], "refused"),
        ([Reply(text="and", cut_off=True)] * 3, "cut_off"),
    ],
)
async def test_a_failure_has_its_cause_on_record(store, replies, cause):
    for attempt in (
        lambda: rlmlog.run("Go", store=store, session="s", model="mine", provider=Replies(*replies)),
        lambda: rlmlog.resume("s", store=store),
    ):
        with pytest.raises(errors.RunFailed) as raised:
            await attempt()
        assert raised.value.cause == cause


async def test_a_pause_names_its_limit(store):
    with pytest.raises(errors.RunPaused) as raised:
        await rlmlog.run("Go", store=store, model="mine", models=PRICES, max_cost_usd=0, provider=Replies())
    assert (raised.value.cause, raised.value.limit) == ("budget", "max_cost_usd")


async def test_kernels_run_the_cells_and_can_call_the_host(tmp_path):
    kernels = Shouting()
    with staged({"main": [cell("hello"), "done"]}, tmp_path) as stage:
        await stage.run(kernels=kernels)
    assert (await stage.results(), kernels.closed) == (["HELLO at depth 0"], True)


@pytest.mark.parametrize(
    "ports", [{"provider": "openai"}, {"provider": Replies}, {"provider": Replies(), "kernels": 2}]
)
async def test_what_is_no_provider_or_kernels_is_refused_before_anything_is_written(store, ports):
    with pytest.raises(errors.InvalidInput, match="must be an object"):
        await rlmlog.run("Go", store=store, model="mine", **ports)
    assert await rlmlog.sessions(store) == []


async def test_a_providers_own_cancellation_ends_the_run_and_is_not_sent_again(store):
    provider = Replies(asyncio.CancelledError(), says("Again"))
    with pytest.raises(errors.PluginError, match="CancelledError"):
        await rlmlog.run("Go", store=store, model="mine", provider=provider)
    assert len(provider.sent) == 1


@pytest.mark.parametrize(
    ("method", "result"),
    [
        ("execute", CellResult("success", "1")),
        ("execute", CellResult("ok", None)),
        ("execute", "1"),
        ("execute", asyncio.CancelledError()),
        ("save", None),
        ("save", Variables([], [])),
        ("start", object()),
    ],
)
async def test_a_kernels_wrong_result_is_named_and_leaves_a_log_that_goes_on(store, method, result):
    async def wrong(*_):
        if isinstance(result, BaseException):
            raise result
        return result

    kernels, provider = Shouting(), Replies(says(code="x"), says("Done"))
    setattr(kernels, method, wrong)
    with pytest.raises(errors.PluginError):
        await rlmlog.run("Go", store=store, session="s", model="mine", provider=provider, kernels=kernels)
    await rlmlog.verify(store, "s")
    assert await rlmlog.resume("s", store=store, provider=provider, kernels=Shouting()) == "Done"


async def test_a_kernel_that_fails_in_a_cell_does_not_claim_that_the_cell_never_ran(store):
    async def fail(*_):
        raise errors.KernelError("the container died")

    kernels, provider = Shouting(), Replies(says(code="x"), says("Done"))
    kernels.execute = fail
    await rlmlog.run("Go", store=store, model="mine", provider=provider, kernels=kernels)
    assert b"may have had effects: the container died" in provider.sent[-1]
