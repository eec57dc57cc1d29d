"""Verifies a log and prints its head, totals and contexts. Written from docs/log-format.md, with no code of rlmlog's.

python independent_reader.py events.jsonl
python independent_reader.py FILE.db SESSION
"""

import json
import re
import sqlite3
import sys
from decimal import Decimal
from hashlib import sha256
from pathlib import Path

BUCKETS = ("input", "output", "cache_read", "cache_write")


def stored_lines(path, session=None):
    if session is None:
        lines = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf").split(b"\n")
        return [line.rstrip() for line in lines if line.strip()]
    database = sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True)
    rows = database.execute("SELECT line FROM rlmlog_events WHERE session = ? ORDER BY seq", (session,))
    return [line.encode() for (line,) in rows]


def verified(lines):
    """The events of the whole commits."""
    events, previous, erased = [], b"0" * 64, {}
    for seq, line in enumerate(lines, 1):
        head, _, rest = line.partition(b',"hash":"')
        stated, tail = rest[:64], rest[64:]
        digest = sha256(tail).digest()
        if original := re.match(rb'","erased":"([0-9a-f]{64})"', tail):
            erased[seq], digest = digest.hex(), bytes.fromhex(original[1].decode())
        if sha256(previous + head + digest).hexdigest().encode() != stated:
            marks = (re.search(rb'"synced":(\d+),"hash"', later) for later in lines[seq - 1 :])
            if any(mark and int(mark[1]) >= seq for mark in marks):
                sys.exit(f"damaged at event {seq}")
            break
        event, previous = json.loads(line), stated
        if event["seq"] != seq or event.get("format", 1) != 1:
            sys.exit(f"event {seq} is misnumbered, or of another format")
        if event["type"] == "redacted":
            erased = {seq: now for seq, now in erased.items() if event["remains"].get(str(seq)) != now}
        events.append(event)
    if erased:
        sys.exit(f"event {min(erased)} was erased off the record")
    while events[-1].get("more"):
        events.pop()
    return events


def text_of(event):
    body = event.get("body", {})
    if body.get("escaped"):
        return re.sub(r"\\u([0-9a-f]{4})", lambda found: chr(int(found[1], 16)), body.get("text", ""))
    return body.get("text", "")


def fold(events):
    agents = {"root": {"parent": None, "status": "waiting" if events[0]["mode"] == "run" else "running", "context": []}}
    calls, gaps, unknown = {}, {}, {}
    for event in events:
        kind, agent = event["type"], agents.get(event["agent"])
        if kind == "spawned":
            agents[event["agent"]] = {"parent": event["parent"], "status": "queued", "context": []}
        elif kind in ("status_changed", "tombstone"):
            agent["status"] = event.get("status", "deleted")
        elif kind in ("message", "tool_result", "message_delivered"):
            agent["context"].append(event.get("sent", event["seq"]))
        elif kind == "late_tool_result" and event["tool_call"] in unknown.get(event["agent"], {}):
            agent["context"].remove(unknown[event["agent"]].pop(event["tool_call"]))
            agent["context"].append(event["seq"])
        elif kind == "compacted":
            agent["context"][: event["replaces"]] = [event["seq"]]
        elif kind == "gap" and "closes" in event:
            del gaps[event["closes"]]
        elif kind in ("gap", "model_called"):
            gaps[event["seq"]] = (event["agent"], {"complete": event.get("reason") == "in_usage"})
        if kind == "tool_result" and event["outcome"] == "unknown":
            unknown.setdefault(event["agent"], {})[event["tool_call"]] = event["seq"]
        elif kind == "compacted" or event.get("role") == "assistant":
            unknown.pop(event["agent"], None)
        if kind in ("message", "call_ended") and "call" in event:
            del gaps[event["call"]]
        if kind in ("message", "call_ended", "usage_corrected") and "usage" in event:
            calls[event.get("of", event["seq"])] = (event["agent"], event["usage"])
    last = {event["type"]: event["seq"] for event in events}
    if events[0]["mode"] == "imported" and "forked" not in last and last.get("imported", -1) < max(calls, default=0):
        gaps["import"] = ("root", {"complete": False})
    for agent in agents.values():
        agent["total"] = {**dict.fromkeys(BUCKETS, 0), "cost_usd": Decimal(0), "complete": True}
    for spender, usage in (*calls.values(), *gaps.values()):
        while spender is not None:
            total = agents[spender]["total"]
            for bucket in BUCKETS:
                total[bucket] += usage.get(bucket, 0)
            total["cost_usd"] += Decimal(usage.get("cost_usd", 0))
            total["complete"] &= usage.get("complete", True)
            spender = agents[spender]["parent"]
    return agents


if __name__ == "__main__":
    found = verified(stored_lines(*sys.argv[1:]))
    report = {"head": found[-1]["hash"], "agents": fold(found), "texts": [ascii(text_of(event)) for event in found]}
    print(json.dumps(report, default=str))
