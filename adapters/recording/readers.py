"""Readers of the replies that rlmlog records but never asks for itself."""

import re

from rlmlog.adapters.providers.reader import ReplyReader
from rlmlog.adapters.providers.request_repair import Json, encode
from rlmlog.core import missing
from rlmlog.core.events import ToolCall
from rlmlog.core.metering import fact
from rlmlog.core.ports.provider import Reply
from rlmlog.core.usage import UNKNOWN, Charge, Terms, Usage
from rlmlog.core.vendor_usage import google_usage, read_charges


class GeminiReader(ReplyReader):
    """`generateContent`. A stream has no marker at its end, and each event has the counts so far."""

    def __init__(self, request: bytes, call_id: re.Pattern[str]) -> None:
        super().__init__(request, call_id)
        self.parts: list[Json] = []
        self.grounded: list[Json] = []
        self.finished: dict[object, bool] = {}

    def read(self, event: Json) -> str:
        self.served_by = event.get("modelVersion") or self.served_by
        self.raw_usage = event.get("usageMetadata") or self.raw_usage
        self.stop_reason = (event.get("promptFeedback") or {}).get("blockReason") or self.stop_reason
        known = len(self.parts)
        for candidate in event.get("candidates") or ():
            self.grounded += [candidate] if candidate.get("groundingMetadata") else []
            place = candidate.get("index") or 0
            self.finished[place] = self.finished.get(place) or bool(candidate.get("finishReason"))
            if not place:
                self.parts += (candidate.get("content") or {}).get("parts") or ()
                self.stop_reason = candidate.get("finishReason") or self.stop_reason
        return self.grow("".join(part.get("text") or "" for part in self.parts[known:]))

    def is_whole(self) -> bool:
        return self.stop_reason is not None and all(self.finished.values())

    def usage(self) -> Usage:
        return google_usage(self.raw_usage, self.grounded).usage

    def terms(self) -> Terms | None:
        return google_usage(self.raw_usage).terms

    def reply(self) -> Reply:
        calls = [part["functionCall"] for part in self.parts if "functionCall" in part]
        return Reply(
            text="".join(part.get("text") or "" for part in self.parts if not part.get("thought")),
            tool_calls=self.named_calls(
                ToolCall(
                    str(call.get("id") or f" {place}"), str(call.get("name")), encode(call.get("args") or {}).decode()
                )
                for place, call in enumerate(calls)
            ),
            usage=self.usage(),
            terms=self.terms(),
            served_by=self.served_by and fact(self.served_by.removeprefix("models/")),
            raw_usage=self.raw_usage or None,
        )


class UsageReader(ReplyReader):
    """For any other paid request, such as one for embeddings or a compaction. Only its usage is read."""

    def __init__(self, request: bytes, call_id: re.Pattern[str]) -> None:
        super().__init__(request, call_id)
        self.charges = [Charge(UNKNOWN.lacking(missing.NO_USAGE))]

    def read(self, event: Json) -> str:
        if raw := event.get("usage") or event.get("usageMetadata"):
            self.raw_usage, self.charges = raw, read_charges(event)
        return ""

    def is_whole(self) -> bool:
        return True

    def usage(self) -> Usage:
        return self.charges[0].usage

    def terms(self) -> Terms | None:
        return self.charges[0].terms

    def reply(self) -> Reply:
        return Reply(
            text="",
            usage=self.usage(),
            terms=self.terms(),
            raw_usage=self.raw_usage or None,
            other_work=tuple(self.charges[1:]),
        )
