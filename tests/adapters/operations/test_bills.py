"""What a run's bill says of replies that are not the ordinary one, and how budgets hold against them."""

import asyncio
import threading
from decimal import Decimal

import pytest

import rlmlog
from rlmlog import Usage
from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import RunPaused
from support.plays import cell, staged

pytestmark = pytest.mark.anyio
FAN_OUT = cell(
    "await asyncio.gather(*(llm_query(f'q{n}') for n in range(40)), return_exceptions=True)", usage=Usage(1, 1)
)


def chat(text="ok", usage=None, **head):
    counts = {"prompt_tokens": 10_000, "completion_tokens": 1000, **(usage or {})}
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": "stop"}
    return Answer(events=[{**head, "choices": [choice]}, {**head, "choices": [], "usage": counts}])


@pytest.mark.parametrize(
    ("answer", "asked", "cost", "missing"),
    [
        (chat(model="gpt-4o-2024-08-06", service_tier="default"), {}, "0.035", []),
        (chat(model="some-alias"), {}, "0.035", []),
        (chat(model="gpt-4o-mini-2024-07-18"), {}, "0.0021", []),
        (chat(model="Qwen3-8B.gguf"), {}, None, ["no_price:openai/Qwen3-8B.gguf"]),
        (chat(usage={"cost": 1.5}), {}, "1.5", []),
        (chat(usage={"dream_tokens": 1}), {}, "0.035", ["unknown_field:dream_tokens"]),
        (chat(), {"service_tier": "priority"}, "0.035", ["unknown_field:service_tier=priority"]),
        (chat("word " * 99, {"completion_tokens": 0}), {}, "0.025", ["placeholder"]),
    ],
)
async def test_a_reply_is_billed_as_it_was_served(tmp_path, answer, asked, cost, missing):
    with staged({"main": answer}, tmp_path) as stage:
        total = (await stage.run(model="openai/gpt-4o", models={"openai/gpt-4o": {"extra_body": asked}})).state.total
    assert (total.cost_usd, [one.reason for one in total.missing]) == (cost and Decimal(cost), missing)


@pytest.mark.parametrize(("status", "missing"), [(502, ["gateway"]), (504, ["gateway"]), (529, []), (429, [])])
async def test_a_gateways_error_may_have_been_paid_for(tmp_path, status, missing):
    answers = [Answer("ok"), Answer(status=status, headers={"retry-after": "0"})]
    with staged(lambda seen: answers.pop(), tmp_path) as stage:
        assert [one.reason for one in (await stage.run()).state.total.missing] == missing


async def test_a_call_in_flight_marks_every_report_until_it_ends(tmp_path):
    arrived, released = threading.Event(), threading.Event()

    def script(seen):
        arrived.set()
        released.wait(30)
        return Answer("ok")

    with staged(script, tmp_path) as stage:
        running = asyncio.create_task(stage.run())
        await asyncio.to_thread(arrived.wait, 30)
        async with rlmlog.open_store(stage.store) as store:
            reports = (
                (await rlmlog.replay(store, "s")).tree,
                (await rlmlog.sessions(store))[0],
                await rlmlog.usage(store),
            )
        released.set()
        assert (await running).state.total.complete
    assert [report.total.missing for report in reports] == [(("in_flight", 1),)] * 3


@pytest.mark.parametrize(
    ("answer", "spec", "budget", "each"),
    [
        (Answer("ok", usage=Usage(10, 100_000)), {}, {"max_cost_usd": "2.5"}, 1),
        (Answer("ok", usage=Usage(10, 1000)), {"max_output_tokens": 1000}, {"max_total_tokens": 5500}, 1010),
        (
            Answer("ok", usage=Usage(10, 4000)),
            {"max_output_tokens": 1000, "extra_body": {"n": 4}},
            {"max_total_tokens": 9000},
            4010,
        ),
        (Answer("word " * 8000, fault="no_usage"), {}, {"max_cost_usd": "0.25"}, Decimal("0.1")),
        (chat(usage={"prompt_tokens": 1}, service_tier="scale"), {}, {"max_cost_usd": "0.025"}, Decimal("0.01")),
    ],
)
async def test_a_wide_fan_out_passes_a_budget_by_at_most_one_call(tmp_path, answer, spec, budget, each):
    with staged(lambda seen: FAN_OUT if seen.has_tools else answer, tmp_path) as stage, pytest.raises(RunPaused):
        await stage.run(model="openai/gpt-4o", models={"openai/gpt-4o": spec}, **budget)
    assert len(stage.model.requests) - 1 == Decimal(*budget.values()) // each + 1
