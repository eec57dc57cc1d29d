"""Small transcripts in other agents' formats. `n` numbers a line and gives it its time."""

import json


def at(n):
    return f"2026-05-01T10:{n // 60:02}:{n % 60:02}.000Z"


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (record if isinstance(record, str) else json.dumps(record, ensure_ascii=False) for record in records)
    path.write_text("".join(line + "\n" for line in lines))
    return path


class Claude:
    def __init__(self, session="s1", **common):
        self.common = {"sessionId": session, **common}

    def line(self, n, kind, **fields):
        return {"type": kind, "uuid": f"u{n}", "parentUuid": f"u{n - 1}", "timestamp": at(n), **self.common, **fields}

    def user(self, n, content, **fields):
        return self.line(n, "user", message={"role": "user", "content": content}, **fields)

    def reply(self, n, block="ok", *, id=None, tokens=100, out=10, stop="end_turn", usage=None, model=None, **fields):
        message = {
            "id": id or f"msg_{n}",
            "model": model or "claude-sonnet-4-6",
            "content": [{"type": "text", "text": block} if isinstance(block, str) else block],
            "stop_reason": stop,
            "usage": {"input_tokens": tokens, "output_tokens": out, **(usage or {})},
        }
        return self.line(n, "assistant", message=message, **fields)

    def spawn(self, n, call, prompt, tool="Task", **fields):
        block = {"type": "tool_use", "id": call, "name": tool, "input": {"prompt": prompt, "description": "helper"}}
        return self.reply(n, block, stop="tool_use", **fields)

    def result(self, n, call, *, error=False, **outcome):
        block = {"type": "tool_result", "tool_use_id": call, "content": "result", "is_error": error}
        return self.user(n, [block], toolUseResult=outcome or "text")


class Codex:
    @staticmethod
    def line(n, kind, ordinal=None, **payload):
        return {"timestamp": at(n), "ordinal": ordinal, "type": kind, "payload": payload}

    @classmethod
    def start(cls, n, id, parent=None, **meta):
        source = {"subagent": {"thread_spawn": {"parent_thread_id": parent}}} if parent else "cli"
        return cls.line(n, "session_meta", id=id, source=source, **meta), cls.line(n, "turn_context", model="gpt-5")

    @classmethod
    def say(cls, n, role, text):
        return cls.line(n, "response_item", type="message", role=role, content=[{"type": "input_text", "text": text}])

    @classmethod
    def count(cls, n, total, last, **more):
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": {"input_tokens": last, **more}}
        return cls.line(n, "event_msg", type="token_count", info=info)


class Prime:
    @staticmethod
    def header(n, id, **fields):
        return {"type": "session", "version": 3, "id": id, "timestamp": at(n), "cwd": "/", **fields}

    @staticmethod
    def entry(n, kind, **fields):
        return {"type": kind, "id": f"e{n}", "parentId": f"e{n - 1}", "timestamp": at(n), **fields}

    @staticmethod
    def usage(tokens, total=None):
        return {"input": tokens, "output": 0, "totalTokens": total or tokens, "cost": {"total": tokens * 0.001}}

    @classmethod
    def user(cls, n, text):
        return cls.entry(n, "message", message={"role": "user", "content": text})

    @classmethod
    def reply(cls, n, tokens, *, stop="stop", total=None, code=None, **fields):
        call = {"type": "toolCall", "id": f"c{n}", "name": "ipython", "arguments": {"code": code}}
        message = {"role": "assistant", "provider": "demo", "model": "m", "usage": cls.usage(tokens, total)}
        content = [call] if code else [{"type": "text", "text": "ok"}] if tokens else []
        return cls.entry(n, "message", message={**message, "content": content, "stopReason": stop}, **fields)

    @classmethod
    def attribution(cls, n, target, child, aggregate):
        usages = {"childUsage": cls.usage(child), "aggregateUsage": cls.usage(aggregate)}
        return cls.entry(n, "child_usage_attributed", targetId=target, **usages)


def trajectory(*steps, **fields):
    numbered = [{"step_id": n, "source": "agent", "message": "ok", **step} for n, step in enumerate(steps, 1)]
    agent = {"name": "a", "version": "1", "model_name": "gpt-4.1"}
    return {"schema_version": "ATIF-v1.7", "session_id": "run", "agent": agent, "steps": numbered, **fields}


def paid(tokens, *children, **metrics):
    results = [{"subagent_trajectory_ref": list(children)}] if children else []
    return {
        "metrics": {"prompt_tokens": tokens, "completion_tokens": 0, **metrics},
        "observation": {"results": results},
    }
