import subprocess

import pytest

from rlmlog.adapters.providers.scripted import Answer, ScriptedModel
from support.commands import rlmlog, rlmlog_json
from support.machines import best_sandbox, require
from support.plays import MODEL

KEY = "sk-planted-0123456789abcdefghij"


class Desk:
    """A user's home, with credentials and a project. Each `run` is a real command whose model writes these cells."""

    key = KEY

    def __init__(self, root):
        self.root, self.home, self.project = root, root / "home", root / "home" / "project"
        self.store, self.machine, self.cwd = str(self.home / "store"), (), self.project
        for name in (".ssh/id_ed25519", ".aws/credentials", ".pgpass", ".config/gh/hosts.yml"):
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(f"private {name}")
        (self.home / ".gitconfig").write_text("[user]\nname = test\nemail = test@example.invalid\n")
        self.project.mkdir()
        self.env = {"HOME": str(self.home), "RLMLOG_API_KEY": KEY, "RLMLOG_SANDBOX": "on"}
        self.env |= {"XDG_DATA_HOME": str(self.home / "data"), "XDG_CACHE_HOME": str(self.home / "cache")}

    def git(self, *arguments):
        done = subprocess.run(["git", *arguments], cwd=self.project, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def command(self, *arguments, **options):
        return rlmlog(*arguments, "--store", self.store, env=self.env, cwd=self.cwd, machine=self.machine, **options)

    def json(self, *arguments):
        return rlmlog_json(*arguments, "--store", self.store, env=self.env, cwd=self.cwd)

    def run(self, *cells, flags=(), status=0, resume=False, session="s"):
        """The result of each cell."""
        waiting, results = list(cells), []

        def script(seen):
            if "child's task" in seen.messages[0].text:
                code = seen.messages[0].text.partition("child's task ")[2]
                return Answer(seen.messages[-1].text) if seen.messages[-1].role == "tool" else Answer(code=code)
            if seen.messages[-1].role == "tool" or results:
                results.append(seen.messages[-1].text.strip())
            return Answer(code=waiting.pop(0)) if waiting else Answer("done")

        start = ("resume", session, "more") if resume else ("run", "task", "--session", session, "--model", MODEL)
        with ScriptedModel(script) as self.model:
            self.done = self.command(*start, "--base-url", self.model.base_url, *flags, status=status)
        return results


@pytest.fixture
def any_desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture
def desk(any_desk):
    require(best_sandbox() == "namespaces", "namespaces for ordinary programs")
    return any_desk
