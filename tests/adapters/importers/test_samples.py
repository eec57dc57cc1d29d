"""Real transcripts with known totals. They are not part of the repository."""

import json
import os
from decimal import Decimal
from pathlib import Path

import pytest

pytestmark = pytest.mark.anyio
SAMPLES = Path(os.environ.get("RLMLOG_SAMPLES") or Path(__file__).parents[4] / "shared/samples")
BUCKETS = ("input", "output", "cache_read", "cache_write")


def samples(name):
    folders = sorted(path.parent for path in SAMPLES.glob(f"*/*/{name}"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: f"{folder.parent.name}/{folder.name}")


def nodes(node):
    return [node, *(one for child in node.children for one in nodes(child))]


def counts(usage):
    return {bucket: getattr(usage, bucket) for bucket in BUCKETS}


@samples("expected.json")
async def test_every_agent_has_its_expected_totals_and_parent(auditor, folder):
    expected = json.loads((folder / "expected.json").read_text())
    await auditor.load(folder)
    found = {}
    for session, state in auditor.states.items():
        names = {"root": "trajectory.json" if folder.parent.name == "atif" else session}
        calls = {spawn.agent: spawn.tool_call for spawn in await auditor.events("spawned", session)}
        for node in nodes(state.tree):
            name, parent = names.get(node.id, node.id), state.agents[node.id].parent
            found[name] = (names.get(parent, parent), counts(node.own), counts(node.total))
            assert expected["agents"][name].get("spawn_call") in (None, calls.get(node.id))
    assert found == {name: (one["parent"], one["own"], one["total"]) for name, one in expected["agents"].items()}
    overall = {bucket: sum(getattr(one.total, bucket) for one in auditor.report.sessions) for bucket in BUCKETS}
    assert overall == expected["total"]


@samples("total.json")
async def test_a_session_has_its_known_total(auditor, folder):
    total = (await auditor.load(folder)).total
    assert (counts(total), total.complete) == (json.loads((folder / "total.json").read_text()), True)


@samples("ground-truth.json")
async def test_prime_agents_totals_are_what_its_provider_served(auditor, folder):
    truth = json.loads((folder / "ground-truth.json").read_text(), parse_float=Decimal)

    def served(usage):
        return usage["input"], usage["output"], usage["cacheRead"], usage["cacheWrite"], usage["cost"]["total"]

    def billed(usage):
        return *counts(usage).values(), usage.cost_usd or 0

    tree = await auditor.load(folder)
    assert billed(tree.total) == served(truth["overall"])
    assert {node.name: (node.id, billed(node.own)) for node in nodes(tree)} == {
        name: (one["id"], served(one["usage"])) for name, one in truth["perAgent"].items()
    }
    short = truth["comparison"]["rootTotalCostShortfallPercent"]
    assert [f"({short}%) short" in remark for remark in auditor.remarks] == ([True] if short else [])
