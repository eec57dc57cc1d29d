"""One session's log: writing it through the journal, reading and replaying it, and its caches."""
