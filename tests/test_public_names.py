"""The names that users import. Removing one breaks their programs, and adding one is a promise."""

import ast
import importlib
import inspect
import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

import rlmlog
from rlmlog import blocking, errors, plugins
from rlmlog.stores import BUILT_IN

CHECKOUT = Path(__file__).parents[1]
FUNCTIONS = """approvals build_catalogue cancel context copy copy_all count_sessions decide events explain export fork
    import_transcripts label_values open_store prune redact redact_all remove replay reprice request resume run seal
    search secrets send sessions start submit usage verify verify_all watch_transcripts"""
CLASSES = "Event Projection RlmlogError Session State Store ToolCall Turn Usage Writer"
CLASSES += " ApprovalRequest Decision RunHandle TextDelta"
ERRORS = """BadSettings DamagedLog DepthLimit Displaced HeadMissing InvalidInput KernelError LimitReached MissingExtra
    NameTaken NewerFormat NotAllowed OutcomeUnknown PluginError ProviderError Refused RequestRedacted RlmlogError
    RunFailed RunPaused SessionClosed SessionLocked SessionNotFound StoreError TextRemains Undeliverable UnknownAgent
    ErasedSince NoSandbox NotRecorded SealBroken"""
PLUGINS = """CellResult CompactionStep Content DataShape EndStep Footprint HostCall Importer Kernel KernelSpec Kernels
    MailStep MessageStep NoteStep Provider ProviderSpec Reply ReplyReader ReplyStep Request ResultStep Source
    SourceAgent SourceFile Tool Transcript Variables Workplace chat_completions Channel"""


@pytest.mark.parametrize(
    ("module", "names", "page"),
    [
        (rlmlog, f"{FUNCTIONS} {CLASSES} follow_store blocking errors plugins", "api.md"),
        (blocking, f"{FUNCTIONS} RunHandle Session Store", "api.md"),
        (plugins, PLUGINS, "plugins.md"),
    ],
)
def test_a_module_exports_exactly_these_names_and_its_page_has_each(module, names, page):
    assert sorted(module.__all__) == sorted(names.split())
    assert all(getattr(module, name) for name in module.__all__)
    assert set(module.__all__) - set(re.findall(r"\w+", (CHECKOUT / "docs" / page).read_text())) == set()


def test_the_errors_are_exactly_these_and_the_api_page_has_each():
    found = {name for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Exception)}
    assert found == set(ERRORS.split())
    assert found - set(re.findall(r"`(\w+)`", (CHECKOUT / "docs/api.md").read_text())) == set()


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_a_blocking_function_takes_the_same_arguments(name):
    assert inspect.signature(getattr(blocking, name)).parameters == inspect.signature(getattr(rlmlog, name)).parameters


@pytest.mark.parametrize(
    "path",
    [
        "adapters.cli:main",
        "adapters.langgraph:Checkpointer",
        "adapters.openai_agents:Sessions",
        "adapters.providers.scripted:ScriptedModel",
        "core.errors:SessionLocked",
        "core.events:Spawned",
        "stores.postgres:PostgresStore",
        "testkit.apps:assert_recovers",
        "testkit.conformance:StoreConformance",
        "testkit.machine:SessionMachine",
        "testkit.plans:Plan",
        "testkit.simulator:simulate",
        "testkit.steps:perform",
        "testkit.strategies:steps",
    ],
)
def test_an_import_path_that_a_release_documented_still_works(path):
    module, _, name = path.partition(":")
    assert callable(getattr(importlib.import_module(f"rlmlog.{module}"), name))


def test_the_shortcut_to_our_stores_is_their_entry_points():
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert declared["rlmlog.stores"] == BUILT_IN


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for folder in ("core", "projections", "stores", "runtime", "testkit", "adapters"):
        for file in (CHECKOUT / folder).rglob("*.py"):
            for node in ast.parse(file.read_text()).body:
                # The blocking classes are the async ones without `await`.
                if isinstance(node, ast.ClassDef) and node.name[0] != "_" and file.name != "blocking.py":
                    homes[node.name].append(str(file.relative_to(CHECKOUT)))
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
