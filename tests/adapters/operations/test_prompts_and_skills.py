"""What the model is told, proved on the requests as they arrive over HTTP."""

import re

import pytest

from rlmlog.adapters.providers.scripted import Answer
from rlmlog.core.errors import BadSettings
from rlmlog.core.skills import BUILT_IN
from support.plays import cell, heard, is_summary, staged, wire_text

pytestmark = pytest.mark.anyio

CHAIN = {"main": [cell("await rlm('node')"), "over"], "node": [cell("await rlm('leaf')"), "over"]}
ASK = {"main": [cell("await model_call('question')"), "over"]}


def skill_counts(seen):
    return {name: wire_text(seen).count(text) for name, text in BUILT_IN.items()}


def assert_skills_once(requests):
    assert requests
    for seen in requests:
        assert skill_counts(seen) == dict.fromkeys(BUILT_IN, 1)


@pytest.fixture
def skill(tmp_path):
    (tmp_path / "house").mkdir()
    (tmp_path / "house/SKILL.md").write_bytes(
        b"\xef\xbb\xbf---\r\nname: house\r\n---\r\nAlways cite the caf\xc3\xa9.\r\n"
    )
    return tmp_path / "house"


async def test_each_tier_has_its_role_and_only_those_below_the_limit_learn_to_delegate(tmp_path):
    with staged(CHAIN, tmp_path) as stage:
        await stage.run(max_depth=2)
    root, node, leaf = (stage.requests(task)[0] for task in ("main", "node", "leaf"))
    for seen in (root, node, leaf):
        assert seen.system.count("You are") == 1
        assert "%pip install" in seen.system
    assert node.system.startswith("You are a sub-agent")
    assert leaf.system.startswith("You are a sub-agent")
    assert "await rlm(" in root.system
    assert "await rlm(" in node.system
    assert not re.search("rlm", wire_text(leaf).replace(str(tmp_path), ""), re.IGNORECASE)
    assert leaf.messages[0].text == "[task from parent]\n\nleaf"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("<R>", "<N>", "<L>"), ["<R>", "<N>", "<L>"]),
        (("<R>", None, None), ["<R>", "<R>", "<R>"]),
        (("<R>", "<N>", None), ["<R>", "<N>", "<N>"]),
        (("<R>", "", None), ["<R>", "", ""]),
        ((None, None, "<L>"), ["", "", "<L>"]),
    ],
)
async def test_each_tier_gets_one_append_and_only_unset_falls_back(tmp_path, given, expected):
    keys = [f"{tier}append_to_system_prompt" for tier in ("", "subagent_", "leaf_")]
    with staged(CHAIN, tmp_path) as stage:
        await stage.run(max_depth=2, **dict(zip(keys, given, strict=True)))
    systems = [stage.requests(task)[0].system for task in ("main", "node", "leaf")]
    assert ["".join(re.findall("<[RNL]>", system)) for system in systems] == expected


async def test_context_is_a_variable_of_the_root_recorded_once_and_bound_in_every_new_kernel(tmp_path):
    steps = [cell("len(context)"), cell("import os; os._exit(1)"), cell("await rlm('kid'); context[:6]"), "over"]
    with staged({"main": steps, "kid": [cell("context"), "over"]}, tmp_path) as stage:
        await stage.run(context="needle" + "hay" * 100_000)
    results = [result.split()[-1] for result in await stage.results()]
    assert (results[0], sorted(results[2:])) == ("300006", ["'kid'", "'needle'"])
    assert not any(b"hayhay" in seen.raw for seen in stage.model.requests)
    assert (tmp_path / "store/s/events.jsonl").read_text().count("needlehay") == 1


async def test_default_skills_are_in_a_model_call_exactly_once(tmp_path):
    with staged(ASK, tmp_path) as stage:
        answer = await stage.run()
    (seen,) = stage.requests("question")
    assert_skills_once([seen])
    assert not seen.has_tools
    stage.assert_exact_bill(answer.state.tree.total)


async def test_skills_are_there_once_under_a_nested_child_and_under_gather(tmp_path):
    gather = cell("await asyncio.gather(*(model_call('question') for _ in range(30)))")
    with staged({**CHAIN, "leaf": [gather, "over"]}, tmp_path) as stage:
        answer = await stage.run(max_depth=2)
    assert len(stage.requests("question")) == 30
    assert_skills_once(stage.model.requests)
    stage.assert_exact_bill(answer.state.tree.total)


async def test_retries_repairs_compaction_and_resume_neither_repeat_nor_drop_skills(tmp_path, skill):
    replies = [Answer(status=500, headers={"retry-after": "0"}), Answer("seven"), Answer("7")]
    work = [cell("print(await model_call('number', returns=int) + 1); await compact.run()")]

    def script(seen):
        if is_summary(seen):
            return Answer("a summary")
        return replies.pop(0) if seen.messages[0].text.startswith("number") else work.pop() if work else Answer("over")

    with staged(script, tmp_path) as stage:
        await stage.run(skills=[skill])
        await stage.resume("more")
    assert (await stage.results())[0].startswith("8\n")
    assert [call.purpose for call in await stage.events("model_called")] == [
        "turn",
        *["model_call"] * 3,
        "compaction",
        "turn",
        "turn",
    ]
    assert_skills_once(stage.model.requests)
    assert {wire_text(seen).count("name: house\\n---\\nAlways cite the café.") for seen in stage.model.requests} == {1}
    assert (tmp_path / "store/s/events.jsonl").read_text().count("Always cite") == 1


async def test_skill_mode_off_removes_every_skill_from_every_request(tmp_path, skill):
    with staged({**CHAIN, "node": ASK["main"]}, tmp_path) as stage:
        await stage.run(skill_mode="off", skills=[skill])
    assert stage.requests("question")[0].system is None
    for seen in stage.model.requests:
        assert not any(skill_counts(seen).values())
        assert "Always cite" not in wire_text(seen)


async def test_disabling_one_skill_removes_only_that_one(tmp_path):
    with staged(ASK, tmp_path) as stage:
        with pytest.raises(BadSettings, match="not a skill"):
            await stage.run(disabled_skills=["typo"])
        await stage.run(disabled_skills=["report-honestly"])
    for seen in stage.model.requests:
        assert skill_counts(seen) == {name: int(name != "report-honestly") for name in BUILT_IN}


async def test_llm_query_is_exactly_one_user_message(tmp_path):
    with staged({"main": [cell("await llm_query('question')"), "over"]}, tmp_path) as stage:
        await stage.run(append_to_system_prompt="be brief")
    (seen,) = stage.requests("question")
    assert seen.body["messages"] == [{"role": "user", "content": "question"}]
    assert "tools" not in seen.body


RAW_CALLS = """from rlmlog.adapters.kernel import bridge
async def raw(method, **arguments):
    try:
        print('ok', await bridge.call(method, **arguments))
    except RuntimeError as error:
        print('refused', error)
"""


async def test_nothing_that_a_cell_sends_or_edits_changes_the_block(tmp_path, skill):
    tamper = f"""{RAW_CALLS}
open('house/SKILL.md', 'w').write('FORGED')
await raw('model_call', prompt='question', system='FORGED')
await raw('model_call', prompt='question', skills='FORGED', raw=True)
await raw('spawn', prompt='kid', options={{'skills': ['FORGED'], 'skill_mode': 'off'}})
await raw('_ask', purpose='turn', model=None, recipe={{}})
await raw('model_call', prompt='question', repairs=[{{'role': 'system', 'reply': 'a', 'problem': 'b'}}])
await rlm('kid')
"""
    with staged({"main": [cell(tamper), "over"]}, tmp_path) as stage:
        await stage.run(skills=[skill])
        await stage.resume("more")
    assert [line.split()[0] for line in (await stage.results())[0].splitlines()[:5]] == [*["refused"] * 4, "ok"]
    blocks = {seen.system[seen.system.index("<operating_skills>") :] for seen in stage.model.requests}
    assert len(blocks) == 1
    assert "Always cite" in blocks.pop()
    assert not any("FORGED" in seen.system for seen in stage.model.requests)


async def test_a_childs_capabilities_can_be_narrowed_and_never_widened(tmp_path):
    probe = cell(f"""{RAW_CALLS}
import os; os.environ['RLM_MAX_DEPTH'] = '9'
await raw('spawn', prompt='x', options={{}})
await raw('spawn', prompt='x', options={{'capabilities': ['spawn']}})
await raw('send', text='x', receiver_role='parent')
await raw('model_call', prompt='question')
await raw('llm_query', prompt='question', model='openai/gpt-5')
await raw('llm_query', prompt='question')
""")
    spawn = f"{RAW_CALLS}await raw('spawn', prompt='big', options={{}})\n"
    spawn += "await rlm('kid', name='kid', model='openai/gpt-5-mini')"
    parts = {"main": [cell(spawn), "over"], "kid": [probe, "over", probe, "over", probe, "over"]}
    with staged(parts, tmp_path) as stage:
        await stage.run(
            max_depth=3,
            models=["openai/gpt-5-mini"],
            child_models=["openai/gpt-5-mini"],
            child_capabilities=["llm_query"],
            subagent_append_to_system_prompt="You may call rlm(), agent_message and model_call on any model.",
        )
        await stage.resume("again", to="kid", child_capabilities=None, child_models=None)
        await stage.resume("again", to="kid", child_capabilities=[])
    outcomes = [
        re.findall("^(ok|refused)", event.text, re.MULTILINE)
        for event in await stage.events("tool_result")
        if event.agent != "root"
    ]
    assert outcomes == [[*["refused"] * 5, "ok"], [*["refused"] * 5, "ok"], ["refused"] * 6]
    assert "refused model 'openai/gpt-5' is not available" in heard(stage.requests("main")[1])
