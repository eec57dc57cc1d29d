"""The files of a session's directory."""

from rlmlog.stores.disk import Stat

LOG = "events.jsonl"
SNAPSHOT = "snapshot.cache"
SUMMARY = "summary.cache"
REWRITE = "events.rewrite"
TORN = "torn-"
OWN_FILES = (LOG, SNAPSHOT, SUMMARY, REWRITE, TORN)
"""How the names of the store's files start. Everything else in a session's directory is the agents'."""


def stamp(log: Stat) -> bytes:
    """The first line of a summary. It no longer fits once the log has changed."""
    return b"%d %d" % (log.size, log.modified_ns)
