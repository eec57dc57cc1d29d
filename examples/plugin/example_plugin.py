"""A provider and an importer. pyproject.toml declares them, with the store of ../custom_store.py.

pip install examples/plugin
rlmlog import examples/plugin/chat.jsonl --store segments:sessions
rlmlog run "What is 2**100?" --model ollama/qwen3 --store segments:sessions
"""

import json
from typing import Any

from rlmlog import Usage
from rlmlog.plugins import (
    Content,
    EndStep,
    Importer,
    MessageStep,
    ReplyStep,
    Source,
    SourceAgent,
    SourceFile,
    Transcript,
    chat_completions,
)

OLLAMA = chat_completions("http://localhost:11434/v1")


def recognise(path: str, record: dict[str, Any]) -> SourceFile | None:
    """Each line of a chat log names its chat."""
    return SourceFile(path, id=str(record["chat"])) if {"chat", "who", "said"} <= record.keys() else None


def read(source: Source) -> Transcript:
    root = SourceAgent()
    with open(source.files[0].path, encoding="utf-8-sig") as file:
        lines = [json.loads(line) for line in file if line.strip()]
    for number, line in enumerate(lines):
        # The log only grows, so a line's number is a key that stays the same from one import to the next.
        key, content = f"line/{number}", Content(line["said"])
        if line["who"] == "user":
            root.steps.append(MessageStep(key, line["at"], "user", content))
        else:
            usage = Usage(*line["tokens"]) if "tokens" in line else Usage(complete=False)
            root.steps.append(ReplyStep(key, line["at"], [content], model=line["who"], usage=usage))
            root.steps.append(EndStep(f"{key}/end", line["at"], "done"))
    return Transcript([root])


CHATLOG = Importer(title="chat logs", recognise=recognise, read=read)
