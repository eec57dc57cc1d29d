"""Run every benchmark, or the named ones: python benchmarks/run.py [NAME ...]"""

import platform
import sqlite3
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
from commands import commands
from kernels import kernels
from log import many_writers, message_sizes, one_writer, replaying
from scale import memory, million_events, shapes, start_up
from sub_calls import sub_calls


def script(name):
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)


OURS = (one_writer, many_writers, replaying, message_sizes, million_events, shapes, start_up, commands)
OURS += (memory, kernels, sub_calls)
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in OURS}
BENCHMARKS |= {
    name: partial(script, name)
    for name in ("steps", "steering", "frameworks", "importing", "auditing", "viewer", "postgres")
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"no benchmark named {unknown.pop()}: they are {', '.join(BENCHMARKS)}")
print(platform.platform(), f"{psutil.cpu_count()} cores", sep=", ", end=", ")
print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
for name in sys.argv[1:] or BENCHMARKS:
    print(flush=True)
    BENCHMARKS[name]()
