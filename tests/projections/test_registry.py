import pytest

from rlmlog.core import events as e
from rlmlog.projections.fold import BrokenRule
from support.staging import ENDED, STATUSES, WORKING, Log

NEXT = {
    "queued": ["running", *ENDED],
    "running": ["waiting", *ENDED],
    "waiting": ["running", *ENDED],
    **{end: ["queued", "running", "deleted"] for end in ENDED},
    "deleted": [],
}


@pytest.mark.parametrize("new", STATUSES)
@pytest.mark.parametrize("old", STATUSES)
def test_each_transition_is_allowed_or_breaks_the_rules(old, new):
    log = Log()
    child = log.child("a", old)
    event = e.Tombstone(agent="a") if new == "deleted" else e.StatusChanged(agent="a", status=new)
    if new in NEXT[old]:
        log.stage([event])
        at_work = int(new in WORKING)
        assert (child.status, log.root.children_at_work, log.state.agents_at_work) == (new, at_work, 1 + at_work)
    else:
        with pytest.raises(BrokenRule, match=f"from {old} to {new}"):
            log.stage([event])


@pytest.mark.parametrize(("name", "expected"), [("new", "new"), ("", "b"), ("A", "b")])
def test_a_child_starts_queued_and_goes_by_its_id_if_erasure_spoilt_its_name(name, expected):
    log = Log()
    log.child("a")
    log.add(e.Spawned, "b", parent="root", body=e.Body(name=name))
    child = log.state.agents["b"]
    assert (child.name, child.status, child.depth) == (expected, "queued", 1)


@pytest.mark.parametrize(("id", "parent"), [("a", "root"), ("b", "nobody")])
def test_a_spawn_needs_a_new_id_and_a_known_parent(id, parent):
    log = Log()
    log.child("a")
    with pytest.raises(BrokenRule):
        log.add(e.Spawned, id, parent=parent)


@pytest.mark.parametrize(("origin", "replied"), [("operator", False), (None, True)])
def test_a_reply_counts_only_for_the_run_that_sent_it(origin, replied):
    log = Log()
    child = log.child("a", "done" if origin else "waiting")
    log.mail("root", "a", "child")
    log.add(e.StatusChanged, "a", status="running", origin=origin)
    assert child.replied is replied


def test_a_depth_set_in_the_session_beats_an_inherited_one_which_beats_the_setting():
    log = Log(max_depth=1)
    agents = [log.root, log.child("a", max_depth=2), log.child("b", max_depth=2)]
    log.add(e.MaxDepthSet, "b", max_depth=0)
    assert [log.state.max_depth(agent) for agent in agents] == [1, 2, 0]
