"""Recognising the sandbox's work in a cell's output, to say which setting lifts it.

A program that is denied sees an ordinary error, and the system does not report the denial. So this goes by the error's
words, and by whether the policy really denies the path that it names.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from rlmlog.adapters.sandbox.confinement import Confinement
from rlmlog.adapters.sandbox.policy import Policy

_READ_ONLY = re.compile(r"read-only file ?system|\bEROFS\b", re.IGNORECASE)
_FORBIDDEN = re.compile(r"permission denied|operation not permitted|\bEACCES\b", re.IGNORECASE)
_ABSENT = re.compile(r"no such file|\bENOENT\b|resource busy", re.IGNORECASE)
_SSH = re.compile(r"Permission denied \(publickey|Host key verification failed")
_OFFLINE = re.compile(
    r"(error|errno|fatal|failed|curl:|wget:).{0,500}?"
    r"(unreachable|name resolution|not resolve|not known|refused|connect|EAI_AGAIN|ENETUNREACH)",
    re.IGNORECASE,
)
_PATH = re.compile(r"""['"\u2018`]([^'"\u2019`]+)['"\u2019`]|([^\s'":]*[/.][^\s'":]*)""")
_SHELL = re.compile(r"^/bin/sh: \d+: ")
_MISSING_VARIABLE = re.compile(r"^KeyError: '(\w+)'$", re.MULTILINE)
_MOST_LINES = 50


class Denial(NamedTuple):
    setting: str | None
    """The one that would lift it, if any would."""
    note: str


def denial_in(output: str, confinement: Confinement, cwd: str, own_directory: str) -> Denial | None:
    policy, errors = confinement.policy, (_READ_ONLY, _FORBIDDEN, _ABSENT)
    unwritable = _READ_ONLY if confinement.mechanism == "namespaces" else _FORBIDDEN
    lines = [line for line in output.splitlines() if any(error.search(line) for error in errors)][-_MOST_LINES:]
    named = [(path, line) for line in lines for path in _paths(line, cwd)]
    for path, _ in named:
        if path in policy.sockets or policy.access(path) == "hide":
            return _hidden(path if path in policy.sockets else policy.deciding(path), policy, own_directory)
    if _SSH.search(output) and (keys := [path for path in policy.rules if path.endswith("/.ssh")]):
        return _hidden(keys[0], policy, own_directory) if policy.access(keys[0]) == "hide" else None
    for path, line in named:
        if unwritable.search(line) and policy.access(path) == "read":
            advice = " Install Python packages with `%pip install`." if "-packages" in path else ""
            return Denial("writable", f"The sandbox keeps {path} read-only. The setting `writable` lifts that.{advice}")
    if not policy.network and _OFFLINE.search(output):
        return Denial("network", "The sandbox cuts off the network. The setting `network` lifts that.")
    if names := [name for name in _MISSING_VARIABLE.findall(output) if name in policy.withheld]:
        return Denial("pass_env", f"Cells do not get the variable {names[0]}. The setting `pass_env` lifts that.")
    if "[Errno 18]" in output:
        return Denial(None, "In the sandbox, each writable place is a file system of its own: use shutil.move.")
    return None


def _paths(line: str, cwd: str) -> Iterator[str]:
    """A relative one is taken from where the kernel started."""
    for quoted, bare in _PATH.findall(_SHELL.sub("", line)[:2000]):
        yield os.path.normpath(os.path.join(cwd, quoted or bare))


def _hidden(path: str, policy: Policy, own_directory: str) -> Denial:
    if path in policy.store:
        return Denial("sandbox", f"The sandbox hides {path}, rlmlog's record. Scratch files go in {own_directory}.")
    return Denial("readable", f"The sandbox hides {path}. The setting `readable` lifts that.")
