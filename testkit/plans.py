"""Plans, each of which fully determines a simulated history, and how to shrink one that fails."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rlmlog.core.errors import InvalidInput

MOST_CRASHES = 10
_Count = Annotated[int, Meta(ge=0, le=10_000)]


class Crash(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The process dies during its disk operation number `at`. With `power`, unsynced writes may be lost too.

    Before that, `error_lasts` operations from number `error_at` fail with `error`.
    """

    at: _Count
    power: bool = False
    error: Literal["ENOSPC", "EIO"] | None = None
    error_at: _Count = 0
    error_lasts: _Count = 1


class Plan(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A simulation: one process for each crash, then one that runs to the end.

    The workload is agents that rlmlog runs (`run`), or calls to `Session` (`embedded`). `size` is the work in each
    round of it: how many model calls may use tools, or how many batches of `Session` calls are made. With `mishaps`,
    providers and kernels fail and an operator interferes.
    """

    seed: int
    workload: Literal["run", "embedded"] = "run"
    size: _Count = 4
    crashes: tuple[Crash, ...] = ()
    mishaps: bool = False
    rough_disk: bool = False

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_text(cls, text: str) -> "Plan":
        try:
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidInput(f"that is not a plan ({error}): paste one that rlmlog fuzz printed") from None


def plan_for(seed: int) -> Plan:
    dice = Random(f"plan {seed}")
    return Plan(
        seed,
        workload="embedded" if dice.random() < 0.25 else "run",
        size=dice.randint(2, 12),
        crashes=tuple(_crash(dice) for _ in range(dice.randint(1, MOST_CRASHES))),
        mishaps=dice.random() < 0.8,
        rough_disk=dice.random() < 0.7,
    )


def _crash(dice: Random) -> Crash:
    # Favour early crashes: a process spends its first dozen disk operations or so on recovery.
    at = dice.randint(0, dice.choice((14, 14, 40, 100)))
    crash = Crash(at, power=dice.random() < 0.6)
    if dice.random() < 0.25:
        error_at = max(at - dice.choice((1, 2, dice.randint(1, 30))), 0)
        return replace(crash, error=dice.choice(("ENOSPC", "EIO")), error_at=error_at, error_lasts=dice.randint(1, 3))
    return crash


def shrink(plan: Plan, fails: Callable[[Plan], bool]) -> Plan:
    """A plan that still fails, and that no single step makes simpler."""
    while simpler := next(filter(fails, _simpler_plans(plan)), None):
        plan = simpler
    return plan


def _simpler_plans(plan: Plan) -> Iterator[Plan]:
    crashes = plan.crashes
    for count in range(len(crashes)):
        yield replace(plan, crashes=crashes[:count])
        yield replace(plan, crashes=crashes[:count] + crashes[count + 1 :])
    for switch in ("mishaps", "rough_disk"):
        if getattr(plan, switch):
            yield replace(plan, **{switch: False})
    for size in range(plan.size):
        yield replace(plan, size=size)
    for index, crash in enumerate(crashes):
        options = [Crash(crash.at, crash.power), replace(crash, power=False)]
        options += [replace(crash, at=at) for at in (*range(min(crash.at, 20)), crash.at // 2, max(crash.at - 1, 0))]
        for option in dict.fromkeys(options):
            if option != crash:
                yield replace(plan, crashes=(*crashes[:index], option, *crashes[index + 1 :]))
