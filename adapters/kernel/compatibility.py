"""Start-up checks that the installed IPython and ipykernel still work the way the kernel expects.

rlmlog allows releases that it was never tested with. A failed check ends the process, and the host reports its message
as a `KernelError`.
"""

import io
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib.metadata import version
from typing import Any, NoReturn

from rlmlog.adapters.kernel.cells import run_cell


def _unsupported(problem: str) -> NoReturn:
    raise RuntimeError(
        f"rlmlog cannot use IPython {version('ipython')} with ipykernel {version('ipykernel')}: {problem}. "
        "Install other versions of them, or a later rlmlog"
    )


def check_overrides(*subclasses: type) -> None:
    """Each public name in these classes overrides a hook. If the hook were gone, the override would never run."""
    for subclass in subclasses:
        [base] = subclass.__bases__
        for name in vars(subclass):
            if not name.startswith("_") and not hasattr(base, name):
                _unsupported(f"{base.__name__}.{name} is missing")


def check_output(shell: Any) -> None:
    """Run two small cells, because a hook can exist and no longer be called. The model would then miss output."""
    printed = io.StringIO()
    with redirect_stdout(printed), redirect_stderr(printed):
        for code in ("display(1); 2", "1 / 0"):
            with suppress(StopIteration):  # These cells never wait, so they need no event loop.
                run_cell(shell, code, store_history=False).send(None)
    shell.push({"_": ""}, interactive=False)
    text = printed.getvalue()
    if not (text.startswith("1\n2\nTraceback") and text.endswith("ZeroDivisionError: division by zero\n")):
        _unsupported(f"a trial cell printed {text[-100:]!r}")
