"""A Copilot CLI session's model calls.

Recent versions write a record of each call's usage. Earlier ones give each reply only its output count, and state the
rest by model when they shut down. That total is of the one run in older versions, and of all runs in later ones. It has
the cost of compactions in it, but not their tokens.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlmlog.adapters.importers.steps import ReplyStep
from rlmlog.adapters.importers.values import model_name
from rlmlog.core import missing
from rlmlog.core.events import ROOT
from rlmlog.core.metering import inclusive_usage, money
from rlmlog.core.usage import FREE, MAX_TOKENS, UNKNOWN, Usage

NANO_UNITS_A_DOLLAR = 10**11
"""An AI credit is a cent."""
_COUNTS = {
    **dict.fromkeys(("inputTokens", "input"), "input_tokens"),
    **dict.fromkeys(("outputTokens", "output"), "output_tokens"),
    **dict.fromkeys(("cacheReadTokens", "cachedInput"), "cached_input_tokens"),
    "cacheWriteTokens": "cache_write_input_tokens",
    "reasoningTokens": "reasoning_tokens",
    "totalTokens": "total_tokens",
}
# Ids, timings, limits and parts of the counts. `cost` is a multiplier of premium requests, and not money.
_NOT_BILLING = frozenset(
    """
    acceptedPredictionTokens accounting aiCreditsStatus apiCallId apiEndpoint availableToolCount byokKind
    cacheDetailsReported cacheExpiresAt cacheTtlSeconds contentFilterTriggered copilotUsage cost customToolCallCount
    duration finishReason frontierSource fusion initiator interactionType interTokenLatencyMs isAuto isByok
    maxOutputTokens maxPromptTokens model modelDisplayName modelProvider numToolCalls orphanToolCallCount outputTtftMs
    parentToolCallId provider providerCallId providerType quotaSnapshots reasoningEffort reasoningSummary
    rejectedPredictionTokens requestCount requestId requests rte serviceRequestId thinkingDroppedBlocks
    thinkingDroppedReasons timeToFirstTokenMs tokenDetails toolCounts toolTokenCount totalNanoAiu transport
    unmatchedToolResultCount usage
    """.split()  # noqa: SIM905
)


def whole(value: Any) -> int:
    if not (value is None or (type(value) in (int, float) and 0 <= value < MAX_TOKENS)):
        raise ValueError(f"{value!r:.40} is not a count")
    return int(value or 0)


def _nano_units(counts: dict[str, Any]) -> int:
    """0 where the user's own key pays, or the charge is known for only some calls."""
    stated = whole((counts.get("copilotUsage") or counts).get("totalNanoAiu"))
    return stated if counts.get("aiCreditsStatus") in (None, "complete") else 0


def usage_of(counts: dict[str, Any]) -> Usage:
    billing = {
        _COUNTS.get(name, name): value
        for name, value in counts.items()
        if name not in _NOT_BILLING and not name.startswith(("requestBody", "websocketFallback"))
    }
    if units := _nano_units(counts):
        billing["cost_usd"] = units / NANO_UNITS_A_DOLLAR
        billing |= {"inputTokensDetails": None, "outputTokensDetails": None}  # Images and audio are in that cost.
    return inclusive_usage(billing).usage


class _Totals(NamedTuple):
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    nano_units: int = 0
    requests: int = 0

    def less(self, other: "_Totals") -> "_Totals":
        return _Totals(*(max(mine - its, 0) for mine, its in zip(self, other, strict=True)))

    def holds(self, other: "_Totals") -> bool:
        return all(map(operator.ge, self[:4], other))

    def usage(self, is_priced: bool) -> Usage:
        return Usage(*self[:4], money(self.nano_units / NANO_UNITS_A_DOLLAR) if is_priced else None)


_ByModel = dict[str | None, _Totals]
_NONE = _Totals()


def _output(replies: dict[int, tuple[str, ReplyStep]]) -> int:
    return sum(reply.usage.output for _, reply in replies.values() if reply.usage)


class CopilotMeter:
    def __init__(self) -> None:
        self.unexplained = 0
        """The tokens that shutdowns state beyond the records of calls."""
        self.reasons: set[str] = set()
        """What is not understood in the shutdowns."""
        self.is_pooled = False
        """Whether the root was given input that belongs to sub-agents."""
        self._stated: dict[str | None, _ByModel] = {}
        self._recorded: int | None = None
        self._compactions: defaultdict[str | None, int] = defaultdict(int)
        self._run: dict[int, tuple[str, ReplyStep]] = {}
        self._killed: dict[int, tuple[str, ReplyStep]] = {}

    def start_run(self) -> None:
        """Replies that are left over are of a run that was killed, and so are usually in no later total."""
        self._killed |= self._run
        self._run.clear()
        self._compactions.clear()

    def record(self, reply: ReplyStep, counts: dict[str, Any]) -> None:
        reply.usage, reply.model = usage_of(counts), model_name(counts.get("model")) or reply.model
        self._recorded = (self._recorded or 0) + reply.usage.total_tokens
        self._run.pop(id(reply), None)

    def compaction(self, reply: ReplyStep, counts: dict[str, Any]) -> None:
        reply.usage, reply.model = usage_of(counts), model_name(counts.get("model")) or reply.model
        self._compactions[reply.model] += _nano_units(counts)

    def output(self, agent: str, reply: ReplyStep, count: Any) -> None:
        """For a reply without a record. Of one that is written in pieces, any may have the count."""
        reply.usage = Usage(output=max(whole(count), (reply.usage or UNKNOWN).output)).lacking(missing.NO_USAGE)
        self._run[id(reply)] = agent, reply

    def shut_down(self, data: dict[str, Any]) -> list[tuple[str, str | None, Usage]]:
        """Completes the replies that the totals cover. Returns, by agent and model, the spend that no reply has."""
        stated: dict[str | None, _ByModel] = {None: self._by_model(data)}
        if not stated[None]:
            return []
        stated |= {id: self._by_model(one) for id, one in (data.get("agentMetrics") or {}).items() if id != "main"}
        before = self._stated if self._adds_up_runs(stated[None], "eventsFileSizeBytes" in data) else {}
        grown = {
            agent: {model: totals.less(before.get(agent, {}).get(model, _NONE)) for model, totals in models.items()}
            for agent, models in stated.items()
        }
        rest = []
        if self._recorded is None:
            rest = list(self._share_out(grown, model_name(data.get("currentModel"))))
        else:  # Billing the difference would count twice a call that was imported before a rewind removed it.
            self.unexplained += max(sum(sum(totals[:4]) for totals in grown[None].values()) - self._recorded, 0)
        self._stated, self._recorded = stated, None
        self.start_run()
        self._killed.clear()
        return rest

    def _by_model(self, metrics: dict[str, Any]) -> _ByModel:
        found: _ByModel = {}
        for model, one in (metrics.get("modelMetrics") or {}).items():
            usage, requests = usage_of(one | (one.get("usage") or {})), whole((one.get("requests") or {}).get("count"))
            if usage.total_tokens or requests:
                self.reasons.update(reason for reason, _ in usage.reasons)
            counts = usage.input, usage.output, usage.cache_read, usage.cache_write
            found[model_name(model)] = _Totals(*counts, _nano_units(one), requests)
        return found

    def _adds_up_runs(self, stated: _ByModel, is_recent: bool) -> bool:
        """The version that resumed a session is not on record, so the figures must tell."""
        before = self._stated.get(None, {})
        if not all(stated.get(model, _NONE).holds(totals) for model, totals in before.items()):
            return False
        output = _output(self._run)
        made = output or len(self._run)
        now, was = (sum(one.output if output else one.requests for one in of.values()) for of in (stated, before))
        # After a rewind, a recent version's total falls short of the run.
        return now - was >= made or (is_recent and now != made)

    def _share_out(
        self, grown: dict[str | None, _ByModel], current: str | None
    ) -> Iterator[tuple[str, str | None, Usage]]:
        models = {model: totals for model, totals in grown.pop(None).items() if any(totals[:4])}
        spill = _output(self._killed)
        if spill and spill + _output(self._run) == sum(totals.output for totals in models.values()):
            self._run, spill = self._killed | self._run, 0  # Only the line of that run's shutdown is lost.
        replies: defaultdict[str | None, list[tuple[str, ReplyStep]]] = defaultdict(list)
        outputs: defaultdict[str | None, defaultdict[str, int]] = defaultdict(lambda: defaultdict(int))
        for agent, reply in self._run.values():
            if reply.model not in models and len(models) == 1:
                reply.model = next(iter(models))
            reply.model = reply.model or current
            replies[reply.model].append((agent, reply))
            outputs[reply.model][agent] += (reply.usage or UNKNOWN).output
        # Older replies name no model. Output that was put down to the wrong one is taken off the others.
        spill += sum(max(sum(of.values()) - models.get(model, _NONE).output, 0) for model, of in outputs.items())
        for model, totals in models.items():
            output, is_priced = sum(outputs[model].values()), totals.nano_units > 0
            is_covered = output <= totals.output if output else len(replies[model]) <= totals.requests
            for _, reply in replies[model]:
                own = Usage(output=(reply.usage or UNKNOWN).output, cost_usd=FREE if is_priced else None)
                reply.usage = own if is_covered else own.lacking(missing.NO_USAGE)
            spilt = min(spill, max(totals.output - output, 0))
            spill -= spilt
            rest = totals.less(_Totals(output=output + spilt, nano_units=self._compactions[model]))
            for child, its in grown.items():
                share = its.get(model, _NONE).less(_Totals(output=outputs[model].get(str(child), 0)))
                if any(share[:4]) and rest.holds(share):
                    share = share._replace(nano_units=min(share.nano_units, rest.nano_units))
                    rest = rest.less(share)
                    yield str(child), model, share.usage(is_priced)
            self.is_pooled |= any(agent != ROOT and agent not in grown for agent in outputs[model])
            yield ROOT, model, rest.usage(is_priced)
