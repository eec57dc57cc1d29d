import itertools
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from support.transcripts import at, write

pytestmark = pytest.mark.anyio
MODEL, CENT = "gpt-5-mini", 10**9


def event(n, kind, agent=None, **data):
    return {"type": kind, "data": data, "id": f"e{n}", "timestamp": at(n), "agentId": agent}


def start(id="c", n=0, **context):
    return event(n, "session.start", sessionId=id, startTime=at(n), selectedModel=MODEL, context=context)


def reply(n, output=10, agent=None, **data):
    return event(n, "assistant.message", agent, content="ok", outputTokens=output, **data)


def counts(tokens, output=10, **more):
    return {"model": MODEL, "inputTokens": tokens, "outputTokens": output, **more}


def recorded(n, tokens, agent=None, **more):
    usage = counts(tokens, apiCallId=f"r{n}", **more)
    return [event(n, "session.usage_record", agent, usage=usage), reply(n + 1, None, agent, apiCallId=f"r{n}")]


def metrics(tokens, output, cents=0, **more):
    usage = {"inputTokens": tokens, "outputTokens": output, **more}
    return {"modelMetrics": {MODEL: {"requests": {"count": 1}, "usage": usage, "totalNanoAiu": cents * CENT}}}


def shutdown(n, *figures, **data):
    return event(n, "session.shutdown", **metrics(*figures), **data)


def resume(n, **context):
    return event(n, "session.resume", context=context)


def spawn(n):
    asked = [{"toolCallId": "t", "name": "task", "arguments": {}}]
    started = event(n + 1, "subagent.started", "kid", toolCallId="t", agentDisplayName="scout")
    return [reply(n, toolRequests=asked), started, event(n + 2, "user.message", "kid", content="look")]


async def test_records_of_calls_are_exact_without_a_shutdown(auditor, tmp_path):
    lines = [start(), *recorded(1, 100, cacheReadTokens=60, cost=3, copilotUsage={"totalNanoAiu": 2 * CENT})]
    lines += [event(3, "subagent.started", "kid", toolCallId="t", agentDisplayName="scout")]
    lines += [*recorded(4, 20, "kid", copilotUsage={"totalNanoAiu": CENT})]
    lines += [event(6, "subagent.failed", "kid", toolCallId="t", totalTokens=30), event(7, "assistant.turn_end")]
    tree = await auditor.load(write(tmp_path / "events.jsonl", *lines))
    total, (child,) = tree.total, tree.children
    assert (total.input, total.cache_read, total.cost_usd, total.complete) == (60, 60, Decimal("0.03"), True)
    assert (child.name, child.status, child.own.input, tree.status) == ("scout", "failed", 20, "done")


@pytest.mark.parametrize("second", [(400, 30), (300, 20)], ids=["of all runs", "of one run"])
async def test_shutdowns_give_the_input_as_the_file_grows(auditor, tmp_path, second):
    lines = [start(), reply(1), shutdown(2, 100, 10), resume(3), reply(4, 20), shutdown(5, *second)]
    seen = []
    for end in (2, 3, 5, 6, 2):
        total = (await auditor.load(write(tmp_path / "events.jsonl", *lines[:end]))).total
        seen.append((total.input, total.output, total.complete))
    assert seen == [(0, 10, False), (100, 10, True), (100, 30, False), (400, 30, True), (400, 30, True)]


@pytest.mark.parametrize(
    ("lines", "figures", "missing"),
    [
        ([reply(1), resume(2), reply(3), shutdown(4, 100, 10)], (100, 20), {"no_usage": 1}),
        ([reply(1), "{", resume(2), reply(3), shutdown(4, 200, 20)], (200, 20), {"unreadable_lines": 1}),
        (
            [reply(1), shutdown(2, 100, 10), reply(3), reply(4, 15), shutdown(5, 300, 20, eventsFileSizeBytes=9)],
            (300, 35),
            {"no_usage": 2},
        ),
        ([*recorded(1, 100), shutdown(3, 300, 20)], (100, 10), {"stated_total": 1}),
        ([*recorded(1, 100), event(3, "session.usage_checkpoint", totalNanoAiu=CENT)], (100, 10), {"stated_total": 1}),
        ([*recorded(1, 100, surcharge=2)], (100, 10), {"unknown_field:surcharge": 1}),
        ([reply(1), event(2, "session.shutdown", **metrics(100, 10, fee=2))], (100, 10), {"unknown_field:fee": 1}),
        ([event(1, "assistant.turn_start")], (0, 0), {"in_flight": 1}),
        ([event(1, "assistant.turn_start"), event(2, "abort")], (0, 0), {"cut_off": 1}),
        ([event(1, "assistant.turn_start"), event(2, "session.error", statusCode=400)], (0, 0), {}),
        ([event(1, "session.compaction_complete", success=True)], (0, 0), {"compaction": 1}),
        ([event(1, "session.new", usage=counts(5))], (0, 0), {"unknown_line:session.new": 1}),
        ([reply(1, chunkIndex=0), reply(2, chunkIndex=1), shutdown(3, 100, 10)], (100, 10), {}),
    ],
)
async def test_a_total_says_what_it_lacks_and_never_exceeds_the_truth(auditor, tmp_path, lines, figures, missing):
    total = (await auditor.load(write(tmp_path / "events.jsonl", start(), *lines))).total
    assert ((total.input, total.output), auditor.missing) == (figures, missing)


async def test_a_shutdown_has_a_compactions_cost_but_not_its_tokens(auditor, tmp_path):
    used = counts(50, copilotUsage={"totalNanoAiu": CENT})
    compaction = event(2, "session.compaction_complete", success=True, summaryContent="so", compactionTokensUsed=used)
    total = (
        await auditor.load(write(tmp_path / "e.jsonl", start(), reply(1), compaction, shutdown(3, 100, 10, 3)))
    ).total
    assert (total.input, total.output, total.cost_usd, total.complete) == (150, 20, Decimal("0.03"), True)
    assert [one.body.text for one in await auditor.events("compacted")] == ["so"]


@pytest.mark.parametrize(("by_agent", "inputs"), [({"kid": metrics(20, 10)}, (100, 20)), (None, (120, 0))])
async def test_a_sub_agent_gets_its_input_where_that_is_stated(auditor, tmp_path, by_agent, inputs):
    result = event(5, "tool.execution_complete", toolCallId="t", success=True, shellExecution={"exitCode": 3})
    lines = [*spawn(1), reply(4, parentToolCallId="t"), result, shutdown(6, 120, 20, agentMetrics=by_agent)]
    tree = await auditor.load(write(tmp_path / "events.jsonl", start(), *lines))
    assert ((tree.own.input, tree.children[0].own.input), tree.total.output, auditor.missing) == (inputs, 20, {})
    assert bool(auditor.remarks) == (by_agent is None)
    assert [one.outcome for one in await auditor.events("tool_result")] == ["error"]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
async def test_forks_pay_only_for_their_own_calls(auditor, tmp_path, order):
    shared = [event(1, "user.message", content="go"), reply(2), shutdown(3, 100, 10)]
    files = [
        write(tmp_path / "z/events.jsonl", start("z"), *shared, resume(40), reply(41), shutdown(42, 120, 20)),
        write(tmp_path / "a/events.jsonl", start("a", 10), *shared, resume(11), reply(12), shutdown(13, 103, 20)),
        write(tmp_path / "b/events.jsonl", start("b", 20), *shared[:2]),
    ]
    for index in order:
        await auditor.load(files[index])
    assert (auditor.inputs, (await auditor.bill()).output, auditor.missing) == ({"z": 120, "a": 3, "b": 0}, 30, {})


async def test_a_rewound_call_shows_in_the_session_store(auditor, tmp_path):
    write(tmp_path / "session-state/c/events.jsonl", start(), *recorded(1, 100))
    with closing(sqlite3.connect(tmp_path / "session-store.db")) as store, store:
        store.execute("CREATE TABLE assistant_usage_events (session_id, input_tokens, output_tokens)")
        store.executemany("INSERT INTO assistant_usage_events VALUES (?, ?, 10)", zip("ccd", itertools.count(100)))
    await auditor.load(tmp_path)
    assert (auditor.inputs, auditor.missing) == ({"c": 100}, {"stated_total": 1})
    assert "111 tokens" in auditor.gaps[0]


def test_the_title_and_each_calls_branch_are_kept(transcript_of, tmp_path):
    first = start(cwd="/src", branch="main", repository="me/shop")
    lines = first, event(1, "user.message", content="go"), reply(2), resume(3, cwd="/src", branch="fix"), reply(4)
    read = transcript_of(path := write(tmp_path / "events.jsonl", *lines))
    places = [step.workplace and step.workplace.branch for step in read.agents[0].steps if hasattr(step, "usage")]
    assert (read.title, read.workplace.repository, places) == ("go", "https://github.com/me/shop", [None, "fix"])
    write(tmp_path / "workspace.yaml", "client_name: cli", "name: 'Fix: it''s broken'")
    assert transcript_of(path).title == "Fix: it's broken"
