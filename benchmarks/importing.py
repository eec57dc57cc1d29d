"""Import speed on generated Claude Code logs, and `rlmlog usage` against ccusage.

    python benchmarks/importing.py [--megabytes 500] [--ccusage PATH]

ccusage is taken from PATH unless it is named: npm install --global ccusage@20.0.24
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

RLMLOG = [sys.executable, "-m", "rlmlog.adapters.cli"]
WORDS = 'def return self value = (config) "name" const import error the of a file test \n \n \t if for → {} // 42'


class Logs:
    """Sessions as Claude Code 2.1 writes them: a line for each content block, and each tool's output twice."""

    def __init__(self, home: Path) -> None:
        self.home, self.random = home, random.Random(1)
        self.corpus = " ".join(self.random.choices(WORDS.split(" "), k=200_000))
        self.clock = datetime(2026, 3, 1, tzinfo=UTC)
        self.counts: Counter[str] = Counter()

    def text(self, median: int) -> str:
        start = self.random.randrange(len(self.corpus) // 2)
        return self.corpus[start : start + min(int(median * self.random.lognormvariate(0, 1.2)) + 1, 60_000)]

    def id(self) -> str:
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def session(self) -> None:
        session = self.id()
        self.clock += timedelta(minutes=30)
        self.counts["sessions"] += 1
        calls = min(int(self.random.lognormvariate(3.9, 0.9)) + 1, 1500)
        self.agent(self.home / "projects" / f"project-{self.random.randrange(20)}" / session, session, None, calls)

    def agent(self, folder: Path, session: str, agent: str | None, calls: int) -> None:
        lines: list[dict[str, Any]] = []

        def add(kind: str, **fields: Any) -> None:
            self.clock += timedelta(milliseconds=self.random.randrange(20, 3000))
            start = {"parentUuid": lines[-1]["uuid"] if lines else None, "isSidechain": bool(agent), "type": kind}
            at = self.clock.isoformat(timespec="milliseconds")[:-6] + "Z"
            end = {"userType": "external", "cwd": "/home/user/project", "version": "2.1.156", "gitBranch": "main"}
            whose = {"sessionId": session, **({"agentId": agent} if agent else {})}
            lines.append({**start, **fields, "uuid": self.id(), "timestamp": at, **whose, **end})

        add("user", message={"role": "user", "content": self.text(300)})
        for number in range(1, calls + 1):
            last = number == calls or (not agent and self.random.random() < 0.1)
            child = None if last or agent or self.random.random() > 0.015 else self.id().replace("-", "")[:17]
            call = f"toolu_{self.id()[:24]}"
            blocks: list[dict[str, Any]] = []
            if self.random.random() < 0.3:
                blocks.append({"type": "thinking", "thinking": self.text(300), "signature": "E" * 500})
            if last or self.random.random() < 0.5:
                blocks.append({"type": "text", "text": self.text(150)})
            if not last:
                arguments = {"prompt" if child else "command": self.text(200), "description": self.text(15)}
                blocks.append(
                    {"type": "tool_use", "id": call, "name": "Agent" if child else "Bash", "input": arguments}
                )
            for message in self.reply(blocks, "claude-haiku-4-5" if agent else "claude-sonnet-4-6", last):
                add("assistant", message=message, requestId=f"req_{message['id'][4:]}")
            if last and number < calls:
                add("system", subtype="turn_duration", durationMs=11308)
                add("user", message={"role": "user", "content": self.text(200)})
            elif not last:
                if child:
                    self.agent(folder, session, child, self.random.randrange(3, 25))
                output = self.text(700)
                outcome = {"status": "completed", "agentId": child} if child else {"stdout": output, "stderr": ""}
                result = {"tool_use_id": call, "type": "tool_result", "content": output}
                add("user", message={"role": "user", "content": [result]}, toolUseResult=outcome)
        path = folder / "subagents" / f"agent-{agent}.jsonl" if agent else folder.with_suffix(".jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        text = "".join(json.dumps(line, separators=(",", ":"), ensure_ascii=False) + "\n" for line in lines)
        with path.open("ab") as file:
            self.counts.update(bytes=file.write(text.encode()), lines=len(lines), files=1)

    def reply(self, blocks: list[dict[str, Any]], model: str, last: bool) -> list[dict[str, Any]]:
        fresh, output, read, written = (self.random.randrange(1, most) for most in (20, 900, 150_000, 4000))
        self.counts.update(input=fresh, output=output, cache_read=read, cache_write=written)
        usage = {
            "input_tokens": fresh,
            "cache_creation_input_tokens": written,
            "cache_read_input_tokens": read,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": written},
            "output_tokens": output,
            "service_tier": "standard",
        }
        common = {"model": model, "id": f"msg_{self.id()[:24]}", "type": "message", "role": "assistant"}
        stop = "end_turn" if last else "tool_use"
        return [{**common, "content": [block], "stop_reason": stop, "usage": usage} for block in blocks]


def run(command: list[str], **environment: str) -> tuple[float, float, float, bytes]:
    """Seconds, CPU seconds, the peak MB of the largest process, and what it printed."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    peak = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - began, used.ru_utime + used.ru_stime, peak, printed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--ccusage", default=shutil.which("ccusage"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs, store = Logs(Path(scratch, "claude")), ["--store", f"jsonl:{scratch}/store", "--json"]
        while logs.counts["bytes"] < options.megabytes * 1e6:
            logs.session()
        os.sync()
        counts, size = logs.counts, logs.counts["bytes"] / 1e6
        print(f"{size:.0f} MB: {counts['sessions']:,} sessions, {counts['files']:,} files, {counts['lines']:,} lines")
        importing = [*RLMLOG, "import", str(logs.home), *store]
        seconds, cpu, peak, _ = run(importing)
        print(f"first import  {seconds:6.2f} s  {size / seconds:.0f} MB/s, {cpu:.1f} s of CPU, {peak:.0f} MB a process")
        print(f"import again  {statistics.median(run(importing)[0] for _ in range(3)):6.2f} s")
        ours, theirs = [], []
        for _ in range(5):
            ours.append(run([*RLMLOG, "usage", "--by", "day", *store]))
            if options.ccusage:
                command = [options.ccusage, "claude", "daily", "--offline", "--json"]
                theirs.append(run(command, CLAUDE_CONFIG_DIR=str(logs.home)))
        total, seconds = json.loads(ours[0][3])["total"], statistics.median(one[0] for one in ours)
        if any(total[bucket] != counts[bucket] for bucket in ("input", "output", "cache_read", "cache_write")):
            sys.exit(f"the total {total} is not that of the logs")
        print(f"rlmlog usage  {seconds:6.2f} s  ${float(total['cost_usd']):,.2f}")
        if not theirs:
            print("ccusage was not found, so it was not compared")
            return
        peer, cost = statistics.median(one[0] for one in theirs), json.loads(theirs[0][3])["totals"]["totalCost"]
        print(f"ccusage       {peer:6.2f} s  ${cost:,.2f}, {peer / seconds:.1f} times as long")


if __name__ == "__main__":
    main()
