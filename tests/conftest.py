import os

import pytest

from rlmlog.runtime.log import tails
from support.machines import best_sandbox

# Most tests keep their store beneath the working directory, which only namespaces can hide.
if best_sandbox() not in ("namespaces", "seatbelt"):
    os.environ["RLMLOG_SANDBOX"] = "off"


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def no_live_writer(monkeypatch):
    """For tests that read thousands of cut logs: each reader would wait to see whether the cut is still growing."""
    monkeypatch.setattr(tails, "SECOND_LOOK_SECONDS", 0)
