"""The tables, and the SQL functions that let each change be a single statement.

A session's row identifies its writer in two ways. `token` is the fencing token: every change locks the row and compares
it, so a displaced writer can change nothing. `owner` is the id of the advisory lock behind the writer's lease (see
lease.py), and only decides whether another process may take the session.
"""

LAYOUT = 1
RESTART_GRACE_SECONDS = 5
FOLLOW_BUCKETS = 1024

# Lines are bytea, so that neither the database's encoding nor a JSON type can change a byte. No statistics are kept
# on columns with text in them, because the planner's samples would keep text that was later erased.
DEFINITIONS = f"""
CREATE TABLE @.rlmlog_layout (version integer PRIMARY KEY);
INSERT INTO @.rlmlog_layout VALUES ({LAYOUT});

CREATE TABLE @.rlmlog_sessions (
    key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" NOT NULL UNIQUE,
    token bigint,
    owner bigint,
    claimed_at timestamptz,
    summary bytea
) WITH (fillfactor = 70);
CREATE TABLE @.rlmlog_lines (key bigint, seq bigint, line bytea NOT NULL, PRIMARY KEY (key, seq));
CREATE TABLE @.rlmlog_snapshots (key bigint PRIMARY KEY, snapshot bytea NOT NULL);
ALTER TABLE @.rlmlog_sessions ALTER summary SET STATISTICS 0;
ALTER TABLE @.rlmlog_lines ALTER line SET STATISTICS 0;
ALTER TABLE @.rlmlog_snapshots ALTER snapshot SET STATISTICS 0;

CREATE VIEW @.rlmlog_events AS
    SELECT id AS session, seq, convert_from(line, 'UTF8') AS line
    FROM @.rlmlog_sessions JOIN @.rlmlog_lines USING (key);

CREATE FUNCTION @.rlmlog_durable() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

-- 'live', 'gone', or 'returning' while a writer from before a restart may still be reconnecting.
CREATE FUNCTION @.rlmlog_presence(owner bigint, claimed_at timestamptz) RETURNS text LANGUAGE sql AS $$
    SELECT CASE
        WHEN owner IS NULL THEN 'gone'
        WHEN EXISTS (
            SELECT FROM pg_catalog.pg_locks
            WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::bigint << 32) + objid::bigint = owner
        ) THEN 'live'
        WHEN claimed_at < pg_postmaster_start_time()
            AND clock_timestamp() < pg_postmaster_start_time() + interval '{RESTART_GRACE_SECONDS} s' THEN 'returning'
        ELSE 'gone'
    END
$$;

CREATE FUNCTION @.rlmlog_claim(session text, new_token bigint, new_owner bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    held record;
    presence text;
BEGIN
    PERFORM @.rlmlog_durable();
    LOOP
        SELECT owner, claimed_at INTO held FROM @.rlmlog_sessions WHERE id = session FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO @.rlmlog_sessions (id) VALUES (session) ON CONFLICT DO NOTHING;
    END LOOP;
    IF held.owner <> new_owner THEN
        presence := @.rlmlog_presence(held.owner, held.claimed_at);
        IF presence <> 'gone' THEN
            RETURN presence;
        END IF;
    END IF;
    UPDATE @.rlmlog_sessions SET token = new_token, owner = new_owner, claimed_at = now() WHERE id = session;
    RETURN 'claimed';
END $$;

CREATE FUNCTION @.rlmlog_release(session text, held bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    log bigint;
BEGIN
    PERFORM @.rlmlog_durable();
    UPDATE @.rlmlog_sessions SET token = NULL, owner = NULL WHERE id = session AND token = held RETURNING key INTO log;
    IF FOUND AND NOT EXISTS (SELECT FROM @.rlmlog_lines WHERE key = log) THEN
        DELETE FROM @.rlmlog_snapshots WHERE key = log;
        DELETE FROM @.rlmlog_sessions WHERE key = log;
    END IF;
END $$;

-- Begins a change to the log. The session's key, or NULL for a writer that has lost it.
CREATE FUNCTION @.rlmlog_change(session text, held bigint, OUT log bigint) LANGUAGE plpgsql AS $$ BEGIN
    PERFORM @.rlmlog_durable();
    UPDATE @.rlmlog_sessions SET summary = NULL WHERE id = session AND token = held RETURNING key INTO log;
END $$;

-- `cuts` are the offsets around each of the joined `lines`.
-- Its plans are cached, and one made while the tables were small must not scan them as they grow.
CREATE FUNCTION @.rlmlog_append(session text, held bigint, again boolean, first bigint, lines bytea, cuts integer[])
RETURNS boolean LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    log bigint := @.rlmlog_change(session, held);
    last bigint := coalesce((SELECT seq FROM @.rlmlog_lines WHERE key = log ORDER BY seq DESC LIMIT 1), 0);
BEGIN
    IF log IS NULL THEN
        RETURN false;
    ELSIF last <> first - 1 THEN
        -- An attempt whose answer was lost may have landed. No one else can have written under this token.
        RETURN again AND last = first - 2 + cardinality(cuts);
    END IF;
    INSERT INTO @.rlmlog_lines SELECT log, last + place, substr(lines, cuts[place] + 1, cuts[place + 1] - cuts[place])
        FROM generate_series(1, cardinality(cuts) - 1) AS place;
    -- Commits that notify wait for one another across the whole server, so only followed sessions do.
    IF NOT pg_try_advisory_xact_lock(hashtext('rlmlog follow'), hashtext(session) & {FOLLOW_BUCKETS - 1}) THEN
        PERFORM pg_notify('rlmlog', session);
    END IF;
    RETURN true;
END $$;

CREATE FUNCTION @.rlmlog_erase(
    session text, held bigint, again boolean, first bigint, added bytea, seqs bigint[], replacements bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    log bigint := @.rlmlog_change(session, held);
BEGIN
    IF NOT @.rlmlog_append(session, held, again, first, added, ARRAY[0, length(added)]) THEN
        RETURN false;
    END IF;
    UPDATE @.rlmlog_lines SET line = replacement FROM unnest(seqs, replacements) AS new (replaced, replacement)
        WHERE key = log AND seq = replaced;
    DELETE FROM @.rlmlog_snapshots WHERE key = log;
    RETURN true;
END $$;

CREATE FUNCTION @.rlmlog_remove(session text, held bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    log bigint := @.rlmlog_change(session, held);
BEGIN
    DELETE FROM @.rlmlog_lines WHERE key = log;
    DELETE FROM @.rlmlog_snapshots WHERE key = log;
    RETURN log IS NOT NULL;
END $$;
"""
