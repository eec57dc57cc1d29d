"""The library for code that is not async: the functions of `rlmlog`, with the same arguments and no `await`."""

import os
from collections.abc import Callable, Iterator

import rlmlog
from rlmlog.adapters.operations.blocking import RunHandle, start
from rlmlog.adapters.operations.copying import Copied
from rlmlog.adapters.operations.importing import ImportReport
from rlmlog.adapters.recording.blocking import Session
from rlmlog.runtime.audit.seals import Verdict
from rlmlog.runtime.session.blocking import Store, blocking_call, blocking_function, blocking_iterator

__all__ = [
    "RunHandle",
    "Session",
    "Store",
    "approvals",
    "build_catalogue",
    "cancel",
    "context",
    "copy",
    "copy_all",
    "count_sessions",
    "decide",
    "events",
    "explain",
    "export",
    "fork",
    "import_transcripts",
    "label_values",
    "open_store",
    "prune",
    "redact",
    "redact_all",
    "remove",
    "replay",
    "reprice",
    "request",
    "resume",
    "run",
    "seal",
    "search",
    "secrets",
    "send",
    "sessions",
    "start",
    "submit",
    "usage",
    "verify",
    "verify_all",
    "watch_transcripts",
]


def open_store(location: str | os.PathLike[str]) -> Store:
    return Store(rlmlog.open_store(location))


copy_all: Callable[..., Iterator[Copied]] = blocking_iterator(rlmlog.copy_all)
events = blocking_iterator(rlmlog.events)
watch_transcripts: Callable[..., Iterator[ImportReport]] = blocking_iterator(rlmlog.watch_transcripts)

build_catalogue = blocking_call(rlmlog.build_catalogue)
approvals = blocking_call(rlmlog.approvals)
cancel = blocking_call(rlmlog.cancel)
context = blocking_call(rlmlog.context)
count_sessions = blocking_call(rlmlog.count_sessions)
decide = blocking_call(rlmlog.decide)
explain = blocking_call(rlmlog.explain)
export = blocking_call(rlmlog.export)
fork = blocking_call(rlmlog.fork)
import_transcripts = blocking_call(rlmlog.import_transcripts)
label_values = blocking_call(rlmlog.label_values)
prune = blocking_call(rlmlog.prune)
redact = blocking_call(rlmlog.redact)
redact_all = blocking_call(rlmlog.redact_all)
remove = blocking_call(rlmlog.remove)
replay = blocking_call(rlmlog.replay)
reprice = blocking_call(rlmlog.reprice)
request = blocking_call(rlmlog.request)
seal = blocking_call(rlmlog.seal)
search = blocking_call(rlmlog.search)
secrets = blocking_call(rlmlog.secrets)
send = blocking_call(rlmlog.send)
sessions = blocking_call(rlmlog.sessions)
usage = blocking_call(rlmlog.usage)
verify = blocking_call(rlmlog.verify)
verify_all: Callable[..., Iterator[Verdict]] = blocking_iterator(rlmlog.verify_all)

copy = blocking_function(rlmlog.copy)
resume = blocking_function(rlmlog.resume)
run = blocking_function(rlmlog.run)
submit = blocking_function(rlmlog.submit)
