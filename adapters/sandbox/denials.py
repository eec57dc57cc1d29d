"""Recognising the sandbox's work in a cell's output, to say which setting lifts it.

A program that is denied sees an ordinary error, and the system does not report the denial. So this goes by the words.
"""

import os
import re
from typing import NamedTuple

from rlmlog.adapters.sandbox.confinement import Confinement
from rlmlog.adapters.sandbox.policy import Policy

_READ_ONLY = re.compile(r"read-only file ?system|\bEROFS\b", re.IGNORECASE)
_FORBIDDEN = re.compile(r"permission denied|operation not permitted|\bEACCES\b", re.IGNORECASE)
_HIDDEN = re.compile(r"no such file|\bENOENT\b|resource busy|unable to open database", re.IGNORECASE)
_SSH = re.compile(r"Permission denied \(publickey|Host key verification failed")
_OFFLINE = re.compile(
    r"network is unreachable|name resolution|not resolve|name or service not known|nodename nor servname"
    r"|connection refused|couldn't connect|failed to connect|connection attempts failed|EAI_AGAIN|ENETUNREACH",
    re.IGNORECASE,
)
_MOST_LINES = 50


class Denial(NamedTuple):
    setting: str
    """The one that would lift it."""
    note: str
    """For the model."""


def denial_in(output: str, confinement: Confinement) -> Denial | None:
    policy = confinement.policy
    errors = (_READ_ONLY, _FORBIDDEN, _HIDDEN)
    lines = [line for line in output.splitlines() if any(error.search(line) for error in errors)][-_MOST_LINES:]
    hidden = [*(path for path, access in policy.rules.items() if access == "hide"), *policy.sockets]
    for path in hidden:
        if any(_names(line, path, policy) for line in lines):
            if path in policy.store:
                return Denial("sandbox", f"{path} is rlmlog's record, which the sandbox keeps from cells. Leave it be.")
            return _hidden(path)
    if _SSH.search(output) and (keys := next((path for path in hidden if path.endswith("/.ssh")), None)):
        return _hidden(keys)
    if any(map((_READ_ONLY if confinement.mechanism == "namespaces" else _FORBIDDEN).search, lines)):
        return Denial(
            "writable",
            "The sandbox lets cells write only their working directory, their session directory and temporary space. "
            "The user can allow more with the setting `writable`. Install Python packages with `%pip install`.",
        )
    if not policy.network and _OFFLINE.search(output):
        return Denial("network", "The sandbox cuts off the network. The user can allow it with the setting `network`.")
    return None


def _hidden(path: str) -> Denial:
    return Denial("readable", f"The sandbox hides {path}. The user can show it with the setting `readable`.")


def _names(line: str, hidden: str, policy: Policy) -> bool:
    """Whether the line has a path that this rule hides. A relative one counts if it starts with the same name."""
    start = rf"{re.escape(hidden)}|(?<![\w./-])(?:\./|~/)?{re.escape(os.path.basename(hidden))}(?=[/'\"\u2019:])"
    rests = re.findall(rf"""(?:{start})(?![\w.-])(/[^\s'"\u2019:]*)?""", line)
    return any(hidden in policy.sockets or policy.access(os.path.normpath(hidden + rest)) == "hide" for rest in rests)
