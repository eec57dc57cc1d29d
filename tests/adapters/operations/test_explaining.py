import json
from decimal import Decimal
from pathlib import Path

import pytest
from msgspec.structs import astuple

import rlmlog
from rlmlog import Session, ToolCall, Usage, errors
from rlmlog.core.events import CallEnded, Compacted, Message, PromptSet
from rlmlog.projections.call_costs import CallCosts
from support import commands

pytestmark = pytest.mark.anyio

MODEL = "anthropic/claude-sonnet-4-6"
FROZEN = Path(__file__).parents[2] / "format/frozen"


def bash(id, command, **more):
    return ToolCall(id, "Bash", json.dumps({"command": command, **more}))


@pytest.fixture
async def store(tmp_path):
    async with rlmlog.open_store(f"jsonl:{tmp_path}/store") as store:
        async with Session.open(store, "s", model=MODEL) as session:
            await session.record("root", "user", "Fix it")
            calls = [bash("1", "make", description="Build"), ToolCall("2", "Read", '{"file_path": "/w/big.txt"}')]
            await session.record("root", "assistant", "", tool_calls=calls, usage=Usage(0, 100, 0, 10_000))  # 3
            await session.tool_result("root", "1", "no rule", error=True)
            await session.tool_result("root", "2", "x" * 5000)
            calls = [bash("1", "make", description="Again"), ToolCall("2", "Edit", '{"file_path": "/w/\\u001b[2Ja"}')]
            await session.record("root", "assistant", "", tool_calls=calls, usage=Usage(0, 1, 0, 1))  # 6
            await session.tool_result("root", "1", "no rule", error=True)
            await session.tool_result("root", "2", "edited")
            await session.spawn("root", "Clean up", name="kid")
            await session.record(
                "kid", "assistant", "", tool_calls=[bash("1", "rm -rf x")], usage=Usage(5, cost_usd=Decimal("0.01"))
            )
            await session.correct(6, Usage(0, 100, 0, 12_000))
        yield store


async def test_the_parts_are_corrected_and_add_up(store):
    found = await rlmlog.explain(store, "s")
    assert found.total == (await rlmlog.replay(store, "s")).total
    assert [(call.seq, call.usage.cost_usd, call.context_tokens) for call in found.dearest_calls[:2]] == [
        (6, Decimal("0.0465"), 12_000),
        (3, Decimal("0.039"), 10_000),
    ]
    assert astuple(found.split) == (0, Decimal("0.003"), 0, Decimal("0.0825"), Decimal("0.01"))
    (miss,) = found.cache_misses
    assert (miss.seq, miss.previous, miss.tokens, miss.extra_usd) == (6, 3, 10_000, Decimal("0.0345"))
    assert [(step.seq, step.tokens) for step in found.growth] == [(6, 2000)]


async def test_files_commands_repeats_and_results(store):
    found = await rlmlog.explain(store, "s")
    root, kid = found.agents
    assert [(one.seq, one.text, one.failed, one.result) for one in root.commands] == [
        (3, "make", True, 4),
        (6, "make", True, 7),
    ]
    assert [(one.text, one.outcome) for one in kid.commands] == [("rm -rf x", "unknown")]
    assert [one.text for one in root.reads + root.writes] == ["/w/big.txt", "/w/\x1b[2Ja"]
    assert [(one.seqs, one.same_results) for one in found.repeats] == [([3, 6], 1)]
    assert astuple(found.results[0]) == (5, "root", 3, "Read", "/w/big.txt", 5000)


def turn(read=0, write=0, fresh=0, minute=0, model="m", **more):
    usage, at = Usage(fresh, 0, read, write, Decimal(1)), f"2027-01-01T{minute // 60:02}:{minute % 60:02}:00.000000Z"
    return Message(agent="root", role="assistant", at=at, model=model, usage=usage, rates="2/9/0.2/2.5/4", **more)


HOURLY = {"cache_write_1h_tokens": 9000}
USER = Message(agent="root", role="user")


def billed_apart(message):
    return [
        CallEnded(agent="root", purpose="node", outcome="ok", at=message.at, model="m", usage=message.usage),
        Message(agent="root", role="assistant", context_tokens=message.usage.total_tokens),
    ]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([turn(write=9000), turn(9000, 50_000, minute=90)], []),
        ([turn(fresh=9000), turn(fresh=9500)], []),
        ([turn(write=9000), turn(1000, 8500, minute=6)], [("idle", 8000, "0.0184")]),
        ([turn(write=9000), USER, turn(0, 9000, minute=6)], [("idle", 9000, "0.0207")]),
        (
            [turn(write=9000, terms=HOURLY), USER, turn(0, 9000, minute=6, terms=HOURLY)],
            [("user message", 9000, "0.0342")],
        ),
        ([turn(write=9000), turn(0, 9000, model="n")], [("model change", 9000, "0.0207")]),
        ([turn(write=9000), Compacted(agent="root", replaces=1), turn(0, 3000)], [("compaction", 3000, "0.0069")]),
        ([turn(write=9000), PromptSet(agent="root"), turn(0, 9000)], [("system prompt", 9000, "0.0207")]),
        ([turn(write=9000), turn(0, 5000)], [("context cut", 5000, "0.0115")]),
        ([turn(fresh=9000), turn(8960, fresh=1040), turn(fresh=11_000)], [("unknown", 10_000, "0.018")]),
        ([turn(write=9000), billed_apart(turn(fresh=5000))[0], turn(9000, 10)], []),
        ([*billed_apart(turn(write=9000)), *billed_apart(turn(write=9100))], [("unknown", 9000, None)]),
    ],
)
def test_a_cache_miss_and_its_cause(events, expected):
    costs = CallCosts()
    for seq, event in enumerate(events, 1):
        event.seq = seq
        costs.take(event)
    assert [(miss.cause, miss.tokens, miss.extra_usd) for miss in costs.cache_misses()] == [
        (cause, tokens, extra and Decimal(extra)) for cause, tokens, extra in expected
    ]


async def test_a_fork_marks_what_it_inherited(store):
    await rlmlog.fork(store, "s", "f", at=5)
    async with Session.open(store, "f") as session:
        await session.record("root", "assistant", "Done", usage=Usage(10))
    found = await rlmlog.explain(store, "f")
    assert (found.forked_from, [call.inherited for call in found.calls]) == ("s", [True, False])


async def test_erasure_takes_the_text_and_leaves_the_money(store):
    before = await rlmlog.explain(store, "s")
    await rlmlog.redact(store, "s", seq=[3, 6])
    after = await rlmlog.explain(store, "s")
    assert (after.calls, after.cache_misses) == (before.calls, before.cache_misses)
    assert (after.repeats, after.agents[0].commands) == ([], [])
    assert before.notes == [] and "erased in 2 events" in after.notes[0]


async def test_a_damaged_session_is_explained_up_to_the_damage(store, tmp_path):
    log = tmp_path / "store/s/events.jsonl"
    log.write_bytes(log.read_bytes().replace(b"Again", b"Agaim"))
    done = commands.rlmlog("explain", "s", "--json", "--store", tmp_path / "store", status=1)
    found = json.loads(done.stdout)
    assert [call["seq"] for call in found["calls"]] == [3] and found["damage"] in done.stderr
    assert (found["total"]["cost_usd"], found["total"]["complete"]) == ("0.039", False)
    with pytest.raises(errors.SessionNotFound):
        await rlmlog.explain(store, "absent")


async def test_sessions_that_release_0_1_0_ran_add_up():
    async with rlmlog.open_store(f"jsonl:{FROZEN / 'release-0.1.0'}") as store:
        totals = {one.session: one.total for one in await rlmlog.sessions(store)}
        found = {session: await rlmlog.explain(store, session) for session in totals}
    assert {session: one.total for session, one in found.items()} == totals
    assert any(agent.commands for one in found.values() for agent in one.agents)


async def test_the_report_accounts_for_what_it_leaves_out_and_escapes_text(store, tmp_path):
    shown = commands.rlmlog("explain", "-n", 1, "--store", tmp_path / "store").stdout
    words = " ".join(shown.split())
    assert words.startswith("s: $0.0955 for 3 calls by 2 agents.")
    assert "$0.0465 49% 0 in, 100 out, 12,000 cache write (cache miss) 2 more $0.0490 51%" in words
    assert "Failed commands of root seq outcome command 3 error make and 1 more" in words
    assert "\x1b" not in shown and "/w/\\x1b[2Ja" in shown


async def test_replay_jumps_to_an_event_and_shows_its_corrected_cost(store, tmp_path):
    def replay(*flags, status=0):
        return commands.rlmlog("replay", *flags, "--store", tmp_path / "store", status=status)

    _day, call, *_ = shown = replay("--from", 6, "--limit", 2).stdout.splitlines()
    assert call.endswith("assistant [0 in, 100 out, 12,000 cache write] $0.0465 (corrected)")
    assert [line.split()[0] for line in shown[1:] if "│" not in line] == ["6", "7"]
    last = (await rlmlog.replay(store, "s")).seq
    around = [json.loads(line)["seq"] for line in replay("--around", last, "--json").stdout.splitlines()]
    assert around == [*range(last - 10, last + 1)]
    assert f"its last is {last}" in replay("--from", last + 1, status=2).stderr
