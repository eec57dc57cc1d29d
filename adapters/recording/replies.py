"""What a reply to someone else's request says, and what it cost."""

import json
from contextlib import suppress

from msgspec.structs import replace

from rlmlog.adapters.providers.failures import usage_of_refusal
from rlmlog.adapters.recording.apis import ModelRequest
from rlmlog.adapters.recording.readers import UsageReader
from rlmlog.core import missing
from rlmlog.core.ports.provider import ProviderError, Reply
from rlmlog.core.rules.compaction import CHARACTERS_PER_TOKEN
from rlmlog.core.usage import UNKNOWN, Charge
from rlmlog.core.vendor_usage import read_charges, with_tool_fees
from rlmlog.runtime.session import arguments

# By name, as SDKs use both httpx and httpx2.
_NEVER_SENT = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol")


def was_never_sent(error: BaseException) -> bool:
    return isinstance(error, ConnectionRefusedError) or type(error).__name__ in _NEVER_SENT


def charge_for_refusal(call: ModelRequest, status: int, body: bytes) -> Charge:
    """Mostly nothing. A few servers state what they had done by then."""
    with suppress(ValueError, AttributeError, TypeError, RecursionError):
        if b'"usage"' in body and (stated := read_charges(json.loads(body))[0]).usage.total_tokens:
            return Charge(stated.usage, (stated.terms or {}) | call.terms)
    return Charge(usage_of_refusal(status, body.decode(errors="replace")))


class ReplyReading:
    """It raises nothing: the caller's own SDK judges the reply."""

    def __init__(self, call: ModelRequest) -> None:
        self._call, self.reader = call, call.reader()
        self.problem: ProviderError | None = None
        self._further_bytes = 0

    @property
    def received(self) -> int:
        """The tokens that the content so far suggests."""
        return (self.reader.size + self._further_bytes) // CHARACTERS_PER_TOKEN

    def take(self, data: str) -> None:
        try:
            text = self.reader.take(data)
            self._further_bytes += len(text.encode(errors="replace")) - len(text)
        except ProviderError as problem:
            if not isinstance(self.reader, UsageReader):  # Its replies may be sound or pictures.
                self.problem = self.problem or problem

    def take_whole(self, body: bytes) -> None:
        with suppress(ValueError, RecursionError):
            text = body.decode("utf-8-sig")
            # Without `alt=sse`, Gemini streams the items of one JSON list.
            for event in map(json.dumps, json.loads(text)) if text.lstrip().startswith("[") else [text]:
                self.take(event)

    def is_whole(self) -> bool:
        return self.problem is None and self.reader.is_whole()

    def reply(self) -> Reply:
        """One that was withheld, or that rlmlog cannot read, is still the caller's reply and is paid for."""
        try:
            reply = self.reader.reply()
            arguments.body(reply.text, None, reply.tool_calls, reply.raw_usage)
        except ProviderError as problem:
            reply = Reply(text="", usage=problem.usage, terms=problem.terms)
        except (ValueError, LookupError, TypeError, AttributeError):
            reply = Reply(text="", usage=UNKNOWN.lacking(missing.NO_USAGE))
        usage = with_tool_fees(reply.usage, reply.terms, getattr(self.reader, "items", None))
        if not (reply.raw_usage or {}).get("speed"):  # A gateway may pass that setting on in any API.
            usage = self.reader.unconfirmed(usage, "speed")
        if self.reader.stop_reason in ("queued", "in_progress"):  # It goes on in the background.
            usage = usage.lacking(missing.PROVISIONAL)
        return replace(reply, usage=usage, terms=(reply.terms or {}) | self._call.terms, data=None)

    def broken(self) -> Reply:
        """The counts so far, as a lower bound. Its text is what went wrong."""
        problem = self.problem or self.reader.failure("transient", "the reply ended early")
        terms = (problem.terms or {}) | self._call.terms if problem.usage.total_tokens else None
        return Reply(text=str(problem), usage=problem.usage, terms=terms)
