import pytest

import rlmlog
from rlmlog.adapters.importers.projects import Projects
from rlmlog.adapters.importers.steps import Workplace
from rlmlog.core.errors import InvalidInput
from support.transcripts import Claude, Codex, Prime, paid, trajectory, write

pytestmark = pytest.mark.anyio


def on(branch, cwd="/home/dev/shop"):
    return Claude(cwd=cwd, gitBranch=branch)


LINES = on("main").user(1, "go"), on("main").reply(2), on("acme-deal", "/home/dev/shop/web").reply(3)


@pytest.mark.parametrize(
    "place",
    [
        Workplace("/home/dev/shop/"),
        Workplace("C:\\Users\\dev\\shop"),
        Workplace("\\\\?\\C:\\dev\\shop\\.claude\\worktrees\\fix\\src"),
        Workplace("/w/shop/.worktrees/dev/fix"),
        Workplace("/w/shop.worktrees/fix"),
        Workplace("/home/dev/.codex/worktrees/1a2b/shop/src"),
        Workplace("/home/dev/.cursor/worktrees/shop/abc"),
        Workplace("/w/copy", repository="git@example.com:acme/shop.git"),
        Workplace("/w/copy", repository="https://dev:secret@example.com/acme/shop/?token=x"),
        Workplace("D:\\shop\\src", repository="D:\\shop"),
    ],
)
def test_a_project_has_one_name_wherever_it_is_checked_out(place):
    assert Projects().of(place) == "shop"


def test_a_subfolder_is_of_the_same_project_unless_it_is_one_of_a_home():
    projects, folders = Projects(), ("/home/dev", "/home/dev/shop", "/home/dev/shop/web", "/home/dev/shop2")
    assert [projects.of(Workplace(folder)) for folder in folders] == ["dev", "shop", "shop", "shop2"]


async def test_each_call_has_the_labels_of_its_place(auditor, tmp_path):
    await auditor.load(write(tmp_path / "s.jsonl", *LINES, on("", "/srv/notes").reply(4)))
    assert await auditor.by_call("project", "branch") == [("shop", "main"), ("shop", "acme-deal"), ("notes", None)]
    assert await auditor.by_call("source") == [("claude-code",)] * 3


async def test_the_other_formats_say_where_they_worked(auditor, tmp_path):
    git = {"branch": "main", "repository_url": "https://example.com/a/shop.git", "repoUrl": "h:a/shop"}
    turn = Codex.line(2, "turn_context", cwd="/w/src")
    write(tmp_path / "c.jsonl", *Codex.start(1, "c", cwd="/w", git=git), turn, Codex.count(3, 5, 5))
    write(
        tmp_path / "p.jsonl",
        Prime.header(0, "p", git=git | {"branch": "old"}),
        Prime.entry(1, "git_state", git=git),
        Prime.reply(2, 5),
    )
    run = trajectory(paid(5))
    run["agent"]["extra"] = {"cwds": ["/w/shop"], "git_branches": ["main"]}
    write(tmp_path / "a.json", run)
    await auditor.load(tmp_path)
    assert [await auditor.by_call("project", "branch", session=one) for one in auditor.states] == [
        [("shop", "main")]
    ] * 3


async def test_the_users_labels_hold_for_every_call_and_outlast_later_imports(auditor, tmp_path):
    await auditor.load(path := write(tmp_path / "s.jsonl", *LINES), labels={"team": "a"})
    for result in ("updated", "unchanged"):
        await auditor.load(path, labels={"team": "b", "project": "mine"})
        assert auditor.report.sessions[0].result == result
    await auditor.load(write(path, *LINES, on("next").reply(4)))
    expected = [("b", "mine", branch) for branch in ("main", "acme-deal", "next")]
    assert await auditor.by_call("team", "project", "branch") == expected


async def test_an_erased_value_does_not_come_back(auditor, tmp_path):
    await auditor.load(path := write(tmp_path / "s.jsonl", *LINES), labels={"user": "robin"})
    await rlmlog.redact(auditor.store, "s1", text=["acme", "robin"])
    await auditor.load(path, labels={"user": "robin"})
    await auditor.load(write(path, *LINES, on("next").reply(4), on("acme-deal").reply(5)), labels={"user": "robin"})
    branches = ("main", "[redacted]-deal", "next", "[redacted]-deal")
    assert await auditor.by_call("user", "branch") == [("[redacted]", branch) for branch in branches]


async def test_a_bad_label_is_refused_before_anything_is_written(auditor, tmp_path):
    with pytest.raises(InvalidInput, match="label team"):
        await auditor.load(write(tmp_path / "s.jsonl", *LINES), labels={"team": ""})
    assert not await auditor.store.sessions()
