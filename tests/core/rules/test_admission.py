import pytest

from rlmlog.core import events as e
from rlmlog.core.errors import DepthLimit, InvalidInput, LimitReached, NameTaken, NotAllowed
from rlmlog.core.rules.admission import admit
from support.staging import Log, told


def digits(size):
    return "ab" * size


def test_a_spawn_is_the_child_and_its_task():
    log = Log(model="p/big", max_depth=3)
    spawned, task = log.run(admit, log.root, "Review", {}, digits, tool_call="c1")
    assert (spawned.agent, spawned.body.name, spawned.parent) == ("sub-abababab", "sub-abababab", "root")
    assert (spawned.model, spawned.max_depth, spawned.tool_call) == ("p/big", 3, "c1")
    assert (task.agent, task.id, task.kind) == ("sub-abababab", "spawn:sub-abababab", "task")
    assert (task.sender, task.relation, task.text) == ("root", "parent", "Review")


@pytest.mark.parametrize(("given", "expected"), [(None, 3), (2, 2)])
def test_it_is_billed_to_the_given_message_or_else_the_latest(given, expected):
    log = Log()
    assert (log.say(), log.say()) == (2, 3)
    assert log.run(admit, log.root, "t", {}, digits, caused_by=given)[0].caused_by == expected


@pytest.mark.parametrize(
    ("settings", "prompt", "options", "error"),
    [
        ({}, "t", {"depth": 2}, InvalidInput),
        ({}, None, {}, InvalidInput),
        *[({}, "t", {"name": name}, InvalidInput) for name in ("", " ", "x" * 65, "a\nb", 7)],
        ({}, "t", {"name": "B"}, NameTaken),
        ({}, "t", {"name": "root"}, NameTaken),
        ({"models": ["p/small"]}, "t", {"model": "p/other"}, NotAllowed),
        ({}, "t", {"model": "p/\n"}, InvalidInput),
        ({"child_capabilities": ["message"]}, "t", {}, NotAllowed),
        ({"max_depth": 1}, "t", {}, DepthLimit),
        ({"max_spawns": 2}, "t", {}, LimitReached),
    ],
)
def test_a_refused_spawn_does_not_even_restart_its_finished_parent(settings, prompt, options, error):
    log = Log(**settings)
    parent = log.child("a", "done")
    log.child("b", "done", parent="a")
    log.refuses(error, admit, parent, prompt, options, digits)


def test_a_finished_parent_goes_back_to_work():
    log = Log()
    events = log.run(admit, log.child("a", "done"), "t", {}, digits)
    assert told(events) == ["a running", "sub-abababab spawned", "sub-abababab <task"]


@pytest.mark.parametrize("name", ["x", "x" * 64, "größe 2", "DELETED", "NEPHEW"])
def test_any_short_printable_name_that_no_sibling_has_will_do(name):
    log = Log()
    log.child("deleted", "deleted")
    log.child("nephew", parent=log.child("a").id)
    assert log.run(admit, log.root, "t", {"name": name}, digits)[0].body.name == name


@pytest.mark.parametrize(("max_depth", "levels"), [(0, 0), (1, 1), (3, 3), (None, 256)])
def test_max_depth_counts_levels_of_children(max_depth, levels):
    log = Log(max_depth=max_depth)
    agent = log.root
    for level in range(levels):
        agent = log.state.agents[log.run(admit, agent, "t", {}, lambda _, n=level: f"{n:08x}")[0].agent]
    log.refuses(DepthLimit, admit, agent, "t", {}, digits)


def test_an_id_that_is_taken_is_drawn_again():
    log, draws = Log(), iter(["00000000", "11111111"])
    log.child("sub-00000000", "deleted")
    assert log.run(admit, log.root, "t", {}, lambda _: next(draws))[0].agent == "sub-11111111"


def test_a_child_is_granted_what_its_parent_holds_and_the_settings_still_allow():
    log = Log(models=["p/a", "p/b", "p/c"])
    parent = log.child("a", capabilities=("spawn", "message"), models=("p/a", "p/b"))
    narrower = {"child_capabilities": ["spawn", "llm_query"], "child_models": ["p/b", "p/c"]}
    log.add(e.Configured, body=e.Body(data=narrower))
    spawned, _ = log.run(admit, parent, "t", {"model": "p/b"}, digits)
    assert (spawned.capabilities, spawned.models, spawned.model) == (("spawn",), ("p/b",), "p/b")
