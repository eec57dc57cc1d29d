import os
import sys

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


@pytest.fixture(autouse=True)
def sdk_clients_stay_in_their_own_test():
    """A collected SDK client closes itself on whichever loop is running, and so fails some later test."""
    for sdk in ("openai", "anthropic"):
        if module := sys.modules.get(f"{sdk}._base_client"):
            module.AsyncHttpxClientWrapper.__del__ = lambda _: None
