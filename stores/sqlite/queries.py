"""The statements on the store's tables."""

# A row's position is its session's key times SPAN, plus its seq: one B-tree, with each session's rows together.
SPAN = 1 << 32

_LAST = "SELECT max(position) FROM rlmlog_lines WHERE position > {0} << 32 AND position < ({0} + 1) << 32"
SPAN_OF = f"SELECT key, ifnull(({_LAST.format('key')}), 0) % {SPAN} FROM rlmlog_sessions WHERE id = ?"
"""A session's key and its last seq."""
SUMMARIES = f"""SELECT id, CAST(summary AS BLOB) FROM rlmlog_sessions AS s LEFT JOIN rlmlog_summaries AS cached
                ON cached.key = s.key AND cached.position = ({_LAST.format("s.key")})"""
STAMPS = """SELECT CAST(group_concat(id || ' ' || ifnull((
                 SELECT hex(substr(line, instr(line, ',"hash":"') + 9, 12)) || ' ' || position
                 FROM rlmlog_lines WHERE position > s.key << 32 AND position < (s.key + 1) << 32
                 ORDER BY position DESC LIMIT 1
             ), ''), char(10)) AS BLOB) FROM rlmlog_sessions AS s"""
"""A line for each session, with the start of its last hash and its last position."""
LAST_SUMMARY = "SELECT CAST(summary AS BLOB) FROM rlmlog_summaries JOIN rlmlog_sessions USING (key) WHERE id = ?"
SAVE_SUMMARY = f"REPLACE INTO rlmlog_summaries SELECT ?1, ?2, ?3 WHERE ?2 = ({_LAST.format('?1')})"
"""Only if the log still ends there. An erasure or a removal since then would otherwise get its text back."""
SNAPSHOT = "SELECT CAST(snapshot AS BLOB) FROM rlmlog_snapshots JOIN rlmlog_sessions USING (key) WHERE id = ?"
SAVE_SNAPSHOT = "REPLACE INTO rlmlog_snapshots SELECT key, ? FROM rlmlog_sessions WHERE id = ?"
ADD_SESSION = "INSERT INTO rlmlog_sessions (id) VALUES (?)"
INSERT = "INSERT INTO rlmlog_lines VALUES (?, CAST(? AS TEXT))"
INSERT_NEXT = """INSERT INTO rlmlog_lines VALUES (
    ifnull((SELECT position + 1 FROM rlmlog_lines WHERE position = ? - 1), 'none'), CAST(? AS TEXT))"""
"""Fails as a mismatch of types if the line before it is gone, as after a restore from a backup."""
REPLACE = "UPDATE rlmlog_lines SET line = CAST(? AS TEXT) WHERE position = ?"
