"""A simulated model. It refuses what real providers refuse, fails as they do, and keeps its own bill."""

import asyncio
import json
from collections.abc import Callable, Sequence
from hashlib import sha256

from rlmlog.core.events import ToolCall
from rlmlog.core.ports.provider import Failure, ProviderError, Reply, Request, Turn
from rlmlog.core.usage import NOTHING, UNKNOWN, Usage
from rlmlog.testkit.process import Process
from rlmlog.testkit.steps import AWKWARD_TEXTS
from rlmlog.testkit.violations import Violation

_FAILURES: tuple[Failure, ...] = (
    "transient",
    "transient",
    "transient",
    "refused",
    "refused",
    "overflow",
    "quota",
    "key",
)
_MOST_CALLS_TO_WIND_DOWN = 2000


class SimulatedProvider:
    """Each call burns one unit of `fuel`. Without any it gives only final answers, so every session should end."""

    def __init__(self, process: Process) -> None:
        self._process, self._dice, self.fuel = process, process.dice, process.plan.size
        self._may_call_tool: dict[bytes, bool] = {}

    def render(self, request: Request) -> bytes:
        if problem := _problem_with(request.turns):
            self._process.end(Violation("requests", problem))
        body = render(request)
        self._may_call_tool[body] = request.tool is not None and request.may_call_tool
        return body

    async def send(self, model: str, body: bytes, *, stall_seconds: float, on_text: Callable[[str], None]) -> Reply:
        process, dice = self._process, self._dice
        process.begin_call(sha256(body).hexdigest())
        self.fuel -= 1
        if self.fuel < -_MOST_CALLS_TO_WIND_DOWN:
            process.end(Violation("ends", "the model gives only final answers, and is still called again and again"))
        lively = self.fuel >= 0
        if lively and process.mishap(0.15):
            await process.take_time()
            raise ProviderError(dice.choice(_FAILURES), "HTTP error", NOTHING, dice.choice((None, 2, 86_400)))
        attempt = process.clock.random_hex(8)
        usage = Usage(len(body) // 4, dice.randint(1, 200), dice.randrange(2) * 128, dice.randrange(2) * 32)
        process.outside.charges[attempt] = usage
        if lively and process.mishap(0.05):
            await asyncio.sleep(stall_seconds)
            raise ProviderError("transient", "the reply stalled", UNKNOWN)
        await process.take_time()
        on_text(text := dice.choice(AWKWARD_TEXTS))
        count = dice.choice((0, 1, 1, 1, 1, 2)) if lively and self._may_call_tool[body] else 0
        return Reply(
            text=text,
            tool_calls=tuple(self._tool_call(f"{attempt}-{number}") for number in range(count)),
            cut_off=lively and process.mishap(0.05),
            usage=usage,
            raw_usage={"attempt": attempt},
            data={"signature": attempt},
        )

    def _tool_call(self, id: str) -> ToolCall:
        """A cell's code is its id. The simulated kernel decides what it does."""
        return ToolCall(id, "ipython", "{broken" if self._process.mishap(0.03) else json.dumps({"code": id}))


def render(request: Request) -> bytes:
    turns = [(turn.role, turn.text, turn.tool_calls, turn.tool_call, turn.data) for turn in request.turns]
    return ascii((request.model, request.system, request.may_call_tool, turns)).encode()


def _problem_with(turns: Sequence[Turn]) -> str | None:
    if not turns or turns[0].role != "user" or turns[-1].role == "assistant":
        return "a request does not start with a user's turn, or ends with the assistant's"
    awaited: set[str | None] = set()
    for turn in turns:
        if turn.role == "tool":
            if turn.tool_call not in awaited:
                return f"a request has the result of {turn.tool_call} without its call"
            awaited.remove(turn.tool_call)
        elif awaited:
            break
        else:
            awaited = {call.id for call in turn.tool_calls}
    return f"a request has the call {min(map(str, awaited))} without its result" if awaited else None
