"""What the benchmarks of the log and the kernels share."""

import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

RLMLOG = str(Path(sysconfig.get_path("scripts"), "rlmlog"))
MODEL = "openai/gpt-5"
STORES = ("jsonl", "sqlite")
ROUNDS = 9

_dice = random.Random(0)
_WORDS = ["".join(_dice.choices("etaoinshrdlu", k=_dice.randint(2, 9))) for _ in range(2000)] + ['"quoted"', "\n"] * 20


def texts(size, count=64):
    return [" ".join(_dice.choices(_WORDS, k=size // 3 + 1))[:size] for _ in range(count)]


@contextmanager
def scratch():
    """Under the working directory, since /tmp may be in memory, where fsync is free."""
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as directory:
        yield Path(directory).absolute()
    os.sync()


def medians(contenders, rounds=ROUNDS):
    """Each round runs every contender once, so that a slow spell of the machine hits them all."""
    results = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name].append(contender())
    return {name: statistics.median(figures) for name, figures in results.items()}


def process_seconds(*command, cwd=None):
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=cwd)
    return time.perf_counter() - began


def peak_megabytes(*command):
    """A small launcher measures it, since a child starts with its parent's peak."""
    launcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL)\n"
    launcher += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peak = int(subprocess.check_output([sys.executable, "-c", launcher, *command], stderr=subprocess.DEVNULL))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def report(label, figure, note=""):
    print(f"  {label:<52}{figure:>18}  {note}", flush=True)


def verdict(met):
    return "met" if met else "MISSED"
