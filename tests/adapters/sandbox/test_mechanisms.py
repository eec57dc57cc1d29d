"""The parts that this machine cannot show at work."""

import re
from pathlib import Path

import pytest

from rlmlog.adapters.config.kernel_environment import ALLOWED
from rlmlog.adapters.sandbox import credentials, landlock, seatbelt
from rlmlog.adapters.sandbox.confinement import Confinement
from rlmlog.adapters.sandbox.planning import Places, plan
from rlmlog.adapters.sandbox.policy import Unconfinable
from rlmlog.core.ports.store import Footprint
from rlmlog.core.settings import Settings


def policy_for(cwd, store, **server):
    (files := store / "s" / "agent-files").mkdir(parents=True)
    (store / "s" / "events.jsonl").touch()
    footprint = Footprint((str(store),), **server)
    places = Places(cwd=str(cwd), agent_files=files, store=footprint, other_records=[], read_only=[], caches=None)
    return plan(Settings(), places, {})


def test_a_mechanism_that_does_not_hide_the_store_runs_no_cell(tmp_path):
    confinement = Confinement("seatbelt", policy_for(tmp_path, tmp_path / "store"))  # Nothing has applied it here.
    with pytest.raises(Unconfinable, match="could still signal"):
        confinement.enter(())
    with pytest.raises(Unconfinable, match=r"could still open .*events\.jsonl"):
        confinement.enter_kernel()


def test_a_server_without_a_password_needs_a_kernel_that_can_close_its_port(tmp_path, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 3)
    with pytest.raises(Unconfinable, match="without a password"):
        landlock.close_connections(policy_for(tmp_path, tmp_path / "store", port=5432, open_to_all=True))


def test_a_seatbelt_profile_has_no_path_in_its_text_and_ends_with_the_deepest_rule(tmp_path):
    (cwd := tmp_path.resolve() / 'odd ") (allow default').mkdir()
    _, _, profile, *definitions, _ = seatbelt.command(policy_for(cwd, cwd / "store"))
    paths = dict(definition.removeprefix("-D").split("=", 1) for definition in definitions)
    assert "odd" not in profile and profile.count("(") == profile.count(")")
    writes = [
        (verb, paths[name]) for verb, name in re.findall(r'\((\w+) file-write\* \(subpath \(param "(\w+)', profile)
    ]
    assert [rule for rule in writes if rule[1].startswith(str(cwd))] == [
        ("allow", str(cwd)),
        ("deny", f"{cwd}/store"),
        ("allow", f"{cwd}/store/s/agent-files"),
    ]


def test_the_page_lists_every_hidden_path_and_every_allowed_variable():
    page = (Path(__file__).parents[3] / "docs/sandbox.md").read_text()
    listed = {*ALLOWED, *credentials.IN_HOME, *credentials.IN_CONFIG, *credentials.IN_SYSTEM, *credentials.NAMED_BY}
    listed |= credentials.MOVED_BY.keys()
    assert listed - set(re.split(r"[\s`]+", page)) == set()
