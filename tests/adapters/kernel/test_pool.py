import ast
import asyncio
import os
import signal
import socket
import stat
import sys
import tempfile
from pathlib import Path

import anyio
import psutil
import pytest

from rlmlog.adapters.kernel.launcher import ForkServer
from rlmlog.adapters.kernel.pool import KernelPool
from rlmlog.core.ports.kernels import KernelError

pytestmark = pytest.mark.anyio
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
FAMILY = """
import os, subprocess
child = subprocess.Popen(["sleep", "600"])
daemon = subprocess.run("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True, capture_output=True)
[os.getpid(), os.getppid(), child.pid, int(daemon.stdout)]
"""
HOST = """
import asyncio, os, pathlib, signal, sys, time
from rlmlog.adapters.kernel.pool import KernelPool
from rlmlog.core.ports.kernels import KernelSpec

async def main(mode, family):
    async with KernelPool(os.environ, fork=mode != "cold") as pool:
        kernel = await pool.start(KernelSpec(directory=pathlib.Path("root"), cwd=None, depth=0, max_depth=1), None)
        pids = (await kernel.execute(family, 60)).text.strip()
        signal.signal(signal.SIGINT, lambda *_: None)
        cell = asyncio.create_task(kernel.execute("await asyncio.sleep(0.3); child.poll()", 60))
        await asyncio.sleep(0.1)
        os.killpg(0, signal.SIGINT)
        assert ((await cell).outcome, (await cell).text) == ("ok", "")
        twin = mode == "forked host" and (os.fork() or time.sleep(60) or os._exit(0))
        print([os.getpid(), twin, *eval(pids)], flush=True)
        await kernel.execute("sum(range(10**15))", 600)

asyncio.run(main(*sys.argv[1:]))
"""
SUBREAPER = """
import subprocess, sys
from rlmlog.adapters.kernel.processes import adopt_orphans
adopt_orphans()
subprocess.Popen([sys.executable, "-c", *sys.argv[1:]], start_new_session=True)
sys.stdin.read()
"""


@pytest.fixture
def temp_root():
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        yield Path(root)


@pytest.fixture
async def own_bench(bench, kernel_env, temp_root):
    """A pool for this test alone, so that its processes and files can be counted."""
    before = set(psutil.Process().children())
    async with KernelPool({**kernel_env, "TMPDIR": str(temp_root)}) as bench.pool:
        [bench.server] = set(psutil.Process().children()) - before
        yield bench


@pytest.mark.parametrize("bench", ["fork", "cold"], indirect=True)
async def test_a_kernel_gets_the_given_environment_and_its_own_directories(bench, kernel_env, run):
    kernel = await bench.start(depth=2, max_depth=3)
    env, cwd = ast.literal_eval(await run(kernel, "import os; print((dict(os.environ), os.getcwd()))"))
    own = {"RLM_DEPTH": "2", "RLM_MAX_DEPTH": "3", "RLM_SESSION_DIR": str(bench.directory), "MPLBACKEND": "agg"}
    given = kernel_env["PATH"].split(":")
    packages, scripts = (one for one in env["PATH"].split(":") if one not in given)
    assert packages == f"{bench.directory}/.packages/bin" and sorted(os.listdir(scripts)) == ["pip", "pip3"]
    env["PATH"] = ":".join(one for one in env["PATH"].split(":") if one in given)
    set_by_python = ("LC_CTYPE", "__CF_USER_TEXT_ENCODING")
    assert {name: env[name] for name in env if name not in set_by_python} == kernel_env | own
    assert os.path.samefile(cwd, bench.cwd)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (bench.directory, bench.directory.parent)] == [0o700] * 2
    process = psutil.Process(int(await run(kernel, "os.getpid()")))
    assert (process.net_connections if psutil.version_info >= (6,) else process.connections)("inet") == []


async def test_a_burst_of_kernels_all_start_and_share_nothing(bench, run):
    kernels = await asyncio.gather(*(bench.start() for _ in range(20)))
    await run(kernels[0], "import json; json.mark = secret = 1")
    code = "import json, random; assert 'secret' not in dir() and not hasattr(json, 'mark'); random.random()"
    assert len(set(await asyncio.gather(*(run(kernel, code) for kernel in kernels[1:])))) == 19


async def test_odd_working_directories_work_and_a_missing_one_is_named(bench, run):
    odd = bench.cwd / ("caf\udce9" if sys.platform == "linux" else "café")
    odd.mkdir()
    for name in ("random", "json", "zmq", "traitlets"):
        (odd / f"{name}.py").write_text("raise SystemExit")
    assert await run(await bench.start(cwd=str(odd)), "import os; len(os.listdir())") == "4"
    with pytest.raises(KernelError, match=r"working directory .*nowhere is gone"):
        await bench.start(cwd=str(bench.cwd / "nowhere"))


async def test_starts_have_a_deadline(bench, kernel_env):
    before = set(psutil.Process().children())
    async with KernelPool(kernel_env, start_seconds=0.2) as bench.pool:
        [server] = set(psutil.Process().children()) - before
        server.suspend()
        failures = await asyncio.gather(*(bench.start() for _ in range(20)), return_exceptions=True)
        server.kill()
    assert {str(failure).split(":")[0] for failure in failures} == {"no kernel was ready within 0.2 seconds"}


async def test_a_server_that_cannot_start_gives_its_reason(bench, kernel_env):
    (bench.cwd / "psutil.py").write_text("raise ImportError('broken install')")
    async with KernelPool({**kernel_env, "PYTHONPATH": str(bench.cwd)}) as bench.pool:
        with pytest.raises(KernelError, match="broken install"):
            await bench.start()
    with pytest.raises(KernelError, match="pool is closed"):
        await bench.start()


async def test_the_host_keeps_a_socket_open_until_the_server_has_taken_it_or_died(tmp_path, eventually):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(60)")
    server = ForkServer({"PYTHONPATH": str(tmp_path)}, fork=False, policy=None)
    before = psutil.Process().num_fds()
    server.ensure_running()
    idle = psutil.Process().num_fds()
    control, bridge = socket.socketpair()
    with control, bridge:
        server.fork_monitor(control, bridge)
    await asyncio.sleep(0.01)
    in_transit = psutil.Process().num_fds() - idle
    server._process.kill()
    await eventually(lambda: psutil.Process().num_fds() <= idle)
    await server.stop()
    assert in_transit == 2 and psutil.Process().num_fds() <= before


async def test_a_dead_server_is_replaced_and_its_kernels_live_on(own_bench, run):
    first = await own_bench.start()
    own_bench.server.kill()
    assert [await run(kernel, "1") for kernel in (await own_bench.start(), first)] == ["1", "1"]


@linux_only
@pytest.mark.parametrize("ending", ["close", "exit", "monitor killed"])
async def test_a_kernel_takes_its_descendants_with_it(bench, kernel, run, running, eventually, ending):
    other = await bench.start()
    pids, others = [ast.literal_eval(await run(each, FAMILY)) for each in (kernel, other)]
    assert running(pids) == pids
    if ending == "close":
        await kernel.close()
        assert running([pids[0], *pids[2:]]) == []
    elif ending == "exit":
        await kernel.execute("os._exit(0)", 60)
    else:
        os.kill(pids[1], signal.SIGKILL)
    await eventually(lambda: not running(pids))
    assert running(others) == others


async def test_cancelled_starts_and_cells_leak_nothing(own_bench, temp_root, run, eventually):
    await (await own_bench.start()).close()
    await asyncio.sleep(0.1)
    descriptors, tasks = psutil.Process().num_fds(), asyncio.all_tasks()
    for step in range(24):
        start = asyncio.create_task(own_bench.start())
        for _ in range(step):
            await asyncio.sleep(0 if step < 14 else step / 10_000)
        start.cancel()
        [outcome] = await asyncio.gather(start, return_exceptions=True)
        if not start.cancelled():
            await outcome.close()
    kernel = await own_bench.start()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kernel.execute("while True: pass", 600), 0.1)
    await kernel.close()
    await eventually(lambda: not own_bench.server.children() and psutil.Process().num_fds() <= descriptors)
    assert (list(temp_root.iterdir()), asyncio.all_tasks()) == ([], tasks)


async def test_leaving_the_pool_ends_everything(bench, kernel_env, temp_root, running):
    before = set(psutil.Process().children(recursive=True))
    async with KernelPool({**kernel_env, "TMPDIR": str(temp_root)}) as bench.pool:
        await bench.start()
        pids = [process.pid for process in set(psutil.Process().children(recursive=True)) - before]
        assert (len(pids), len(list(temp_root.iterdir()))) == (3, 1)
        late = asyncio.create_task(bench.start())
        await asyncio.sleep(0.005)
    await asyncio.gather(late, return_exceptions=True)
    assert (running(pids), list(temp_root.iterdir())) == ([], [])


@pytest.mark.parametrize("canceller", ["asyncio", "anyio"])
async def test_a_cancelled_caller_leaves_the_pool_only_when_all_has_ended(bench, kernel_env, run, running, canceller):
    before, pids = set(psutil.Process().children(recursive=True)), []

    async def use_pool():
        async with KernelPool(kernel_env) as bench.pool:
            for kernel in await bench.start(), await bench.start():
                await run(kernel, "import atexit, time; atexit.register(time.sleep, 0.2)")
            pids.extend(process.pid for process in set(psutil.Process().children(recursive=True)) - before)
            if canceller == "anyio":
                scope.cancel()
                await asyncio.sleep(60)
            for delay in (0.01, 0.05):
                asyncio.get_running_loop().call_later(delay, asyncio.current_task().cancel)

    if canceller == "anyio":
        with anyio.CancelScope() as scope:
            await use_pool()
        assert scope.cancelled_caught
    else:
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(use_pool())
    assert (len(pids), running(pids)) == (5, [])


async def test_a_cell_cancelled_by_an_anyio_scope_keeps_its_variables(kernel, run):
    await run(kernel, "kept = 1")
    with pytest.raises(TimeoutError), anyio.fail_after(0.2):
        await kernel.execute("while True: pass", 600)
    assert (await run(kernel, "kept")).endswith("1")


@pytest.mark.parametrize("bench", ["fork", "cold"], indirect=True)
async def test_a_kernel_does_not_pay_for_loading_anyio_or_a_debugger(kernel, run):
    assert await run(kernel, "import sys; {'anyio', 'debugpy'} & sys.modules.keys()") == "set()"


@linux_only
@pytest.mark.parametrize("mode", ["fork", "cold", "forked host"])
async def test_kernels_miss_ctrl_c_and_end_with_a_killed_host(
    tmp_path, kernel_env, temp_root, running, eventually, mode
):
    subreaper = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", SUBREAPER, HOST, mode, FAMILY),
        cwd=tmp_path,
        env={**kernel_env, "TMPDIR": str(temp_root)},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    host, twin, *family = ast.literal_eval((await asyncio.wait_for(subreaper.stdout.readline(), 60)).decode())
    try:
        pids = [process.pid for process in psutil.Process(host).children(recursive=True) if process.pid != twin]
        assert set(family) < set(pids)
        assert list(temp_root.iterdir())
        await asyncio.sleep(0.1)
        os.kill(host, signal.SIGKILL)
        await eventually(lambda: not running(pids))
        assert list(temp_root.iterdir()) == []
    finally:
        if twin:
            os.kill(twin, signal.SIGKILL)
        subreaper.stdin.close()
        await subreaper.wait()
