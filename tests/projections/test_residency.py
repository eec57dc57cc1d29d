import pytest

from rlmlog.core import events as e
from support.staging import ENDED, WORKING, Log


@pytest.mark.parametrize("status", [*WORKING, *ENDED])
def test_passivation_and_hydration_leave_the_status_alone(status):
    log = Log()
    child = log.child("a", status)
    log.add(e.Passivated, "a", reason="idle")
    assert (child.status, child.residency) == (status, "passivated")
    log.add(e.Hydrated, "a")
    assert (child.status, child.residency) == (status, "active" if status in WORKING else "retained")


def test_saved_variables_are_out_of_reach_in_a_new_workspace():
    log = Log()
    child = log.child("a")
    log.say("a", tool_calls=("c1",))
    cell, saved = log.add(e.CellStarted, "a", tool_call="c1"), log.add(e.VariablesSaved, "a")
    assert (child.last_cell, child.variables_saved) == (cell, saved)
    log.add(e.Placed, place="elsewhere")
    assert (child.last_cell, child.variables_saved, log.state.place) == (cell, 0, "elsewhere")
