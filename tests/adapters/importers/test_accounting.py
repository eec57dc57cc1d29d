"""Whatever an importer sees is counted, or makes the total a lower bound that says why."""

import gzip
import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

import rlmlog
from rlmlog.adapters.importers.source_files import zstd
from support.transcripts import Claude, Codex, Prime, paid, trajectory, write

pytestmark = pytest.mark.anyio
main, child = Claude(), Claude(isSidechain=True, agentId="a1")
THREAD, ROLLOUT = "11111111-2222-4333-8444-555555555555", "99999999-2222-4333-8444-555555555555"


def record(n, call, tokens, **more):
    return Codex.line(
        n, "token_usage_record", response_id=call, usage={"input_tokens": tokens, "output_tokens": 0}, **more
    )


def total_only(n, tokens):
    return Codex.line(n, "event_msg", type="token_count", info={"total_token_usage": {"input_tokens": tokens}})


FIXTURES = {
    "claude": [main.user(1, "hi"), main.reply(2, id="m", out=1, stop=None), main.reply(3, id="m")],
    "codex-count": [*Codex.start(0, "t"), Codex.say(1, "assistant", "ok"), Codex.count(2, 100, 100)],
    "codex-total": [*Codex.start(0, "t"), Codex.say(1, "assistant", "ok"), total_only(2, 100)],
    "codex-both": [
        *Codex.start(0, "t"),
        Codex.say(1, "assistant", "ok"),
        record(2, "r", 100),
        Codex.count(3, 100, 100),
    ],
    "pi": [Prime.header(0, "p"), Prime.reply(1, 100), Prime.entry(2, "usage", usage=Prime.usage(5))],
    "atif": [trajectory(paid(100, extra={"service_tier": "default"}), final_metrics={"total_prompt_tokens": 100})],
}
COUNTS = {"input_tokens", "prompt_tokens", "total_prompt_tokens", "input", "service_tier"}


def usages(value):
    if isinstance(value, dict) and value.keys() & COUNTS:
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from usages(inner)


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, place) for name, lines in FIXTURES.items() for place in (None, *range(len([*usages(lines)])))],
)
async def test_a_made_up_billing_field_anywhere_makes_the_total_a_lower_bound(auditor, tmp_path, name, place):
    lines = json.loads(json.dumps(FIXTURES[name]))
    if place is not None:
        [*usages(lines)][place]["dream_tokens"] = 3
    tree = await auditor.load(write(tmp_path / ("t.json" if name == "atif" else "s.jsonl"), *lines))
    assert tree.total.input == (105 if name == "pi" else 100)
    assert auditor.missing == ({} if place is None else {"unknown_field:dream_tokens": 1})


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("claude", main.line(9, "dream", spent={"input_tokens": 5})),
        ("codex-count", Codex.line(9, "event_msg", type="dream", usage={"output_tokens": 5})),
        ("pi", Prime.entry(9, "dream", usage=Prime.usage(5))),
    ],
)
async def test_a_line_of_a_new_type_with_counts_is_named(auditor, tmp_path, name, line):
    await auditor.load(write(tmp_path / "s.jsonl", *FIXTURES[name], line))
    assert auditor.missing == {"unknown_line:dream": 1}


async def test_counts_that_a_line_only_quotes_are_no_spend(auditor, tmp_path):
    await auditor.load(
        write(tmp_path / "s.jsonl", main.reply(1), main.line(2, "system", content='{"input_tokens": 5}'))
    )
    assert auditor.missing == {}


async def test_an_advisor_is_billed_at_its_own_price(auditor, tmp_path):
    advice = {"type": "advisor_message", "model": "claude-opus-4-7", "input_tokens": 100_000, "output_tokens": 4000}
    tree = await auditor.load(
        write(tmp_path / "s.jsonl", main.reply(1, tokens=3000, out=300, usage={"iterations": [advice]}))
    )
    assert (tree.total.cost_usd, tree.total.complete) == (Decimal("0.6135"), True)


@pytest.mark.parametrize(
    ("stated", "missing"),
    [
        ({"totalCostUSD": 0.00045, "modelUsage": {"m": {"inputTokens": 100, "outputTokens": 10}}}, {}),
        ({"totalCostUSD": 0.0001}, {}),
        ({"totalCostUSD": 0.95}, {"stated_total": 1}),
        ({"modelUsage": {"m": {"inputTokens": 100, "outputTokens": 10}, "n": {"inputTokens": 1}}}, {"stated_total": 1}),
    ],
)
async def test_claude_codes_own_total_is_compared(auditor, tmp_path, stated, missing):
    await auditor.load(write(tmp_path / "s.jsonl", main.reply(1), {"type": "cost-state", **stated}))
    assert auditor.missing == missing


async def test_a_child_known_only_from_progress_lines_counts_once_when_its_file_comes(auditor, tmp_path):
    copy = {"type": "agent_progress", "agentId": "a1", "message": child.reply(3, tokens=50, out=1, stop=None)}
    lines = main.spawn(1, "t1", "look"), main.line(4, "progress", data=copy), main.result(9, "t1", agentId="a1")
    write(tmp_path / "s1.jsonl", *lines)
    for _ in range(2):
        assert (await auditor.load(tmp_path)).total.input == 150
        assert auditor.missing == {"missing_agent": 1, "provisional": 1}
        write(tmp_path / "s1.jsonl", *lines, "")
    write(
        tmp_path / "s1/subagents/agent-a1.jsonl",
        child.user(2, "look"),
        child.reply(3, tokens=50),
        child.reply(5, tokens=7),
    )
    tree = await auditor.load(tmp_path)
    assert (tree.total.input, tree.total.output, auditor.missing) == (157, 30, {})


async def test_a_childs_file_that_stops_before_its_stated_last_call_is_noticed(auditor, tmp_path):
    write(
        tmp_path / "s1.jsonl",
        main.spawn(1, "t1", "look"),
        main.result(9, "t1", agentId="a1", usage={"input_tokens": 7}),
    )
    write(tmp_path / "s1/subagents/agent-a1.jsonl", child.user(2, "look"), child.reply(3))
    await auditor.load(tmp_path)
    assert auditor.missing == {"stated_total": 1}


async def test_a_workflows_agents_are_counted_against_its_notification(auditor, tmp_path):
    notice = "<task-notification><task-id>w</task-id><status>completed</status><agent_count>2</agent_count>"
    write(
        tmp_path / "s1.jsonl",
        main.spawn(1, "t1", "", tool="Workflow"),
        main.result(2, "t1", taskId="w"),
        main.user(9, notice),
    )
    for n, missing in ((3, {"missing_agent": 1}), (4, {})):
        write(tmp_path / f"s1/subagents/workflows/wf_1/agent-a{n}.jsonl", Claude(isSidechain=True).reply(n))
        await auditor.load(tmp_path)
        assert auditor.missing == missing


async def test_a_web_search_is_a_call_without_usage(auditor, tmp_path):
    await auditor.load(write(tmp_path / "s.jsonl", main.spawn(1, "t1", "", tool="WebSearch"), main.result(2, "t1")))
    assert auditor.missing == {"no_usage": 1}


async def test_a_relays_zeros_are_not_free_and_two_objects_on_a_line_are_both_read(auditor, tmp_path):
    shared = json.dumps(main.reply(1)) + json.dumps(main.reply(2))
    tree = await auditor.load(write(tmp_path / "s.jsonl", shared, main.reply(3, tokens=0, out=0)))
    assert (tree.total.input, auditor.missing) == (200, {"placeholder": 1})


async def test_a_running_total_alone_gives_each_call_and_one_that_jumps_is_noticed(auditor, tmp_path):
    meta, context = Codex.start(0, "t")
    tree = await auditor.load(write(tmp_path / "a.jsonl", meta, total_only(1, 100), context, total_only(3, 250)))
    assert (tree.total.input, auditor.missing) == (250, {})
    tree = await auditor.load(
        write(tmp_path / "b.jsonl", *Codex.start(0, "u"), Codex.count(1, 100, 100), Codex.count(2, 900, 50))
    )
    assert (tree.total.input, auditor.missing) == (150, {"stated_total": 1})


async def test_codexs_tier_host_and_recorded_compaction(auditor, tmp_path):
    tier = Codex.line(1, "event_msg", type="thread_settings_applied", thread_settings={"service_tier": "priority"})
    compacted = Codex.line(3, "compacted", message="so far", compaction_response_id="r")
    call = record(2, "r", 10**5) | {"timestamp": "2026-12-01T00:00:00Z"}
    tree = await auditor.load(write(tmp_path / "a.jsonl", *Codex.start(0, "t"), tier, call, compacted))
    assert (tree.total.cost_usd, auditor.missing) == (Decimal("0.25"), {})
    local = Codex.line(0, "session_meta", id="u", model_provider="ollama"), record(1, "s", 100, model="gpt-oss-20b")
    await auditor.load(write(tmp_path / "b/b.jsonl", *local))
    assert auditor.missing == {"no_price:gpt-oss-20b": 1}


async def test_a_reverted_thread_is_read_from_both_files_whichever_comes_first(auditor, tmp_path):
    later = Codex.start(5, THREAD, history_base={"thread_id": THREAD})
    write(tmp_path / f"rollout-{THREAD}_{ROLLOUT}.jsonl", *later, Codex.count(6, 170, 70))
    assert ((await auditor.load(tmp_path)).total.input, auditor.missing) == (70, {"unread_file": 1})
    write(
        tmp_path / f"rollout-{THREAD}.jsonl", *Codex.start(0, THREAD), Codex.count(1, 100, 100), Codex.count(2, 130, 30)
    )
    assert ((await auditor.load(tmp_path)).total.input, auditor.missing) == (200, {})


async def test_two_forks_that_each_make_a_call_of_the_same_size_both_pay(auditor, tmp_path):
    for n, fork in ((10, "a"), (20, "b")):
        lines = *Codex.start(n, fork, forked_from_id="t"), Codex.count(n, 100, 100), Codex.count(n + 5, 130, 30)
        write(tmp_path / f"{fork}.jsonl", *lines)
    await auditor.load(tmp_path)
    assert (await auditor.bill()).input == 130
    await auditor.load(write(tmp_path / "t.jsonl", *Codex.start(0, "t"), Codex.count(1, 100, 100)))
    assert (auditor.inputs, auditor.missing) == ({"t": 100, "a": 30, "b": 30}, {})


@pytest.mark.parametrize(("suffix", "compress"), [(".zst", zstd.compress), (".gz", gzip.compress)])
@pytest.mark.parametrize("name", ["claude", "codex-count", "pi"])
async def test_compressed_files_are_read_and_a_cut_one_says_so(auditor, tmp_path, name, suffix, compress):
    padding = [{"type": "padding", "payload": {"n": f"{n**9:x}"}} for n in range(9000)]
    packed = compress(write(tmp_path / "plain", *FIXTURES[name], *padding).read_bytes())
    for data, missing in ((packed[:-9], {"unreadable_lines": 1}), (packed, {})):
        (tmp_path / f"s.jsonl{suffix}").write_bytes(data)
        assert ((await auditor.load(tmp_path)).total.input // 100, auditor.missing) == (1, missing)


async def test_pis_tools_may_spend_and_its_zero_cost_is_no_price(auditor, tmp_path):
    result = Prime.entry(2, "message", message={"role": "toolResult", "toolCallId": "c1", "usage": Prime.usage(7)})
    free = Prime.reply(3, 1000)
    free["message"]["usage"]["cost"]["total"] = 0
    tree = await auditor.load(
        write(tmp_path / "s.jsonl", Prime.header(0, "p"), Prime.reply(1, 10, code="x"), result, free)
    )
    assert (tree.total.input, tree.total.cost_usd, auditor.missing) == (1017, Decimal("0.017"), {"no_price:demo/m": 1})


async def test_look_alikes_backups_and_broken_links_are_named_and_linked_folders_are_read(auditor, tmp_path):
    home = tmp_path / "home"
    qwen = main.line(1, "assistant", message={"parts": []}, usageMetadata={"promptTokenCount": 9})
    write(home / "qwen.jsonl", main.line(0, "system"), qwen)
    write(home / "droid.jsonl", {"type": "session_start", "id": "d"}, Prime.user(1, "hi"))
    write(home / "gemini.jsonl", {"type": "gemini", "tokens": {"input": 9}})
    write(home / "old.jsonl.bak", Claude("old").reply(1))
    write(home / "settings.json", {"max_tokens": 9})
    write(tmp_path / "elsewhere/s1.jsonl", main.reply(1))
    for name, target in (("project", "elsewhere"), ("again", "elsewhere"), ("up", "."), ("gone", "unmounted")):
        (home / name).symlink_to(tmp_path / target)
    await auditor.load(home)
    assert auditor.inputs == {"s1": 100}
    assert {Path(path).name for path in auditor.report.skipped} == {
        "qwen.jsonl",
        "droid.jsonl",
        "gemini.jsonl",
        "old.jsonl.bak",
        "gone",
    }


async def test_what_0_1_0_got_wrong_is_corrected_on_the_record(auditor, tmp_path):
    frozen = shutil.copytree(Path(__file__).parents[2] / "format/frozen/miscounted-0.1.0", tmp_path / "frozen")
    await auditor.load(frozen / "sources")
    async with rlmlog.open_store(frozen / "store") as store:
        heads = {
            one.session: (await rlmlog.verify(store, one.session)).state.head for one in await rlmlog.sessions(store)
        }
        wrong = {one.session: one.total for one in await rlmlog.sessions(store)}
        await rlmlog.import_transcripts(store, frozen / "sources")
        for session, fresh in auditor.states.items():
            state = (await rlmlog.verify(store, session, head=heads[session])).state
            assert (session, state.total.as_json()) == (session, fresh.total.as_json())
        assert {name for name, state in auditor.states.items() if state.total.as_json() == wrong[name].as_json()} == {
            "right"
        }
        again = await rlmlog.import_transcripts(store, frozen / "sources")
        assert {one.result for one in again.sessions} == {"unchanged"}


def atif(folder, name, *steps, **fields):
    return write(folder / f"{name}.json", trajectory(*steps, **fields))


async def test_an_atif_continuation_that_comes_first_is_counted_once(auditor, tmp_path):
    atif(tmp_path, "later", {**paid(30), "is_copied_context": True}, paid(40))
    await auditor.load(tmp_path)
    atif(tmp_path, "first", paid(31), continued_trajectory_ref="later.json")
    await auditor.load(tmp_path)
    assert (sorted(auditor.inputs.values()), auditor.missing) == ([0, 71], {})


async def test_atif_runs_that_differ_only_in_text_or_summary_are_each_counted(auditor, tmp_path):
    for name, tokens in (("a", 10), ("b", 20)):
        atif(tmp_path, name, {}, final_metrics={"total_prompt_tokens": tokens, "total_completion_tokens": 0})
    for name in ("c", "d"):
        atif(tmp_path, name, {**paid(5), "message": name * 3})
    for _ in range(2):
        await auditor.load(tmp_path)
        assert sorted(auditor.inputs.values()) == [5, 5, 10, 20]


async def test_an_atif_run_whose_steps_gain_metrics_stays_one_session(auditor, tmp_path):
    totals = {"total_prompt_tokens": 10, "total_completion_tokens": 0}
    for step in ({}, paid(10)):
        await auditor.load(atif(tmp_path, "t", {**step, "timestamp": "2026-05-01T10:00:00Z"}, final_metrics=totals))
        assert list(auditor.inputs.values()) == [10]


async def test_a_sources_call_after_the_fork_is_no_original_of_the_forks(auditor, tmp_path):
    write(tmp_path / "t.jsonl", *Codex.start(0, "t"), Codex.count(1, 100, 100), Codex.count(40, 130, 30))
    write(
        tmp_path / "a.jsonl",
        *Codex.start(10, "a", forked_from_id="t"),
        Codex.count(10, 100, 100),
        Codex.count(15, 130, 30),
    )
    await auditor.load(tmp_path)
    assert auditor.inputs == {"t": 130, "a": 30}


async def test_a_child_whose_file_is_gone_stops_paying_for_its_parents_calls(auditor, tmp_path):
    slow = *Codex.start(10, "c", "t", forked_from_id="t"), Codex.count(12, 100, 100), Codex.count(15, 130, 30)
    await auditor.load(file := write(tmp_path / "c.jsonl", *slow))
    file.unlink()
    await auditor.load(write(tmp_path / "t.jsonl", *Codex.start(0, "t"), Codex.count(1, 100, 100)))
    assert auditor.inputs == {"t": 130}


async def test_a_prime_agent_childs_file_is_compared_with_what_its_parent_states(auditor, tmp_path):
    write(tmp_path / "sessions/p.jsonl", Prime.header(0, "p"), Prime.reply(1, 10), Prime.attribution(5, "e1", 70, 80))
    for tokens, missing in (([30], {"stated_total": 1}), ([30, 40], {})):
        replies = (Prime.reply(n, count) for n, count in enumerate(tokens, 3))
        write(tmp_path / "session-artifacts/p/sub-1/c.jsonl", Prime.header(2, "c", rlmDepth=1), *replies)
        await auditor.load(tmp_path)
        assert auditor.missing == missing
