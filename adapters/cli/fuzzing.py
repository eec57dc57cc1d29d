"""`rlmlog fuzz`."""

import asyncio
import contextlib
import os
import pkgutil
import random
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from rlmlog.adapters.cli.common import json_option
from rlmlog.adapters.cli.terminal import say, show, show_json
from rlmlog.core.errors import InvalidInput
from rlmlog.stores import open_store
from rlmlog.testkit import apps, fuzzing, simulator
from rlmlog.testkit.plans import Plan, plan_for

# Shrinking takes seconds, and one bug can fail most seeds.
_SHRUNK_VIOLATIONS = 3
_PIPED_PROGRESS_SECONDS = 10


@click.command("fuzz")
@click.option("--seed", type=click.IntRange(0, 10**18), metavar="N", help="The first run's seed. Default: random.")
@click.option("--runs", type=click.IntRange(1, 10**12), metavar="N", default=200, help="Default: 200.")
@click.option("--jobs", type=click.IntRange(1, 256), metavar="N", default=1, help="Runs at a time. Default: 1.")
@click.option("--store", metavar="STORE", help="Kill real writers on this store, in sessions of their own.")
@click.option("--factory", metavar="MODULE:NAME", help="Likewise, on the store that this opens from STORE.")
@click.option("--invariant", "checks", metavar="MODULE:NAME", multiple=True, help="Also check this function of yours.")
@click.option("--plan", metavar="JSON", help="Simulate just this plan, as printed with a violation.")
@click.option("--app", metavar="MODULE:NAME", help="Crash your async def NAME(store, session_id) at each commit.")
@click.option("--crash", metavar="POINT", help="With --app: only this crash point, as printed with a failure.")
@json_option
def fuzz(
    seed: int | None,
    runs: int,
    jobs: int,
    store: str | None,
    factory: str | None,
    checks: tuple[str, ...],
    plan: str | None,
    app: str | None,
    crash: str | None,
    as_json: bool,
) -> None:
    """Run seeded histories, each with one to ten crashes, and check that nothing is lost.

    Without --store or --factory, the clock, disk, kernels and provider are simulated, and no file is touched.
    """
    if crash is not None and app is None:
        raise InvalidInput("--crash is a point in a run of your own program: name that with --app MODULE:NAME")
    if app is not None:
        source = click.get_current_context().get_parameter_source
        is_sized = any(source(name) is ParameterSource.COMMANDLINE for name in ("seed", "runs", "jobs"))
        if store or factory or checks or plan or is_sized:
            raise InvalidInput("--app takes --crash and --json, and runs on a store in memory: leave out other flags")
        _fuzz_app(app, crash, as_json)
    invariants = [_function(name) for name in checks]
    opener = None
    if store is not None or factory is not None:
        opener = partial(open_store if factory is None else _function(factory), *([] if store is None else [store]))
    options = [("--store", store and _without_password(store)), ("--factory", factory)]
    options += [("--invariant", name) for name in checks]
    command = ["rlmlog", "fuzz", *(word for flag, value in options if value for word in (flag, value))]

    results: Iterable[fuzzing.Run]
    if plan is None:
        seed = random.randrange(10**9) if seed is None else seed
        say(f"seeds {seed} to {seed + runs - 1}, {'killing real writers' if opener else 'simulated'}")
        results = fuzzing.fuzz(range(seed, seed + runs), opener=opener, invariants=invariants, jobs=min(jobs, runs))
    elif opener or seed is not None:
        raise InvalidInput("a plan is one simulated run with its own seed: leave out --seed, --store and --factory")
    else:
        outcome = simulator.simulate(given := Plan.from_text(plan), invariants)
        runs, results = 1, [fuzzing.Run(given.seed, outcome.crashes, outcome.violation)]

    counts = {"runs": 0, "crashes": 0, "violations": 0}
    with _progress(runs) as advance:
        for run in results:
            counts["runs"] += 1
            counts["crashes"] += run.crashes
            if run.violation:
                counts["violations"] += 1
                again = ["--plan", plan] if plan else ["--seed", str(run.seed), "--runs", "1"]
                say(f"seed {run.seed} breaks: {run.violation}\n  reproduce: {shlex.join(command + again)}")
                if not (opener or plan) and counts["violations"] <= _SHRUNK_VIOLATIONS:
                    shrunk = simulator.shrink(plan_for(run.seed), run.violation.invariant, invariants)
                    say(f"  shrunk:    {shlex.join([*command, '--plan', shrunk.as_text()])}")
            advance(_in_words(counts))
    if as_json:
        show_json(counts)
    else:
        show(_in_words(counts))
    sys.exit(1 if counts["violations"] else 0)


def _fuzz_app(name: str, crash: str | None, as_json: bool) -> NoReturn:
    def again(failure: apps.AppFailure) -> str:
        return shlex.join(["rlmlog", "fuzz", "--app", name, "--crash", str(failure.point)])

    # What the app prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr), _progress(None) as advance:
        app = _function(name)
        try:
            report = asyncio.run(
                apps.fuzz_app(app, crash=crash, progress=lambda done, due: advance(f"crash {done} of {due}"))
            )
        except SystemExit as error:  # Its status would pass for ours.
            raise InvalidInput(f"a task of the app raised {error!r}, so nothing was checked: return instead") from None
    for failure in report.failures:
        say(f"{failure}\n  reproduce: {again(failure)}")
    for step in report.stopped:
        say(f"note: after a crash inside step {step}, the next run stops with OutcomeUnknown and does not repeat it")
    for part in report.unsteady:
        say(f"note: {part} cannot be compared, as two clean runs differ there")
    counts = {"runs": report.crashes, "crashes": report.crashes, "violations": len(report.failures)}
    if as_json:
        failures = [
            {"crash": str(one.point), "problem": one.problem, "reproduce": again(one)} for one in report.failures
        ]
        show_json({**counts, "failures": failures, "stopped": report.stopped, "unsteady": report.unsteady})
    else:
        show(_in_words(counts))
    sys.exit(1 if report.failures else 0)


def _function(name: str) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found: object = pkgutil.resolve_name(name)
    except SystemExit:
        raise InvalidInput(f"importing {name} exits: put its script under if __name__ == '__main__'") from None
    except Exception as error:
        raise InvalidInput(f"cannot load {name} ({error}): give MODULE:NAME, importable from here") from None
    if not callable(found):
        raise InvalidInput(f"{name} is not a function or a class: give MODULE:NAME")
    return found


def _without_password(location: str) -> str:
    return re.sub(r"(://[^:/@]*:).*(?=@)|(password=)[^&]*", r"\1\2PASSWORD", location)


def _in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


@contextlib.contextmanager
def _progress(runs: int | None) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, and a line now and then elsewhere."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True, soft_wrap=True), transient=True) as bar:
            task = bar.add_task("", total=runs)
            yield lambda words: bar.update(task, advance=1, description=words)
        return
    due = time.monotonic() + _PIPED_PROGRESS_SECONDS

    def advance(words: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _PIPED_PROGRESS_SECONDS
            say(words)

    yield advance
