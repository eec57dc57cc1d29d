"""Real kernels on an IPython or ipykernel that is altered, as a later release might be."""

import pytest

from rlmlog.adapters.kernel.pool import KernelPool
from rlmlog.core.ports.kernels import KernelError

pytestmark = pytest.mark.anyio
IMPORTS = """
from ipykernel.kernelapp import IPKernelApp as App
from ipykernel.kernelbase import Kernel
from IPython.core.interactiveshell import InteractiveShell as Shell
"""


@pytest.fixture
def altered(tmp_path, kernel_env):
    def altered(change, fork=True):
        (tmp_path / "sitecustomize.py").write_text(IMPORTS + change)
        return KernelPool({**kernel_env, "PYTHONPATH": str(tmp_path)}, fork=fork)

    return altered


@pytest.mark.parametrize(
    ("change", "fork", "problem"),
    [
        ("del App.init_iopub", True, "IPKernelApp.init_iopub is missing"),
        ("del Kernel.pre_handler_hook", False, "IPythonKernel.pre_handler_hook is missing"),
        ("Shell.run_cell_async = lambda self, code: None", True, "a trial cell printed .*TypeError"),
        ("Shell.init_display_pub = lambda self: None", True, "a trial cell printed"),
    ],
)
async def test_a_missing_or_changed_hook_is_named_and_no_kernel_starts(bench, altered, change, fork, problem):
    async with altered(change, fork) as bench.pool:
        with pytest.raises(KernelError, match=rf"cannot use IPython \S+ with ipykernel \S+: {problem}"):
            await bench.start()


async def test_cells_do_the_same_without_the_private_hooks_that_only_save_time(kernel, run):
    code = """
kept = 1
del type(get_ipython())._format_exception_for_storage
get_ipython().kernel._execute_sleep = 0.01
"""
    await run(kernel, code)
    result = await kernel.execute("print('before'); 1 / 0", 60)
    assert result.outcome == "error"
    assert (result.text.startswith("before\nTraceback"), result.text.count("ZeroDivisionError")) == (True, 1)
    assert await run(kernel, "kept") == "1"


async def test_the_trial_cells_leave_no_trace(kernel, run):
    assert await run(kernel, "print(repr(_), len(In), len(Out))") == "'' 2 0"
