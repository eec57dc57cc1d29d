from decimal import Decimal

import pytest

from rlmlog import export, import_transcripts
from rlmlog.adapters.importers.formats import atif_document
from support.transcripts import paid, trajectory, write

pytestmark = pytest.mark.anyio


def summary(tokens):
    return {"total_prompt_tokens": tokens, "total_completion_tokens": 0}


async def test_cached_tokens_leave_the_input_and_a_stated_cost_stands(auditor, tmp_path):
    step = paid(100, cached_tokens=30, cost_usd=0.1 + 0.2, extra={"cache_creation_input_tokens": 20})
    copied, local = {**paid(900), "is_copied_context": True}, {"llm_call_count": 0}
    total = (await auditor.load(write(tmp_path / "t.json", trajectory(copied, local, step)))).total
    assert (total.input, total.cache_read, total.cache_write) == (50, 30, 20)
    assert (total.cost_usd, total.complete) == (Decimal("0.3"), True)


@pytest.mark.parametrize(("stated", "complete", "remarks"), [(100, True, 1), (123, True, 0), (150, False, 0)])
async def test_the_steps_decide_whatever_the_summary_covers(auditor, tmp_path, stated, complete, remarks):
    step = paid(100, {"trajectory_id": "in"}, {"trajectory_path": "/old/place/child.json"})
    embedded = [trajectory(paid(20), trajectory_id="in")]
    write(tmp_path / "child.json", trajectory(paid(3)))
    write(tmp_path / "t.json", trajectory(step, subagent_trajectories=embedded, final_metrics=summary(stated)))
    tree = await auditor.load(tmp_path)
    assert [*auditor.inputs.values(), tree.total.complete, len(auditor.remarks)] == [123, complete, remarks]
    assert complete or "27 input and 0 output tokens" in auditor.gaps[0]


async def test_a_summary_alone_is_the_bill(auditor, tmp_path):
    tree = await auditor.load(write(tmp_path / "t.json", trajectory({}, {}, final_metrics=summary(70))))
    assert (tree.total.input, tree.total.complete) == (70, True)


async def test_a_continuation_is_the_same_agent(auditor, tmp_path):
    write(tmp_path / "t.json", trajectory(paid(100), continued_trajectory_ref="more.json"))
    write(tmp_path / "more.json", trajectory(paid(5), continued_trajectory_ref="t.json"))
    tree = await auditor.load(tmp_path)
    assert ([*auditor.inputs.values()], tree.children) == ([105], [])


@pytest.mark.parametrize("reference", ["../outside.json", "link.json", "https://example.invalid/outside.json"])
async def test_a_reference_never_leads_out_of_the_folder(auditor, tmp_path, reference):
    path = write(tmp_path / "in/t.json", trajectory(paid(100, {"trajectory_path": reference})))
    (tmp_path / "in/link.json").symlink_to(write(tmp_path / "outside.json", trajectory(paid(5))))
    tree = await auditor.load(path)
    assert (tree.total.input, tree.children[0].total.complete) == (100, False)


async def test_runs_that_share_a_session_id_stay_apart(auditor, tmp_path):
    for name, tokens in (("a", 1), ("b", 2), ("copy-of-b", 2)):
        write(tmp_path / name / "t.json", trajectory(paid(100), paid(tokens)))
    await auditor.load(tmp_path)
    assert sorted(auditor.inputs.values()) == [101, 102]


async def test_runs_that_share_a_session_id_stay_apart_in_separate_imports(auditor, tmp_path):
    for tokens in (100, 200):
        await auditor.load(write(tmp_path / str(tokens) / "t.json", trajectory(paid(tokens))))
    assert sorted(auditor.inputs.values()) == [100, 200]


@pytest.mark.parametrize("step", [paid(0, extra={"complete": False}), {"source": "system", "extra": {"event": "gap"}}])
async def test_what_an_export_marks_as_incomplete_stays_so(auditor, tmp_path, step):
    tree = await auditor.load(write(tmp_path / "t.json", trajectory(paid(100), step, extra={"status": "failed"})))
    assert (tree.total.input, tree.total.complete, tree.status) == (100, False, "failed")


async def test_runs_with_the_same_first_call_stay_apart_in_separate_imports_and_may_grow(auditor, tmp_path):
    for name, later in (("a", [1]), ("b", [2]), ("b", [2, 20]), ("a", [1, 10])):
        await auditor.load(write(tmp_path / name / "t.json", trajectory(paid(100), *map(paid, later))))
    assert sorted(auditor.inputs.values()) == [111, 122]
    await auditor.load(tmp_path)
    assert sorted(auditor.inputs.values()) == [111, 122]


@pytest.mark.parametrize("order", [["whole", "apart"], ["apart", "whole"], ["."]])
async def test_a_child_that_is_also_imported_alone_is_counted_in_its_parent(auditor, tmp_path, order):
    write(tmp_path / "whole/t.json", trajectory(paid(100, {"trajectory_path": "child.json"})))
    for folder in ("whole", "apart"):
        write(tmp_path / folder / "child.json", trajectory(paid(3), paid(3)))
    for folder in order:
        await auditor.load(tmp_path / folder)
    assert sorted(auditor.inputs.values()) == [0, 106]


async def test_an_export_is_not_imported_beside_its_session(auditor, tmp_path):
    await auditor.load(write(tmp_path / "t.json", trajectory(paid(100))))
    (session,) = auditor.inputs
    await export(auditor.store, session, "atif", output=tmp_path / "export.json")
    await auditor.load(tmp_path)
    assert auditor.inputs == {session: 100}
    assert f"an export of session {session}" in auditor.report.unreadable[str(tmp_path / "export.json")]


async def test_editing_a_step_does_not_count_it_again(auditor, tmp_path):
    for text in ("the word is swordfish", "the word is gone"):
        await auditor.load(write(tmp_path / "t.json", trajectory(paid(100), {**paid(5), "message": text})))
    assert [*auditor.inputs.values()] == [105]


async def test_a_deleted_child_can_be_imported_without_its_parent(auditor, tmp_path):
    tree = await auditor.load(write(tmp_path / "t.json", trajectory(paid(100), extra={"status": "deleted"})))
    assert (tree.total.input, tree.status) == (100, "unknown")


async def test_embedded_children_that_share_an_id_are_all_billed(auditor, tmp_path):
    embedded = [trajectory(paid(tokens), trajectory_id="in") for tokens in (20, 3)]
    step = paid(100, {"trajectory_id": "in"})
    tree = await auditor.load(write(tmp_path / "t.json", trajectory(step, subagent_trajectories=embedded)))
    assert (tree.total.input, sorted(child.total.input for child in tree.children)) == (123, [3, 20])


async def test_steps_that_share_a_number_are_all_kept_and_billed_once(auditor, tmp_path):
    steps = []
    for tokens in (20, 300, 1):
        steps += [{"source": "user", "message": f"ask {tokens}"}, {"source": "agent", "message": "", **paid(tokens)}]
        document = trajectory() | {"steps": [{**step, "step_id": 1} for step in steps]}
        await auditor.load(write(tmp_path / "t.json", document))
    asked = [event.text for event in await auditor.events("message") if event.role == "user"]
    assert ([*auditor.inputs.values()], asked) == ([321], ["ask 20", "ask 300", "ask 1"])


async def test_steps_that_an_earlier_import_gave_one_key_are_not_billed_again(auditor, tmp_path, monkeypatch):
    steps = [{"step_id": 1, "source": "agent", "message": "", **paid(tokens)} for tokens in (20, 300, 1, 4000)]
    with monkeypatch.context() as as_in_0_1_0:
        as_in_0_1_0.setattr(atif_document, "repeated_key", lambda key, _: key)
        await auditor.load(write(tmp_path / "t.json", trajectory() | {"steps": steps[:3]}))
    await auditor.load(write(tmp_path / "t.json", trajectory() | {"steps": steps}))
    assert [*auditor.inputs.values()] == [4321]


async def test_version_2_is_named_with_the_way_to_convert_it(auditor, tmp_path):
    write(tmp_path / "in/t.atif.jsonl", {"type": "meta", "meta": {"schema_version": "ATIF-v2.0"}})
    write(tmp_path / "in/old.json", trajectory(paid(100)))
    report = await import_transcripts(auditor.store, tmp_path / "in")
    assert "is ATIF-v2.0" in (problem := "".join(report.unreadable.values())) and "atif migrate" in problem
