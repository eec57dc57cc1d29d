import base64
import csv
import io
import json
from decimal import Decimal
from types import SimpleNamespace

import pytest
from atif import Trajectory
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rlmlog import Usage, events, export, open_store, redact
from rlmlog.adapters.exporters.spreadsheet import as_csv
from rlmlog.core.events import Body, LateToolResult, ToolResult
from rlmlog.core.format import lines
from rlmlog.core.rules import recording
from rlmlog.core.settings import MAX_NESTED_AGENTS
from rlmlog.core.usage import total
from rlmlog.runtime.audit.copying import fork
from support.audited import BILL, cell, hostile, opened, review, spent

pytestmark = pytest.mark.anyio


async def exports(store, session):
    """The session in every format. `texts` is OTLP with its text."""
    made = {form: await export(store, session, form) for form in ("csv", "atif", "otlp", "html")}
    made["texts"] = await export(store, session, "otlp", with_text=True)
    return SimpleNamespace(state=made["csv"].state, **{form: one.content for form, one in made.items()})


async def exported(write, location, **options):
    await write(location, "review", **options)
    async with open_store(location) as store:
        return await exports(store, "review")


def table(content):
    return list(csv.DictReader(io.StringIO(content.decode(), newline="")))


def trajectories(record):
    """By agent name, once the validator has accepted the whole."""
    content = record.atif
    Trajectory.model_validate_json(content)
    found = [json.loads(content, parse_float=Decimal)]
    for trajectory in found:
        found += trajectory.get("subagent_trajectories", [])
    return {trajectory["agent"]["name"]: trajectory for trajectory in found}


def spans(record, with_text=False):
    request = json.loads(record.texts if with_text else record.otlp)
    for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        # OTLP writes ids in hex, where protobuf's own JSON has base64.
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    found = ParseDict(request, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    by_id = {span.span_id: span for span in found}
    assert len(by_id) == len(found)
    assert {(len(span.trace_id), len(span.span_id)) for span in found} == {(16, 8)}
    assert [span.name for span in found if span.parent_span_id not in by_id] == ["invoke_agent root"]
    assert all(0 < span.start_time_unix_nano <= span.end_time_unix_nano for span in found)
    return by_id


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


async def test_csv_has_a_row_for_each_event_and_sums_to_the_bill(tmp_path):
    record = await exported(review, tmp_path)
    rows = table(record.csv)
    assert [int(row["seq"]) for row in rows] == list(range(1, record.state.seq + 1))
    counts = ("input", "output", "cache_read", "cache_write")
    calls = [Usage(*(int(row[key]) for key in counts), Decimal(row["cost_usd"])) for row in rows if row["input"]]
    assert total(calls) == BILL
    assert [row["text"] for row in rows if row["description"] == "notice completed from auth"] == ["Two findings."]


@pytest.mark.parametrize(
    ("text", "written"),
    [
        *((formula, "'" + formula) for formula in ("=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\uff1d1")),
        ("a;=1", "a;'=1"),
        ("\t=1", "'\t'=1"),
        ("a\r\n=1", "a\r\n'=1"),
        ("x = a - 1", "x = a - 1"),
        ("\0\ud800", "\ufffd\ufffd"),
    ],
)
def test_no_csv_cell_starts_a_formula_whatever_the_separator(text, written):
    assert table(b"".join(as_csv(["text"], [[text]]))) == [{"text": written}]


async def test_a_long_text_is_cut_to_fit_a_spreadsheet_cell_and_says_so():
    async with open_store("memory:") as store:
        async with opened(store, "long") as session:
            await session.record("root", "user", ";=" * 50_000)
        text = table((await export(store, "long", "csv")).content)[1]["text"]
    assert len(text) < 32_767
    assert "84,000 more characters" in text


async def test_atif_steps_hold_every_call_once_as_corrected(tmp_path):
    found = trajectories(await exported(review, tmp_path))
    metrics = [step["metrics"] for one in found.values() for step in one["steps"] if "metrics" in step]

    def usage(one):
        read, write = one["cached_tokens"], one["extra"]["cache_creation_input_tokens"]
        return Usage(one["prompt_tokens"] - read - write, one["completion_tokens"], read, write, one["cost_usd"])

    assert total(map(usage, metrics)) == BILL
    assert found["root"]["final_metrics"]["total_cost_usd"] == BILL.cost_usd


async def test_atif_links_each_child_from_the_call_that_spawned_it(tmp_path):
    found = trajectories(await exported(review, tmp_path))
    warm_up, spawn = found["root"]["steps"][1]["observation"]["results"]
    assert "subagent_trajectory_ref" not in warm_up
    assert (spawn["source_call_id"], spawn["content"]) == ("c2", "admitted")
    assert spawn["subagent_trajectory_ref"] == [{"trajectory_id": found["auth"]["trajectory_id"]}]
    assert found["auth"]["subagent_trajectories"] == [found["tokens"]]
    assert found["auth"]["steps"][0]["message"] == "[task from parent]\n\nCheck logins"


async def test_chat_spans_sum_to_the_bill(tmp_path):
    chats = [
        attributes(span) for span in spans(await exported(review, tmp_path)).values() if span.name.startswith("chat")
    ]

    def usage(chat):
        buckets = ("input_tokens", "output_tokens", "cache_read.input_tokens", "cache_write.input_tokens")
        sent, output, read, write = (chat[f"gen_ai.usage.{bucket}"] for bucket in buckets)
        return Usage(sent - read - write, output, read, write, Decimal(chat["rlmlog.cost_usd"]))

    assert total(map(usage, chats)) == BILL
    assert {chat["gen_ai.provider.name"] for chat in chats} == {"openai", "anthropic"}


async def test_each_agent_span_is_under_the_cell_that_spawned_it(tmp_path):
    found = spans(await exported(review, tmp_path))
    line = [next(span for span in found.values() if span.name == "invoke_agent tokens")]
    while line[-1].parent_span_id:
        line.append(found[line[-1].parent_span_id])
    subjects = [attributes(span).get("gen_ai.tool.call.id") or span.name.split()[1] for span in line]
    assert subjects == ["tokens", "c1", "auth", "c2", "root"]
    assert attributes(line[1])["error.type"] == "error"


async def test_spans_hold_text_only_on_request(tmp_path):
    record = await exported(review, tmp_path)
    for text in (b"Delegating.", b"dig()", b"admitted"):
        assert text not in record.otlp
        assert text in record.texts


async def test_an_interrupted_call_is_unknown_in_every_format(tmp_path):
    record = await exported(review, tmp_path, crash=True)
    rows = [row for row in table(record.csv) if row["complete"] == "false"]
    assert [(row["type"], row["cost_usd"]) for row in rows] == [("gap", ""), ("call_ended", "")]
    root = trajectories(record)["root"]
    assert [step["metrics"] for step in root["steps"] if step["extra"].get("outcome") == "interrupted"] == [
        {"extra": {"complete": False, "missing": ["cut_off"]}}
    ]
    assert root["final_metrics"]["extra"]["complete"] is False
    [chat] = [
        attributes(span) for span in spans(record).values() if attributes(span).get("error.type") == "interrupted"
    ]
    assert not [key for key in chat if "usage" in key or "cost" in key]


async def test_text_that_is_not_json_or_unicode_exports_validly(tmp_path):
    record = await exported(hostile, tmp_path)
    calls = trajectories(record)["root"]["steps"][1]["tool_calls"]
    assert [list(call["arguments"]) for call in calls] == [["raw"], ["code"], ["raw"]]
    assert len(spans(record, with_text=True)) == 6
    assert table(record.csv)[2]["text"].startswith("'=1+1\n'=cmd()> </script>")


async def test_a_reused_call_id_and_a_child_with_no_cause_keep_their_places():
    async with open_store("memory:") as store:
        async with opened(store, "odd") as session:
            assert trajectories(await exports(store, "odd"))["root"]["final_metrics"]["total_steps"] == 1
            await session.spawn("root", "Start.", name="early")
            for output in ("first", "second"):
                await session.record("root", "assistant", "", usage=Usage(), tool_calls=[cell("same", "go()")])
                await session.tool_result("root", "same", output)
        record = await exports(store, "odd")
    results = [step["observation"]["results"][0] for step in trajectories(record)["root"]["steps"]]
    assert [result.get("content") for result in results] == [None, "first", "second"]
    assert "subagent_trajectory_ref" in results[0]
    assert len(spans(record)) == 6


def every_format(record):
    return [record.csv, record.atif, record.texts, record.html]


async def test_erased_text_is_in_no_export_and_the_bill_stands(tmp_path):
    before = await exported(review, tmp_path)
    assert all(b"Check logins" in content for content in every_format(before))
    async with open_store(tmp_path) as store:
        holders = [event.seq async for event in events(store, "review") if "Check logins" in repr(event.body)]
        await redact(store, "review", seq=holders)
        record = await exports(store, "review")
    assert not any(b"Check logins" in content for content in every_format(record))
    assert trajectories(record)["root"]["final_metrics"]["total_cost_usd"] == BILL.cost_usd
    assert len(spans(record)) == len(spans(before))


async def test_a_forks_inherited_calls_are_marked(tmp_path):
    source = await exported(review, tmp_path)
    async with open_store(tmp_path) as store:
        await fork(store, "review", "branch")
        async with opened(store, "branch") as session:
            await session.spend("root", spent(5, 1, "1"))
        record = await exports(store, "branch")
    assert [row["input"] for row in table(record.csv) if row["input"] and row["inherited"] == "false"] == ["5"]
    assert not spans(record).keys() & spans(source).keys()


async def test_an_event_of_a_later_release_is_kept(tmp_path):
    known = await exported(review, tmp_path)
    head = b'{"type":"dreamed","seq":%d,"at":"2027-03-02T00:00:00.000000Z","agent":"root"' % (known.state.seq + 1)
    line, _ = lines.seal(known.state.head.encode(), head, b'"}', more=False, synced=known.state.seq)
    with (tmp_path / "review/events.jsonl").open("ab") as log:
        log.write(line + b"\n")
    async with open_store(tmp_path) as store:
        rows, _, _, page = every_format(await exports(store, "review"))
    assert table(rows)[-1]["type"] == "dreamed"
    assert b"not counted: dreamed" in page


async def test_the_deepest_tree_exports():
    async with open_store("memory:") as store:
        async with opened(store, "deep") as session:
            agent = "root"
            for _ in range(MAX_NESTED_AGENTS):
                agent = (await session.spawn(agent, "Go on \ud800.")).id
        record = await exports(store, "deep")
    assert all(agent.encode() in content for content in every_format(record))


async def test_a_late_result_and_a_late_spawn_find_the_latest_call_with_their_id():
    async with open_store("memory:") as store:
        async with opened(store, "late") as session:
            for outcome in ("ok", "unknown"):
                await session.record("root", "assistant", "", usage=Usage(), tool_calls=[cell("same", "go()")])
                await session.journal.commit([ToolResult(agent="root", tool_call="same", outcome=outcome)])
            late = LateToolResult(agent="root", tool_call="same", outcome="ok", body=Body("at last"))
            spawn = recording.spawn(session.journal.state.root, "sub-1", "late", None, None, "same")
            await session.journal.commit([late, spawn])
            await session.record("root", "assistant", "", usage=Usage(), tool_calls=[cell("same", "go()")])
        record = await exports(store, "late")
    first, second, third = trajectories(record)["root"]["steps"]
    assert [step["observation"]["results"][0]["content"] for step in (first, second)] == ["", "at last"]
    assert ["subagent_trajectory_ref" in str(step) for step in (first, second, third)] == [False, True, False]
