import pickle

import pytest

from rlmlog import Usage, errors


@pytest.mark.parametrize(
    "error",
    [
        errors.InvalidInput("no"),
        errors.MissingExtra("acp"),
        errors.SessionLocked("s"),
        errors.DamagedLog("s", 3, "edited"),
        errors.RunFailed("s", "why", "cut_off"),
        errors.RunPaused("s", "budget", "why", "max_cost_usd"),
        errors.ProviderError("quota", "spent", Usage(1)),
    ],
)
def test_an_error_crosses_to_another_process_as_it_is(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
