"""A reply as it streams, made what it will be on the log: without known secrets, and without a leading thought."""

from rlmlog.core.masking import Secrets

_OPENS, _CLOSES = "<think>", "</think>"


class StreamedText:
    def __init__(self, secrets: Secrets) -> None:
        self._secrets, self._held = secrets, ""
        self._has_begun = self._is_thinking = False

    def take(self, piece: str) -> str:
        """What can be shown now. An end that may yet turn out to be a secret or a tag waits for the next piece."""
        text, self._held = self._held + piece, ""
        if not self._has_begun:
            if self._is_thinking or text.lstrip().startswith(_OPENS):
                thought, closed, text = text.partition(_CLOSES)
                self._is_thinking, self._held = not closed, "" if closed else thought[-len(_CLOSES) :]
                return self.take(text.lstrip()) if closed else ""
            if _OPENS.startswith(text.lstrip()):
                self._held = text
                return ""
            self._has_begun = True
        text = self._secrets.masked(text)
        end = min((_start_of(secret, text) for secret in self._secrets.values), default=len(text))
        self._held = text[end:]
        return text[:end]

    def rest(self) -> str:
        return "" if self._is_thinking else self._held


def _start_of(secret: str, text: str) -> int:
    """Where the text's end begins to spell the secret, or else its length."""
    start = text.find(secret[0], max(len(text) - len(secret) + 1, 0))
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(secret[0], start + 1)
    return len(text) if start < 0 else start
