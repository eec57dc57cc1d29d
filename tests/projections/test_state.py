import pytest

from rlmlog.core import events as e
from rlmlog.core.errors import InvalidInput, UnknownAgent
from support.staging import Log


def namesakes():
    log = Log()
    log.child("z", "deleted")
    log.child("y", "done", model="p/m")
    log.child("x", "deleted")
    log.add(e.Spawned, "new", parent="root", body=e.Body(name="X"))
    log.add(e.Spawned, "below", parent="new", body=e.Body(name="Y"))
    return log.state


def test_the_registry_hides_deleted_children_and_the_tree_keeps_them():
    state = namesakes()
    rows = [(row.id, row.name, row.model, row.status, row.residency) for row in state.registry("root")]
    assert rows == [("y", "Y", "p/m", "done", "retained"), ("new", "X", None, "queued", "active")]
    assert [node["id"] for node in state.tree.as_json()["children"]] == ["z", "y", "x", "new"]


@pytest.mark.parametrize(("reference", "id"), [("root", "root"), ("x", "x"), ("X", "new"), ("Z", "z")])
def test_an_agent_is_found_by_id_or_name_and_a_living_one_comes_first(reference, id):
    assert namesakes().agent(reference).id == id


@pytest.mark.parametrize("reference", ["Y", "nobody", None])
def test_a_name_must_fit_exactly_one_agent(reference):
    with pytest.raises(UnknownAgent):
        namesakes().agent(reference)


@pytest.mark.parametrize("seq", [0, 3, True, "2"])
def test_only_an_event_of_the_log_has_a_bill(seq):
    log = Log()
    assert log.state.message(log.add(e.Message, role="user")).usage.total_tokens == 0
    with pytest.raises(InvalidInput):
        log.state.message(seq)
