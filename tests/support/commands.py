"""Running the real command in a process of its own."""

import json
import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "rlmlog.adapters.cli"]


def clean_environment(**extra):
    inherited = ("RLM", "OPENAI", "ANTHROPIC")
    kept = (name for name in os.environ if not name.startswith(inherited) or name == "RLMLOG_SANDBOX")
    return {**{name: os.environ[name] for name in kept}, **extra}


def rlmlog(*arguments, status=0, env=None, machine=(), **options):
    command = [*machine, *COMMAND, *map(str, arguments)]
    options.setdefault("input", "")
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(**env or {}), **options)
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    # Progress output quotes the start of each result, which may be a cell's own traceback.
    own_lines = [line for line in done.stderr.splitlines() if ": result error" not in line]
    assert "Traceback (most recent" not in "".join(own_lines), done.stderr
    return done


def rlmlog_json(*arguments, **options):
    return json.loads(rlmlog(*arguments, "--json", **options).stdout)
