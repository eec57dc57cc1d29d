"""Claude Code's prompts that were typed during a turn, which get no user line.

Newer versions write an attachment. Older ones only note that the prompt joined the queue and was removed from it.
"""

from typing import Any

from msgspec import Struct

from rlmlog.adapters.importers.steps import Content, MessageStep
from rlmlog.adapters.importers.values import content


class _Queued(Struct):
    key: str
    said: Content
    is_told: bool = False
    removed_at: str = ""


class PromptQueue:
    def __init__(self) -> None:
        self._waiting: list[_Queued] = []
        self._removed: list[_Queued] = []

    def operate(self, key: str, at: str, line: dict[str, Any]) -> None:
        operation, said = line.get("operation"), content(line.get("content"))
        if operation == "enqueue":
            self._waiting.append(_Queued(key, said))
        elif operation == "popAll":  # The user took them back.
            self._waiting.clear()
        elif operation in ("dequeue", "remove") and self._waiting:
            taken = next((one for one in self._waiting if one.said == said), self._waiting[0])
            self._waiting.remove(taken)
            if operation == "remove":
                taken.removed_at = at
                self._removed.append(taken)

    def told(self, text: str) -> None:
        """A line of its own has this prompt."""
        for one in (*self._removed, *self._waiting):
            if not one.is_told and one.said.text and one.said.text in text:
                one.is_told = True

    def attached(self, key: str, at: str, attachment: dict[str, Any]) -> MessageStep:
        said = content(attachment.get("prompt"))
        self.told(said.text)
        is_typed = attachment.get("commandMode", "prompt") == "prompt" and not attachment.get("isMeta")
        return MessageStep(f"{key}/prompt", at, "user", said, is_injected=not is_typed)

    def delivered(self) -> list[MessageStep]:
        """Ask as a reply begins: those that were removed for it, and that no line has told."""
        if not self._removed:
            return []
        removed, self._removed = self._removed, []
        untold = (one for one in removed if not one.is_told and one.said != Content())
        return [MessageStep(f"{one.key}/prompt", one.removed_at, "user", one.said) for one in untold]
