from contextlib import nullcontext

import pytest

from rlmlog.core.errors import NotAllowed
from rlmlog.core.rules.capabilities import choose_model, may, require, usable_models
from support.staging import ENDED, STATUSES, Log

ALL = ["spawn", "message", "model_call", "llm_query"]


@pytest.mark.parametrize(
    ("granted", "allowed_now", "held"),
    [
        (None, None, ALL),
        (None, ["message"], ["message"]),
        (("message",), None, ["message"]),
        (("spawn", "message"), ["message", "llm_query"], ["message"]),
        ((), ALL, []),
        (None, [], []),
    ],
)
def test_later_settings_narrow_a_childs_grant_and_never_widen_it(granted, allowed_now, held):
    log = Log(child_capabilities=allowed_now)
    child = log.child("a", capabilities=granted)
    assert [one for one in ALL if may(log.state, child, one)] == held
    assert [one for one in ALL if may(log.state, log.root, one)] == ALL


@pytest.mark.parametrize("status", STATUSES)
@pytest.mark.parametrize(("mode", "barred"), [("run", [*ENDED, "deleted"]), ("embedded", ["cancelled", "deleted"])])
def test_an_agent_that_was_stopped_may_not_act_nor_in_a_run_one_that_has_ended(mode, barred, status):
    log = Log(mode)
    child = log.child("a", status)
    with pytest.raises(NotAllowed, match=status) if status in barred else nullcontext():
        require(log.state, child, "message")


@pytest.mark.parametrize(
    ("child_models", "asked", "chosen"),
    [
        (None, None, "p/big"),
        (None, "p/small", "p/small"),
        (None, "P/Small", "p/small"),
        (None, "small", None),
        (None, 7, None),
        (["p/small"], "p/small", "p/small"),
        (["p/small"], "p/big", None),
        (["p/small"], None, None),
        (["p/unlisted"], "p/unlisted", None),
    ],
)
def test_a_childs_model_is_listed_and_allowed_or_else_refused(child_models, asked, chosen):
    log = Log("run", model="p/big", models=["p/small"], child_models=child_models)
    if chosen:
        assert choose_model(log.state, log.root, asked, for_child=True) == chosen
    else:
        log.refuses(NotAllowed, choose_model, log.root, asked, for_child=True)


def test_with_no_list_of_models_only_an_embedding_application_may_name_any():
    embedded, run = Log(model="p/big"), Log("run", model="p/big")
    assert choose_model(embedded.state, embedded.root, "p/any", for_child=True) == "p/any"
    run.refuses(NotAllowed, choose_model, run.root, "p/any", for_child=True)


def test_child_models_binds_the_calls_of_children_but_not_those_of_the_root():
    log = Log("run", model="p/a", models=["p/b", "p/c"], child_models=["p/b", "p/c"])
    assert usable_models(log.state, log.root, for_child=False) == ["p/a", "p/b", "p/c"]
    assert usable_models(log.state, log.child("a", models=("p/a", "p/b")), for_child=False) == ["p/b"]


def test_a_grant_of_models_outlasts_the_setting_that_made_it():
    log = Log(model="p/a")
    log.refuses(NotAllowed, choose_model, log.child("a", models=("p/a",)), "p/any", for_child=True)


@pytest.mark.parametrize("for_child", [False, True])
@pytest.mark.parametrize("child_models", [None, ["p/small"]])
def test_having_no_model_is_refused_only_where_children_are_held_to_a_list(child_models, for_child):
    log = Log(models=["p/small"], child_models=child_models)
    if child_models and for_child:
        log.refuses(NotAllowed, choose_model, log.root, None, for_child=True)
    else:
        assert choose_model(log.state, log.root, None, for_child=for_child) is None
