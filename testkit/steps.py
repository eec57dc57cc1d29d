"""The calls of an embedding application, as data. Any list of steps is a valid history: some are simply refused."""

from decimal import Decimal
from random import Random
from typing import Literal, get_args

from msgspec import Struct

from rlmlog.core.errors import Refused
from rlmlog.core.events import ToolCall
from rlmlog.core.usage import Usage
from rlmlog.runtime.session.session import BaseSession

Action = Literal[
    "say",
    "call_tool",
    "answer_tool",
    "spend",
    "correct",
    "spawn",
    "send",
    "operator_send",
    "receive",
    "finish",
    "fail",
    "cancel",
    "delete",
    "compact",
    "passivate",
    "hydrate",
]
# Some actions are repeated, so that random steps build a tree more often than they tear it down.
ACTIONS: tuple[Action, ...] = (*get_args(Action), "spawn", "spawn", "spawn", "say", "say", "send", "send", "receive")

AWKWARD_TEXTS = (
    "",
    " padded \t",
    "line\nfeed\r\nand return\r",
    "separators \u2028 \u2029 \x85 \x0b \x0c \x1c",
    "nul \x00 and \\u0000",
    "lone \ud800, reversed \udc00\ud800 and unjoined \ud83d\ude00 surrogates, and \\ud800",
    "\ufeffbom \uffff \U0010ffff \U0001f600 e\u0301 \u202e",
    '"}, ,"hash":" ,"body": \\ \\\\ \' %s %b $1 ? ; --',
)


class Step(Struct, frozen=True, omit_defaults=True):
    """One call to `Session`. `agent` is an index into the agents in spawn order, modulo their number.

    `other` depends on the action: it picks a message's receiver in the same way, a child's name, or how many entries a
    compaction keeps.
    """

    action: Action
    agent: int = 0
    other: int = 0
    text: str = ""
    usage: Usage = Usage()

    @property
    def name(self) -> str:
        return f"child-{self.other % 4}"

    @property
    def summary(self) -> str:
        return f"summary {self.text}"


def random_usage(dice: Random) -> Usage:
    cost = None if dice.random() < 0.1 else Decimal(dice.randrange(10**6)).scaleb(-7)
    return Usage(dice.randrange(2000), dice.randrange(300), dice.randrange(3) * 512, dice.randrange(2) * 64, cost)


def random_text(dice: Random) -> str:
    return dice.choice(AWKWARD_TEXTS) + "x" * dice.choice((0, 0, 0, 30, 30, 200, 5000))


def random_step(dice: Random) -> Step:
    return Step(dice.choice(ACTIONS), dice.randrange(60), dice.randrange(60), random_text(dice), random_usage(dice))


async def perform(session: BaseSession, step: Step, key: str | None = None) -> bool:
    """Make the step's call, and say whether it was accepted. `key` goes to the calls that take one."""
    state = session.journal.state
    agents = list(state.agents.values())
    agent, other = agents[step.agent % len(agents)], agents[step.other % len(agents)]
    try:
        match step.action:
            case "say" | "call_tool":
                calls = [ToolCall(f"call-{state.seq}", "tool")] if step.action == "call_tool" else []
                await session.record(agent.id, "assistant", step.text, usage=step.usage, tool_calls=calls, key=key)
            case "answer_tool" if agent.open_tools:
                await session.tool_result(agent.id, next(iter(agent.open_tools)), step.text, key=key)
            case "spend":
                await session.spend(agent.id, step.usage, key=key)
            case "correct" if agent.last_turn:
                await session.correct(agent.last_turn, step.usage, key=key)
            case "spawn":
                await session.spawn(agent.id, step.text, name=step.name, key=key)
            case "send":
                await session.send(agent.id, other.id, step.text, key=key)
            case "operator_send":
                await session.send(None, agent.id, step.text, key=key)
            case "receive":
                await session.receive(agent.id)
            case "finish":
                await session.finish(agent.id, step.text, key=key)
            case "fail":
                await session.fail(agent.id, step.text, key=key)
            case "cancel":
                await session.cancel(agent.id, step.text)
            case "delete":
                await session.delete(agent.id)
            case "compact":
                await session.compact(agent.id, step.summary, keep=step.other % 4, key=key)
            case "passivate":
                await session.passivate(agent.id)
            case "hydrate":
                await session.hydrate(agent.id)
            case _:
                return False
    except Refused:
        return False
    return True


def takes_key(step: Step) -> bool:
    return step.action not in ("receive", "cancel", "delete", "passivate", "hydrate")
